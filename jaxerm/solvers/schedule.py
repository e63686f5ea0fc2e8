"""The order in which the lanes of a path are solved, and where each one starts.

The first group is spread evenly over the grid. Later groups fill the gaps, starting from an
interpolation of their solved neighbours, which is usually close enough to need one pass.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxerm.pytree import Array

_MOST_PARENTS = 1024


class Schedule(NamedTuple):
    """Positions along the sorted grid, with −1 for none. Arrays lead with (groups, lanes)."""

    positions: np.ndarray
    parents: np.ndarray
    """The two nearest solved positions on each side."""
    donors: np.ndarray
    """On each side, the nearest lane of the first two groups, as an index into them."""


@functools.lru_cache(maxsize=32)
def coarse_to_fine(count: int, anchors: int, width: int) -> Schedule:
    """Two groups of `anchors` lanes, which become the donors, and then groups of `width`."""
    order = np.unique(np.linspace(0, count - 1, min(anchors, count)).round().astype(int))
    while len(order) < count:
        edges = np.append(np.sort(order), count)
        middles = (edges[:-1] + edges[1:]) // 2
        order = np.append(order, middles[middles > edges[:-1]])
    firsts = [first for first in (0, anchors, *range(2 * anchors, count, width)) if first < count]
    groups = np.split(order, firsts[1:])
    positions = np.array([np.append(group, np.full(width - len(group), -1)) for group in groups])

    def neighbours(known: np.ndarray, wanted: np.ndarray, each_side: int) -> np.ndarray:
        ranked = np.argsort(known)
        padded = np.pad(ranked, each_side, constant_values=-1)
        return padded[np.searchsorted(known[ranked], wanted)[:, None] + np.arange(2 * each_side)]

    parents, donors = [], []
    for first, wanted in zip(firsts, positions, strict=True):
        solved = order[: min(first, _MOST_PARENTS)]
        parents.append(np.append(solved, -1)[neighbours(solved, wanted, 2)])
        donors.append(neighbours(solved[: 2 * anchors], wanted, 1))
    return Schedule(*(np.asarray(table, np.int32) for table in (positions, parents, donors)))


def interpolation_weights(x: Array, nodes: Array, usable: Array) -> Array:
    """Lagrange weights on the usable nodes; the nearest node alone where those would be wild."""
    others = usable & ~np.eye(len(nodes), dtype=bool)
    ratios = jnp.where(others, (x - nodes) / (nodes[:, None] - nodes), 1)
    weights = jnp.where(usable, ratios.prod(1), 0)
    distance = jnp.where(usable, jnp.nan_to_num(abs(x - nodes), posinf=1e30), jnp.inf)
    nearest = usable & (jnp.arange(len(nodes)) == distance.argmin())
    return jnp.where(abs(weights).sum() < 4, weights, nearest)
