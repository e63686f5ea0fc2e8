"""Run the interior-point method on one lane after another, each to its duality gap.

The last answers along a path, or else a few steps on every row, show which rows lie near the
margin. A lane is attempted on those, then on more of them, and only then on every row.
"""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxerm.pytree import Array
from jaxerm.solvers import interior_point
from jaxerm.solvers.batch import RUNNING, Batch, Fit, flatten_lanes, select
from jaxerm.solvers.interior_point import Iterate
from jaxerm.solvers.objective import Objective, prepare
from jaxerm.solvers.points import mark_invalid, to_fit
from jaxerm.solvers.working_set import HingeProblem, WorkingSet
from jaxerm.status import Status

_MOST_STEPS = 200
_MOST_STEPS_ON_SOME_ROWS = 40
_NO_ATTEMPT = -2
_SCOUTING = -1
_SCOUTED = 0.03
"""The complementarity at which a rough answer shows which rows are near the margin."""


class _Fixed(NamedTuple):
    objective: Objective
    order: Array
    """Lane numbers, by member and then by rising λ: answers change least at the small end."""


class _State(NamedTuple):
    working: WorkingSet
    iterate: Iterate
    attempt: Array
    """An index into `working_rows`, or its length for an attempt on every row."""
    steps: Array
    """Those of this attempt. With 0, it has yet to be set up."""
    idle_checks: Array
    crossed: Array
    """The rows that spoiled the last attempt."""
    gap: Array
    """The current lane's smallest relative gap so far."""
    results: Fit
    """With points in place of coefficients."""


