"""What `GradientDescent` and `Optax` share: lanes that update in step, with no rescaling."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxerm.pytree import Array
from jaxerm.solvers.as_written import LaneObjective, on_rows, prepare_as_written
from jaxerm.solvers.batch import RUNNING, Batch, Fit, per_member, select
from jaxerm.solvers.objective import Objective
from jaxerm.status import Status


class Iterate(NamedTuple):
    """Where one lane stands."""

    point: Array
    memory: Any
    """The update rule's own state."""
    steps: Array
    status: Array


class _State(NamedTuple):
    lanes: Iterate
    updates: Array
    order: Array | None
    """This epoch's rows, one minibatch to a line."""


@dataclasses.dataclass(frozen=True)
class Descent:
    """A `Solver` for an update rule, which a subclass gives for one lane."""

    name: str
    batch_size: int | None = None
    """Fewer than the rows; or None for all of them."""
    updates_per_epoch: int = 1
    endless: bool = False
    """For a trajectory: each `step` is one update, nothing stops it, and `end` is the iterate."""

    def start(self, objective: LaneObjective, point: Array) -> tuple[Any, Array]:
        """The first memory, and whether the solver's own settings are valid."""
        raise NotImplementedError

    def update(self, objective: LaneObjective, lane: Iterate) -> tuple[Array, Any]:
        """The next point and memory. With minibatches, `objective` covers only one."""
        raise NotImplementedError

    def verdict(self, objective: LaneObjective, lane: Iterate) -> Array:
        """The status that the lane has reached: `RUNNING` to go on."""
        raise NotImplementedError

    def result(self, objective: LaneObjective, lane: Iterate) -> tuple[Array, Array, Array]:
        """The point to return, its objective, and the final status."""
        raise NotImplementedError

    def passes(self, batch: Batch, updates: Array) -> Array:
        """How many times over that many updates have read the data."""
        epochs, rest = jnp.divmod(updates, self.updates_per_epoch)
        share = (self.batch_size or 0) / batch.data.shape[0]
        return epochs + rest.astype(batch.lams.dtype) * share

    def begin(self, batch: Batch, start: Fit) -> tuple[Objective, _State]:
        def first(objective: LaneObjective, start: Fit) -> Iterate:
            point = start.coefficients.ravel()
            point = objective.hold_pinned(jnp.where(jnp.isfinite(point).all(), point, 0))
            memory, valid = self.start(objective, point)
            lane = self._judged(objective, Iterate(point, memory, jnp.int32(0), jnp.int32(RUNNING)))
            status = jnp.where(objective.valid & valid, lane.status, Status.INVALID_INPUT)
            status = jnp.where(start.status == RUNNING, status, start.status)
            return lane._replace(status=status.astype(jnp.int32))

        fixed, order = prepare_as_written(batch), None
        if self.batch_size:
            order = jnp.zeros((self.updates_per_epoch, self.batch_size), jnp.int32)
        return fixed, _State(each_lane(first, batch, fixed, start), jnp.int32(0), order)

    def remaining(self, state: _State) -> Array:
        return (state.lanes.status == RUNNING).sum()

    def step(self, batch: Batch, fixed: Objective, state: _State) -> _State:
        lanes, updates, order = state
        if order is None:
            return _State(each_lane(self._advance, batch, fixed, lanes), updates + 1, None)
        rows, (length, size) = batch.data.shape[0], order.shape
        epoch, position = jnp.divmod(updates, length)

        def shuffle() -> Array:
            key = jax.random.fold_in(jax.random.key(batch.seed), epoch)
            shuffled = jax.random.permutation(key, jnp.arange(rows, dtype=jnp.int32))
            return jnp.pad(shuffled, (0, length * size - rows)).reshape(length, size)

        def visit(order: Array, position: Array, lanes: Iterate) -> Iterate:
            live = position * size + jnp.arange(size) < rows
            return each_lane(self._advance, *on_rows(batch, fixed, order[position], live), lanes)

        if self.endless:
            order = lax.cond(position == 0, shuffle, lambda: state.order)
            return _State(visit(order, position, lanes), updates + 1, order)
        # A whole epoch at once, because under `vmap` that `cond` would shuffle at every update.
        lanes = lax.fori_loop(0, length, functools.partial(visit, shuffle()), lanes)
        return _State(lanes, updates + length, order)

    def end(self, batch: Batch, fixed: Objective, state: _State, start: Fit) -> Fit:
        def last(objective: LaneObjective, lane: Iterate, start: Fit) -> Fit:
            point, value, status = self.result(objective, lane)
            if self.endless:
                point, status = lane.point, lane.status
            failed = (status == Status.INVALID_INPUT) | (status == Status.DIVERGED)
            point, value = select(failed, (jnp.nan, jnp.nan), (point, value))
            fit = Fit(point.reshape(batch.shape), value, status, start.steps + lane.steps)
            return select(start.status == RUNNING, fit, start)

        return each_lane(last, batch, fixed, state.lanes, start)

    def _advance(self, objective: LaneObjective, lane: Iterate) -> Iterate:
        point, memory = self.update(objective, lane)
        moved = self._judged(objective, Iterate(point, memory, lane.steps + 1, lane.status))
        # A user's schedule or optimiser may compute in a wider dtype than the data's.
        moved = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), moved, lane)
        return moved if self.endless else select(lane.status == RUNNING, moved, lane)

    def _judged(self, objective: LaneObjective, lane: Iterate) -> Iterate:
        return lane if self.endless else lane._replace(status=self.verdict(objective, lane))


def each_lane(work: Callable[..., Any], batch: Batch, objective: Objective, *lanes: Any) -> Any:
    """Apply `work(lane's objective, *lane's parts)` to arrays that lead with (members, λ)."""

    def one_member(member: Array, *path: Any) -> Any:
        def one_lane(lam: Array, *parts: Any) -> Any:
            return work(LaneObjective(batch, objective, member, lam), *parts)

        return per_member(one_lane, *path)

    return per_member(one_member, jnp.arange(len(batch.lams)), batch.lams, *lanes)


def first_that_holds(*cases: tuple[Array, Status], otherwise: Array = RUNNING) -> Array:
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, outcome in reversed(cases):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status


def hides_tracer(value: Any, depth: int = 12) -> bool:
    """Whether a traced value lies inside a function's closure, where `vmap` cannot reach it."""
    if isinstance(value, jax.core.Tracer):
        return True
    parts: list[Any] = []
    if isinstance(value, tuple | list):
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    for cell in getattr(value, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # a cell that was never assigned
            parts.append(cell.cell_contents)
    return depth > 0 and any(hides_tracer(part, depth - 1) for part in parts)
