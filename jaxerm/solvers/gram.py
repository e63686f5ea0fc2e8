"""Every λ and every target of a least-squares problem, from one Gram matrix.

A ridge has a closed form. With an L1 part, accelerated proximal steps move all lanes at once, and
the active-set method finishes any that remain. A Gram matrix loses digits when the fit is nearly
perfect or the columns nearly dependent; such lanes end as `STALLED`, for a solver that reads X.
"""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm.data.block import Frame
from jaxerm.data.gram import Summary, summarise_rows
from jaxerm.data.rows import Subset
from jaxerm.penalties import soft_threshold
from jaxerm.pytree import Array
from jaxerm.solvers import active_set, scaling
from jaxerm.solvers.batch import RUNNING, Batch, Fit, flatten_lanes, pick, select, unflatten_lanes
from jaxerm.solvers.scaling import Strengths
from jaxerm.solvers.spectrum import Spectrum, geometric_mean, joint_spectrum, without_pinned
from jaxerm.status import Status

_STEPS_BETWEEN_CHECKS = 20


def summarise(batch: Batch, subset: Subset | None = None) -> Summary:
    weights = batch.members.weights[0]
    return summarise_rows(
        batch.data, batch.least_squares_targets.T, weights / weights.max(), subset
    )


class _Quadratic(NamedTuple):
    """Each lane's loss ½·constant − linear·w + ½·wᵀ·gram·w, in standardised coordinates."""

    summary: Summary
    frame: Frame
    gram: Array
    linear: Array
    constant: Array
    strengths: Strengths
    spectrum: Spectrum
    curvatures: Array
    """Each lane's curvature, ridge included, along each direction of the spectrum."""
    largest_curvature: Array

    def gradient(self, points: Array) -> Array:
        return points @ self.gram - self.linear

    def value(self, points: Array, gradient: Array) -> Array:
        loss = 0.5 * (self.constant + (points * (gradient - self.linear)).sum(-1))
        return loss + self.strengths.value(points)

    def solve(self, vectors: Array) -> Array:
        return (vectors @ self.spectrum.basis / self.curvatures) @ self.spectrum.basis.T


class _State(NamedTuple):
    points: Array
    ahead: Array
    momentum: Array
    status: Array
    steps: Array
    exact_tries: Array
    rounds: Array


