"""Training risk against expected risk. Every fit on a curve has one shape, so one compilation."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxerm.fitting.checks import check_structure, check_values
from jaxerm.fitting.evaluate import risk
from jaxerm.fitting.solve import solve
from jaxerm.metrics import Metric
from jaxerm.problem import Problem
from jaxerm.theory.inputs import count, finite


class RiskCurve(NamedTuple):
    """For each size, the mean loss on the rows fitted and on the population."""

    sizes: np.ndarray
    training: np.ndarray
    expected: np.ndarray


def risk_by_complexity(
    train: Problem,
    population: Problem,
    sizes: Any,
    *,
    lam: float = 0.0,
    metric: Metric | Callable | None = None,
) -> RiskCurve:
    """Fit the first k columns, for each k in `sizes`. With columns x, x², …, k is the degree.

    `population` holds fresh rows, enough of them for their mean loss to stand for the expectation.
    """
    sizes = _checked(train, population, sizes, axis=1)
    penalty: Any = train.penalty
    own = 1.0 if penalty.factors is None else penalty.factors
    factors = (np.where(np.arange(train.X.shape[1]) < size, own, np.inf) for size in sizes)
    problems = (train.replace(penalty=dataclasses.replace(penalty, factors=f)) for f in factors)
    return RiskCurve(sizes, *_risks(problems, population, lam, metric).T)


def risk_by_sample_size(
    train: Problem,
    population: Problem,
    sizes: Any,
    *,
    lam: float = 0.0,
    metric: Metric | Callable | None = None,
    repeats: int = 10,
    seed: int = 0,
) -> RiskCurve:
    """Fit n random rows of `train`, for each n in `sizes`, and average over `repeats` draws."""
    sizes, random = _checked(train, population, sizes, axis=0), np.random.default_rng(seed)
    weights = np.ones(len(train.X)) if train.weights is None else np.ravel(train.weights)
    # Rows of weight zero rank last, so that they never take the place of a real one.
    draws = (random.random(len(weights)) + (weights == 0) for _ in range(count(repeats, "repeats")))
    ranks = (draw.argsort().argsort() for draw in draws)
    problems = (train.replace(weights=weights * (rank < size)) for rank in ranks for size in sizes)
    risks = _risks(problems, population, lam, metric).reshape(-1, len(sizes), 2)
    return RiskCurve(sizes, *risks.mean(0).T)


def _checked(train: Problem, population: Problem, sizes: Any, axis: int) -> np.ndarray:
    check_structure(train)
    check_structure(population)
    check_values(train, to_fit=True)
    sizes, most = finite(sizes, "sizes"), train.X.shape[axis]
    if axis == 0 and train.weights is not None:
        most = np.count_nonzero(train.weights)
    if sizes.ndim != 1 or (sizes % 1).any() or not 1 - axis <= sizes.min() <= sizes.max() <= most:
        raise ValueError(
            f"sizes is {sizes}, but train has {most} usable {('rows', 'columns')[axis]}. "
            f"Pass a list of whole numbers from {1 - axis} to {most}."
        )
    return sizes.astype(int)


def _risks(problems: Iterable[Problem], population: Problem, lam: float, metric: Any) -> np.ndarray:
    fits = ((problem, solve(problem, lam)) for problem in problems)
    return np.array([[risk(own, fit, metric), risk(population, fit, metric)] for own, fit in fits])
