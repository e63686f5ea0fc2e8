"""What every solver is given, and what it returns: many fits on one X.

A *member* is one problem on X, with its own targets, weights, loss and penalty. A *lane* is one
member at one λ. Arrays that lead with the member axis have length 1 there when all members share
them, so that nothing shared is copied or computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.gram import Summary
from jaxerm.data.rows import Rows
from jaxerm.losses import Loss
from jaxerm.pytree import Array, is_traced, pytree, static

RUNNING = -1
"""The status of a lane that still has to be solved."""
DEFAULT_STEPS = -1
"""As `max_steps`, this leaves the budget to each solver."""


class Members(NamedTuple):
    y: Array
    weights: Array
    offset: Array | None
    loss: Loss
    l1_ratio: Array
    factors: Array


@pytree
class Batch:
    data: Rows
    members: Members
    lams: Array
    """Shape (members, λ), in the dtype that the solvers work in."""
    tol: Array
    """The relative suboptimality that `CONVERGED` promises."""
    goal: Array
    """The one to aim for, at most `tol`. With 0, solvers continue to rounding."""
    max_steps: Array
    standardize: Array
    solver: Any
    """A `NamedSolver`, or None to choose automatically."""
    seed: Array
    summary: Summary | None
    """The squared loss's Gram matrix, if the caller already has it."""
    intercept: bool = static()
    smooth: bool = static()
    """Whether the penalty is known to have no L1 part."""
    outputs: int | None = static()
    """The width of a vector score, or None for a scalar one."""

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one lane's coefficients, whose last column is the intercept."""
        return self.outputs or 1, self.data.shape[1] + 1

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def least_squares_targets(self) -> Array:
        """(members, rows): what X has to fit, once the offset is taken away."""
        y, offset = self.members.y, self.members.offset
        return y if offset is None else y - offset[..., 0]


class Fit(NamedTuple):
    """Arrays that lead with (members, λ). Solvers take one, and finish its `RUNNING` lanes."""

    coefficients: Array
    """In the data's own units. In a running lane: where to start, or NaN for no preference."""
    objective: Array
    status: Array
    steps: Array

    def astype(self, dtype: np.dtype) -> "Fit":
        return self._replace(
            coefficients=self.coefficients.astype(dtype), objective=self.objective.astype(dtype)
        )


def unsolved(batch: Batch, start: Array = np.nan) -> Fit:
    xp, lanes = jnp if is_traced(start) else np, batch.lams.shape
    return Fit(
        xp.broadcast_to(xp.asarray(start, batch.lams.dtype), lanes + batch.shape),
        np.full(lanes, np.nan, batch.lams.dtype),
        np.full(lanes, RUNNING, np.int32),
        np.zeros(lanes, np.int32),
    )


def flatten_lanes(fit: Fit) -> Fit:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), fit)


def unflatten_lanes(fit: Fit, batch: Batch) -> Fit:
    return jax.tree.map(lambda leaf: leaf.reshape(batch.lams.shape + leaf.shape[1:]), fit)


def pick(tree: Any, member: Array) -> Any:
    """One member's part of arrays that lead with the member axis."""
    return jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else leaf[member], tree)


def per_member(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply `function` to each member: once only, if all of them share the arguments."""
    count = max(len(leaf) for leaf in jax.tree.leaves(arguments))
    if count == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*pick(arguments, 0)))
    return jax.vmap(lambda member: function(*pick(arguments, member)))(jnp.arange(count))


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    """`where` over pytrees, with `condition` matching their leading axes."""

    def choose(a: Array, b: Array) -> Array:
        spare_axes = max(jnp.ndim(a), jnp.ndim(b)) - condition.ndim
        return (
            a if a is b else jnp.where(condition.reshape(condition.shape + (1,) * spare_axes), a, b)
        )

    return jax.tree.map(choose, chosen, otherwise)


def ranks_and_slots(chosen: Array) -> tuple[Array, Array]:
    """Each lane's place among the chosen ones, and the lane in each place.

    For a group's few lanes, this compiles to far less than `flatnonzero` does.
    """
    lanes = jnp.arange(len(chosen), dtype=jnp.int32)
    ranks = (chosen & (lanes < lanes[:, None])).sum(1, dtype=jnp.int32)
    return ranks, jnp.where(chosen & (ranks == lanes[:, None]), lanes, 0).max(1)
