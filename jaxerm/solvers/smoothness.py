"""L, the largest curvature of the objective's smooth part, which sets the stable step sizes."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm import losses
from jaxerm.data.block import Block
from jaxerm.pytree import Array
from jaxerm.solvers.as_written import LaneObjective

CURVATURE_BOUNDS: dict[type, float] = {
    losses.Squared: 1.0,
    losses.Logistic: 0.25,
    losses.Softmax: 0.5,
    losses.SquaredHinge: 2.0,
}
"""The most that each loss bends at any score, which differentiation at one score cannot tell."""

_LANCZOS_STEPS = 40


def smoothness(objective: LaneObjective, point: Array) -> Array:
    """The largest eigenvalue of c·XᵀSX + ridge, with S the weights and c the loss's curvature.

    X includes the intercept's column of ones. A loss without a known bound is measured at `point`.
    """
    batch, loss = objective.batch, objective.loss
    bend: Array = CURVATURE_BOUNDS.get(type(loss.loss))
    if bend is None:
        measured = loss.mean_curvature(point, (loss.weights, None)).max()
        bend = jnp.where(measured > 0, measured, 1)
    # Every output has the same columns and the same penalty, so one stands for all.
    width = batch.shape[1]
    ridge, pinned = objective.strengths.l2[:width], objective.strengths.pinned[:width]

    def multiply(vector: Array) -> Array:
        def sums(block: Block, weights: Array, _: None) -> Array:
            return block.pull(weights * block.scores(vector[None]))[0]

        product = bend * batch.data.sum_blocks(sums, None, loss.weights) + ridge * vector
        return jnp.where(pinned, 0, product)

    def lanczos(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        previous, residual = carry
        vector, length = _direction_and_length(residual)
        product = multiply(vector) - length * previous
        diagonal = vector @ product
        return (vector, product - diagonal * vector), jnp.stack([diagonal, length])

    noise = np.random.default_rng(0).normal(size=width).astype(point.dtype)
    first = (jnp.zeros_like(ridge), jnp.where(pinned, 0, noise))
    diagonal, lengths = lax.scan(lanczos, first, length=min(width + 2, _LANCZOS_STEPS))[1].T
    tridiagonal = jnp.diag(diagonal) + jnp.diag(lengths[1:], 1) + jnp.diag(lengths[1:], -1)
    largest = jnp.linalg.eigvalsh(tridiagonal)[-1]
    return jnp.where(largest == 0, 1, largest)


def _direction_and_length(vector: Array) -> tuple[Array, Array]:
    """Scaled first, since the squares of a curvature can overflow."""
    peak = abs(vector).max()
    scaled = vector / jnp.where(peak > 0, peak, 1)
    length = jnp.linalg.norm(scaled)
    return scaled / jnp.maximum(length, 1), peak * length
