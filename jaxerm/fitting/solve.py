"""`solve` and `sweep`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.convert import as_numbers
from jaxerm.fitting import checks
from jaxerm.fitting.grid import default_grid
from jaxerm.fitting.job import Job, open_job
from jaxerm.fitting.layout import namespace
from jaxerm.penalties import L2
from jaxerm.problem import Problem
from jaxerm.pytree import Array, is_traced
from jaxerm.solution import Solution
from jaxerm.solvers.batch import Fit
from jaxerm.solvers.choose import choose
from jaxerm.solvers.lbfgs import LBFGS
from jaxerm.solvers.named import NamedSolver
from jaxerm.status import Status


def solve(
    problem: Problem,
    lam: Any = 0.0,
    *,
    solver: NamedSolver | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Any = None,
    seed: int = 0,
) -> Solution:
    """Minimise the problem's objective at one λ.

    Args:
        problem: the data, loss and penalty.
        lam: the penalty's strength; with several targets, optionally one for each.
        solver: one of `jaxerm.solvers`. None picks the best one for the problem.
        tol: `CONVERGED` promises F − F* ≤ tol·|F*|. By default 1e-6, or 1e-4 for float32 X.
        max_steps: the most steps to take.
        init: where to start: a `Solution`, its `params`, or an array of coefficients.
        seed: for solvers that draw random numbers. The automatic ones draw none.

    >>> import jaxerm as erm
    >>> fit = erm.solve(erm.Problem([[0], [1], [2]], [1, 3, 5], erm.losses.squared))
    >>> fit.predict([[10]]).round(6)
    array([21.])
    """
    lam = as_numbers(lam, "lam")
    with open_job(
        problem, lam, init, tol=tol, max_steps=max_steps, solver=solver, seed=seed
    ) as job:
        if lam.shape not in ((), (job.layout.targets,)):
            raise ValueError(
                f"lam has shape {lam.shape}, but solve takes one λ (or one for each target). "
                "Use sweep for a grid."
            )
        path = _fit_path(job, checked_lams(job, lam[None]), start_from(job, init))
    return on_callers_side(job, path)[0]


def sweep(
    problem: Problem,
    lams: Any = 100,
    *,
    solver: NamedSolver | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Any = None,
    seed: int = 0,
) -> Solution:
    """Solve at many λ at once. The result has a leading λ axis, and `path[i]` is one model.

    `lams` is an array, answered in the order given, or a count of values to space geometrically
    from the empty model down. The other arguments are those of `solve`.
    """
    with open_job(
        problem, lams, init, tol=tol, max_steps=max_steps, solver=solver, seed=seed
    ) as job:
        job, lams, start = resolve_grid(job, lams)
        path = _fit_path(
            job, lams, start if init is None and not job.runs_as_written else start_from(job, init)
        )
    return on_callers_side(job, path)


def is_count(lams: Any) -> bool:
    return isinstance(lams, numbers.Integral) and not isinstance(lams, bool)


def resolve_grid(job: Job, lams: Any) -> tuple[Job, Array, Array]:
    """The job to run, its values of λ, and the coefficients to start from."""
    if is_count(lams):
        if not 1 <= lams <= checks.MOST_LAMS:
            raise ValueError(
                f"lams is {lams}. Pass a count from 1 to {checks.MOST_LAMS:,}, or an array."
            )
        job = job.summarised(np.zeros(lams))
        grid, start = default_grid(job, int(lams))
        return job, checked_lams(job, grid), start
    lams = as_numbers(lams, "lams")
    if lams.size == 0 or lams.ndim == 0 or lams.shape[1:] not in ((), (job.layout.targets,)):
        raise ValueError(
            f"lams has shape {lams.shape}. Pass an integer count or a non-empty vector of λ; "
            "for a single λ, use solve."
        )
    return job, checked_lams(job, lams), np.nan


def checked_lams(job: Job, lams: Array) -> Array:
    if len(lams) > checks.MOST_LAMS:
        raise ValueError(f"lams has {len(lams):,} values. Pass at most {checks.MOST_LAMS:,}.")
    if job.plain:
        lams = np.array(lams, float)
        checks.check_lams(lams)
    return lams


def fit_or_explain(job: Job, lams: Array, start: Array) -> tuple[Fit, str]:
    fit, method = job.fit(lams, start)
    if job.plain and (fit.status == Status.INVALID_INPUT).any():
        checks.explain_columns(job.problem)
    return _mark_separation(job, fit, lams), method


def _mark_separation(job: Job, fit: Fit, lams: Array) -> Fit:
    """Newton's method on the unpenalised columns alone finds separation that L-BFGS cannot.

    Only those columns can run away, so the verdict holds at every λ.
    """
    problem, factors = job.problem, job.problem.penalty.factors
    if factors is None or is_traced(factors) or problem.loss.quadratic:
        return fit
    free = np.flatnonzero(np.broadcast_to(factors, problem.X.shape[1]) == 0)
    if not 0 < len(free) < problem.X.shape[1] or choose(job.with_lams(lams))[0].name != LBFGS.name:
        return fit
    with open_job(problem.replace(X=problem.X[:, free], penalty=L2()), fit) as alone:
        separated = alone.fit(np.zeros(1))[0].status == Status.UNBOUNDED
    unbounded = separated & (fit.status != Status.INVALID_INPUT)
    return fit._replace(
        status=namespace(unbounded).where(unbounded, np.int32(Status.UNBOUNDED), fit.status)
    )


def on_callers_side(job: Job, result: Any) -> Any:
    """A plain call on a JAX array answers with JAX arrays."""
    if job.plain and isinstance(job.problem.X, jax.Array):
        return jax.tree.map(jnp.asarray, result)
    return result


def _fit_path(job: Job, lams: Array, start: Array) -> Solution:
    job.progress.total = len(lams) * (job.layout.targets or 1)
    fit, method = fit_or_explain(job, lams, start)
    if job.plain:
        job.warn_unconverged(fit.status, lams, stacklevel=3)
    return job.solution(fit, lams, method)


def start_from(job: Job, init: Any) -> Array:
    if init is None:
        return np.nan
    params = init.params if isinstance(init, Solution) else init
    params = params if isinstance(params, dict) else {"coef": params}
    coef = as_numbers(params["coef"], "init")
    shape = (job.problem.X.shape[1], *job.layout.score_shape)
    if coef.shape != shape:
        raise ValueError(
            f"init has coefficients of shape {coef.shape}, but this problem's have shape {shape}. "
            "Pass one model of the same problem, such as path[i]."
        )
    intercept = as_numbers(params.get("intercept", 0.0), "init")
    intercept = namespace(intercept).broadcast_to(intercept, shape[1:])
    return job.coefficients_of(coef[None], intercept[None])
