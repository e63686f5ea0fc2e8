"""Weighted column means and spreads, in one pass and without cancellation."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxerm.data.block import Frame
from jaxerm.data.rows import Rows
from jaxerm.pytree import Array


class Moments(NamedTuple):
    mean: Array
    spread: Array
    """The standard deviation: exactly 0 for a constant column, NaN for an unusable one."""
    extent: Array
    """A bound on how far any row that counts lies from the mean."""


def spread_limits(dtype: jnp.dtype) -> tuple[float, float]:
    """How narrow and how wide a column may be before its squares leave the dtype's range."""
    return (1e-140, 1e140) if dtype == jnp.float64 else (1e-15, 1e18)


def pilot_frame(data: Rows, row: Array, dtype: jnp.dtype) -> Frame:
    """Measuring from a real row makes constant columns exactly 0, and distant ones small."""
    pilot = data.row(row).astype(dtype)
    return Frame(pilot, jnp.ones_like(pilot))


def column_moments(data: Rows, weights: Array) -> Moments:
    """Moments under `weights`, which sum to 1."""
    frame = pilot_frame(data, jnp.argmax(weights), weights.dtype)
    shift, squares, extent = data.sum_blocks(
        lambda block, weights, _: block.moments(weights),
        frame,
        weights,
        add=lambda a, b: (a[0] + b[0], a[1] + b[1], jnp.maximum(a[2], b[2])),
    )
    variance = jnp.maximum(squares - jnp.square(shift), jnp.finfo(weights.dtype).eps * squares)
    narrowest, widest = spread_limits(weights.dtype)
    usable = (extent == 0) | ((extent >= narrowest) & (extent <= widest))
    spread = jnp.where(usable, jnp.sqrt(variance), jnp.nan)
    return Moments(frame.centre + shift, spread, extent + abs(shift))


def robust_centre(data: Rows, moments: Moments) -> Array:
    """The mean; or a typical value, where a few rows make up most of a column's spread.

    Once those rows are fitted they carry no curvature, and a column centred on its mean would
    be almost a copy of the intercept.
    """
    rows, (mean, spread, extent) = data.shape[0], moments
    a, b, c = (data.row(rows * part // 6).astype(mean.dtype) for part in (1, 3, 5))
    median = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))
    return jnp.where((extent > 5 * spread) & (abs(median - mean) < 0.2 * spread), median, mean)
