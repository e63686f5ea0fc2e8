"""Run a descent method on many lanes, in groups that share each pass over X."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm.data import device
from jaxerm.pytree import Array
from jaxerm.solvers import starts
from jaxerm.solvers.batch import (
    RUNNING,
    Batch,
    Fit,
    flatten_lanes,
    pick,
    ranks_and_slots,
    select,
)
from jaxerm.solvers.line_search import Lane, enforce_budgets, judge
from jaxerm.solvers.method import Inheritance, Method, Setting
from jaxerm.solvers.objective import MemberLoss, Objective, prepare
from jaxerm.solvers.points import mark_invalid, to_fit, to_point
from jaxerm.solvers.schedule import coarse_to_fine


class _Fixed(NamedTuple):
    objective: Objective
    shared: Any
    order: Array
    """Lane numbers, by member and then by falling λ."""
    wanted: Array
    warm: Array


class _State(NamedTuple):
    group: Array
    lanes: Lane
    memories: Any
    kept: Any
    """The memories of the first lanes solved on the current path."""
    results: Fit
    """For every lane, with points in place of coefficients."""
    gradients: Array


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The solver that drives a `Method`."""

    method: Method
    widths: tuple[int, ...]
    """The numbers of lanes that a pass is compiled for, rising. The last is the group's size."""
    anchors: int
    """How many lanes of a path start cold. With 0, all do."""
    max_steps: int
    together: bool
    """Whether to work on all lanes at once, rather than only on those that need it."""
    refreshes_per_step: int

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def width(self) -> int:
        return self.widths[-1]

    def begin(self, batch: Batch, start: Fit) -> tuple[_Fixed, _State]:
        objective = prepare(batch)
        start, count = flatten_lanes(start), batch.lams.shape[1]
        members = jnp.arange(batch.lams.size, dtype=jnp.int32) // count
        order = members * count
        if count > 1:
            order += jnp.argsort(-batch.lams, axis=1).ravel().astype(jnp.int32)
        wanted = start.status == RUNNING
        points = jax.vmap(partial(to_point, objective))(members, start.coefficients)
        results = mark_invalid(batch, objective, start._replace(coefficients=points))
        warm = jnp.isfinite(start.coefficients).all((1, 2))
        fixed = _Fixed(objective, self.method.share(batch, objective), order, wanted, warm)

        notes, memory = self.method.blank(Setting(batch, objective, fixed.shared))
        lane = starts.idle_lane(objective, notes, batch.lams.size)
        state = _State(
            jnp.int32(0),
            _repeat(lane, self.width),
            _repeat(memory, self.width),
            _repeat(memory, self._kept),
            results,
            jnp.zeros_like(points),
        )
        return fixed, self._load(batch, fixed, state) if self._one_group(batch) else state

    def remaining(self, state: _State) -> Array:
        return (state.results.status == RUNNING).sum()

    def step(self, batch: Batch, fixed: _Fixed, state: _State) -> _State:
        """Give directions to the lanes that lack one; once none does, pass over the data."""
        method, setting = self.method, Setting(batch, fixed.objective, fixed.shared)
        if not self._one_group(batch):
            state = lax.while_loop(
                lambda state: ~state.lanes.running.any(), partial(self._load, batch, fixed), state
            )
        lanes, memories = self._for_each(
            lambda lanes: lanes.running & lanes.needs_curvature,
            partial(method.refresh, setting),
            (state.lanes, state.memories),
            most=self.refreshes_per_step,
            then=partial(method.lend, setting),
        )
        lanes, memories = self._for_each(
            lambda lanes: lanes.running & lanes.needs_direction & ~lanes.needs_curvature,
            partial(method.direct, setting),
            (lanes, memories),
            most=self.width,
        )
        max_steps = jnp.where(batch.max_steps >= 0, batch.max_steps, self.max_steps)
        lanes = enforce_budgets(lanes, max_steps, method.max_idle_steps)

        ready = lanes.running.any() & ~lanes.waiting.any()
        lanes = lax.cond(ready, partial(self._try_steps, setting), lambda same: same, lanes)
        results, gradients = jax.tree.map(
            lambda table, rows: table.at[lanes.index].set(rows, mode="drop"),
            (state.results, state.gradients),
            (Fit(lanes.point, lanes.value, lanes.status, lanes.steps), lanes.gradient),
        )
        return state._replace(lanes=lanes, memories=memories, results=results, gradients=gradients)

    def end(self, batch: Batch, fixed: _Fixed, state: _State, start: Fit) -> Fit:
        # The first evaluation only looks at the start, so it is not a step.
        steps = start.steps.ravel() + jnp.maximum(state.results.steps - 1, 0)
        return to_fit(batch, fixed.objective, state.results._replace(steps=steps), start)

    def _try_steps(self, setting: Setting, lanes: Lane) -> Lane:
        """One pass over the data, as narrow as the running lanes allow."""
        trials = _map(self.method.trial, lanes)

        def evaluate(member: Array, point: Array) -> tuple[Array, Array]:
            return MemberLoss(setting.batch, setting.objective, member).value_and_gradient(point)

        def evaluate_running(width: int) -> tuple[Array, Array]:
            if width * setting.batch.shape[0] == 1 and device.prefers_matrices(
                math.prod(setting.batch.data.shape)
            ):
                pair = _map(evaluate, lanes.member.repeat(2), trials.repeat(2, 0))
                return jax.tree.map(itemgetter(slice(1)), pair)
            if width == self.width:
                return _map(evaluate, lanes.member, trials)
            found = _map(evaluate, lanes.member[slots[:width]], trials[slots[:width]])
            return jax.tree.map(lambda leaf: leaf[ranks], found)

        ranks, slots = ranks_and_slots(lanes.running)
        needed = (lanes.running.sum() > np.array(self.widths)).sum()
        evaluations = lax.switch(
            needed, [partial(evaluate_running, width) for width in self.widths]
        )
        judged = _map(
            lambda *lane: self.method.review(setting, judge(*lane)), lanes, trials, *evaluations
        )
        return select(lanes.running, judged, lanes)

    def _one_group(self, batch: Batch) -> bool:
        return batch.lams.size <= self.width and not self.anchors

    @property
    def _kept(self) -> int:
        return 2 * self.anchors * self.method.inherits

    def _load(self, batch: Batch, fixed: _Fixed, state: _State) -> _State:
        """Start the next group of lanes."""
        setting, lams = Setting(batch, fixed.objective, fixed.shared), batch.lams.ravel()
        record = starts.Record(state.results, state.gradients, fixed.wanted, fixed.warm)
        span = batch.lams.shape[1] if self.anchors else self.width
        schedule = jax.tree.map(jnp.asarray, coarse_to_fine(span, self.anchors or span, self.width))
        spans_done, turn = jnp.divmod(state.group, len(schedule.positions))

        def lane_at(positions: Array) -> Array:
            found = fixed.order.at[spans_done * span + positions].get(
                mode="fill", fill_value=len(lams)
            )
            return jnp.where(positions >= 0, found, len(lams))

        kept = state.kept
        if self._kept:
            # Slots beyond the table are dropped, so only the first two groups are kept.
            slots = jnp.arange(self.anchors) + jnp.where(turn > 0, turn - 1, 2) * self.anchors
            kept = jax.tree.map(
                lambda table, last: table.at[slots].set(last[: self.anchors], mode="drop"),
                kept,
                state.memories,
            )

        def start(position: Array, parents: Array, donors: Array) -> tuple[Lane, Any]:
            notes, memory = self.method.blank(setting)
            lane = starts.new_lane(setting, record, lane_at(position), notes)
            if self.anchors:
                lane = starts.interpolate(lams, record, lane, lane_at(parents))
            if self._kept:
                positions = schedule.positions[:2, : self.anchors].ravel()[donors]
                memories = [jax.tree.map(itemgetter(donor), kept) for donor in donors]
                donors = lane_at(jnp.where(donors >= 0, positions, -1))
                inherited = starts.inherit(lams, record, lane, donors, memories)
            else:
                inherited = Inheritance(
                    [memory] * 2, np.zeros(2, lams.dtype), False, record.warm[lane.index]
                )
            return self.method.start(setting, lane, inherited)

        lanes, memories = _map(start, *(table[turn] for table in schedule))
        return state._replace(group=state.group + 1, lanes=lanes, memories=memories, kept=kept)

    def _for_each(
        self,
        chosen: Callable[[Lane], Array],
        work: Callable[[Lane, Any], tuple[Lane, Any]],
        group: tuple[Lane, Any],
        most: int,
        then: Callable[[Lane, Any, Array], tuple[Lane, Any]] | None = None,
    ) -> tuple[Lane, Any]:
        """Apply `work` to at most `most` of the chosen lanes and their memories."""
        if self.together or self.width == 1:

            def everyone(group: tuple[Lane, Any]) -> tuple[Lane, Any]:
                new = _map(work, *group)
                return new if self.width == 1 else select(chosen(group[0]), new, group)

            return lax.cond(chosen(group[0]).any(), everyone, lambda same: same, group)

        def one(carry: tuple[Any, Array]) -> tuple[Any, Array]:
            group, done = carry
            slot = chosen(group[0]).argmax()
            old = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, slot, 0, False), group)
            group = jax.tree.map(
                lambda leaf, old, new: (
                    leaf if new is old else lax.dynamic_update_index_in_dim(leaf, new, slot, 0)
                ),
                *(group, old, work(*old)),
            )
            return then(group[0], group[1], slot) if then else group, done + 1

        return lax.while_loop(
            lambda carry: chosen(carry[0][0]).any() & (carry[1] < most), one, (group, jnp.int32(0))
        )[0]


def _repeat(tree: Any, times: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (times, *jnp.shape(leaf))), tree)


def _map(function: Callable[..., Any], *groups: Any) -> Any:
    """`vmap`, except that a single lane compiles to plain, unbatched code."""
    if len(jax.tree.leaves(groups)[0]) > 1:
        return jax.vmap(function)(*groups)
    return jax.tree.map(lambda leaf: leaf[None], function(*pick(groups, 0)))