@dataclasses.dataclass(frozen=True)
class Gram:
    rounds: int
    """How many rounds of proximal steps to try before the active-set method."""
    width: int
    """How many lanes the active-set method takes at once."""
    name: ClassVar[str] = "Gram matrix"

    def begin(self, batch: Batch, start: Fit) -> tuple[_Quadratic, _State]:
        summary = summarise(batch) if batch.summary is None else batch.summary
        quadratic, valid = _quadratic(batch, summary)
        start = flatten_lanes(start)
        invalid = (start.status == RUNNING) & ~valid
        status = jnp.where(invalid, jnp.int32(Status.INVALID_INPUT), start.status)
        points = jnp.nan_to_num(start.coefficients[:, 0, :-1] * quadratic.frame.scale)
        if batch.smooth:
            points = quadratic.solve(quadratic.linear)
            points -= quadratic.solve(quadratic.gradient(points) + quadratic.strengths.l2 * points)
        points = jnp.where(quadratic.strengths.pinned, 0, points)
        momentum = jnp.ones_like(quadratic.constant)
        state = _State(
            points, points, momentum, status, start.steps, jnp.zeros_like(status), jnp.int32(0)
        )
        if batch.smooth:
            status = _certify(batch.tol, quadratic, state).status
            status = jnp.where(status == RUNNING, jnp.int32(Status.STALLED), status)
            state = state._replace(status=status, steps=state.steps + 1)
        return quadratic, state

    def remaining(self, state: _State) -> Array:
        return (state.status == RUNNING).sum()

    def step(self, batch: Batch, fixed: _Quadratic, state: _State) -> _State:
        if batch.smooth:
            return state
        # A few stragglers are cheaper to finish one by one than to carry every lane along with.
        worthwhile = (state.rounds < self.rounds) & (10 * self.remaining(state) > len(state.status))
        state = lax.cond(
            worthwhile & ((batch.goal > 0) | (state.rounds < 2)),
            lambda state: _certify(batch.goal, fixed, _descend(fixed, state)),
            partial(self._finish_exactly, batch, fixed),
            state,
        )
        spent = (
            (state.status == RUNNING) & (batch.max_steps >= 0) & (state.steps >= batch.max_steps)
        )
        return state._replace(status=jnp.where(spent, jnp.int32(Status.MAX_STEPS), state.status))

    def end(self, batch: Batch, fixed: _Quadratic, state: _State, start: Fit) -> Fit:
        summary, points, start = fixed.summary, state.points, flatten_lanes(start)
        value = fixed.value(points, fixed.gradient(points))
        count = batch.lams.shape[1]
        y_mean, y_squares = (
            _for_lanes(a, count, len(points)) for a in (summary.y_mean, summary.y_squares)
        )
        x_squares = summary.x_squares
        if not batch.intercept:
            x_squares, y_squares = x_squares + summary.x_mean**2, y_squares + y_mean**2
        slopes = points / fixed.frame.scale
        rounding = 4 * jnp.finfo(value.dtype).eps * (jnp.square(slopes) @ x_squares + y_squares)
        blurred = (state.status == Status.CONVERGED) & ~(rounding <= 0.01 * batch.tol * value)
        status = jnp.where(blurred, jnp.int32(Status.STALLED), state.status)

        intercept = (y_mean if batch.intercept else jnp.zeros_like(y_mean))[:, None]
        coefficients = scaling.from_frame(fixed.frame, jnp.concatenate([points, intercept], 1))
        coefficients, value = select(
            status == Status.INVALID_INPUT, (jnp.nan, jnp.nan), (coefficients[:, None], value)
        )
        fit = Fit(coefficients, value, status, state.steps)
        return unflatten_lanes(select(start.status == RUNNING, fit, start), batch)

    def _finish_exactly(self, batch: Batch, quadratic: _Quadratic, state: _State) -> _State:
        total = len(state.status)
        chosen = jnp.flatnonzero(state.status == RUNNING, size=self.width, fill_value=total)
        jitter = jnp.finfo(quadratic.gram.dtype).eps ** 0.75 * jnp.ones_like(quadratic.gram[0])

        def finish(index: Array) -> tuple[Array, Array]:
            own = quadratic.linear, quadratic.constant, quadratic.strengths
            linear, constant, strengths = pick(own, index)
            lane = quadratic._replace(linear=linear, constant=constant, strengths=strengths)
            # The previous λ's answer is the better start when proximal steps made little headway.
            starts = jnp.where(
                lane.strengths.pinned, 0, state.points[jnp.stack([index, index - 1])]
            )
            starts = jnp.nan_to_num(starts, posinf=0, neginf=0)
            point = starts[jnp.nanargmin(lane.value(starts, lane.gradient(starts)))]
            gradient = lane.gradient(point)
            model = active_set.Model(point, gradient, lane.gram, jitter, lane.strengths)
            target, decrease, exact = active_set.minimise(model, point, smooth=False)
            # The jitter leaves a gradient of jitter × step, which a short step makes negligible.
            value = lane.value(point, gradient) - decrease
            return target, exact & (jnp.square(target - point).sum() <= 0.01 * value)

        if self.width == 1:
            points, done = (leaf[None] for leaf in finish(chosen[0]))
        else:
            points, done = jax.vmap(finish)(jnp.minimum(chosen, total - 1))
        tries = state.exact_tries[chosen] + 1
        status = jnp.where(done, Status.CONVERGED, jnp.where(tries < 3, RUNNING, Status.STALLED))
        return state._replace(
            points=state.points.at[chosen].set(points, mode="drop"),
            exact_tries=state.exact_tries.at[chosen].set(tries, mode="drop"),
            status=state.status.at[chosen].set(status.astype(jnp.int32), mode="drop"),
            steps=state.steps.at[chosen].add(1, mode="drop"),
            rounds=jnp.int32(self.rounds),
        )


def _for_lanes(per_target: Array, count: int, lanes: int) -> Array:
    repeated = jnp.repeat(per_target, count, 0) if len(per_target) > 1 else per_target
    return jnp.broadcast_to(repeated, (lanes, *per_target.shape[1:]))


