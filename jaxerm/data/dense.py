"""Rows held in one dense array."""

from jaxerm.data.rows import Rows, Window
from jaxerm.pytree import Array, pytree, static


@pytree
class Dense(Rows):
    values: Array
    near_origin: bool = static(default=False)
    one_block: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def read(self, window: Window) -> Array:
        return window.take(self.values)
