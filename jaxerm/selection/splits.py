"""A problem on each of its folds. A fold is only other weights, so X is never copied for it."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxerm.data.gram import Summary, merge
from jaxerm.fitting.job import Job
from jaxerm.problem import Problem
from jaxerm.selection.folds import Fold, is_partition
from jaxerm.solution import Solution
from jaxerm.solvers.choose import uses_gram

_MOST_SUMMARY_VALUES = 20_000_000


class Splits:
    """The folds, and what every candidate's fits on them have in common."""

    def __init__(self, job: Job, folds: list[Fold]) -> None:
        problem, (rows, columns) = job.problem, job.problem.X.shape
        self.folds = folds
        self.weights = (
            np.ones(rows) if problem.weights is None else np.ravel(problem.weights).astype(float)
        )
        self.missing_classes: dict[int, list[int]] = {}
        self._summaries: list[Summary] = []
        affordable = len(folds) * columns**2 <= _MOST_SUMMARY_VALUES
        if uses_gram(job.with_lams(np.zeros(2))) and affordable and is_partition(folds, rows):
            # One pass over the data gives every fold's Gram matrix, and the whole set's.
            parts = [job.summarise(test) for _, test in folds]
            before = list(itertools.accumulate(parts, merge))
            after = list(itertools.accumulate(parts[::-1], merge))[::-1]
            self._summaries = [after[1], *map(merge, before, after[2:]), *before[-2:]]

    def whole(self, job: Job) -> Job:
        return job.with_summary(self._summaries[-1]) if self._summaries else job

    def training_weights(self, number: int) -> np.ndarray:
        return self.weights * np.bincount(self.folds[number][0], minlength=len(self.weights))

    def training_jobs(self, job: Job) -> Iterator[Job]:
        for number in range(len(self.folds)):
            fold = job.with_problem(job.problem.replace(weights=self.training_weights(number)))
            yield fold.with_summary(self._summaries[number]) if self._summaries else fold

    def rows_to_score(self, problem: Problem, number: int) -> np.ndarray:
        """A fold's test rows, except those without weight or of a class that it never saw."""
        train, test = (rows[self.weights[rows] > 0] for rows in self.folds[number])
        if problem.loss.targets != "classes":
            return test
        y = np.asarray(problem.y)
        if y.ndim == 1:
            unseen = ~np.isin(y[test], y[train])
            missing = np.unique(y[test][unseen]).astype(int)
        else:
            unseen_shares = y[test] * ~y[train].any(0)
            unseen, missing = unseen_shares.any(1), np.flatnonzero(unseen_shares.any(0))
        if unseen.any():
            self.missing_classes[number] = missing.tolist()
        return test[~unseen]

    def out_of_fold(self, job: Job, best: Solution, models: Sequence[Solution]) -> np.ndarray:
        """Each row's mean score from the folds that test it, refitting if `models` is empty."""
        totals = np.zeros((len(self.weights), *job.layout.score_shape))
        counts, lams = np.zeros_like(totals), np.asarray(best.lam)[None]
        start = job.coefficients_of(best.coef[None], np.asarray(best.intercept)[None])
        for number, fold_job in enumerate(self.training_jobs(job)):
            if models:
                model = models[number]
            else:
                fit, method = fold_job.fit(lams, start)
                model = job.solution(fit, lams, method)[0]
            test = self.folds[number][1]
            held_out = take_rows(job.problem, test)
            totals[test] += model.predict(held_out.X, offset=held_out.offset)
            counts[test] += 1
        return totals / np.where(counts > 0, counts, np.nan)


def take_rows(problem: Problem, rows: np.ndarray) -> Problem:
    fields = {name: getattr(problem, name) for name in ("X", "y", "weights", "offset")}
    return problem.replace(
        **{name: jax.device_get(values)[rows] for name, values in fields.items() if np.ndim(values)}
    )
