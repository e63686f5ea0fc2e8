"""Rows held in one dense array, and visited a block at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxerm.data.device import block_rows
from jaxerm.pytree import Array, pytree, static


class Frame(NamedTuple):
    """The coordinates in which solvers see the columns: (x − centre) / scale."""

    centre: Array
    scale: Array


class Subset(NamedTuple):
    """`count` rows, where `pick` turns positions below `count` into row numbers."""

    count: Array
    pick: Callable[[Array], Array]


def listed_rows(indices: Array, count: Array) -> Subset:
    """The first `count` of `indices`. Padding lets subsets of any size share one program."""
    return Subset(count, lambda positions: indices[positions])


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


@pytree
class Dense:
    """X as given. Blocks are cast, shifted and scaled as they are read, so X is never copied."""

    values: Array
    near_origin: bool = static(default=False)
    """Whether X was already shifted, so that products with it lose no digits."""
    one_block: bool = static(default=False)
    """Whether to visit all rows at once wherever that needs no copy of them."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def row(self, index: Array) -> Array:
        return self.values[index]

    def mean_squares(self, frame: Frame) -> Array:
        """Each row's mean square in `frame`."""
        rows, columns = self.shape
        length = block_rows(rows, columns)

        def visit(index: Array, result: Array) -> Array:
            block = lax.dynamic_slice_in_dim(self.values, index * length, length)
            squares = jnp.square((block.astype(result.dtype) - frame.centre) * (1 / frame.scale))
            return lax.dynamic_update_slice_in_dim(result, squares.mean(1), index * length, 0)

        return lax.fori_loop(0, -(-rows // length), visit, jnp.zeros(rows, frame.scale.dtype))

    def sum_blocks(
        self,
        function: Callable[[Block, Array, Any], Any],
        frame: Frame | None,
        weights: Array,
        per_row: Any = None,
        *,
        subset: Subset | None = None,
        scratch: int = 0,
        add: Callable[[Any, Any], Any] | None = None,
    ) -> Any:
        """Sum `function(block, weights, per_row)` over all rows, or over a subset.

        Rows that only pad a block have weight 0. `scratch` is how many numbers `function` holds
        for each row, and `add` replaces addition as the way to combine two results.
        """
        rows, columns = self.shape
        length = block_rows(rows, max(columns, scratch))
        if self.one_block and frame is subset is None and self.values.dtype == weights.dtype:
            length = rows

        @jax.jit  # traced once, for both the result's shape and the loop
        def visit(index: Array) -> Any:
            first = index * length
            if subset is None:
                start = jnp.minimum(first, rows - length)
                live = start + jnp.arange(length, dtype=jnp.int32) >= first

                def take(array: Array) -> Array:
                    return lax.dynamic_slice_in_dim(array, start, length)
            else:
                positions = first + jnp.arange(length, dtype=jnp.int32)
                live = positions < subset.count
                picked = subset.pick(jnp.where(live, positions, 0))

                def take(array: Array) -> Array:
                    return array.at[picked].get(mode="clip", wrap_negative_indices=False)

            values = take(self.values).astype(weights.dtype)
            values = values if frame is None else (values - frame.centre) * (1 / frame.scale)
            return function(
                Block(values), jnp.where(live, take(weights), 0), jax.tree.map(take, per_row)
            )

        if length == rows:
            return visit(jnp.int32(0))
        add = add or (lambda total, part: jax.tree.map(jnp.add, total, part))
        zeros = jax.tree.map(
            lambda part: jnp.zeros(part.shape, part.dtype), visit.eval_shape(jnp.int32(0))
        )
        blocks = jnp.int32(-(-(rows if subset is None else subset.count) // length))
        return lax.fori_loop(
            jnp.int32(0), blocks, lambda index, total: add(total, visit(index)), zeros
        )
