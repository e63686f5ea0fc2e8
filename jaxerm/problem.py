"""What to minimise: data, loss and penalty."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxerm.data.convert import Names, as_numbers, column_names
from jaxerm.losses import Loss, as_loss
from jaxerm.models import Linear
from jaxerm.penalties import L2, Penalty
from jaxerm.pytree import Array, is_traced

_LEAVES = ("X", "y", "loss", "penalty", "weights", "offset", "bounds", "model")
_OPTIONS = ("intercept", "standardize", "outputs")
_INFERRED = ("columns", "classes")


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Problem:
    """The objective  Σᵢ sᵢ·loss(zᵢ, yᵢ) / Σᵢ sᵢ + λ·penalty(w),  with z = X w + b + offset.

    Args:
        X: rows × columns, as an array, a list, a pandas or polars frame, or a PyTorch tensor.
        y: a target for each row. With shape (rows, targets), an elementwise loss sums over them.
        loss: one of `jaxerm.losses`, or any smooth function `f(score, target)` of one example.
        penalty: one of `jaxerm.penalties`.
        weights: the row weights s. Only their proportions matter.
        offset: a known part of each score.
        intercept: whether to fit b, which is never penalised.
        standardize: penalise each coefficient times its column's standard deviation.
            Results are in the data's own units either way.
        outputs: the width of the score, where it cannot be read from `y`.

    A problem is an immutable pytree. It refers to the caller's arrays, and never changes them.
    """

    X: Array
    y: Array
    loss: Loss
    penalty: Penalty
    weights: Array | None
    offset: Array | None
    bounds: tuple[Array, Array] | None
    model: Linear
    intercept: bool
    standardize: bool
    outputs: int | None
    columns: Names
    """The column names, when X came as a frame."""
    classes: int | None
    """The number of classes, noted while the labels can still be read: a trace hides them."""

    def __init__(
        self,
        X: Any,
        y: Any,
        loss: Callable[[Array, Array], Array],
        penalty: Penalty = L2(),  # noqa: B008 (immutable)
        *,
        weights: Any = None,
        offset: Any = None,
        intercept: bool = True,
        standardize: bool = False,
        bounds: tuple[Any, Any] | None = None,
        model: Linear = Linear(),  # noqa: B008 (immutable)
        outputs: int | None = None,
    ) -> None:
        y, loss = as_numbers(y, "y"), as_loss(loss)
        if loss.targets == "classes" and y.shape[1:] == (1,):
            y = y[:, 0]
        if isinstance(penalty, Penalty) and penalty.factors is not None:
            factors = as_numbers(penalty.factors, "factors")
            penalty = dataclasses.replace(penalty, factors=factors)  # type: ignore[type-var]
        vars(self).update(
            X=as_numbers(X, "X"),
            y=y,
            loss=loss,
            penalty=penalty,
            weights=None if weights is None else as_numbers(weights, "weights"),
            offset=None if offset is None else as_numbers(offset, "offset"),
            bounds=bounds,
            model=model,
            intercept=bool(intercept),
            standardize=bool(standardize),
            outputs=outputs,
            columns=column_names(X),
            classes=_count_classes(y) if loss.targets == "classes" and outputs is None else None,
        )

    def replace(self, **fields: Any) -> "Problem":
        """A copy with some of the constructor's arguments changed."""
        new = Problem(**{name: getattr(self, name) for name in _LEAVES + _OPTIONS} | fields)
        if "X" not in fields:
            vars(new)["columns"] = self.columns
        if is_traced(new.y) and new.loss.targets == "classes":
            vars(new)["classes"] = self.classes
        return new

    def __repr__(self) -> str:
        shape = " × ".join(map(str, getattr(self.X, "shape", "?")))
        return f"Problem({shape}, {self.loss.name} loss, {type(self.penalty).__name__} penalty)"


def _count_classes(y: Array) -> int | None:
    if is_traced(y) or y.ndim != 1 or y.size == 0:
        return None
    largest = float(np.asarray(y).max())
    return int(largest) + 1 if np.isfinite(largest) else None


def _flatten(problem: Problem) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [(jax.tree_util.GetAttrKey(name), getattr(problem, name)) for name in _LEAVES]
    return leaves, tuple(getattr(problem, name) for name in _OPTIONS + _INFERRED)


def _unflatten(structure: tuple[Any, ...], leaves: Any) -> Problem:
    # JAX rebuilds pytrees around placeholders, which the constructor could not convert.
    problem = object.__new__(Problem)
    vars(problem).update(zip(_LEAVES + _OPTIONS + _INFERRED, (*leaves, *structure), strict=True))
    return problem


jax.tree_util.register_pytree_with_keys(Problem, _flatten, _unflatten)
