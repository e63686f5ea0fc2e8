"""One public call's work on one problem: plainly like NumPy, or under a transformation like JAX."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data import device
from jaxerm.data.gram import Summary, merge
from jaxerm.data.rows import listed_rows
from jaxerm.fitting import checks, layout, placement
from jaxerm.fitting.feedback import Progress, warn_unconverged
from jaxerm.fitting.placement import DOUBLE, SINGLE
from jaxerm.fitting.transforms import fit_traced, is_staging
from jaxerm.fitting.user_loss import closes_over_tracers
from jaxerm.penalties import L2
from jaxerm.problem import Problem
from jaxerm.pytree import Array, is_traced
from jaxerm.solution import Solution
from jaxerm.solvers import gram, loop
from jaxerm.solvers.batch import DEFAULT_STEPS, RUNNING, Batch, Fit, Members, unsolved
from jaxerm.solvers.choose import SMALL_PROBLEM, choose, reopen, uses_gram
from jaxerm.solvers.named import NamedSolver
from jaxerm.status import Status

_RETRIED = [RUNNING, Status.DIVERGED, Status.INVALID_INPUT]
_ROUNDING_TOL = 1e-12
_SMALL_SWEEP = 10_000_000
"""Up to this many values of X times lanes, a sweep also finishes to rounding."""


@dataclasses.dataclass(frozen=True)
class Job:
    problem: Problem
    layout: layout.Layout
    batch: Batch
    """With no λ yet."""
    result_dtype: np.dtype
    plain: bool
    origin: placement.Origin | None
    progress: Progress

    @property
    def runs_as_written(self) -> bool:
        return self.batch.solver is not None and self.batch.solver.runs_as_written

    def with_lams(self, lams: Array) -> Batch:
        """The batch for `lams` of shape (λ,) or (λ, targets)."""
        xp, batch = layout.namespace(lams), self.batch
        table = xp.asarray(lams, batch.lams.dtype).reshape(len(lams), -1).T
        table = xp.broadcast_to(table, (self.layout.targets or 1, len(lams)))
        values = math.prod(batch.data.shape)
        cheap = values <= SMALL_PROBLEM if len(lams) == 1 else values * table.size <= _SMALL_SWEEP
        goal = batch.tol * (batch.tol > _ROUNDING_TOL) * (not cheap)
        return dataclasses.replace(batch, lams=table, goal=goal.astype(table.dtype))

    def with_problem(self, problem: Problem) -> "Job":
        """The same X, with another loss, penalty or weights."""
        members = _members(problem, self.layout, self.batch.lams.dtype, self.origin)
        batch = dataclasses.replace(self.batch, members=members, summary=None, **_options(problem))
        return dataclasses.replace(self, problem=problem, batch=batch)

    def with_summary(self, summary: Summary) -> "Job":
        return dataclasses.replace(self, batch=dataclasses.replace(self.batch, summary=summary))

    def summarised(self, lams: Array) -> "Job":
        """This job, holding its Gram matrix if a plain call is going to need it."""
        may_need = self.plain and self.batch.summary is None and self.problem.loss.quadratic
        if may_need and uses_gram(self.with_lams(lams)):
            return self.with_summary(self.summarise(np.arange(len(self.problem.y))))
        return self

    def summarise(self, rows: np.ndarray) -> Summary:
        """Summarise some rows, in pieces short enough for Ctrl-C."""
        total, columns = self.problem.X.shape
        longest = max(int(device.sizes().flops_per_second / 2 / columns**2), 1)
        batch = dataclasses.replace(self.batch, summary=None)
        parts: list[Summary] = []
        for first in range(0, max(len(rows), 1), longest):
            piece = rows[first : first + longest]
            listed = np.zeros(total, np.int32)
            listed[: len(piece)] = piece
            parts = [reduce(merge, [*parts, _to_host(_summarise(batch, listed, len(piece)))])]
            self.progress.report("summary", 0)
        return parts[0]

    def fit(self, lams: Array, start: Array = np.nan, only_first: bool = False) -> tuple[Fit, str]:
        """Solve at `lams` from the coefficients `start`. Also names the last method that ran."""
        batch = self.summarised(lams).with_lams(lams)
        checks.check_size(batch.lams.size, batch.size)
        fit = unsolved(batch, start)
        if only_first:
            fit.status[:, 1:] = Status.FINISHED
        if not self.plain:
            return fit_traced(batch, fit), choose(batch)[0].name
        fit, method = self._run_plainly(batch, fit)
        if (
            batch.lams.dtype == SINGLE
            and not self.runs_as_written
            and (retry := np.isin(reopen(batch, fit).status, _RETRIED)).any()
        ):
            # float32 was chosen only for speed, so it must not be the reason for a failure.
            members = _members(self.problem, self.layout, DOUBLE, self.origin)
            wider = {name: getattr(batch, name).astype(DOUBLE) for name in ("lams", "tol", "goal")}
            fit = fit.astype(DOUBLE)._replace(status=np.where(retry, RUNNING, fit.status))
            fit, method = self._run_plainly(
                dataclasses.replace(batch, members=members, **wider), fit
            )
        self.progress.finished += 0 if only_first else fit.status.size
        return fit, method

    def _run_plainly(self, batch: Batch, fit: Fit) -> tuple[Fit, str]:
        rows, lanes, size = len(self.problem.y), batch.lams.size, batch.size
        # Each lane takes at most a few dozen Hessians and factorisations.
        flops = 30 * lanes * size**2 * (rows + size)
        is_brief = batch.solver is None and flops < device.sizes().flops_per_second / 2
        for stage, solver in enumerate(choose(batch)):
            if stage and not ((fit := reopen(batch, fit)).status == RUNNING).any():
                break
            method = solver.name

            def report(remaining: int, solver: loop.Solver = solver) -> None:
                self.progress.report(solver, lanes - remaining)

            if is_brief:
                fit = _to_host(loop.run(solver, batch, fit))
                report(0)
            else:
                fit = _to_host(loop.run_in_chunks(solver, batch, fit, report))
        return fit, method

    def warn_unconverged(self, status: np.ndarray, lams: np.ndarray, stacklevel: int) -> None:
        def explain(code: Status) -> str | None:
            return self.batch.solver and self.batch.solver.explain(self.with_lams(lams), code)

        warn_unconverged(status, lams.reshape(len(lams), -1).T, explain, stacklevel + 1)

    def coefficients_of(self, coef: Array, intercept: Array) -> Array:
        """A path's coefficients as the solvers hold them."""
        return self._shift(layout.to_coefficients(self.layout, coef, intercept), -1)

    def _shift(self, coefficients: Array, sign: int) -> Array:
        if self.origin is None:
            return coefficients
        slopes, intercept = coefficients[..., :-1], coefficients[..., -1:]
        intercept = intercept + sign * self.origin.intercept_change(slopes)
        return layout.namespace(coefficients).concatenate([slopes, intercept], -1)

    def solution(self, fit: Fit, lams: Array, method: str) -> Solution:
        fit = fit._replace(coefficients=self._shift(fit.coefficients, 1))
        fit = fit.astype(self.result_dtype)
        if not self.plain:
            lams = jnp.asarray(lams, self.result_dtype)
        return layout.to_solution(self.problem, self.layout, fit, lams, method)


