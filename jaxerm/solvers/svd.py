"""Ridge regression from one singular value decomposition of X.

Every λ and every target then costs only a product, and no matrix is larger than X. At λ = 0 this
gives the minimum-norm answer.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxerm.pytree import Array
from jaxerm.solvers import scaling
from jaxerm.solvers.batch import Batch, Fit
from jaxerm.solvers.least_squares import Design, conclude, describe
from jaxerm.status import Status


class Factors(NamedTuple):
    design: Design
    basis: Array
    """(rank, columns): directions in the design's frame, orthonormal under the ridge."""
    singular_values: Array
    projections: Array
    """(targets, rank)."""
    unreachable: Array
    """For each target, the mean square that no coefficients can fit."""
    usable: Array
    """False if a column is unpenalised, or so small beside another as to be lost in rounding."""

    def gains(self, lams: Array) -> Array:
        """What turns projections into coordinates in the basis."""
        values = self.singular_values
        return jnp.where(values > 0, values / (values * values + lams[..., None]), 0)

    def rounding(self, coordinates: Array) -> Array:
        """How far the decomposition's own error can raise the objective."""
        error = 10 * jnp.finfo(coordinates.dtype).eps * self.singular_values[0]
        return error * error * jnp.square(coordinates).sum(-1)


def factorise(batch: Batch) -> Factors:
    design, eps = describe(batch), jnp.finfo(batch.lams.dtype).eps
    roots = jnp.sqrt(design.weights)
    stretch = jnp.where(design.unit.pinned, 0, design.norm_weights**-0.5)
    matrix = jnp.nan_to_num(
        roots[:, None] * batch.data.whole(design.frame) * stretch, posinf=0, neginf=0
    )
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    values = jnp.where(values > 4 * max(matrix.shape) ** 0.5 * eps * values[0], values, 0)
    targets = (batch.least_squares_targets - design.y_mean[:, None]) * roots
    projections = targets @ left
    unreachable = jnp.square(targets - projections @ left.T).sum(1)
    balanced = ((stretch == 0) | (stretch > eps**0.65 * stretch.max())).all()
    usable = balanced & ~design.unit.free.any()
    return Factors(design, right * stretch, values, projections, unreachable, usable)


@dataclasses.dataclass(frozen=True)
class SVD:
    name: ClassVar[str] = "SVD"

    def begin(self, batch: Batch, start: Fit) -> tuple[Factors, Array]:
        return factorise(batch), jnp.int32(0)

    def step(self, batch: Batch, fixed: Factors, state: Array) -> Array:
        return state

    def remaining(self, state: Array) -> Array:
        return state

    def end(self, batch: Batch, fixed: Factors, state: Array, start: Fit) -> Fit:
        design, lams, projections = fixed.design, batch.lams, fixed.projections[:, None]
        gains = fixed.gains(lams)
        coordinates = gains * projections
        # Each direction's share of loss and penalty together is λ / (σ² + λ).
        left = jnp.where(gains > 0, lams[..., None] * gains / fixed.singular_values, 1)
        value = 0.5 * (fixed.unreachable[:, None] + (left * projections * projections).sum(-1))
        floor = jnp.finfo(value.dtype).eps * 0.5 * jnp.square(projections).sum(-1)
        accurate = fixed.usable & (
            fixed.rounding(coordinates) <= batch.tol * jnp.maximum(value, floor)
        )
        intercept = jnp.broadcast_to(design.y_mean[:, None, None], (*lams.shape, 1))
        points = jnp.concatenate([coordinates @ fixed.basis, intercept], -1)
        status = jnp.where(accurate, jnp.int32(Status.CONVERGED), jnp.int32(Status.STALLED))
        coefficients = scaling.from_frame(design.frame, points)[:, :, None]
        return conclude(design, start, Fit(coefficients, value, status, start.steps + 1))


@jax.jit
def held_out_losses(batch: Batch, X: Array, numbers: Array, shares: Array) -> tuple[Array, Array]:
    """Each λ's mean loss for each target on the rows `numbers`, which `X` holds.

    No coefficients are formed. Also says whether the decomposition can be relied on.
    """
    factors = factorise(batch)
    design = factors.design
    rows = (X.astype(shares.dtype) - design.frame.centre) / design.frame.scale @ factors.basis.T
    centred = batch.least_squares_targets[:, numbers] - design.y_mean[:, None]

    def losses(lam: Array) -> Array:
        return (
            0.5 * jnp.square(factors.projections @ (rows * factors.gains(lam)).T - centred) @ shares
        )

    reliable = factors.usable & design.valid.all()
    return jax.lax.map(losses, batch.lams[0]), reliable
