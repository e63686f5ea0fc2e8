"""Judge a solution on some data: `risk` and `duality_gap`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.block import Block
from jaxerm.data.convert import match_columns, require_finite
from jaxerm.data.rows import listed_rows
from jaxerm.fitting import checks
from jaxerm.fitting.job import Job, open_job
from jaxerm.fitting.layout import namespace
from jaxerm.fitting.solve import on_callers_side
from jaxerm.metrics import Metric, accuracy
from jaxerm.problem import Problem
from jaxerm.pytree import Array
from jaxerm.solution import Solution
from jaxerm.solvers.batch import Batch, Fit, pick
from jaxerm.solvers.gap import gap_at_minimum
from jaxerm.solvers.objective import MemberLoss, prepare, targets_are_valid, total_loss
from jaxerm.solvers.points import to_point
from jaxerm.status import Status

_LANES_AT_ONCE = 256
_SCORES_AT_ONCE = 10_000_000


def risk(problem: Problem, solution: Solution, metric: Metric | Callable | None = None) -> Array:
    """The weighted mean loss of `solution` on the problem's data, without the penalty.

    `metric` replaces the loss: one of `jaxerm.metrics`, or a function `f(score, target)` of one
    example. A path gives one value for each λ.
    """
    problem, path = _align(problem, solution)
    with open_job(problem, fitted=path) as job:
        if job.plain:
            require_finite(problem.X, "X", problem.columns)
        if isinstance(metric, Metric):
            values = metric_scores(problem, path, metric)
        else:
            job = job if metric is None else job.with_problem(problem.replace(loss=metric))
            values = mean_losses(job, job.coefficients_of(path.coef, path.intercept)).sum(0)
    return on_callers_side(job, values.reshape(np.shape(solution.objective))[()])


def duality_gap(problem: Problem, solution: Solution) -> Array:
    """A proven upper bound on F − F*, up to rounding; or +∞ where there is no certificate.

    The dual point comes from finishing the fit, so the bound is tight, and costs about one more
    fit. There is none for a user's loss, whose convexity is unknown, or without a minimiser.
    """
    problem, path = _align(problem, solution)
    with open_job(problem, tol=1e-12, fitted=path) as job:
        if problem.loss.kinked:
            tol = np.asarray(
                1e-9 if job.batch.lams.dtype == np.float64 else 1e-4, job.batch.lams.dtype
            )
            job = dataclasses.replace(job, batch=dataclasses.replace(job.batch, tol=tol))
        xp, shape = np if job.plain else jnp, np.shape(solution.objective)
        if not problem.loss.convex:
            return on_callers_side(job, xp.full(shape, np.inf)[()])
        coefficients = job.coefficients_of(path.coef, path.intercept)
        finished, _ = job.fit(path.lam, coefficients)
        if job.plain and (finished.status == Status.INVALID_INPUT).any():
            require_finite(problem.X, "X", problem.columns)
        gaps = xp.asarray(_gaps(job.with_lams(path.lam), coefficients, finished)).sum(0)
    return on_callers_side(job, gaps.reshape(shape)[()])


def mean_losses(job: Job, coefficients: Array, rows: np.ndarray | None = None) -> Array:
    """For each target and λ, the mean loss over all rows, or only over `rows`."""
    listed = None
    if rows is not None:
        listed = np.resize(rows, max(len(job.problem.y), len(rows))).astype(np.int32), len(rows)
    batch = dataclasses.replace(job.batch, summary=None)
    losses = _mean_losses(batch, coefficients.astype(batch.lams.dtype), listed)
    return np.asarray(losses.block_until_ready()) if job.plain else losses


def metric_scores(problem: Problem, path: Solution, metric: Metric) -> Array:
    at_once = max(_SCORES_AT_ONCE // (len(problem.y) * path.intercept[0].size), 1)
    weights = None if problem.weights is None else problem.weights.ravel()
    y, values = problem.y, []
    # Only the problem knows whether the columns of y are classes, or separate two-class targets.
    pools = metric is accuracy and y.ndim == 2 and problem.loss.targets == "two classes"
    if pools:
        y, weights = y.ravel(), None if weights is None else weights.repeat(y.shape[1])
    for first in range(0, len(path), at_once):
        scores = path[first : first + at_once].predict(problem.X, offset=problem.offset)
        scores = scores.reshape(len(scores), -1) if pools else scores
        if namespace((scores, problem)) is np:
            values += [metric(one, y, weights) for one in np.asarray(scores)]
        else:
            values += [jax.vmap(metric, (0, None, None))(scores, y, weights)]
    xp = namespace(values)
    return xp.concatenate([xp.ravel(value) for value in values])


def _align(problem: Problem, solution: Solution) -> tuple[Problem, Solution]:
    """The problem with its columns in the solution's order, and the solution as a flat path."""
    checks.check_structure(problem)
    if not isinstance(solution, Solution):
        raise TypeError(
            f"Expected a Solution, not a {type(solution).__name__}. "
            "From cross_validate, pass `.best` or `.path`."
        )
    lanes = np.ndim(solution.objective)
    path = jax.tree.map(
        lambda leaf: namespace(leaf).reshape(
            namespace(leaf).asarray(leaf), (-1, *np.shape(leaf)[lanes:])
        ),
        solution,
    )
    if problem.y.shape[1:] in ((), (1,)) and path.coef.shape[2:] in ((), (1,)):
        problem = problem.replace(y=problem.y.reshape(-1, *path.coef.shape[2:]))
    X = match_columns(problem.X, problem.columns, path.columns, path.coef.shape[1])
    if X is not problem.X:
        penalty: Any = problem.penalty
        if np.ndim(penalty.factors):
            factors = match_columns(
                penalty.factors[None], problem.columns, path.columns, X.shape[1]
            )
            penalty = dataclasses.replace(penalty, factors=factors[0])
        problem = problem.replace(X=X, penalty=penalty)
    return problem, path


