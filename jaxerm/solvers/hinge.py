"""Run the interior-point method on one lane after another, each to its duality gap.

Along a path, the last answers show which rows lie near the margin. Only those are optimised, and
the gap over all rows then shows whether that was enough.
"""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxerm.data.rows import list_where, listed_rows
from jaxerm.pytree import Array
from jaxerm.solvers import interior_point
from jaxerm.solvers.batch import RUNNING, Batch, Fit, flatten_lanes, pick, select, unflatten_lanes
from jaxerm.solvers.gap import penalised_gap
from jaxerm.solvers.interior_point import Iterate, Program
from jaxerm.solvers.objective import Objective, prepare, to_coefficients
from jaxerm.status import Status

_MOST_STEPS = 200
_MOST_STEPS_ON_SOME_ROWS = 40


class _Attempt(NamedTuple):
    """One run of the method on one working set."""

    iterate: Iterate
    distances: Array
    """From the margin; the nearest rows make up the working set."""
    inside: Array
    held: Array
    """Which rows outside it are taken to be on the wrong side of the margin."""
    held_gradient: Array
    listed: tuple[Array, Array]
    number: Array
    steps: Array
    idle_checks: Array


class _State(NamedTuple):
    attempt: _Attempt
    needs_attempt: Array
    gap: Array
    """The current lane's smallest relative gap so far."""
    results: Fit
    """With points in place of coefficients."""


class _Fixed(NamedTuple):
    objective: Objective
    order: Array
    """Lane numbers, by member and then by rising λ: answers change least at the small end."""


