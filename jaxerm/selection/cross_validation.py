"""`cross_validate`. A fold is the same problem with other weights, so X is never copied for it."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxerm.data.gram import Summary, merge
from jaxerm.fitting import checks
from jaxerm.fitting.evaluate import mean_losses, metric_scores
from jaxerm.fitting.grid import geometric_grid
from jaxerm.fitting.job import Job, open_job
from jaxerm.fitting.solve import fit_or_explain, is_count, resolve_grid
from jaxerm.losses import Loss, as_loss
from jaxerm.metrics import Metric
from jaxerm.problem import Problem
from jaxerm.selection.folds import Fold, is_partition, make_folds
from jaxerm.selection.hyperparameters import combinations, with_hyperparameters
from jaxerm.selection.result import CrossValidation, Curve
from jaxerm.solution import Solution
from jaxerm.solvers.choose import uses_gram
from jaxerm.solvers.named import NamedSolver
from jaxerm.status import Status

_GRID_EXTENSIONS = 3
_MOST_SUMMARY_VALUES = 20_000_000


class CrossValidationWarning(UserWarning):
    """The grid or the folds may have kept cross-validation from finding the best model."""


def cross_validate(
    problem: Problem,
    lams: Any = 100,
    *,
    folds: Any = 5,
    groups: Any = None,
    metric: Metric | Callable | None = None,
    seed: int = 0,
    over: Mapping[str, Iterable[Any]] | None = None,
    predictions: bool = False,
    keep_path: bool = True,
    solver: NamedSolver | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> CrossValidation:
    """Choose λ by held-out score, and fit it on all rows.

    Args:
        problem: the data, loss and penalty. Standardisation uses each fold's training rows only.
        lams: an array of λ, or a count. A counted grid is extended while its scores still improve.
        folds: a count (shuffled, and stratified for classes), a list of `(train, test)` index
            pairs, or a scikit-learn splitter.
        groups: a label for each row; rows that share one stay in the same fold.
        metric: one of `jaxerm.metrics`, or a loss `f(score, target)`. By default the problem's.
        seed: fixes the shuffle.
        over: other hyperparameters to try on the same folds, such as `{"l1_ratio": [0.5, 1]}`.
        predictions: also return each row's out-of-fold score at the best λ.
        keep_path: False keeps only the best model, to save memory.
        solver, tol, max_steps: as for `solve`.
    """
    scorer = metric if metric is None or isinstance(metric, Metric) else as_loss(metric)
    settings = combinations(over)
    with open_job(problem, lams, tol=tol, max_steps=max_steps, solver=solver, seed=seed) as job:
        if not job.plain:
            raise TypeError(
                "cross_validate cannot run under a JAX transformation. Call it plainly, or map "
                "sweep over the folds' weights."
            )
        splits = _Splits(job, make_folds(problem, folds, groups, seed))
        problems = [with_hyperparameters(problem, values) for values in settings]
        for candidate in problems if over else ():
            checks.check_structure(candidate)
            checks.check_values(candidate, to_fit=True)

        curves, winner = [], None
        for number, (values, candidate) in enumerate(zip(settings, problems, strict=True)):
            trial = _search(
                job.with_problem(candidate), splits, lams, scorer, keep_path, len(settings) - number
            )
            curves.append((values, trial.curve))
            _warn_about_fits(trial)
            if winner is None or trial.curve.badness.min() < winner[1].curve.badness.min():
                winner = values, trial
        assert winner is not None
        values, trial = winner
        _warn_about_choice(trial, splits)
        return CrossValidation(
            **{field.name: getattr(trial.curve, field.name) for field in dataclasses.fields(Curve)},
            best=trial.path[trial.curve.index_best]
            if keep_path
            else _copy(trial.path, trial.curve.index_best),
            path=trial.path if keep_path else None,
            fold_paths=trial.fold_paths if keep_path else None,
            folds=splits.folds,
            predictions=_out_of_fold(trial, splits) if predictions else None,
            hyperparameters=values,
            candidates=curves,
        )


class _Splits:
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

    def training_jobs(self, job: Job) -> Iterator[Job]:
        for number, (train, _) in enumerate(self.folds):
            weights = self.weights * np.bincount(train, minlength=len(self.weights))
            fold = job.with_problem(job.problem.replace(weights=weights))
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


class _Trial(NamedTuple):
    job: Job
    curve: Curve
    path: Solution
    fold_paths: list[Solution]


def _search(
    job: Job,
    splits: _Splits,
    lams: Any,
    scorer: Metric | Loss | None,
    keep: bool,
    searches_left: int,
) -> _Trial:
    """Cross-validate one problem, stretching a default grid until it contains the best λ."""
    job, grid, start = resolve_grid(splits.whole(job), lams)
    if grid.ndim != 1:
        raise ValueError(f"lams has shape {grid.shape}. Pass a count or a vector of λ.")
    rows, columns = job.problem.X.shape
    for _ in range(1 + _GRID_EXTENSIONS):
        fits = searches_left * (len(splits.folds) + 1) * len(grid) * (job.layout.targets or 1)
        job.progress.total = job.progress.finished + fits
        trial = _try_grid(job, splits, grid, start, scorer, keep)
        if not is_count(lams) or not trial.curve.improves_beyond(len(grid) - 1):
            break
        grid = geometric_grid(grid[0], grid[-1] * (1e-4 if rows > columns else 1e-2), len(grid))
    return trial


def _try_grid(
    job: Job,
    splits: _Splits,
    lams: np.ndarray,
    start: Any,
    scorer: Metric | Loss | None,
    keep: bool,
) -> _Trial:
    whole, method = fit_or_explain(job, lams, start)
    # A fit with no minimiser has run far from anywhere useful to start.
    start = np.where(
        (whole.status == Status.CONVERGED)[..., None, None], whole.coefficients, np.nan
    )
    scoring_job = (
        job.with_problem(job.problem.replace(loss=scorer)) if isinstance(scorer, Loss) else job
    )
    scores, statuses, fold_paths = [], [], []
    for number, fold_job in enumerate(splits.training_jobs(job)):
        fit, fold_method = fold_job.fit(lams, start)
        path, rows = job.solution(fit, lams, fold_method), splits.rows_to_score(job.problem, number)
        if not len(rows):
            values = np.nan
        elif isinstance(scorer, Metric):
            values = metric_scores(_take_rows(job.problem, rows), path, scorer)
        else:
            values = mean_losses(scoring_job, fit.coefficients, rows)
        scores.append(np.where(np.isnan(path.objective), np.nan, values))
        statuses.append(path.status)
        fold_paths += [path] * keep
    name = f"{job.problem.loss.name} loss" if scorer is None else scorer.name
    greater = isinstance(scorer, Metric) and scorer.greater_is_better
    curve = Curve(lams, np.array(scores, float), np.array(statuses), name, greater)
    if not curve.scored_folds.any() or np.isnan(curve.mean).all():
        raise ValueError(
            f"No λ has a {name} score in every fold. Each fold needs test rows with weight, "
            "training rows of two classes or more, and a metric that is defined on its test "
            "rows. Use fewer folds, or another metric."
        )
    return _Trial(job, curve, job.solution(whole, lams, method), fold_paths)


def _take_rows(problem: Problem, rows: np.ndarray) -> Problem:
    fields = {name: getattr(problem, name) for name in ("X", "y", "weights", "offset")}
    return problem.replace(
        **{name: jax.device_get(values)[rows] for name, values in fields.items() if np.ndim(values)}
    )


def _copy(path: Solution, index: int) -> Solution:
    """One model, without a view that would keep the whole path alive."""
    return path[[index]][0]


def _out_of_fold(trial: _Trial, splits: _Splits) -> np.ndarray:
    job, index = trial.job, trial.curve.index_best
    totals = np.zeros((len(splits.weights), *job.layout.score_shape))
    counts = np.zeros_like(totals)
    best = trial.path[[index]]
    for number, fold_job in enumerate(splits.training_jobs(job)):
        if trial.fold_paths:
            model = trial.fold_paths[number][index]
        else:
            fit, method = fold_job.fit(best.lam, job.coefficients_of(best.coef, best.intercept))
            model = job.solution(fit, best.lam, method)[0]
        test = splits.folds[number][1]
        held_out = _take_rows(job.problem, test)
        totals[test] += model.predict(held_out.X, offset=held_out.offset)
        counts[test] += 1
    return totals / np.where(counts > 0, counts, np.nan)


def _warn_about_fits(trial: _Trial) -> None:
    statuses = np.vstack([trial.curve.status, trial.path.status])
    trial.job.warn_unconverged(statuses, trial.curve.lams, stacklevel=3)


def _warn_about_choice(trial: _Trial, splits: _Splits) -> None:
    curve, messages = trial.curve, []
    for number, classes in splits.missing_classes.items():
        messages.append(
            f"Fold {number} has no training rows of class {', '.join(map(str, classes))}, so it "
            "was fitted and scored without them. Use stratified folds, or merge rare classes."
        )
    if not curve.scored_folds.all():
        messages.append(
            f"Folds {np.flatnonzero(~curve.scored_folds).tolist()} have no score and were left "
            "out: their training or test rows lack a class, or weight. Use fewer folds."
        )
    top, bottom = int(curve.lams.argmax()), int(curve.lams.argmin())
    if curve.improves_beyond(bottom):
        messages.append(_CUT_OFF.format(curve.lam_best, "smallest", "smaller"))
    if curve.improves_beyond(top) and not _is_empty(trial, top):
        messages.append(_CUT_OFF.format(curve.lam_best, "largest", "larger"))
    for message in messages:
        warnings.warn(message, CrossValidationWarning, stacklevel=3)


def _is_empty(trial: _Trial, index: int) -> bool:
    """Whether the penalised coefficients are all zero, so that a larger λ changes nothing."""
    penalised = trial.job.batch.members.factors[0] > 0
    return not trial.path.coef[index][penalised].any()


_CUT_OFF = (
    "The best λ, {:.3g}, is the {} in the grid, and the score is still improving there, so the "
    "grid cuts the optimum off. Pass lams with {} values."
)
