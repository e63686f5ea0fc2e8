"""The duality gap of the elastic-net family, from a loss's value and gradient alone."""

import jax.numpy as jnp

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
