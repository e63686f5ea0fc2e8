"""The algorithms. `choose` picks among them, and `loop` runs any of them."""

from jaxerm.solvers.gradient_descent import GradientDescent
from jaxerm.solvers.optax_descent import Optax
from jaxerm.solvers.tuned import LBFGS, QR, SVD, Gram, InteriorPoint, Newton

__all__ = ["LBFGS", "QR", "SVD", "GradientDescent", "Gram", "InteriorPoint", "Newton", "Optax"]
