"""A fitted model, or an array of them."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.convert import (
    Names,
    as_numbers,
    column_names,
    match_columns,
    require_finite,
    shape_offset,
)
from jaxerm.pytree import Array, full_precision, is_traced, pytree, static
from jaxerm.status import Status


@pytree
class Solution:
    """One model; or, from `sweep` and `vmap`, many along leading axes, where `path[i]` is one."""

    coef: Array
    """Shape (columns,) or (columns, outputs), so that `X @ coef + intercept` is the score."""
    intercept: Array
    lam: Array
    objective: Array
    """The mean loss plus λ times the penalty."""
    status: Array
    steps: Array
    """How many trial points the solver evaluated."""
    negative_label: Array
    """How a two-class problem wrote its negative class: 0, −1 or False."""
    loss: str = static()
    targets: str = static()
    """What the loss takes as targets; see `Loss.targets`."""
    method: str = static()
    columns: Names = static()
    """The column names, when X came as a frame."""

    @property
    def params(self) -> dict[str, Array]:
        return {"coef": self.coef, "intercept": self.intercept}

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED

    def __len__(self) -> int:
        if np.ndim(self.objective) == 0:
            raise TypeError("This solution is a single model. Only a path can be indexed.")
        return len(self.objective)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Solution":
        len(self)
        return with_named_status(jax.tree.map(lambda leaf: leaf[index], self))

    def __iter__(self) -> Iterator["Solution"]:
        return (self[index] for index in range(len(self)))

    @full_precision
    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Scores, shaped (rows,) or (rows, outputs) after any leading axes of the solution.

        A frame's columns are matched by name.
        """
        lanes, names = np.ndim(self.objective), column_names(X)
        if names is None and self.columns and hasattr(X, "iloc"):
            names = tuple(map(str, X.index))  # one row of a pandas frame
        rows = match_columns(as_numbers(X, "X"), names, self.columns, self.coef.shape[lanes])
        offset = as_numbers(0 if offset is None else offset, "offset")
        plain = not is_traced((self, rows, offset))
        xp = np if plain and not isinstance(rows, jax.Array) else jnp
        table, coef = (
            rows[None] if rows.ndim == 1 else rows,
            xp.moveaxis(xp.asarray(self.coef), lanes, 0),
        )
        with np.errstate(invalid="ignore"):
            scores = (table @ coef.reshape(len(coef), -1)).reshape(-1, *coef.shape[1:])
        scores = xp.moveaxis(scores + xp.asarray(self.intercept), 0, lanes)
        if offset.ndim or is_traced(offset) or offset:
            scores = scores + xp.asarray(shape_offset(offset, scores.shape[lanes:]))
        if not is_traced(scores) and not xp.isfinite(scores).all():
            require_finite(table, "X", self.columns)
            require_finite(offset, "offset")
        return scores if rows.ndim == 2 else scores.squeeze(lanes)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Class probabilities along the last axis. For `logistic`: negative, then positive."""
        if self.loss not in ("logistic", "softmax"):
            raise ValueError(
                f"The {self.loss} loss does not define class probabilities. Use `predict` for "
                "scores, or fit with the logistic or softmax loss."
            )
        scores = self.predict(X, offset=offset)
        xp = scores.__array_namespace__()
        if self.targets == "two classes":
            scores = xp.stack([xp.zeros_like(scores), scores], -1)
        odds = xp.exp(scores - scores.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def predict_labels(self, X: Any, *, offset: Any = None) -> Array:
        """The likeliest class, written as in training. A score of exactly 0 is positive."""
        if self.loss == "squared":
            raise ValueError("The squared loss does not predict classes. Use `predict`.")
        scores = self.predict(X, offset=offset)
        xp = scores.__array_namespace__()
        lanes = np.ndim(self.objective)
        if self.targets != "two classes" and self.coef.ndim == lanes + 2:
            return scores.argmax(-1)
        negative = xp.expand_dims(self.negative_label, tuple(range(lanes, scores.ndim)))
        return xp.where(scores >= 0, xp.ones_like(negative), negative)

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.coef, "shape"):
            return f"Solution(coef={self.coef!r})"
        shape, lams = np.shape(self.objective), np.asarray(self.lam)
        coef = np.asarray(self.coef)
        nonzero = np.count_nonzero(coef, axis=tuple(range(len(shape), coef.ndim)))
        title = f"{' × '.join(map(str, shape))} models" if shape else "one model"
        return summarise(
            f"Solution: {title}, {self.loss} loss",
            {
                "status": count_statuses(self.status),
                "λ": _span(lams),
                "objective": _span(np.asarray(self.objective)),
                "non-zero": f"{_span(nonzero)} of {int(np.prod(coef.shape[len(shape) :]))}",
                "steps": f"{_span(np.asarray(self.steps))} ({self.method})",
            },
        )


def with_named_status(solution: Solution) -> Solution:
    """A single NumPy model reports a `Status`, rather than its number."""
    if isinstance(solution.status, np.generic):
        return dataclasses.replace(solution, status=Status(solution.status.item()))
    return solution


def count_statuses(status: Array) -> str:
    counts = Counter(np.ravel(status).tolist())
    if np.ndim(status) == 0:
        return Status(int(status)).name
    return ", ".join(f"{count} {Status(code).name}" for code, count in sorted(counts.items()))


def summarise(title: str, facts: dict[str, str]) -> str:
    width = max(map(len, facts))
    return "\n".join([title, *(f"  {name:<{width}}  {fact}" for name, fact in facts.items())])


def _span(values: np.ndarray) -> str:
    if values.size == 0:
        return "none"
    low, high = f"{np.min(values):.6g}", f"{np.max(values):.6g}"
    return low if low == high else f"{low} to {high}"
