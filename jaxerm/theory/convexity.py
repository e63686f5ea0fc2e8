"""Random searches for points that break convexity. Finding none is evidence, not proof."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxerm.pytree import Array
from jaxerm.theory.inputs import Function, autodiff, count, finite, positive, scalar
from jaxerm.theory.rounding import Sides, compare


class Counterexample(NamedTuple):
    """Points where `left` ≤ `right` should hold, and fails by more than rounding explains."""

    left: float
    right: float
    x: np.ndarray
    y: np.ndarray
    t: float | None = None


def chord_counterexample(
    f: Function, low: Any, high: Any, *, trials: int = 1000, seed: int = 0
) -> Counterexample | None:
    """Test f(tx + (1 − t)y) ≤ t·f(x) + (1 − t)·f(y) in the box from `low` to `high`.

    At least one corner has the shape of f's argument. `f` may use NumPy or JAX.
    """
    f, random = scalar(f), np.random.default_rng(seed)
    x, y = _pairs(low, high, trials, random)
    t = random.uniform(0.1, 0.9, len(x))
    return _search(lambda x, y, t: (f(t * x + (1 - t) * y), t * f(x) + (1 - t) * f(y)), x, y, t)


def tangent_counterexample(
    f: Function, low: Any, high: Any, *, trials: int = 1000, seed: int = 0
) -> Counterexample | None:
    """Test f(x) + ∇f(x)ᵀ(y − x) ≤ f(y) in the box from `low` to `high`, with ∇f from JAX."""
    f, (x, y) = scalar(f), _pairs(low, high, trials, np.random.default_rng(seed))
    with jax.enable_x64(True):
        gradient = autodiff(f, x[0])
    return _search(lambda x, y: (f(x) + (gradient(x) * (y - x)).sum(), f(y)), x, y)


def subgradient_counterexample(
    f: Function, x: Any, g: Any, *, radius: float = 1.0, trials: int = 1000, seed: int = 0
) -> Counterexample | None:
    """Test f(x) + gᵀ(y − x) ≤ f(y), for y within `radius` of `x` in each coordinate."""
    f, x, radius = scalar(f), finite(x, "x"), positive(radius, "radius")
    g, random = finite(g, "g", x.shape), np.random.default_rng(seed)
    x = np.broadcast_to(x, (count(trials, "trials"), *x.shape))
    y = _towards(x, x + random.uniform(-radius, radius, x.shape), random)
    return _search(lambda x, y: (f(x) + (g * (y - x)).sum(), f(y)), x, y)


def _pairs(low: Any, high: Any, trials: int, random: np.random.Generator) -> tuple[Array, Array]:
    low, high = finite(low, "low"), finite(high, "high")
    if (low.ndim and high.ndim and low.shape != high.shape) or not (low < high).all():
        raise ValueError(
            "low and high do not make a box. Give each one number or the shape of f's argument, "
            "with low < high everywhere."
        )
    x, y = random.uniform(low, high, (2, count(trials, "trials"), *(low + high).shape))
    return x, _towards(x, y, random)


def _towards(x: Array, y: Array, random: np.random.Generator) -> Array:
    """Shorten some steps and put half along one axis: a long, oblique one averages faults away."""
    steps = (y - x).reshape(len(x), -1)
    trials, size = steps.shape
    steps *= np.minimum(10 ** random.uniform(-6, 3, (trials, 1)), 1)
    steps[1::2] *= np.arange(size) == np.arange(trials // 2)[:, None] % size
    return x + steps.reshape(x.shape)


def _search(sides: Sides, *cases: np.ndarray) -> Counterexample | None:
    with jax.enable_x64(True):
        left, right, rounding = compare(sides, *cases)
    if not (valid := np.isfinite(left) & np.isfinite(right)).all():
        x, y = (case[valid.argmin()] for case in cases[:2])
        raise ValueError(
            f"f or its gradient is NaN or infinite between x = {x} and y = {y}. "
            "Search only where f is finite: narrow `low` and `high`, or `radius`."
        )
    excess = left - right - rounding
    if excess[worst := excess.argmax()] <= 0:
        return None
    return Counterexample(float(left[worst]), float(right[worst]), *(c[worst] for c in cases))
