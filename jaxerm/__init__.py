"""Empirical risk minimisation on JAX: fast λ sweeps and cross-validation for any smooth loss."""

from jaxerm import losses, metrics, models, penalties, plot, solvers, theory
from jaxerm.fitting.evaluate import duality_gap, risk
from jaxerm.fitting.margin import MaxMargin, max_margin
from jaxerm.fitting.solve import solve, sweep
from jaxerm.fitting.trajectory import Trajectory, trajectory
from jaxerm.metrics import Metric
from jaxerm.problem import Problem
from jaxerm.selection.cross_validation import CrossValidationWarning, cross_validate
from jaxerm.selection.result import CrossValidation
from jaxerm.solution import Solution
from jaxerm.status import ConvergenceWarning, Status

__all__ = [
    "ConvergenceWarning",
    "CrossValidation",
    "CrossValidationWarning",
    "MaxMargin",
    "Metric",
    "Problem",
    "Solution",
    "Status",
    "Trajectory",
    "cross_validate",
    "duality_gap",
    "losses",
    "max_margin",
    "metrics",
    "models",
    "penalties",
    "plot",
    "risk",
    "solve",
    "solvers",
    "sweep",
    "theory",
    "trajectory",
]