def _quadratic(batch: Batch, summary: Summary) -> tuple[_Quadratic, Array]:
    """The lanes' objectives, and which of them are valid."""
    members, lams = batch.members, batch.lams.ravel()
    mean, xx, xy, yy = summary.x_mean, summary.xx, summary.xy, summary.yy
    eps = jnp.finfo(xx.dtype).eps
    spread = jnp.sqrt(jnp.maximum(jnp.diagonal(xx), eps * summary.x_squares))
    if not batch.intercept:
        xx, xy = xx + mean * mean[:, None], xy + mean * summary.y_mean[:, None]
        yy += jnp.square(summary.y_mean)
    frame = scaling.standard_frame(batch, mean, spread)
    penalty = members.l1_ratio[0], members.factors[0]
    unit = scaling.column_strengths(batch, frame, mean, spread, *penalty)
    gram = without_pinned(xx / frame.scale / frame.scale[:, None], unit.pinned)
    linear, constant = (
        _for_lanes(leaf, batch.lams.shape[1], len(lams))
        for leaf in (jnp.where(unit.pinned, 0, xy / frame.scale), yy)
    )
    valid = scaling.penalty_is_valid(*penalty) & scaling.weights_are_valid(members.weights)
    valid &= jnp.isfinite(mean + spread).all() & jnp.isfinite(constant) & (lams >= 0)

    typical = geometric_mean(lams, valid)
    spectrum = joint_spectrum(gram, typical * unit.l2 + 10 * len(gram) * eps)
    ridge = unit.l2 @ jnp.square(spectrum.basis)
    curvatures = spectrum.curvature + jnp.where(ridge > 0, lams[:, None] * ridge, 0)
    # Curvature at the level of the Gram matrix's rounding is unknown, and certifies nothing.
    noise = 100 * len(gram) * eps * jnp.square(spectrum.basis).sum(0)
    curvatures = jnp.where(curvatures > noise, curvatures, jnp.nan)
    strengths = jax.vmap(unit.times)(lams)
    largest = 0.0 if batch.smooth else _largest_eigenvalue(gram)
    quadratic = _Quadratic(
        summary, frame, gram, linear, constant, strengths, spectrum, curvatures, largest
    )
    return quadratic, valid


def _largest_eigenvalue(gram: Array) -> Array:
    def iterate(_: int, vector: Array) -> Array:
        return gram @ (vector / jnp.linalg.norm(vector))

    start = np.random.default_rng(0).normal(size=len(gram)).astype(gram.dtype)
    return 1.1 * jnp.linalg.norm(lax.fori_loop(0, 30, iterate, start))


def _descend(quadratic: _Quadratic, state: _State) -> _State:
    """FISTA, restarting a lane's momentum whenever it points uphill."""
    l1, l2, pinned = quadratic.strengths
    size = 1 / quadratic.largest_curvature
    threshold, shrink = size * l1, jnp.where(pinned, 0, 1 / (1 + size * l2))

    def step(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        points, ahead, momentum = carry
        new = shrink * soft_threshold(ahead - size * quadratic.gradient(ahead), threshold)
        momentum = jnp.where(((ahead - new) * (new - points)).sum(1) > 0, 1, momentum)
        following = 0.5 + jnp.sqrt(0.25 + momentum * momentum)
        return new, new + ((momentum - 1) / following)[:, None] * (new - points), following

    before = state.points, state.ahead, state.momentum
    after = lax.fori_loop(0, _STEPS_BETWEEN_CHECKS, step, before)
    running = state.status == RUNNING
    points, ahead, momentum = select(running, after, before)
    return state._replace(
        points=points,
        ahead=ahead,
        momentum=momentum,
        steps=state.steps + running,
        rounds=state.rounds + 1,
    )


def _certify(tol: Array, quadratic: _Quadratic, state: _State) -> _State:
    """For any subgradient r, F − F* ≤ ½·rᵀH⁻¹r."""
    gradient = quadratic.gradient(state.points)
    slope = quadratic.strengths.steepest_slope(state.points, gradient)
    bound = 0.5 * (jnp.square(slope @ quadratic.spectrum.basis) / quadratic.curvatures).sum(1)
    within = (slope == 0).all(1) | (2 * bound <= tol * quadratic.value(state.points, gradient))
    done = (state.status == RUNNING) & within
    return state._replace(status=jnp.where(done, jnp.int32(Status.CONVERGED), state.status))
