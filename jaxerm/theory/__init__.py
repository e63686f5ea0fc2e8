"""The mathematics of empirical risk minimisation, as tools for your own functions and data.

Everything here takes and returns NumPy arrays and Python numbers, and works in float64.
"""

from jaxerm.theory.bounds import (
    finite_class_bound,
    finite_class_sample_size,
    hoeffding_bound,
    hoeffding_sample_size,
)
from jaxerm.theory.convexity import (
    Counterexample,
    chord_counterexample,
    subgradient_counterexample,
    tangent_counterexample,
)
from jaxerm.theory.curves import RiskCurve, risk_by_complexity, risk_by_sample_size
from jaxerm.theory.derivatives import (
    GradientCheck,
    Taylor,
    check_gradient,
    least_squares_gradient,
    logistic_gradient,
    taylor,
)
from jaxerm.theory.descent import LeastSquaresDescent
from jaxerm.theory.finite_class import Choice, Simulation, finite_class_erm, simulate_bound

__all__ = [
    "Choice",
    "Counterexample",
    "GradientCheck",
    "LeastSquaresDescent",
    "RiskCurve",
    "Simulation",
    "Taylor",
    "check_gradient",
    "chord_counterexample",
    "finite_class_bound",
    "finite_class_erm",
    "finite_class_sample_size",
    "hoeffding_bound",
    "hoeffding_sample_size",
    "least_squares_gradient",
    "logistic_gradient",
    "risk_by_complexity",
    "risk_by_sample_size",
    "simulate_bound",
    "subgradient_counterexample",
    "tangent_counterexample",
    "taylor",
]
