"""`trajectory`: a solver's iterates, recorded as it runs."""

import dataclasses
import numbers
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxerm.data.convert import as_numbers
from jaxerm.fitting import checks
from jaxerm.fitting.job import Job, open_job
from jaxerm.fitting.layout import Layout
from jaxerm.fitting.placement import Origin
from jaxerm.fitting.solve import checked_lams, on_callers_side, start_from
from jaxerm.problem import Problem
from jaxerm.pytree import Array, pytree, static
from jaxerm.solvers.as_written import LaneObjective, prepare_as_written
from jaxerm.solvers.batch import RUNNING, Batch, Fit, Members, per_member, select, unsolved
from jaxerm.solvers.choose import choose, reopen
from jaxerm.solvers.descent import Descent, each_lane
from jaxerm.solvers.loop import CHUNK_SECONDS, Solver
from jaxerm.solvers.named import NamedSolver
from jaxerm.solvers.objective import Objective

_CHUNK_VALUES = 1_000_000
"""The most coefficients that a plain call records before it returns to Python."""


@pytree
class Trajectory:
    """A solver's iterates. Every array leads with one entry for each recorded update."""

    step: Array
    """The number of the update, from 0."""
    coef: Any
    """The coefficients; or, with `record`, whatever it returned."""
    intercept: Array
    objective: Array
    gradient_norm: Array
    """‖∇F‖ on all the rows; with an L1 part, the length of the shortest subgradient."""
    passes: Array
    """The work so far, in gradients of the whole data set."""


def trajectory(
    problem: Problem,
    lam: Any = 0.0,
    *,
    solver: NamedSolver | None,
    steps: int,
    every: int = 1,
    record: Callable[[dict[str, Array]], Any] | None = None,
    init: Any = None,
    seed: int = 0,
) -> Trajectory:
    """Record a solver at updates 0, `every`, 2·`every` and so on, and at update `steps`.

    `GradientDescent` and `Optax` take exactly `steps` updates, even if they diverge. Any other
    solver repeats its last iterate once it has stopped.

    Args:
        record: a JAX function of `{"coef": ..., "intercept": ...}`. Its results take the place of
            the coefficients, in `.coef`.
        problem, lam, solver, init, seed: as for `solve`.

    >>> import jaxerm as erm
    >>> problem = erm.Problem([[1]], [8], erm.losses.squared, intercept=False)
    >>> erm.trajectory(problem, solver=erm.solvers.GradientDescent(0.5), steps=3).coef.ravel()
    array([0., 4., 6., 7.])
    """
    marks, lam = _updates_to_record(steps, every), as_numbers(lam, "lam")
    if record is not None and not callable(record):
        raise TypeError(f"record is {record!r}. Pass a function of the parameters, or None.")
    if record is not None and not isinstance(record, Partial):
        record = Partial(record)
    with open_job(problem, lam, init, record, solver=solver, seed=seed) as job:
        if lam.shape not in ((), (job.layout.targets,)):
            raise ValueError(
                f"lam has shape {lam.shape}, but trajectory takes one λ (or one for each target). "
                "Use jax.vmap for several."
            )
        batch = job.with_lams(checked_lams(job, lam[None]))
        kept = len(marks) * batch.lams.size * (batch.size if record is None else 1)
        if kept > checks.MOST_RESULTS:
            raise ValueError(
                f"This trajectory would hold {kept:,} numbers. Raise `every`, or pass `record`."
            )
        stages = tuple(
            dataclasses.replace(stage, endless=True) if isinstance(stage, Descent) else stage
            for stage in choose(_alone(batch, _first(batch.members), batch.lams[0]))
        )
        course = _Course(batch, job.origin, record, stages, job.layout, job.result_dtype)
        start = unsolved(batch, start_from(job, init))
        if job.plain:
            result = _follow_in_chunks(job, jax.device_put(course), start, marks)
        else:
            result = _follow(course, *_begin(course, start), 0, marks, len(marks))[1]
    return on_callers_side(job, result)


