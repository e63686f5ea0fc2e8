"""Translate a problem into the solvers' arrays, and their results back into a solution."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.convert import shape_offset
from jaxerm.fitting.checks import MOST_CLASSES
from jaxerm.fitting.user_loss import freeze, result_shape
from jaxerm.losses import Custom
from jaxerm.problem import Problem
from jaxerm.pytree import Array, is_traced
from jaxerm.solution import Solution
from jaxerm.solvers.batch import Fit, Members


class Layout(NamedTuple):
    """The shape of a problem's score. At most one of the two is set."""

    targets: int | None
    """How many separate problems the columns of y pose."""
    outputs: int | None
    """The width of a score whose parts are fitted jointly."""

    @property
    def score_shape(self) -> tuple[int, ...]:
        return tuple(width for width in self if width is not None)


def namespace(tree: Any) -> Any:
    """NumPy where it will do, because it is far quicker on small arrays."""
    return jnp if is_traced(tree) else np


def find_layout(problem: Problem, known_width: int | None = None) -> Layout:
    y, loss, outputs = problem.y, problem.loss, problem.outputs
    if y.ndim == 2 and outputs in (None, y.shape[1]) and loss.targets != "classes":
        row = y.shape[1:]
        if not isinstance(loss, Custom):
            return Layout(row[0], None)
        on_rows = result_shape(loss, row, row)
        if on_rows == row and result_shape(loss, (), ()) == ():
            return Layout(row[0], None)
        # One score against a row of facts, such as successes and trials.
        if outputs is None and on_rows != () and result_shape(loss, (), row) == ():
            return Layout(None, None)
    if not isinstance(loss, Custom) and outputs is not None:
        fits = outputs == y.shape[1] if y.ndim == 2 else loss.targets == "classes" or outputs == 1
        if not fits:
            raise ValueError(
                f"outputs is {outputs}, which y of shape {y.shape} contradicts. Leave it out."
            )
        outputs = outputs if loss.targets == "classes" else None
    outputs = outputs or (y.shape[1] if y.ndim == 2 else known_width or problem.classes)
    if loss.targets == "classes" and outputs is None:
        if is_traced(y):
            raise ValueError(
                "The number of classes cannot be read from traced labels. Pass outputs=K."
            )
        outputs = 2  # The labels are not finite, which is reported as invalid input.
    return Layout(None, outputs and min(max(outputs, 1), MOST_CLASSES))


def example(problem: Problem, layout: Layout, dtype: np.dtype) -> tuple[Any, Any]:
    """The shapes of the score and the target that the loss is called with."""
    score = jax.ShapeDtypeStruct((layout.outputs,) if layout.outputs else (), dtype)
    target_shape = () if layout.targets else problem.y.shape[1:]
    target = jax.ShapeDtypeStruct(target_shape, _target_dtype(problem, layout, dtype))
    return score, target


def _target_dtype(problem: Problem, layout: Layout, dtype: np.dtype) -> np.dtype:
    """Integer labels stay integers for a user's vector loss, which may index with them."""
    indexes = isinstance(problem.loss, Custom) and layout.outputs and problem.y.ndim == 1
    return np.dtype(np.int32) if indexes and problem.y.dtype.kind in "biu" else dtype


def to_members(problem: Problem, layout: Layout, dtype: np.dtype) -> Members:
    (rows, columns), loss = problem.X.shape, freeze(problem.loss, *example(problem, layout, dtype))

    def cast(values: Array, dtype: np.dtype = dtype) -> Array:
        return namespace(values).asarray(values, dtype)

    def spread(values: Array, shape: tuple[int, ...]) -> Array:
        return namespace(values).broadcast_to(cast(values), shape)

    y, offset = cast(problem.y, _target_dtype(problem, layout, dtype)), problem.offset
    if offset is not None:
        shape = (rows, *layout.score_shape)
        offset = spread(shape_offset(offset, shape), shape).reshape(rows, -1)
        offset = offset.T[:, :, None] if layout.targets else offset[None]
    factors, weights = problem.penalty.factors, problem.weights
    if weights is not None and not is_traced(weights) and 0 < (heaviest := weights.max()) < np.inf:
        weights = np.asarray(weights) / heaviest  # before a narrower dtype can overflow
    return Members(
        y.T if layout.targets else y[None],
        np.ones((1, rows), dtype) if weights is None else cast(weights).reshape(1, rows),
        offset,
        jax.tree.map(lambda leaf: namespace(leaf).asarray(leaf)[None], loss),
        cast(problem.penalty.l1_ratio)[None],
        spread(1 if factors is None else factors, (1, columns)),
    )


def to_coefficients(layout: Layout, coef: Array, intercept: Array) -> Array:
    """(λ, columns, *score) and (λ, *score) → (members, λ, outputs, columns + 1)."""
    xp = namespace((coef, intercept))
    table = xp.concatenate([xp.asarray(coef), xp.asarray(intercept)[:, None]], 1)
    if layout.targets:
        return table.transpose(2, 0, 1)[:, :, None]
    return table.transpose(0, 2, 1)[None] if layout.outputs else table[None, :, None]


def to_solution(problem: Problem, layout: Layout, fit: Fit, lams: Array, method: str) -> Solution:
    """A path, with one model for each row of `lams`."""
    xp, y, table = fit.objective.__array_namespace__(), problem.y, fit.coefficients
    if layout.targets:
        table = table[:, :, 0].transpose(1, 2, 0)
    else:
        table = table[0].transpose(0, 2, 1) if layout.outputs else table[0, :, 0]
    negative = False if y.dtype == bool else -xp.asarray((y < 0).any(), np.int8)
    return Solution(
        coef=table[:, :-1],
        intercept=table[:, -1],
        lam=lams,
        objective=fit.objective.sum(0),
        status=fit.status.max(0),
        steps=fit.steps.max(0),
        negative_label=xp.full(len(lams), negative),
        loss=problem.loss.name,
        targets=problem.loss.targets,
        method=method,
        columns=problem.columns,
    )
