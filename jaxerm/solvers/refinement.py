"""Ridge or plain least squares to the last digit: a factorisation, then iterative refinement.

The factorisation only has to point the steps the right way. The answer's accuracy comes from the
gradient, which is computed from X as given, in more than working precision.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxerm.data.block import Block, Frame
from jaxerm.pytree import Array
from jaxerm.solvers import scaling
from jaxerm.solvers.batch import RUNNING, Batch, Fit, select
from jaxerm.solvers.least_squares import Design, conclude, describe
from jaxerm.solvers.scaling import Strengths
from jaxerm.solvers.spectrum import without_pinned
from jaxerm.status import Status

_MOST_REFINEMENTS = 12


class _Fixed(NamedTuple):
    design: Design
    summary: Array
    """The standardised columns' Gram matrix, or its triangular root."""


class _Inverse(NamedTuple):
    root: Array
    """root·rootᵀ is the Hessian's pseudo-inverse."""
    usable: Array


@dataclasses.dataclass(frozen=True)
class Refinement:
    orthogonal: bool
    """Whether to factorise X by QR, which costs more and survives any conditioning or rank."""

    @property
    def name(self) -> str:
        return "QR with refinement" if self.orthogonal else "Cholesky with refinement"

    def begin(self, batch: Batch, start: Fit) -> tuple[_Fixed, Fit]:
        design, columns = describe(batch), batch.data.shape[1]

        def triangle(*parts: Array) -> Array:
            root = jnp.linalg.qr(jnp.concatenate(parts), mode="r")
            return jnp.pad(root, ((0, columns - len(root)), (0, 0)))

        def summarise(block: Block, weights: Array, _: None) -> Array:
            if self.orthogonal:
                return triangle(jnp.sqrt(weights)[:, None] * block.values)
            return block.gram(weights)

        add = triangle if self.orthogonal else None
        summary = batch.data.sum_blocks(summarise, design.frame, design.weights, add=add)
        status = jnp.where(design.valid, start.status, jnp.int32(Status.INVALID_INPUT))
        return _Fixed(design, summary), start._replace(status=status)

    def remaining(self, state: Fit) -> Array:
        return (state.status == RUNNING).sum()

    def step(self, batch: Batch, fixed: _Fixed, state: Fit) -> Fit:
        """Solve for one λ, with all the targets that share it."""
        running = state.status == RUNNING
        position = running.any(0).argmax()
        lams = batch.lams[:, position]
        lam = lams[running[:, position].argmax()]
        strengths = fixed.design.unit.times(lam)
        inverse = (_by_svd if self.orthogonal else _by_cholesky)(fixed, strengths)
        solved = _refine(batch, fixed.design, strengths, inverse)
        old = Fit(*(leaf[:, position] for leaf in state))
        new = select(
            running[:, position] & (lams == lam),
            solved._replace(steps=old.steps + solved.steps),
            old,
        )
        return Fit(*(leaf.at[:, position].set(rows) for leaf, rows in zip(state, new, strict=True)))

    def end(self, batch: Batch, fixed: _Fixed, state: Fit, start: Fit) -> Fit:
        return conclude(fixed.design, start, state)


def _by_cholesky(fixed: _Fixed, strengths: Strengths) -> _Inverse:
    diagonal = jnp.diag(strengths.l2)
    root = jnp.linalg.cholesky(without_pinned(fixed.summary, strengths.pinned) + diagonal)
    inverse = solve_triangular(root, jnp.eye(len(root), dtype=root.dtype), lower=True).T
    usable = jnp.square(inverse).sum() * jnp.finfo(root.dtype).eps < 1e-3
    return _Inverse(jnp.where(strengths.pinned[:, None] | ~usable, 0, inverse), usable)


def _by_svd(fixed: _Fixed, strengths: Strengths) -> _Inverse:
    # Rank is judged on columns of equal length, so units never decide it.
    lengths = jnp.sqrt(1 + strengths.l2)
    ridge = jnp.diag(jnp.where(strengths.pinned, 1, jnp.sqrt(strengths.l2)))
    stacked = jnp.concatenate([jnp.where(strengths.pinned, 0, fixed.summary), ridge]) / lengths
    _, values, directions = jnp.linalg.svd(jnp.nan_to_num(stacked), full_matrices=False)
    # A column far from zero was rounded coarsely, which blurs any dependence that it is part of.
    moments, eps = fixed.design.moments, jnp.finfo(values.dtype).eps
    coarseness = jnp.minimum(abs(moments.mean) / fixed.design.frame.scale, eps**-0.5) / lengths
    kept = values > eps * (20 * values[0] + 2 * abs(directions) @ coarseness)
    directions = directions.T / lengths[:, None]
    root, flat = jnp.where(kept, directions / values, 0), jnp.where(kept, 0, directions)
    # Sliding each step along the flat directions to its least norm keeps the answer at its own.
    weights = jnp.sqrt(fixed.design.norm_weights)[:, None]
    flat = jnp.where(abs(flat) > 10 * eps, flat, 0)
    root -= flat @ jnp.linalg.lstsq(weights * flat, weights * root, rcond=10 * eps)[0]
    return _Inverse(jnp.where(strengths.pinned[:, None], 0, root), jnp.bool_(True))


