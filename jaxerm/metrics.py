"""Scores of a whole set of predictions, which know whether higher is better.

The built-in ones run on NumPy arrays and under JAX's transformations alike.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxerm.pytree import Array, is_traced

__all__ = ["Metric", "accuracy", "auc", "average_precision", "r2"]


@dataclasses.dataclass(frozen=True)
class Metric:
    """`f(scores, targets)` for all rows at once. To use row weights, `f` takes `weights` too."""

    f: Callable[..., Any]
    greater_is_better: bool

    @property
    def name(self) -> str:
        return getattr(self.f, "__name__", "metric").strip("_")

    def __call__(self, scores: Array, targets: Array, weights: Array | None = None) -> Array:
        xp = jnp if is_traced((scores, targets, weights)) else np
        scores, targets = xp.asarray(scores), xp.asarray(targets)
        if xp is np and np.isnan(scores).any():
            return np.float64(np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            if weights is None:
                value = self.f(scores, targets)
            elif "weights" in inspect.signature(self.f).parameters:
                value = self.f(scores, targets, weights=xp.asarray(weights, float))
            elif (
                xp is np
                and np.ptp(np.asarray(weights, float)[live := np.asarray(weights) > 0]) == 0
            ):
                value = self.f(scores[live], targets[live])
            else:
                raise ValueError(
                    f"The rows have weights, but the metric {self.name!r} cannot take them. "
                    "Write it as f(scores, targets, weights=None)."
                )
        invalid = ~xp.isfinite(scores).all() | (weights is not None and ~(weights >= 0).all())
        return xp.where(invalid, np.nan, xp.asarray(value, float))[()]


def _namespace_and_weights(scores: Array, weights: Array | None) -> tuple[Any, Array]:
    xp = scores.__array_namespace__()
    return xp, xp.ones(len(scores)) if weights is None else weights


def _one_against_rest(scores: Array, targets: Array) -> tuple[Array, Array]:
    """Columns of scores and of positives: one for each class, or for each two-class target."""
    xp = scores.__array_namespace__()
    if scores.ndim == 1:
        return scores[:, None], (targets > 0)[:, None]
    if targets.ndim == 2:
        return scores, targets > 0
    shifted = scores - scores.max(1, keepdims=True)
    log_probabilities = shifted - xp.log(xp.exp(shifted).sum(1, keepdims=True))
    return log_probabilities, targets[:, None] == xp.arange(scores.shape[1])


def _ranking_metric(
    summary: Callable[..., Array], scores: Array, targets: Array, weights: Array | None
) -> Array:
    """Average `summary` over the columns that have both positive and negative rows."""
    xp, weights = _namespace_and_weights(scores, weights)
    scores, positives = _one_against_rest(scores, targets)
    values = []
    for column, positive in zip(scores.T, positives.T, strict=True):
        order = xp.argsort(-column)
        ranked, hits, misses = (
            -column[order],
            (weights * positive)[order],
            (weights * ~positive)[order],
        )
        hits_so_far, misses_so_far = (xp.append(0, xp.cumsum(part)) for part in (hits, misses))
        # Tied scores share one threshold.
        above, through = (xp.searchsorted(ranked, ranked, side) for side in ("left", "right"))
        each = summary(
            hits_so_far[through], misses_so_far[above], misses_so_far[through], misses.sum()
        )
        value = xp.where(hits > 0, hits * each, 0).sum() / hits.sum()
        values.append(xp.where(misses.sum() > 0, value, np.nan))
    defined = ~xp.isnan(xp.stack(values))
    return xp.where(defined, xp.stack(values), 0).sum() / defined.sum()


def _auc(scores: Array, targets: Array, weights: Array | None = None) -> Array:
    def negatives_below(_: Array, above: Array, through: Array, negatives: Array) -> Array:
        return 1 - 0.5 * (above + through) / negatives

    return _ranking_metric(negatives_below, scores, targets, weights)


def _average_precision(scores: Array, targets: Array, weights: Array | None = None) -> Array:
    def precision(hits: Array, _: Array, misses: Array, __: Array) -> Array:
        return hits / (hits + misses)

    return _ranking_metric(precision, scores, targets, weights)


def _accuracy(scores: Array, targets: Array, weights: Array | None = None) -> Array:
    _, weights = _namespace_and_weights(scores, weights)
    if scores.ndim == 1:
        right = (scores >= 0) == (targets > 0)
    else:
        right = scores.argmax(1) == (targets if targets.ndim == 1 else targets.argmax(1))
    return (weights * right).sum() / weights.sum()


def _r2(scores: Array, targets: Array, weights: Array | None = None) -> Array:
    xp, weights = _namespace_and_weights(scores, weights)
    scores, targets = scores.reshape(len(scores), -1), 1.0 * targets.reshape(len(scores), -1)
    shares = (weights / weights.sum())[:, None]
    centred = targets - targets[weights.argmax()]
    variance = (shares * xp.square(centred - (shares * centred).sum(0))).sum(0)
    explained = 1 - (shares * xp.square(scores - targets)).sum(0) / variance
    return xp.where(variance > 0, explained, 0).sum() / (variance > 0).sum()


accuracy = Metric(_accuracy, greater_is_better=True)
"""The share of rows whose likeliest class is right."""
auc = Metric(_auc, greater_is_better=True)
"""The area under the ROC curve; for several classes, the mean of each against the rest."""
average_precision = Metric(_average_precision, greater_is_better=True)
"""The area under the precision-recall curve, averaged over classes like `auc`."""
r2 = Metric(_r2, greater_is_better=True)
"""The share of variance explained, averaged over the targets that vary."""
