"""Rows read straight from the caller's NumPy array, with no copy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm.data.device import ALIGNMENT
from jaxerm.data.rows import Rows, Window
from jaxerm.pytree import Array, pytree, static


def can_borrow(X: np.ndarray, dtype: np.dtype) -> bool:
    is_plain = X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned
    return jax.default_backend() == "cpu" and is_plain and len(X) > 2 and X[0].nbytes >= ALIGNMENT


@pytree
class Borrowed(Rows):
    """The CPU backend shares only aligned memory, so this holds X from its first aligned value on.

    That leaves a few values out at each end, and the first and last rows are kept separately.
    """

    values: Array
    skipped: Array
    """How many values come before those."""
    ends: Array
    origin: Array
    """Taken from each row as it is read."""
    length: int = static()
    near_origin: bool = static()
    one_block: bool = static(default=False)

    @classmethod
    def of(cls, X: np.ndarray, origin: np.ndarray, near_origin: bool) -> "Borrowed":
        skipped = -X.ctypes.data % ALIGNMENT // X.itemsize
        # The length does not depend on the address, so neither does the program.
        values = X.reshape(-1)[skipped:][: X.size - ALIGNMENT // X.itemsize]
        return cls(
            jax.device_put(values), np.int64(skipped), X[[0, -1]], origin, len(X), near_origin
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.ends.shape[1]

    def read(self, window: Window) -> Array:
        (rows, columns), numbers = self.shape, window.numbers.astype(jnp.int64)

        def from_row(number: Array, count: int) -> Array:
            flat = lax.dynamic_slice_in_dim(
                self.values, number * columns - self.skipped, count * columns
            )
            return flat.reshape(count, columns)

        def one_by_one() -> Array:
            inner = jax.vmap(lambda number: from_row(number, 1)[0])(numbers)
            inner = jnp.where(numbers[:, None] == 0, self.ends[0], inner)
            return jnp.where(numbers[:, None] == rows - 1, self.ends[1], inner) - self.origin

        if not window.is_run or len(numbers) > rows - 2:
            return one_by_one()
        touches_an_end = (numbers[0] == 0) | (numbers[-1] == rows - 1)
        return lax.switch(
            jnp.where(touches_an_end, 2, self.origin.any()),
            [
                lambda: from_row(numbers[0], len(numbers)),
                lambda: from_row(numbers[0], len(numbers)) - self.origin,
                one_by_one,
            ],
        )
