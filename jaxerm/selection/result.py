"""The outcome of cross-validation, and the choice of λ from it."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxerm.selection.folds import Fold
from jaxerm.solution import Solution, count_statuses, summarise


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """Held-out scores along a grid. With a λ for each target, arrays gain a last axis for those."""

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
        return ~np.isnan(self.scores).all(1, keepdims=True)

    @cached_property
    def mean(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.scores.sum(0, where=self.scored_folds) / self.scored_folds.sum(0)

    @cached_property
    def standard_error(self) -> np.ndarray:
        """Of the mean over folds; 0 for a single fold."""
        count = self.scored_folds.sum(0)
        with np.errstate(invalid="ignore"):
            squares = np.square(self.scores - self.mean).sum(0, where=self.scored_folds)
            return np.sqrt(squares / np.maximum(count - 1, 1) / count)

    @property
    def least_badness(self) -> float:
        return float(np.nan_to_num(self._badness.min(0), posinf=0).sum())

    @cached_property
    def index_best(self) -> Any:
        """Among equal scores, the largest λ wins."""
        return self._largest_lam_within(0)

    @cached_property
    def index_1se(self) -> Any:
        return self._largest_lam_within(np.nan_to_num(self._at_best(self.standard_error)))

    @property
    def lam_best(self) -> Any:
        return self.lams[self.index_best]

    @property
    def lam_1se(self) -> Any:
        """The largest λ whose mean score is within one standard error of the best."""
        return self.lams[self.index_1se]

    def improves_beyond(self, end: int) -> bool:
        """Whether the best λ is the one at `end`, and the scores are still improving there."""
        lam, badness = self.lams[end], self._badness
        if lam in (0, np.inf) or (self.lams == lam).all():
            return False
        with np.errstate(divide="ignore", invalid="ignore"):
            decades = np.where(self.lams == lam, np.nan, abs(np.log10(self.lams / lam)))
            gain = badness[np.nanargmin(np.minimum(abs(decades - 0.5), 1e3))] - badness[end]
            span = badness.max(0, where=np.isfinite(badness), initial=-np.inf) - badness[end]
        error = np.where(self.standard_error[end] > 0, self.standard_error[end], np.inf)
        negligible = np.maximum(np.minimum(1e-3 * abs(self.mean[end]), 0.1 * error), 1e-8 * span)
        return bool(((self.lam_best == lam) & (gain > negligible) & (gain < np.inf)).any())

    @cached_property
    def _badness(self) -> np.ndarray:
        """The mean score, turned so that lower is better, and NaN is worst."""
        return np.where(
            np.isnan(self.mean), np.inf, -self.mean if self.greater_is_better else self.mean
        )

    def _at_best(self, table: np.ndarray) -> np.ndarray:
        return np.take_along_axis(table, np.asarray(self.index_best)[None], 0)[0]

    def _largest_lam_within(self, margin: Any) -> Any:
        within = self._badness <= self._badness.min(0) + margin
        return np.where(within.T, self.lams, -1).argmax(-1)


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
        def describe(index: Any) -> str:
            if np.ndim(index):
                lams = self.lams[index]
                return f"{lams.min():.4g} to {lams.max():.4g} over {len(lams)} targets"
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
