"""The algorithms. `choose` picks among them, and `loop` runs any of them."""

from jaxerm.solvers.gradient_descent import GradientDescent
from jaxerm.solvers.optax_descent import Optax

__all__ = ["GradientDescent", "Optax"]
