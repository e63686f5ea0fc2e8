"""The duality gap of the elastic-net family, from a loss's value and gradient alone."""

import jax.numpy as jnp

from jaxerm.penalties import soft_threshold
from jaxerm.pytree import Array
from jaxerm.solvers.scaling import Strengths


def penalised_gap(strengths: Strengths, point: Array, loss: Array, gradient: Array) -> Array:
    """An upper bound on F − F*, if the gradient of every unpenalised coefficient is zero.

    The dual point is the loss's slopes u, shrunk by s ≤ 1 until it is feasible. No conjugate is
    needed: ℓ*(u) = u·z − ℓ(z) exactly, and ℓ*(s·u) ≤ s·ℓ*(u) for a convex loss that is never
    negative.
    """
    l1, l2, pinned = strengths
    gradient = jnp.where(pinned | strengths.free, 0, gradient)
    room = jnp.where(abs(gradient) > l1, l1 / abs(gradient), 1)

    def gap(shrink: Array) -> Array:
        excess = jnp.maximum(shrink * abs(gradient) - l1, 0)
        conjugate = jnp.where(l2 > 0, 0.5 * excess * excess / l2, 0).sum()
        return (1 - shrink) * loss + strengths.value(point) + shrink * gradient @ point + conjugate

    return jnp.minimum(gap(jnp.where(l2 > 0, 1, room).min()), gap(jnp.where(l1 > 0, room, 1).min()))


def infeasible_part(strengths: Strengths, gradient: Array) -> Array:
    """How far the loss's gradient exceeds what the penalty can balance."""
    constrained = (strengths.l2 == 0) & ~strengths.pinned
    return jnp.where(constrained, soft_threshold(gradient, strengths.l1), 0)


def gap_at_minimum(strengths: Strengths, point: Array, loss: Array, gradient: Array) -> Array:
    """The gap of a point solved to rounding, unpenalised coefficients included; ∞ if it is not.

    No dual point is feasible to the last bit. What the gradient lacks is allowed for, but only
    while it is small enough to be rounding.
    """
    excess = infeasible_part(strengths, gradient)
    size = abs(point) + jnp.sqrt(loss)
    rounding = abs(excess) <= jnp.finfo(loss.dtype).eps ** 0.6 * (jnp.sqrt(loss) + abs(point).max())
    excess = jnp.where(rounding, excess, 0)
    gap = penalised_gap(strengths, point, loss, gradient - excess) + 2 * abs(excess) @ size
    return jnp.where((rounding | ~strengths.free).all(), gap, jnp.inf)
