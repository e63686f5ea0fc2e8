"""All that least squares needs to know about some rows: means and covariances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxerm.data.block import Block
from jaxerm.data.moments import pilot_frame, spread_limits
from jaxerm.data.rows import Rows, Subset
from jaxerm.pytree import Array


class Summary(NamedTuple):
    weight: Array
    x_mean: Array
    y_mean: Array
    xx: Array
    """Covariances between columns: exactly 0 for a constant column."""
    xy: Array
    """Shape (targets, columns)."""
    yy: Array
    x_squares: Array
    """Mean squares before centring. The covariances' rounding errors are in proportion."""
    y_squares: Array


def summarise_rows(data: Rows, y: Array, weights: Array, subset: Subset | None = None) -> Summary:
    """One pass over the rows, for targets `y` of shape (rows, targets)."""
    if subset is None:
        pilot = jnp.argmax(weights)
    else:
        positions = jnp.arange(len(weights))
        listed = jnp.where(positions < subset.count, weights[subset.pick(positions)], -1)
        pilot = subset.pick(jnp.argmax(listed))
    frame = pilot_frame(data, pilot, weights.dtype)

    def sums(block: Block, weights: Array, targets: Array) -> tuple[Array, ...]:
        shifted = (targets - y[pilot]).T
        first = block.pull(jnp.concatenate([weights * shifted, weights[None]]))
        return block.gram(weights), first, (weights * shifted * shifted).sum(1)

    xx, first, yy = data.sum_blocks(sums, frame, weights, y, subset=subset, scratch=y.shape[1])
    weight = first[-1, -1]
    xx, first, yy = jax.tree.map(lambda a: a / jnp.where(weight > 0, weight, 1), (xx, first, yy))
    x_shift, y_shift = first[-1, :-1], first[:-1, -1]
    underflowed = (x_shift != 0) & (jnp.diagonal(xx) < spread_limits(xx.dtype)[0] ** 2)
    return Summary(
        weight,
        jnp.where(underflowed, jnp.nan, frame.centre + x_shift),
        y[pilot] + y_shift,
        xx - x_shift[:, None] * x_shift,
        first[:-1, :-1] - y_shift[:, None] * x_shift,
        yy - y_shift * y_shift,
        jnp.diagonal(xx),
        yy,
    )


def merge(a: Summary, b: Summary) -> Summary:
    """The summary of two disjoint sets of rows together. Takes NumPy arrays."""
    if a.weight == 0 or b.weight == 0:
        return b if a.weight == 0 else a
    weight = a.weight + b.weight
    share = b.weight / weight
    dx, dy = b.x_mean - a.x_mean, b.y_mean - a.y_mean

    def pool(first: Array, second: Array, between: Array) -> Array:
        return (1 - share) * first + share * second + share * (1 - share) * between

    return Summary(
        weight,
        a.x_mean + share * dx,
        a.y_mean + share * dy,
        pool(a.xx, b.xx, dx[:, None] * dx),
        pool(a.xy, b.xy, dy[:, None] * dx),
        pool(a.yy, b.yy, dy * dy),
        pool(a.x_squares, b.x_squares, dx * dx),
        pool(a.y_squares, b.y_squares, dy * dy),
    )
