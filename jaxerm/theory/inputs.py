"""Checks on the arguments that the tools share."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jaxerm.data.convert import as_numbers, require_finite
from jaxerm.pytree import Array

Function = Callable[[Array], Array]
Reduction = Literal["mean", "sum"]


def finite(values: Any, argument: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = np.asarray(as_numbers(values, argument), float)
    if array.size == 0 or shape not in (None, array.shape):
        wanted = "at least one number" if shape is None else f"an array of shape {shape}"
        raise ValueError(f"{argument} has shape {array.shape}. Pass {wanted}.")
    require_finite(array, argument)
    return array


def count(value: Any, argument: str) -> int:
    # Never through a float, which 2**2000 would overflow.
    is_number = isinstance(value, numbers.Real)
    if not (is_number and 1 <= value < math.inf and value % 1 == 0):
        raise ValueError(f"{argument} is {value!r}. Pass one whole number, 1 or more.")
    return int(value)


def positive(value: Any, argument: str, below: float = math.inf) -> float:
    number = float(finite(value, argument, ()))
    if not 0 < number < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{argument} is {value}. Pass a number above 0{limit}.")
    return number


def table(X: Any, y: Any, reduction: Reduction) -> tuple[np.ndarray, np.ndarray, int]:
    """X, y, and the number that the summed loss is divided by."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}. Pass 'mean' (as in a Problem) or 'sum'.")
    X = finite(X, "X")
    if X.ndim != 2:
        raise ValueError(f"X must be rows × columns, but has shape {X.shape}. Reshape it.")
    return X, finite(y, "y", (len(X),)), len(X) if reduction == "mean" else 1


def scalar(f: Function) -> Function:
    """`f`, made to return an array of shape ()."""
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}. Pass a function of one array.")

    def one_number(x: Array) -> Array:
        value = f(x)
        value = value if isinstance(value, jax.Array) else np.asarray(value)
        if value.size != 1 or value.dtype.kind in "cOU":
            raise ValueError(
                f"f returned {value.dtype} values of shape {value.shape}. "
                "Make it return one real number, such as their sum."
            )
        return value.reshape(()) * 1.0

    return one_number


def autodiff(f: Function, x: np.ndarray) -> Function:
    """The gradient of `f`, once it is known that JAX can take it."""
    gradient = jax.grad(scalar(f))
    try:
        gradient(x)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "JAX cannot differentiate f. Write it with jax.numpy in place of numpy and math."
        ) from error
    return gradient