@dataclasses.dataclass(frozen=True)
class Hinge:
    working_rows: tuple[int, ...]
    """The sizes of the working sets to try, before using every row."""
    judges_every_step: bool = False
    name: ClassVar[str] = "interior point"

    def begin(self, batch: Batch, start: Fit) -> tuple[_Fixed, _State]:
        objective, start = prepare(batch), flatten_lanes(start)
        (members, count), rows = batch.lams.shape, batch.data.shape[0]
        order = (
            (jnp.argsort(batch.lams, 1) + count * jnp.arange(members)[:, None])
            .ravel()
            .astype(jnp.int32)
        )
        valid = (objective.terms.valid[:, None] & (batch.lams >= 0)).ravel()
        status = jnp.where(
            (start.status == RUNNING) & ~valid, jnp.int32(Status.INVALID_INPUT), start.status
        )
        points = jnp.zeros((len(order), batch.size), batch.lams.dtype)
        zeros, zero = jnp.zeros(rows, points.dtype), jnp.int32(0)
        iterate = interior_point.first_iterate(points[0], zeros)
        listed = jnp.zeros(rows, jnp.int32), zero
        attempt = _Attempt(
            iterate, zeros, zeros > 0, zeros > 0, points[0], listed, zero - 1, zero, zero
        )
        results = Fit(points, jnp.ones_like(start.objective), status, start.steps)
        return _Fixed(objective, order), _State(
            attempt, jnp.bool_(True), zeros[0] + jnp.inf, results
        )

    def remaining(self, state: _State) -> Array:
        return (state.results.status == RUNNING).sum()

    def step(self, batch: Batch, fixed: _Fixed, state: _State) -> _State:
        position = (state.results.status[fixed.order] == RUNNING).argmax().astype(jnp.int32)
        lane = _Lane(batch, fixed, position, narrows=bool(self.working_rows))
        attempt = lax.cond(
            state.needs_attempt,
            partial(self._new_attempt, lane),
            lambda state: state.attempt,
            state,
        )
        program = lane.program(attempt)
        iterate = interior_point.advance(program, attempt.iterate)
        broke_down = ~jnp.isfinite(program.complementarity(iterate) + iterate.point.sum())
        iterate = select(broke_down, attempt.iterate, iterate)
        attempt = attempt._replace(iterate=iterate, steps=attempt.steps + 1)
        results = state.results._replace(steps=state.results.steps.at[lane.index].add(1))
        state = state._replace(attempt=attempt, needs_attempt=jnp.bool_(False), results=results)
        # Judging takes two more passes, so wait until it could decide something.
        error = program.complementarity(iterate) / results.objective[lane.index]
        worthwhile = (error < 10 * batch.tol) | (error < 1e-2) & (attempt.steps % 3 == 0)
        unusual = broke_down | (attempt.steps >= _MOST_STEPS_ON_SOME_ROWS) | (batch.max_steps >= 0)
        judge = partial(self._judge, batch, lane, broke_down)
        return lax.cond(
            worthwhile | unusual | self.judges_every_step, judge, lambda same: same, state
        )

    def end(self, batch: Batch, fixed: _Fixed, state: _State, start: Fit) -> Fit:
        results, start = state.results, flatten_lanes(start)
        members = jnp.arange(batch.lams.size) // batch.lams.shape[1]
        convert = jax.vmap(partial(to_coefficients, batch, fixed.objective))
        fit = results._replace(
            coefficients=convert(members, batch.lams.ravel(), results.coefficients)
        )
        fit = select(
            fit.status == Status.INVALID_INPUT,
            fit._replace(coefficients=jnp.nan, objective=jnp.nan),
            fit,
        )
        return unflatten_lanes(select(start.status == RUNNING, fit, start), batch)

    def _new_attempt(self, lane: "_Lane", state: _State) -> _Attempt:
        last, zero = state.attempt, jnp.int32(0)
        origin = jnp.zeros_like(last.iterate.point)
        everything = last._replace(
            iterate=interior_point.first_iterate(origin, lane.targets),
            inside=lane.weights > 0,
            held=jnp.zeros_like(last.held),
            held_gradient=origin,
            number=last.number + 1,
            steps=zero,
            idle_checks=zero,
        )
        if not self.working_rows:
            return everything
        guess, has_guess = lane.guess(state.results)
        number = jnp.where(has_guess, everything.number, len(self.working_rows))
        residuals = lane.residuals(guess)
        # After a miss, the rows that the last attempt pushed across the margin come first.
        crossed = last.distances < 0
        distances = jnp.where(
            lane.weights > 0, jnp.where(crossed & (number > 0), -1, abs(residuals)), jnp.inf
        )
        size = jnp.array([*self.working_rows, len(distances)])[number]
        sample = distances[:: max(len(distances) // 4096, 1)]
        threshold = jnp.sort(sample)[size * len(sample) // len(distances)]
        inside = (lane.weights > 0) & (
            (distances <= threshold) | (number == len(self.working_rows))
        )
        held = ~inside & (residuals > 0)
        narrow = everything._replace(
            iterate=select(
                number < len(self.working_rows),
                interior_point.first_iterate(guess, residuals),
                everything.iterate,
            ),
            distances=distances,
            inside=inside,
            held=held,
            held_gradient=-lane.everywhere.pull(held),
            listed=list_where(inside),
            number=number,
        )
        return narrow

    def _judge(self, batch: Batch, lane: "_Lane", broke_down: Array, state: _State) -> _State:
        """Keep the lane's best point, and decide whether it or its attempt is over."""
        attempt, results, index = state.attempt, state.results, lane.index
        check = lane.check(attempt)
        improved = check.gap < state.gap
        gap = jnp.minimum(check.gap, state.gap)
        near = check.complementarity < jnp.maximum(1e-8, 1e-3 * check.gap)
        idle_checks = jnp.where(check.gap < 0.5 * state.gap, 0, attempt.idle_checks + near)
        steps = results.steps[index]
        is_narrow = attempt.number < len(self.working_rows)
        exhausted = (
            broke_down
            | (idle_checks > 4)
            | (attempt.steps >= jnp.where(is_narrow, _MOST_STEPS_ON_SOME_ROWS, _MOST_STEPS))
        )
        missed = is_narrow & (
            exhausted | (check.complementarity < 1e-2 * check.outside) & (check.outside > batch.tol)
        )
        spent = (batch.max_steps >= 0) & (steps >= batch.max_steps)
        reached = 2 * gap <= jnp.maximum(batch.goal, 8 * jnp.finfo(gap.dtype).eps)
        certified = reached | (gap <= batch.tol)
        over = reached | spent | exhausted & (certified | ~is_narrow)
        status = jnp.where(
            certified, Status.CONVERGED, jnp.where(spent, Status.MAX_STEPS, Status.STALLED)
        )
        kept = results.coefficients[index], results.objective[index]
        point, value = select(improved, (check.point, check.value), kept)
        row = Fit(point, value, jnp.where(over, status, RUNNING).astype(jnp.int32), steps)
        attempt = attempt._replace(
            idle_checks=idle_checks,
            number=jnp.where(over, -1, attempt.number),
            distances=jnp.where(missed & check.crossed, -1, attempt.distances),
        )
        results = jax.tree.map(lambda table, new: table.at[index].set(new), results, row)
        return _State(attempt, over | missed, jnp.where(over, jnp.inf, gap), results)


class _Check(NamedTuple):
    """A candidate answer. The errors are relative to its objective."""

    point: Array
    value: Array
    gap: Array
    complementarity: Array
    outside: Array
    """The part of the gap due to rows outside the working set."""
    crossed: Array


class _Lane:
    """One lane's problem, on all its rows."""

    def __init__(self, batch: Batch, fixed: _Fixed, position: Array, narrows: bool) -> None:
        count, terms = batch.lams.shape[1], fixed.objective.terms
        self.lams, self.narrows = batch.lams.ravel(), narrows
        self.index = fixed.order[position]
        self.previous = fixed.order[position - jnp.arange(1, 3)]
        self.has_previous = position % count >= jnp.arange(1, 3)
        y, offset, self.weights, unit, self.loss_at_zero = pick(
            (
                batch.members.y,
                batch.members.offset,
                terms.weights,
                terms.strengths,
                terms.loss_at_zero,
            ),
            self.index // count,
        )
        signs = jnp.where(y > 0, 1, -1).astype(self.weights.dtype)
        self.targets = jnp.ones_like(signs) if offset is None else 1 - signs * offset[:, 0]
        self.strengths = unit.times(self.lams[self.index])
        none = jnp.zeros_like(self.strengths.l1)
        self.everywhere = Program(
            batch.data, fixed.objective.frame, signs, self.weights, None, none, self.strengths
        )

    def program(self, attempt: _Attempt) -> Program:
        return self.everywhere._replace(
            weights=jnp.where(attempt.inside, self.weights, 0),
            subset=listed_rows(*attempt.listed) if self.narrows else None,
            held_gradient=attempt.held_gradient,
        )

    def residuals(self, point: Array) -> Array:
        return jnp.where(self.weights > 0, self.targets - self.everywhere.margins(point), 0)

    def guess(self, results: Fit) -> tuple[Array, Array]:
        """Extrapolate from the last two answers, if there are any."""
        known = self.has_previous & (results.status[self.previous] == Status.CONVERGED)
        last, before = results.coefficients[self.previous]
        here, *there = jnp.log(self.lams[jnp.append(self.index, self.previous)])
        ratio = (here - there[0]) / (there[0] - there[1])
        guess = last + jnp.where(known[1] & (ratio < 3), ratio, 0) * (last - before)
        return jnp.where(self.strengths.pinned, 0, guess), known[0]

    def check(self, attempt: _Attempt) -> _Check:
        program, iterate, strengths, rows = (
            self.program(attempt),
            attempt.iterate,
            self.strengths,
            len(self.weights),
        )
        eps = jnp.finfo(iterate.point.dtype).eps
        complementarity = program.complementarity(iterate)
        # A coefficient whose α is well inside its interval belongs at exactly zero.
        at_kink = abs(iterate.point) < jnp.minimum(iterate.share, iterate.rest)[rows:] * jnp.sqrt(
            complementarity
        )
        point = jnp.where((strengths.l1 > 0) & at_kink, 0, iterate.point)
        shares = jnp.where(attempt.inside, iterate.share[:rows], attempt.held)
        rests = jnp.where(attempt.inside, iterate.rest[:rows], ~attempt.held)

        residuals, gradient = self.residuals(point), program.loss_gradient(iterate)
        loss = self.weights @ jnp.maximum(residuals, 0)
        slack = self.weights * jnp.where(residuals > 0, rests * residuals, -shares * residuals)
        value = loss + strengths.value(point)
        # The method closes the dual constraints as it goes; allow for what is still open.
        excess = jnp.where(
            (strengths.l2 == 0) & ~strengths.pinned,
            gradient - jnp.clip(gradient, -strengths.l1, strengths.l1),
            0,
        )
        gap = slack.sum() + penalised_gap(strengths, point, loss - slack.sum(), gradient - excess)
        gap = jnp.minimum(abs(gap) + 4 * abs(excess) @ (abs(point) + 1), value)
        magnitude = jnp.maximum(value, eps * self.loss_at_zero) + jnp.finfo(value.dtype).tiny
        outside = jnp.where(attempt.inside, 0, slack)
        return _Check(
            point,
            value,
            gap / magnitude,
            complementarity / magnitude,
            outside.sum() / magnitude,
            outside > 0,
        )
