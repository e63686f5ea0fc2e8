"""The products that solvers take with a block of rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxerm.pytree import Array


class Frame(NamedTuple):
    """The coordinates in which solvers see the columns: (x − centre) / scale."""

    centre: Array
    scale: Array


class Block(NamedTuple):
    """Some rows of X, in a frame. Coefficients end with the intercept, as if X ended with 1s."""

    values: Array

    def scores(self, coefficients: Array) -> Array:
        """(outputs, columns + 1) → (outputs, rows)."""
        return jnp.einsum("kd,nd->kn", coefficients[:, :-1], self.values) + coefficients[:, -1:]

    def pull(self, per_row: Array) -> Array:
        """The transpose of `scores`. Written this way round, it never copies X."""
        return jnp.concatenate([per_row @ self.values, per_row.sum(1, keepdims=True)], 1)

    def gram(self, weights: Array) -> Array:
        """Σᵢ weightᵢ·xᵢxᵢᵀ over the columns alone, for weights that are not negative."""
        scaled = jnp.sqrt(weights)[:, None] * self.values
        columns = scaled.shape[1]
        count = min(max(columns // 60, 1), 3)
        edges = [columns * part // count // 8 * 8 for part in range(1, count)]
        # Panels let symmetry save products. Each is transposed once, behind a barrier that keeps
        # XLA from folding the transpose back into a slower product.
        panels = lax.optimization_barrier([panel.T for panel in jnp.split(scaled, edges, 1)])
        upper = {
            (i, j): a @ b.T for i, a in enumerate(panels) for j, b in enumerate(panels) if i <= j
        }
        parts = range(count)
        return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in parts] for i in parts])

    def grams(self, weights: Array) -> Array:
        """One `gram` for each row of `weights`, which may be negative."""
        return jnp.einsum("knd,ne->kde", weights[..., None] * self.values, self.values)

    def project(self, basis: Array) -> "Block":
        """The same rows, with the columns of `basis` as their features."""
        return Block(self.values @ basis)

    def moments(self, weights: Array) -> tuple[Array, Array, Array]:
        """Weighted column sums, sums of squares, and the largest magnitudes among live rows."""
        live = lax.optimization_barrier(jnp.where(weights[:, None] > 0, self.values, 0))
        weighted = weights[:, None] * self.values  # a NaN shows even in a row without weight
        return weighted.sum(0), (weighted * live).sum(0), abs(live).max(0)