@dataclasses.dataclass(frozen=True)
class Hinge:
    working_rows: tuple[int, ...]
    """The sizes of the working sets to try."""
    judges_every_step: bool = False
    name: ClassVar[str] = "interior point"

    def begin(self, batch: Batch, start: Fit) -> tuple[_Fixed, _State]:
        (members, count), zero = batch.lams.shape, jnp.int32(0)
        order = jnp.argsort(batch.lams, 1) + count * jnp.arange(members)[:, None]
        fixed = _Fixed(prepare(batch), order.ravel())
        start = mark_invalid(batch, fixed.objective, flatten_lanes(start))
        points = jnp.zeros((batch.lams.size, batch.size), batch.lams.dtype)
        results = start._replace(coefficients=points, objective=jnp.ones_like(start.objective))
        working, iterate = self._problem(batch, fixed, zero).on_all_rows()
        gap = jnp.asarray(jnp.inf, points.dtype)
        return fixed, _State(
            working, iterate, zero + _NO_ATTEMPT, zero, zero, working.held, gap, results
        )

    def remaining(self, state: _State) -> Array:
        return (state.results.status == RUNNING).sum()

    def step(self, batch: Batch, fixed: _Fixed, state: _State) -> _State:
        position = (state.results.status[fixed.order] == RUNNING).argmax()
        index = fixed.order[position]
        problem = self._problem(batch, fixed, index)
        set_up = partial(
            self._next_attempt, problem, *_guess(batch, fixed, state.results, position)
        )
        state = lax.cond(state.steps == 0, set_up, lambda same: same, state)

        program = problem.program(state.working)
        iterate = interior_point.advance(program, state.iterate)
        error = program.complementarity(iterate) / state.results.objective[index]
        broke_down = ~jnp.isfinite(program.complementarity(iterate) + iterate.point.sum())
        state = state._replace(
            iterate=select(broke_down, state.iterate, iterate),
            steps=state.steps + 1,
            results=state.results._replace(steps=state.results.steps.at[index].add(1)),
        )
        # Judging takes two more passes, so wait until it could decide something.
        worthwhile = (error < 10 * batch.tol) | (error < 1e-2) & (state.steps % 3 == 0) & (
            state.attempt >= 0
        )
        scouted = (state.attempt == _SCOUTING) & (error < _SCOUTED)
        unusual = (
            scouted
            | broke_down
            | (state.steps >= _MOST_STEPS_ON_SOME_ROWS)
            | (batch.max_steps >= 0)
        )
        judge = partial(self._judge, batch, problem, index, broke_down, scouted)
        return lax.cond(
            worthwhile | unusual | self.judges_every_step, judge, lambda same: same, state
        )

    def end(self, batch: Batch, fixed: _Fixed, state: _State, start: Fit) -> Fit:
        return to_fit(batch, fixed.objective, state.results, start)

    def _problem(self, batch: Batch, fixed: _Fixed, index: Array) -> HingeProblem:
        member, lam = index // batch.lams.shape[1], batch.lams.ravel()[index]
        return HingeProblem(batch, fixed.objective, member, lam, narrows=bool(self.working_rows))

    def _is_narrow(self, attempt: Array) -> Array:
        return (attempt >= 0) & (attempt < len(self.working_rows))

    def _next_attempt(
        self, problem: HingeProblem, guess: Array, has_guess: Array, state: _State
    ) -> _State:
        last = len(self.working_rows)
        first = jnp.where(has_guess | (last == 0), 0, _SCOUTING)
        attempt = jnp.where(state.attempt == _NO_ATTEMPT, first, state.attempt + 1)
        working, iterate = problem.on_all_rows()
        if self.working_rows:
            narrow = problem.near(guess, jnp.array(self.working_rows)[attempt], state.crossed)
            working, iterate = select(self._is_narrow(attempt), narrow, (working, iterate))
        return state._replace(
            working=working, iterate=iterate, attempt=attempt, idle_checks=jnp.int32(0)
        )

    def _judge(
        self,
        batch: Batch,
        problem: HingeProblem,
        index: Array,
        broke_down: Array,
        scouted: Array,
        state: _State,
    ) -> _State:
        """Keep the lane's best point, and decide whether it or its attempt is over."""
        check, results = problem.check(state.working, state.iterate), state.results
        gap, is_narrow = jnp.fmin(check.gap, state.gap), self._is_narrow(state.attempt)
        should_be_close = check.complementarity < jnp.maximum(1e-8, 1e-3 * check.gap)
        idle_checks = jnp.where(check.gap < 0.5 * state.gap, 0, state.idle_checks + should_be_close)
        budget = jnp.where(is_narrow, _MOST_STEPS_ON_SOME_ROWS, _MOST_STEPS)
        exhausted = broke_down | (idle_checks > 4) | (state.steps >= budget)
        too_narrow = (check.complementarity < 1e-2 * check.outside) & (check.outside > batch.tol)
        missed = scouted | is_narrow & (exhausted | too_narrow)

        spent = (batch.max_steps >= 0) & (results.steps[index] >= batch.max_steps)
        reached = 2 * gap <= jnp.maximum(batch.goal, 8 * jnp.finfo(gap.dtype).eps)
        certified = reached | (gap <= batch.tol)
        over = reached | spent | exhausted & (certified | ~is_narrow)
        status = jnp.where(spent, Status.MAX_STEPS, Status.STALLED)
        status = jnp.where(over, jnp.where(certified, Status.CONVERGED, status), RUNNING)

        kept = results.coefficients[index], results.objective[index]
        point, value = select(check.gap <= state.gap, (check.point, check.value), kept)
        row = Fit(point, value, status.astype(jnp.int32), results.steps[index])
        return state._replace(
            attempt=jnp.where(over, _NO_ATTEMPT, state.attempt),
            steps=jnp.where(over | missed, 0, state.steps),
            idle_checks=idle_checks,
            crossed=check.crossed & ~over,
            gap=jnp.where(over, jnp.inf, gap),
            results=jax.tree.map(lambda table, new: table.at[index].set(new), results, row),
        )


def _guess(batch: Batch, fixed: _Fixed, results: Fit, position: Array) -> tuple[Array, Array]:
    """An extrapolation of this member's last answers, else the lane's best point; and which."""
    back = jnp.arange(3)
    lanes = fixed.order[position - back]
    known = (position % batch.lams.shape[1] >= back) & (results.status[lanes] == Status.CONVERGED)
    here, there, earlier = jnp.log(batch.lams.ravel()[lanes])
    own, last, before = results.coefficients[lanes]
    ratio = (here - there) / (there - earlier)
    guess = last + jnp.where(known[2] & (ratio < 3), ratio, 0) * (last - before)
    return jnp.where(known[1], guess, own), known[1]
