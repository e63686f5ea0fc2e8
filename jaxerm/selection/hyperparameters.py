"""The problems that `cross_validate`'s `over` argument describes."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxerm.problem import Problem


def combinations(over: Mapping[str, Iterable[Any]] | None) -> list[dict[str, Any]]:
    choices = {}
    for name, values in (over or {}).items():
        choices[name] = list(values) if np.iterable(values) else []
        if not choices[name]:
            raise ValueError(f"over[{name!r}] is {values!r}. Pass a list of the values to try.")
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


def with_hyperparameters(problem: Problem, values: dict[str, Any]) -> Problem:
    for name, value in values.items():
        penalty, function = problem.penalty, getattr(problem.loss, "function", None)
        penalty_fields, loss_keywords = vars(penalty), getattr(function, "keywords", {})
        if name in penalty_fields:
            problem = problem.replace(penalty=dataclasses.replace(penalty, **{name: value}))  # type: ignore[type-var]
        elif function is not None and name in loss_keywords:
            keywords = loss_keywords | {name: value}
            problem = problem.replace(
                loss=jax.tree_util.Partial(function.func, *function.args, **keywords)
            )
        elif name in _PROBLEM_FIELDS:
            problem = problem.replace(**{name: value})
        else:
            raise ValueError(
                f"over names {name!r}, which this problem does not have. Choose from "
                f"{[*penalty_fields, *loss_keywords, *_PROBLEM_FIELDS]}; l1_ratio needs an "
                "ElasticNet penalty."
            )
    return problem


_PROBLEM_FIELDS = ("penalty", "standardize")
