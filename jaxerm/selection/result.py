"""The outcome of cross-validation, and the choice of λ from it."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxerm.selection.folds import Fold
from jaxerm.solution import Solution, count_statuses, summarise


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """Held-out scores along a grid."""

    lams: np.ndarray
    scores: np.ndarray
    """Fold × λ."""
    status: np.ndarray
    """Fold × λ."""
    metric: str
    greater_is_better: bool

    @cached_property
    def scored_folds(self) -> np.ndarray:
        """Which folds count. One that has no score at any λ is left out."""
        return ~np.isnan(self.scores).all(1)

    @cached_property
    def mean(self) -> np.ndarray:
        return self.scores[self.scored_folds].mean(0)

    @cached_property
    def standard_error(self) -> np.ndarray:
        """Of the mean over folds; 0 for a single fold."""
        scores = self.scores[self.scored_folds]
        with np.errstate(invalid="ignore"):
            return scores.std(0, ddof=len(scores) > 1) / np.sqrt(len(scores))

    @cached_property
    def badness(self) -> np.ndarray:
        """The mean score, turned so that lower is better, and NaN is worst."""
        return np.where(
            np.isnan(self.mean), np.inf, -self.mean if self.greater_is_better else self.mean
        )

    @cached_property
    def index_best(self) -> int:
        """Among equal scores, the largest λ wins."""
        return self._largest_lam_within(0)

    @cached_property
    def index_1se(self) -> int:
        return self._largest_lam_within(np.nan_to_num(self.standard_error[self.index_best]))

    @property
    def lam_best(self) -> float:
        return float(self.lams[self.index_best])

    @property
    def lam_1se(self) -> float:
        """The largest λ whose mean score is within one standard error of the best."""
        return float(self.lams[self.index_1se])

    def improves_beyond(self, end: int) -> bool:
        """Whether the best λ is the one at `end`, and the scores are still improving there."""
        lam, best = self.lams[end], self.index_best
        others = np.flatnonzero((self.lams != lam) & np.isfinite(self.badness))
        if self.lams[best] != lam or lam in (0, np.inf) or not len(others):
            return False
        with np.errstate(divide="ignore"):
            decades = abs(np.log10(self.lams[others] / lam))
        gain = self.badness[others[abs(decades - 0.5).argmin()]] - self.badness[best]
        negligible = min(1e-3 * abs(self.mean[best]), 0.1 * self.standard_error[best] or np.inf)
        return bool(
            gain > max(negligible, 1e-8 * (self.badness[others].max() - self.badness[best]))
        )

    def _largest_lam_within(self, margin: float) -> int:
        return int(np.where(self.badness <= self.badness.min() + margin, self.lams, -1).argmax())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Curve):
    """What `cross_validate` returns. With `over`, the fields describe the winning combination."""

    best: Solution
    """The model at `lam_best`, fitted on all rows."""
    path: Solution | None
    """The models at every λ, fitted on all rows."""
    fold_paths: list[Solution] | None
    folds: list[Fold]
    predictions: np.ndarray | None
    """Each row's score at `lam_best`, from the folds that held it out; NaN if none did."""
    hyperparameters: dict[str, Any]
    """The winning values of those in `over`."""
    candidates: list[tuple[dict[str, Any], Curve]]
    """Every combination of the values in `over`, with its scores."""

    def __repr__(self) -> str:
        def describe(index: int) -> str:
            score = f"{self.mean[index]:.5g} ± {self.standard_error[index]:.2g}"
            return f"{self.lams[index]:.4g}  ({self.metric} {score})"

        return summarise(
            f"Cross-validation: {len(self.scores)} folds × {len(self.lams)} λ "
            f"from {self.lams.max():.3g} to {self.lams.min():.3g}",
            {
                **{name: str(value) for name, value in self.hyperparameters.items()},
                "lam_best": describe(self.index_best),
                "lam_1se": describe(self.index_1se),
                "non-zero": f"{np.count_nonzero(self.best.coef)} of {self.best.coef.size}",
                "fold fits": count_statuses(self.status),
            },
        )