def _updates_to_record(steps: int, every: int) -> np.ndarray:
    for name, value, least in (("steps", steps, 0), ("every", every, 1)):
        if not (isinstance(value, numbers.Integral) and least <= value < 2**31 - 1):
            raise ValueError(
                f"{name} is {value!r}. Pass an integer of at least {least}. It sets the result's "
                "shape, so under jit it must be static."
            )
    return np.append(np.arange(0, steps, every), steps).astype(np.int32)


@pytree
class _Course:
    """What stays the same all along a trajectory."""

    batch: Batch
    origin: Origin | None
    record: Any
    stages: tuple[Solver, ...] = static()
    layout: Layout = static()
    dtype: np.dtype = static()


class _Run(NamedTuple):
    """One stage's progress on one member."""

    begun: Array
    start: Fit
    fixed: Any
    state: Any


def _first(members: Members) -> Members:
    return jax.tree.map(lambda leaf: leaf[0], members)


def _alone(batch: Batch, member: Members, lams: Array) -> Batch:
    """One member as a batch. Together, a solver might finish one before it starts the next."""
    members, lams = jax.tree.map(lambda leaf: leaf[None], (member, lams))
    return dataclasses.replace(batch, members=members, lams=lams)


def _begin_run(stage: Solver, batch: Batch, start: Fit) -> _Run:
    return _Run(jnp.bool_(True), start, *stage.begin(batch, start))


@jax.jit
def _begin(course: _Course, start: Fit) -> tuple[Objective, list[_Run]]:
    def begin(member: Members, lams: Array, start: Fit) -> list[_Run]:
        batch, start = _alone(course.batch, member, lams), jax.tree.map(lambda a: a[None], start)
        first, *others = (partial(_begin_run, stage, batch, start) for stage in course.stages)
        waiting = jax.tree.map(jnp.zeros_like, [jax.eval_shape(other) for other in others])
        return [first(), *waiting]

    batch = course.batch
    return prepare_as_written(batch), per_member(begin, batch.members, batch.lams, start)