def _map_lanes(function: Callable[..., Array], *tables: Array) -> Array:
    """Apply `function(member, *rows)` to tables that lead with (members, λ)."""
    members, count = tables[0].shape[:2]
    flat = [table.reshape(members * count, *table.shape[2:]) for table in tables]
    lanes = (jnp.arange(members * count) // count, *flat)
    values = jax.lax.map(lambda lane: function(*lane), lanes, batch_size=_LANES_AT_ONCE)
    return values.reshape(members, count)


@jax.jit
def _mean_losses(batch: Batch, coefficients: Array, listed: tuple[Array, int] | None) -> Array:
    lanes = min(coefficients.shape[0] * coefficients.shape[1], _LANES_AT_ONCE)

    def mean_loss(member: Array, coefficients: Array) -> Array:
        own = pick(batch.members, member)

        def sums(block: Block, weights: Array, per_row: Any) -> tuple[Array, Array]:
            scores = block.scores(coefficients)
            # A loss such as zero_one would hide a score that is not finite.
            spoiled = 0 * scores.sum()
            return total_loss(batch, own.loss, scores, weights, *per_row), weights.sum() + spoiled

        total, weight = batch.data.sum_blocks(
            sums,
            None,
            own.weights,
            (own.y, own.offset),
            subset=listed and listed_rows(*listed),
            scratch=lanes * batch.shape[0],
        )
        valid = (own.weights >= 0).all() & targets_are_valid(own.loss, own.y, batch.shape[0])
        return jnp.where(valid, total / weight, jnp.nan)

    return _map_lanes(mean_loss, coefficients)


@jax.jit
def _gaps(batch: Batch, coefficients: Array, finished: Fit) -> Array:
    objective = prepare(batch)
    eps = jnp.finfo(batch.lams.dtype).eps

    def gap(member: Array, lam: Array, given: Array, best: Array, status: Array) -> Array:
        loss = MemberLoss(batch, objective, member)
        strengths = pick(objective.terms.strengths, member).times(lam)
        points = jnp.stack(
            [to_point(objective, member, table.astype(lam.dtype)) for table in (given, best)]
        )
        losses, gradients = jax.vmap(loss.value_and_gradient)(points)
        values = losses + strengths.value(points)
        remaining = gap_at_minimum(strengths, points[1], losses[1], gradients[1])
        if batch.members.loss.kinked:
            # Its solver converges only on a duality gap, whose dual point no gradient shows.
            remaining = batch.tol * jnp.maximum(values[1], eps)
        bound = jnp.maximum(values[0] - values[1] + remaining, 0) + 16 * eps * values[0]
        feasible = ~(strengths.pinned & (points[0] != 0)).any()
        bound = jnp.where((status == Status.CONVERGED) & feasible, bound, jnp.inf)
        return jnp.where(jnp.isnan(given).any() | (status == Status.INVALID_INPUT), jnp.nan, bound)

    return _map_lanes(gap, batch.lams, coefficients, finished.coefficients, finished.status)
