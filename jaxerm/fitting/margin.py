"""The hard-margin support vector machine."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from jaxerm.fitting.job import open_job
from jaxerm.fitting.layout import namespace
from jaxerm.fitting.solve import fit_or_explain, on_callers_side
from jaxerm.losses import hinge
from jaxerm.problem import Problem
from jaxerm.pytree import Array, pytree
from jaxerm.solution import Solution
from jaxerm.status import ConvergenceWarning, Status


@pytree
class MaxMargin(Solution):
    """The separating plane. Its `objective` is ½‖w‖²."""

    margin: Array
    """The width of the empty band between the classes, 2 / ‖w‖."""
    is_support: Array
    """For each row, whether it lies on the edge of that band."""

    @property
    def support(self) -> np.ndarray:
        """The row numbers of the support vectors."""
        return np.flatnonzero(self.is_support)


def max_margin(X: Any, y: Any) -> MaxMargin:
    """Minimise ‖w‖ subject to yᵢ·(w·xᵢ + b) ≥ 1, with y read as ±1.

    If no plane separates the classes, the status is `INFEASIBLE` and the numbers are NaN.

    >>> import jaxerm as erm
    >>> svm = erm.max_margin([[0, 0], [-1, 5], [3, 0], [4, 1]], [0, 0, 1, 1])
    >>> round(float(svm.margin), 6), svm.support
    (3.0, array([0, 2]))
    """
    problem = Problem(X, y, hinge)
    if problem.y.ndim != 1:
        raise ValueError(
            f"y has shape {problem.y.shape}. Pass a vector with one label for each row."
        )
    with open_job(problem) as job:
        rows, xp = len(problem.y), np if job.plain else jax.numpy
        signs = namespace(problem.y).where(problem.y > 0, 1, -1)

        def fit(lam: Array) -> tuple[Solution, Array]:
            lams = xp.reshape(lam, 1)
            found, method = fit_or_explain(job, lams, np.nan)
            model = job.solution(found, lams, method)[0]
            return model, signs * xp.asarray(model.predict(problem.X))

        # Without a penalty the hinge loss reaches 0 if the classes separate; if not, 2/n at best.
        separator, margins = fit(0.0)
        separable = margins.min() > 0
        # The multipliers sum to ‖w‖² ≤ this, so a hinge this steep is never traded for the ridge.
        steepness = xp.square(separator.coef).sum() / xp.where(separable, margins.min(), 1) ** 2
        if job.plain and not separable:
            model = separator
        else:
            model, margins = fit(1 / (rows * xp.where(separable, steepness, 1)))
        status = xp.where(
            separable,
            model.status,
            xp.where(separator.converged, Status.INFEASIBLE, separator.status),
        )
        stretch = xp.where(separable, 1 / xp.where(separable, margins.min(), 1), np.nan).astype(
            model.coef.dtype
        )
        coef, closeness = model.coef * stretch, 1e-5 if model.coef.dtype == np.float64 else 1e-2
        model = dataclasses.replace(
            model,
            coef=coef,
            intercept=model.intercept * stretch,
            lam=xp.zeros_like(stretch)[()],
            objective=0.5 * xp.square(coef).sum(),
            status=Status(int(status)) if job.plain else status,
        )
        result = MaxMargin(
            **vars(model),
            margin=2 / xp.linalg.norm(coef),
            is_support=margins * stretch <= 1 + closeness,
        )
        if job.plain and status == Status.INFEASIBLE:
            warnings.warn(
                "INFEASIBLE: no plane separates the two classes, so there is no hard margin. Use "
                "the hinge loss with lam > 0, which allows rows on the wrong side.",
                ConvergenceWarning,
                stacklevel=2,
            )
        elif job.plain:
            job.warn_unconverged(np.reshape(status, (1, 1)), np.zeros(1), stacklevel=2)
    return on_callers_side(job, result)
