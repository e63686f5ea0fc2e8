"""Validation. Shapes are always checked; values only when they are concrete."""

import numpy as np

from jaxerm.data.convert import as_numbers, describe_column, is_sparse, require_finite
from jaxerm.data.moments import spread_limits
from jaxerm.losses import zero_one
from jaxerm.models import Linear
from jaxerm.penalties import Penalty
from jaxerm.problem import Problem
from jaxerm.pytree import Array
from jaxerm.solvers.named import NamedSolver

MOST_CLASSES = 100_000
MOST_LAMS = 100_000
MOST_RESULTS = 2_000_000_000
"""The most coefficients that one call returns: 16 GB of them."""


def check_structure(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"Expected a Problem, not a {type(problem).__name__}. Build Problem(X, y, loss)."
        )
    X, y = problem.X, problem.y
    if X.ndim != 2:
        raise ValueError(
            f"X must be rows × columns, but has shape {X.shape}. "
            "Use X.reshape(len(X), -1): one column for a vector, flattened rows for images."
        )
    rows, columns = X.shape
    if rows == 0 or columns == 0:
        empty = "rows" if rows == 0 else "columns"
        raise ValueError(f"X has no {empty} (shape {X.shape}). Check the step that selected them.")
    if y.ndim not in (1, 2) or len(y) != rows or y.size == 0:
        raise ValueError(
            f"y has shape {y.shape}, but X has {rows} rows. Pass one target, or one row of "
            "targets, for each row of X."
        )
    if problem.weights is not None and problem.weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"weights has shape {problem.weights.shape}, but X has {rows} rows. "
            "Pass one weight for each row."
        )
    if not isinstance(problem.penalty, Penalty):
        raise TypeError(
            f"penalty is {problem.penalty!r}. Pass an instance from jaxerm.penalties: "
            "L2(), L1() or ElasticNet(l1_ratio)."
        )
    factors = problem.penalty.factors
    if factors is not None and np.shape(factors) not in ((), (columns,)):
        raise ValueError(
            f"The penalty's factors have shape {np.shape(factors)}, but X has {columns} columns. "
            "Pass one factor for each column."
        )
    if np.ndim(problem.penalty.l1_ratio) != 0:
        raise ValueError(
            "l1_ratio must be one number. To try several, use "
            "cross_validate(problem, over={'l1_ratio': values}), or jax.vmap."
        )
    if problem.bounds is not None or not isinstance(problem.model, Linear):
        raise NotImplementedError("Only linear models without bounds are supported.")


def check_trainable(problem: Problem) -> None:
    if getattr(getattr(problem.loss, "function", None), "func", None) is zero_one:
        raise ValueError(
            "zero_one has no slope to descend. Fit with the logistic or softmax loss, and pass "
            "zero_one as `metric`."
        )


def check_values(problem: Problem, to_fit: bool, outputs: int | None = None) -> None:
    """Everything but X, which is checked by the first pass over it: see `explain_columns`."""
    require_finite(problem.y, "y")
    live: Array = slice(None)
    if problem.offset is not None:
        require_finite(problem.offset, "offset")
    if problem.weights is not None:
        weights = np.asarray(problem.weights).ravel()
        require_finite(weights, "weights")
        _require_non_negative(weights, "weights", "row")
        live = weights > 0
        if not live.any():
            raise ValueError("All weights are zero. Give at least one row a positive weight.")
    if problem.penalty.factors is not None:
        _require_non_negative(problem.penalty.factors, "The penalty's factors", "column")
    if not 0 <= problem.penalty.l1_ratio <= 1:
        raise ValueError(f"l1_ratio is {problem.penalty.l1_ratio}. Pass a number from 0 to 1.")
    if problem.loss.targets == "two classes":
        _check_two_classes(np.asarray(problem.y), live, to_fit)
    elif problem.loss.targets == "classes":
        _check_classes(np.asarray(problem.y), problem.outputs if to_fit else outputs, live, to_fit)


def check_solver(solver: object) -> None:
    if solver is not None and not isinstance(solver, NamedSolver):
        raise TypeError(
            f"solver is {solver!r}. Pass an instance from jaxerm.solvers, such as Newton(), or "
            "None to pick one automatically."
        )


