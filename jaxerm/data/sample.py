"""A sample of rows on which to measure curvature."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxerm.data.block import Frame
from jaxerm.data.rows import Rows, Subset, list_where
from jaxerm.pytree import Array

_GOLDEN_FRACTION = 0x9E3779B9
"""Its multiples modulo 2³² spread evenly, so neither sorted nor periodic rows mislead."""


class Sample(NamedTuple):
    indices: Array
    count: Array
    multipliers: Array
    """For every row, 1 / its chance of being drawn, which makes sums over the sample unbiased."""

    def rows(self, weights: Array, everything: Array = False) -> tuple[Array, Subset]:
        """The weights and rows to sum over. One program serves the sample and `everything`."""
        subset = Subset(
            jnp.where(everything, len(weights), self.count),
            lambda positions: jnp.where(everything, positions, self.indices[positions]),
        )
        return jnp.where(everything, weights, weights * self.multipliers), subset


def draw_sample(data: Rows, frame: Frame, extent: Array, stride: int) -> Sample:
    """At least one row in `stride`, and more of the long rows, which hold the rare columns.

    `extent` is the largest standardised value in X. While it is modest, no column is rare, and
    the pass that measures the rows is saved.
    """
    rows = data.shape[0]
    lengths = lax.cond(
        extent > 12,
        lambda: data.map_blocks(lambda block: jnp.square(block.values).mean(1), frame),
        lambda: jnp.ones(rows, frame.scale.dtype),
    )
    multipliers = stride / jnp.clip(lengths, 1, stride)
    draws = jnp.arange(rows, dtype=jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION)
    indices, count = list_where(draws * multipliers <= 2.0**32)
    return Sample(indices, count, multipliers)