def _refine(batch: Batch, design: Design, strengths: Strengths, inverse: _Inverse) -> Fit:
    """Newton steps for every target, until they stop shrinking."""
    frame, exact = design.frame, _exact_frame(batch, design)
    eps, stretch = jnp.finfo(frame.scale.dtype).eps, frame.scale / exact.scale
    # The standard frame, as seen from the exact one.
    between = Frame((frame.centre - exact.centre) / exact.scale, stretch)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        points, step, _, last_decrement, _, count = carry
        points += step
        loss, gradient = _precise_loss_and_gradient(batch, design, exact, points)
        slopes, shift = points[:, :-1] * stretch, gradient[:, -1:] * batch.intercept
        pull = (
            (gradient[:, :-1] - shift * between.centre) / stretch + strengths.l2 * slopes
        ) @ inverse.root
        step = -scaling.from_frame(between, jnp.concatenate([pull @ inverse.root.T, shift], 1))
        decrement = 0.5 * (jnp.square(pull).sum(1) + jnp.square(shift[:, 0]))
        moving = (abs(step) > 4 * eps * abs(points)).any(1) & (decrement < 0.1 * last_decrement)
        return points, step, loss + strengths.value(slopes), decrement, moving.any(), count + 1

    targets = len(design.y_mean)
    points = jnp.zeros((targets, batch.size), eps.dtype).at[:, -1].set(design.y_mean)
    unknown = jnp.full(targets, jnp.inf, eps.dtype)
    points, step, value, decrement, _, count = lax.while_loop(
        lambda carry: carry[4] & (carry[5] < _MOST_REFINEMENTS),
        iterate,
        (points, 0 * points, unknown, unknown, inverse.usable, jnp.int32(0)),
    )
    # The last step is below the rounding of the large coefficients, but can still mend small ones.
    coefficients = scaling.from_frame(exact, points + step)[:, None]
    at_zero = 0.5 * jnp.square(batch.least_squares_targets) @ design.weights
    rounding = jnp.square(4 * eps * abs(points).sum(1))
    allowed = jnp.maximum(jnp.maximum(batch.tol, eps) * jnp.maximum(value, eps * at_zero), rounding)
    converged = inverse.usable & (decrement <= allowed)
    status = jnp.where(converged, jnp.int32(Status.CONVERGED), jnp.int32(Status.STALLED))
    return Fit(coefficients, value, status, jnp.maximum(count - 1, 0))


def _exact_frame(batch: Batch, design: Design) -> Frame:
    """A frame with values below 1 that rounds nothing.

    Scales are powers of two, and a column is shifted only if all of it is near the shift.
    """
    mean, _, extent = design.moments
    centre = jnp.where((abs(mean) > 4 * extent) & batch.intercept, mean, 0)
    return Frame(centre, _power_of_two_above(abs(mean - centre) + extent))


def _power_of_two_above(values: Array) -> Array:
    return jnp.ldexp(jnp.ones_like(values), jnp.frexp(values)[1])


def _precise_loss_and_gradient(
    batch: Batch, design: Design, frame: Frame, points: Array
) -> tuple[Array, Array]:
    """Each factor is split into leading bits, whose products sum exactly, and a small remainder."""
    spare_bits = jnp.finfo(points.dtype).nmant - math.ceil(math.log2(max(*batch.data.shape) + 1))
    resolution = 2.0 ** -max(spare_bits // 2, 1)

    def split(values: Array, size: Array) -> tuple[Array, Array]:
        leading = jnp.round(values / (size * resolution)) * (size * resolution)
        return leading, values - leading

    def largest(values: Array) -> Array:
        return _power_of_two_above(abs(values).max(1, keepdims=True))

    def sums(block: Block, weights: Array, targets: Array) -> tuple[Array, Array, Array]:
        high, low = map(Block, split(jnp.where(weights[:, None] > 0, block.values, 0), 1.0))
        leading, rest = split(points, largest(points))
        residuals = (high.scores(leading) - targets.T) + high.scores(rest)
        residuals += low.scores(points.at[:, -1].set(0))
        # Weights relative to the largest stay exact when they are all equal.
        pulls = weights / design.weights.max() * residuals
        leading, rest = split(pulls, largest(pulls))
        small = high.pull(rest) + low.pull(pulls).at[:, -1].set(0)
        return 0.5 * jnp.square(residuals) @ weights, high.pull(leading), small

    targets = batch.least_squares_targets.T
    loss, exact, small = batch.data.sum_blocks(
        sums, frame, design.weights, targets, scratch=4 * len(points)
    )
    return loss, (exact + small) * design.weights.max()