def check_scores(needed: tuple[int, ...], fitted: tuple[int, ...]) -> None:
    if needed != fitted:
        raise ValueError(
            f"The solution gives each row a score of shape {fitted}, but this problem's y and loss "
            f"need {needed}. Pass targets like those that it was fitted to."
        )


def check_lams(lams: Array) -> None:
    _require_non_negative(lams, "The penalty strength λ (lam)", "position")


def check_size(lanes: int, size: int) -> None:
    if lanes * size > MOST_RESULTS:
        raise ValueError(
            f"{lanes:,} models of {size:,} coefficients are more than one call returns "
            f"({MOST_RESULTS:,} numbers). Use fewer λ, or split the targets between calls."
        )


def explain_columns(problem: Problem) -> None:
    """Raise the reason why a pass over X found it unusable."""
    X = problem.X if is_sparse(problem.X) else np.asarray(problem.X)
    require_finite(X, "X", problem.columns)
    live = slice(None) if problem.weights is None else np.ravel(problem.weights) > 0
    with np.errstate(over="ignore"):
        counted = X[live].astype(float)
        ranges = as_numbers(counted.max(0) - counted.min(0), "ranges").ravel()
    narrowest, widest = spread_limits(np.dtype(float))
    for column in np.flatnonzero((ranges > 0) & ((ranges < 1e6 * narrowest) | (ranges > widest))):
        place = describe_column(int(column), problem.columns)
        raise ValueError(
            f"X, {place}, spans {ranges[column]:.1e}, outside the supported range of "
            f"{narrowest:.0e} to {widest:.0e}. Rescale it."
        )
    raise ValueError("The squares of y or of the offset overflow. Rescale them.")


def _require_non_negative(values: Array, argument: str, unit: str) -> None:
    values = np.asarray(values)
    if not (allowed := values >= 0).all():
        first = int(allowed.argmin())
        where = f" at {unit} {first}" if values.size > 1 else ""
        raise ValueError(
            f"{argument} must not be negative or NaN, but has {values.flat[first]}{where}. "
            "Use zero or a positive number."
        )


def _check_two_classes(y: np.ndarray, live: Array, to_fit: bool) -> None:
    positive, lowest = y == 1, y.min()
    if lowest not in (-1, 0, 1) or not (positive | (y == lowest)).all():
        labels = np.unique(y)
        raise ValueError(
            f"y holds the labels {labels[:6].tolist()}{' and more' * (len(labels) > 6)}, but a "
            "two-class loss takes {0, 1}, {-1, +1} or booleans. Pass `y == positive_label`, or "
            "use the softmax loss for more classes."
        )
    if to_fit and (positive[live].all(0) | ~positive[live].any(0)).any():
        raise ValueError(_ONE_CLASS)


def _check_classes(y: np.ndarray, outputs: int | None, live: Array, to_fit: bool) -> None:
    if y.ndim == 2:
        bad = (y < 0).any(1) | (abs(y.sum(1) - 1) >= 1e-4)
        if bad.any():
            raise ValueError(
                f"Row {bad.argmax()} of y is not one-hot. For softmax, pass rows that are never "
                "negative and sum to 1, or a vector of class numbers."
            )
        present = y[live].any(0)
    else:
        bad = (
            (y < 0)
            | (y != np.floor(y.astype(float)))
            | (y.astype(float) >= (outputs or MOST_CLASSES))
        )
        if bad.any():
            raise ValueError(
                f"y has the label {y[bad.argmax()]} at row {bad.argmax()}, but softmax takes the "
                f"labels 0 to K − 1, with K up to {outputs or MOST_CLASSES}. {_ENCODE}"
            )
        counts = np.bincount(y.astype(int))
        present = np.bincount(y[live].astype(int)) > 0
        if to_fit and outputs is None and present.sum() > 1 and not counts.all():
            raise ValueError(
                f"y has no row of class {counts.argmin()}, but softmax takes the labels 0 to "
                f"K − 1. {_ENCODE} If the class is only absent from these rows, pass outputs=K."
            )
    if to_fit and present.sum() < 2:
        raise ValueError(_ONE_CLASS)


_ENCODE = "Encode them with numpy.unique(y, return_inverse=True)."
_ONE_CLASS = (
    "y has only one class among the rows with positive weight, so there is nothing to separate. "
    "Include rows of at least two classes."
)