@contextlib.contextmanager
def open_job(
    problem: Problem,
    *inputs: Any,
    tol: Any = None,
    max_steps: Any = None,
    solver: NamedSolver | None = None,
    seed: Any = 0,
    fitted: Solution | None = None,
) -> Iterator[Job]:
    """Check a problem and place it on the device.

    `inputs` are the call's other arguments, any of which may be traced. With `fitted`, the
    problem is only going to be evaluated at that path.
    """
    checks.check_structure(problem)
    checks.check_solver(solver)
    width = fitted.coef.shape[2] if fitted and fitted.coef.ndim == 3 else None
    shape = layout.find_layout(problem, width)
    plain = not (is_traced((problem, inputs, tol, max_steps, solver, seed, fitted)) or is_staging())
    plain = plain and not closes_over_tracers(problem.loss, *layout.example(problem, shape, SINGLE))
    if fitted is None:
        checks.check_trainable(problem)
    else:
        checks.check_scores(shape.score_shape, fitted.coef.shape[2:])
    if plain:
        checks.check_values(problem, to_fit=fitted is None, outputs=shape.outputs)

    result_dtype = placement.result_dtype(problem, plain)
    tol = _setting(tol, "tol", 1e-4 if result_dtype == SINGLE else 1e-6)
    as_written = solver is not None and solver.runs_as_written
    widens = plain and not as_written and result_dtype == SINGLE
    dtype = DOUBLE if widens and (fitted or placement.needs_double(problem, tol)) else result_dtype
    # A CPU always multiplies at full precision, but asking it to slows matrix-vector products.
    precision = "default" if plain and jax.default_backend() == "cpu" else "highest"
    with jax.enable_x64(plain or jax.enable_x64.value), jax.default_matmul_precision(precision):
        data, origin = placement.place(problem, dtype, as_written, plain and not fitted)
        batch = Batch(
            data,
            _members(problem, shape, dtype, origin),
            lams=np.zeros((1, 1), dtype),
            tol=layout.namespace(tol).asarray(tol, dtype),
            goal=np.zeros((), dtype),
            max_steps=_step_budget(max_steps),
            solver=solver,
            seed=seed,
            summary=None,
            outputs=shape.outputs,
            **_options(problem),
        )
        with contextlib.closing(Progress()) as progress:
            yield Job(problem, shape, batch, result_dtype, plain, origin, progress)


def _options(problem: Problem) -> dict[str, Any]:
    smooth = isinstance(problem.penalty, L2)
    return {"intercept": problem.intercept, "standardize": problem.standardize, "smooth": smooth}


def _members(
    problem: Problem, shape: layout.Layout, dtype: np.dtype, origin: placement.Origin | None
) -> Members:
    if origin is not None and origin.target.any():
        problem = problem.replace(y=problem.y - origin.target)
    return layout.to_members(problem, shape, dtype)


def _setting(value: Any, name: str, default: float) -> Any:
    if value is None:
        return default
    if not is_traced(value) and not (np.ndim(value) == 0 and 0 <= value < np.inf):
        raise ValueError(
            f"{name} is {value!r}. Pass a finite number that is not negative, or None."
        )
    return value


def _step_budget(max_steps: Any) -> Array:
    if is_traced(max_steps):
        return max_steps.astype(np.int32)
    return np.int32(min(_setting(max_steps, "max_steps", DEFAULT_STEPS), 2**31 - 2))


def _to_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, jax.block_until_ready(tree))


@jax.jit
def _summarise(batch: Batch, rows: Array, count: int) -> Summary:
    return gram.summarise(batch, listed_rows(rows, count))
