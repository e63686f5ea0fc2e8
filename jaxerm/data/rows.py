"""Visit the rows of X a block at a time, however they are stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxerm.data.block import Block, Frame
from jaxerm.data.device import block_rows
from jaxerm.pytree import Array


class Subset(NamedTuple):
    """`count` rows, where `pick` turns positions below `count` into row numbers."""

    count: Array
    pick: Callable[[Array], Array]


def listed_rows(indices: Array, count: Array) -> Subset:
    """The first `count` of `indices`. Padding lets subsets of any size share one program."""
    return Subset(count, lambda positions: indices[positions])


def list_where(chosen: Array) -> tuple[Array, Array]:
    """The arguments of `listed_rows` for a mask."""
    rows = len(chosen)
    ranks = jnp.cumsum(chosen, dtype=jnp.int32)
    slots = jnp.where(chosen, ranks - 1, rows)
    numbers = jnp.arange(rows, dtype=jnp.int32)
    return jnp.zeros_like(numbers).at[slots].set(numbers, mode="drop"), ranks[-1]


class Window(NamedTuple):
    """The rows of one block."""

    numbers: Array
    live: Array
    """False for rows that only pad the block."""
    is_run: bool

    def take(self, array: Array) -> Array:
        if self.is_run:
            return lax.dynamic_slice_in_dim(array, self.numbers[0], len(self.numbers))
        return array.at[self.numbers].get(mode="clip", wrap_negative_indices=False)


class Rows:
    """X as given. Blocks are cast, shifted and scaled as they are read, so X is never copied."""

    values: Array
    near_origin: bool
    """Whether products with X as stored lose no digits, so that it need not be shifted."""
    one_block: bool
    """Whether to visit all rows at once wherever that needs no copy of them."""

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def read(self, window: Window) -> Array:
        """Those rows, as a dense array."""
        raise NotImplementedError

    def row(self, index: Array) -> Array:
        return self.read(Window(jnp.reshape(index, 1), True, is_run=True))[0]

    def rows_at(self, numbers: Array) -> Array:
        return self.read(Window(numbers, True, is_run=False))

    def whole(self, frame: Frame) -> Array:
        """All of X in `frame`, for the methods that factorise it."""
        window = Window(jnp.arange(self.shape[0]), True, is_run=True)
        return self._block(window, frame, frame.scale.dtype).values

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
        length = block_rows(self.shape[0], max(self.shape[1], scratch))
        if self.one_block and frame is subset is None and self.values.dtype == weights.dtype:
            length = self.shape[0]

        @jax.jit  # traced once, for both the result's shape and the loop
        def visit(index: Array) -> Any:
            window = self._window(index, length, subset)
            block = self._block(window, frame, weights.dtype)
            live_weights = jnp.where(window.live, window.take(weights), 0)
            return function(block, live_weights, jax.tree.map(window.take, per_row))

        if length == self.shape[0] and subset is None:
            return visit(jnp.int32(0))
        add = add or (lambda total, part: jax.tree.map(jnp.add, total, part))
        shapes = visit.eval_shape(jnp.int32(0))
        zeros = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), shapes)
        return self._loop(length, subset, lambda index, total: add(total, visit(index)), zeros)

    def map_blocks(
        self, function: Callable[[Block], Array], frame: Frame, subset: Subset | None = None
    ) -> Array:
        """One number for each row, from `function(block)`; 0 outside the subset."""
        rows, dtype = self.shape[0], frame.scale.dtype
        length = block_rows(*self.shape)

        def visit(index: Array, result: Array) -> Array:
            window = self._window(index, length, subset)
            values = function(self._block(window, frame, dtype))
            if window.is_run:
                return lax.dynamic_update_slice_in_dim(result, values, window.numbers[0], 0)
            return result.at[jnp.where(window.live, window.numbers, rows)].set(values, mode="drop")

        return self._loop(length, subset, visit, jnp.zeros(rows, dtype))

    def _loop(self, length: int, subset: Subset | None, visit: Callable, initial: Any) -> Any:
        blocks = -(-(self.shape[0] if subset is None else subset.count) // length)
        return lax.fori_loop(jnp.int32(0), jnp.int32(blocks), visit, initial)

    def _window(self, index: Array, length: int, subset: Subset | None) -> Window:
        first, steps = index * length, jnp.arange(length, dtype=jnp.int32)
        if subset is None:
            numbers = jnp.minimum(first, self.shape[0] - length) + steps
            return Window(numbers, numbers >= first, is_run=True)
        live = first + steps < subset.count
        return Window(subset.pick(jnp.where(live, first + steps, 0)), live, is_run=False)

    def _block(self, window: Window, frame: Frame | None, dtype: jnp.dtype) -> Block:
        values = self.read(window).astype(dtype)
        return Block(values if frame is None else (values - frame.centre) * (1 / frame.scale))
