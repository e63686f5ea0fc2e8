"""Rows held in compressed sparse form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxerm.data.block import Frame
from jaxerm.data.device import LARGEST_MATRIX
from jaxerm.data.rows import Rows, Subset, Window
from jaxerm.pytree import Array, pytree, static


@pytree
class Sparse(Rows):
    """With few columns, each block is made dense as it is read. With many, none ever is."""

    values: Array
    columns: Array
    rows: Array
    starts: Array
    """Where each row's entries begin, and where the last one's end."""
    width: int = static()
    longest_row: int = static()
    near_origin: bool = static(default=False)
    one_block: bool = static(default=False)

    @classmethod
    def from_csr(cls, matrix: Any) -> "Sparse":
        lengths = matrix.indptr[1:] - matrix.indptr[:-1]
        values, columns, rows, starts = jax.device_put(
            (matrix.data, matrix.indices, matrix.tocoo().row, matrix.indptr)
        )
        return cls(values, columns, rows, starts, matrix.shape[1], int(lengths.max()))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, self.width

    def read(self, window: Window) -> Array:
        entries = self.starts[window.numbers][:, None] + jnp.arange(self.longest_row)
        is_entry = entries < self.starts[window.numbers + 1][:, None]
        columns = jnp.where(is_entry, self.columns[entries], self.width)
        dense = jnp.zeros((len(entries), self.width), self.values.dtype)
        return dense.at[jnp.arange(len(entries))[:, None], columns].set(
            self.values[entries], mode="drop"
        )

    def sum_blocks(
        self,
        function: Callable[[Any, Array, Any], Any],
        frame: Frame | None,
        weights: Array,
        per_row: Any = None,
        *,
        subset: Subset | None = None,
        **options: Any,
    ) -> Any:
        if self.width < LARGEST_MATRIX and not self.one_block:
            return super().sum_blocks(function, frame, weights, per_row, subset=subset, **options)
        if subset is not None:
            positions = jnp.arange(len(weights))
            picked = jnp.where(positions < subset.count, subset.pick(positions), len(weights))
            weights *= jnp.zeros_like(weights).at[picked].add(1, mode="drop")
        return function(SparseBlock(self, frame, weights.dtype), weights, per_row)

    def map_blocks(
        self, function: Callable[[Any], Array], frame: Frame, subset: Subset | None = None
    ) -> Array:
        if self.width < LARGEST_MATRIX:
            return super().map_blocks(function, frame, subset)
        return function(SparseBlock(self, frame, frame.scale.dtype))


class SparseBlock:
    """All the rows, with `Block`'s products. The frame is applied implicitly."""

    def __init__(self, data: Sparse, frame: Frame | None, dtype: jnp.dtype) -> None:
        self.data, self.values = data, data.values.astype(dtype)
        self.frame = frame or Frame(jnp.zeros(data.width, dtype), jnp.ones(data.width, dtype))

    def scores(self, coefficients: Array) -> Array:
        slopes, data = coefficients[:, :-1] / self.frame.scale, self.data
        terms = self.values[:, None] * slopes.T[data.columns]
        sums = jax.ops.segment_sum(terms, data.rows, data.shape[0], indices_are_sorted=True)
        return sums.T + (coefficients[:, -1] - slopes @ self.frame.centre)[:, None]

    def pull(self, per_row: Array) -> Array:
        totals = per_row.sum(1, keepdims=True)
        sums = self._by_column(self.values[:, None] * per_row.T[self.data.rows]).T
        return jnp.concatenate([(sums - totals * self.frame.centre) / self.frame.scale, totals], 1)

    def moments(self, weights: Array) -> tuple[Array, Array, Array]:
        (centre, scale), columns = self.frame, self.data.columns
        own = weights[self.data.rows]
        stored, zero = (self.values - centre[columns]) / scale[columns], -centre / scale
        # Counting keeps a column that is stored in full from getting a rounding error of zeros.
        has_zeros = self._by_column((own > 0).astype(jnp.int32)) < (weights > 0).sum()
        unstored = jnp.where(has_zeros, weights.sum() - self._by_column(own), 0)
        largest = jax.ops.segment_max(jnp.where(own > 0, abs(stored), 0), columns, len(centre))
        return (
            self._by_column(own * stored) + unstored * zero,
            self._by_column(own * stored * stored) + unstored * zero * zero,
            jnp.maximum(largest, jnp.where(has_zeros, abs(zero), 0)),
        )

    def _by_column(self, entries: Array) -> Array:
        return jax.ops.segment_sum(entries, self.data.columns, self.data.width)