@jax.jit
def _follow(
    course: _Course, objective: Objective, runs: list[_Run], done: Array, marks: Array, count: Array
) -> tuple[list[_Run], Trajectory]:
    """Go on from update `done`, and record the first `count` of `marks`."""
    batch = course.batch

    @jax.jit  # traced once, for both the record's shape and the loop
    def visit(runs: list[_Run], done: Array, mark: Array) -> tuple[list[_Run], Trajectory]:
        def advance(member: Members, lams: Array, runs: list[_Run]) -> tuple[list[_Run], Fit]:
            return _advance(course.stages, _alone(batch, member, lams), runs, done, mark)

        runs, fit = per_member(advance, batch.members, batch.lams, runs)
        return runs, _observe(course, objective, jax.tree.map(lambda a: a[:, 0], fit), mark)

    def keep(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        runs, done, table = carry
        runs, seen = visit(runs, done, marks[index])
        return runs, marks[index], jax.tree.map(lambda a, row: a.at[index].set(row), table, seen)

    done = jnp.asarray(done, jnp.int32)
    row = visit.eval_shape(runs, done, marks[0])[1]
    table = jax.tree.map(lambda leaf: jnp.zeros((len(marks), *leaf.shape), leaf.dtype), row)
    runs, _, table = lax.fori_loop(0, count, keep, (runs, done, table))
    return runs, table


def _advance(
    stages: tuple[Solver, ...], batch: Batch, runs: list[_Run], done: Array, mark: Array
) -> tuple[list[_Run], Fit]:
    """Take one member from update `done` to update `mark`, through as many stages as it takes."""
    advanced: list[_Run] = []
    fit, stopped = runs[0].start, jnp.bool_(False)
    for stage, run in zip(stages, runs, strict=True):
        if advanced:
            handed = reopen(batch, fit)
            takes_over = stopped & ~run.begun & (handed.status == RUNNING).any()
            begin = partial(_begin_run, stage, batch, handed)
            run = lax.cond(takes_over, begin, partial(lambda same: same, run))
        run = run._replace(state=_step_until(stage, batch, run, done, mark))
        fit = select(run.begun, stage.end(batch, run.fixed, run.state, run.start), fit)
        stopped = jnp.where(run.begun, stage.remaining(run.state) == 0, stopped)
        advanced.append(run)
    return advanced, fit


def _step_until(stage: Solver, batch: Batch, run: _Run, done: Array, mark: Array) -> Any:
    step = partial(stage.step, batch, run.fixed)
    if isinstance(stage, Descent):
        # A plain count stays unmapped under `vmap`, so that all lanes share their minibatches.
        return lax.fori_loop(done, mark, lambda _, state: step(state), run.state)

    def is_behind(state: Any) -> Array:
        taken = stage.end(batch, run.fixed, state, run.start).steps.max()
        return run.begun & (stage.remaining(state) > 0) & (taken < mark)

    return lax.while_loop(is_behind, step, run.state)


def _observe(course: _Course, objective: Objective, fit: Fit, mark: Array) -> Trajectory:
    """One entry of the trajectory, in the units of the caller's X."""
    batch, origin, stage = course.batch, course.origin, course.stages[0]

    def measure(lane: LaneObjective, table: Array) -> tuple[Array, Array]:
        value, gradient = lane.evaluate(table.ravel())
        if origin is not None:
            gradient = gradient.reshape(batch.shape)
            gradient = gradient + gradient[:, -1:] * jnp.append(origin.row, 0)
        return value, lane.gradient_norm(table.ravel(), gradient.ravel())

    values, norms = each_lane(measure, batch, objective, fit.coefficients)
    table = fit.coefficients.reshape(-1, batch.shape[1]).T
    table = table.reshape(len(table), *course.layout.score_shape)
    coef, intercept = table[:-1], table[-1]
    if origin is not None:
        intercept = intercept + origin.target - origin.row @ coef
    taken = fit.steps.max()
    passes = stage.passes(batch, taken) if isinstance(stage, Descent) else taken
    coef, intercept, value, norm, passes = (
        array.astype(course.dtype)
        for array in (coef, intercept, values.sum(), jnp.linalg.norm(norms), passes)
    )
    if course.record is not None:
        coef = jax.tree.map(jnp.asarray, course.record({"coef": coef, "intercept": intercept}))
    return Trajectory(mark, coef, intercept, value, norm, passes)


def _follow_in_chunks(job: Job, course: _Course, start: Fit, marks: np.ndarray) -> Trajectory:
    """Return to Python often enough for Ctrl-C, even between two distant marks."""
    objective, runs = _begin(course, start)
    if not np.asarray(objective.terms.valid).all():
        checks.explain_columns(job.problem)
    capacity = min(max(_CHUNK_VALUES // start.coefficients.size, 1), 256)
    parts, done, stride = [], 0, 1
    job.progress.total = 1
    while len(marks):
        began = time.perf_counter()
        due = int(np.searchsorted(marks[:capacity], done + stride, "right"))
        stops = marks[:due] if due else np.array([done + stride], np.int32)
        runs, table = _follow(course, objective, runs, done, np.resize(stops, capacity), len(stops))
        # Unlike a conversion to NumPy, this wait can be interrupted.
        jax.block_until_ready(table)
        if due:
            parts.append(jax.tree.map(lambda a, due=due: np.asarray(a)[:due].copy(), table))
        taken = max(int(stops[-1]) - done, 1)
        marks, done = marks[due:], int(stops[-1])
        stride = max(1, int(taken * min(4, CHUNK_SECONDS / (time.perf_counter() - began))))
        job.progress.report(_follow, 0)
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
