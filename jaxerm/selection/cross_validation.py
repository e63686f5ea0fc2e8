"""`cross_validate`."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxerm.fitting import checks
from jaxerm.fitting.evaluate import mean_losses, metric_scores
from jaxerm.fitting.grid import geometric_grid
from jaxerm.fitting.job import Job, open_job
from jaxerm.fitting.solve import fit_or_explain, is_count, resolve_grid
from jaxerm.losses import Loss, as_loss
from jaxerm.metrics import Metric
from jaxerm.problem import Problem
from jaxerm.selection.folds import make_folds
from jaxerm.selection.hyperparameters import combinations, with_hyperparameters
from jaxerm.selection.per_target import check_per_target, score_targets
from jaxerm.selection.result import CrossValidation, Curve
from jaxerm.selection.splits import Splits, take_rows
from jaxerm.solution import Solution
from jaxerm.solvers.named import NamedSolver
from jaxerm.status import Status

_GRID_EXTENSIONS = 3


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
    per_target: bool = False,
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
        per_target: with several targets, choose a λ for each. No paths are kept.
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
        if per_target:
            check_per_target(job, scorer)
        splits = Splits(job, make_folds(problem, folds, groups, seed))
        problems = [with_hyperparameters(problem, values) for values in settings]
        for candidate in problems if over else ():
            checks.check_structure(candidate)
            checks.check_values(candidate, to_fit=True)

        attempt = _try_each_target if per_target else partial(_try_grid, keep=keep_path)
        curves: list[tuple[dict[str, Any], Curve]] = []
        for number, (values, candidate) in enumerate(zip(settings, problems, strict=True)):
            candidate_job = splits.whole(job.with_problem(candidate))
            trial = _search(
                candidate_job, splits, lams, partial(attempt, scorer=scorer), len(settings) - number
            )
            job.warn_unconverged(*trial.statuses, stacklevel=2)
            if all(trial.curve.least_badness < curve.least_badness for _, curve in curves):
                winner, chosen = trial, values
            curves.append((values, trial.curve))

        _warn_about_choice(winner, splits, is_count(lams))
        curve, best = winner.curve, winner.best
        models = [path[curve.index_best] for path in winner.fold_paths or ()]
        return CrossValidation(
            **{field.name: getattr(curve, field.name) for field in dataclasses.fields(Curve)},
            best=best,
            path=winner.path,
            fold_paths=winner.fold_paths,
            folds=splits.folds,
            predictions=splits.out_of_fold(winner.job, best, models) if predictions else None,
            hyperparameters=chosen,
            candidates=curves,
        )


class _Trial(NamedTuple):
    job: Job
    curve: Curve
    best: Solution
    path: Solution | None
    fold_paths: list[Solution] | None
    statuses: tuple[np.ndarray, np.ndarray]
    """Those of all the fits, with λ along the last axis; and those λ."""


def _search(
    job: Job, splits: Splits, lams: Any, attempt: Callable[..., _Trial], searches_left: int
) -> _Trial:
    """Cross-validate one problem, stretching a default grid until it contains the best λ."""
    job, grid, start = resolve_grid(job, lams)
    if grid.ndim != 1:
        raise ValueError(f"lams has shape {grid.shape}. Pass a count or a vector of λ.")
    rows, columns = job.problem.X.shape
    for _ in range(1 + _GRID_EXTENSIONS):
        fits = searches_left * (len(splits.folds) + 1) * len(grid) * (job.layout.targets or 1)
        job.progress.total = job.progress.finished + fits
        trial = attempt(job, splits, grid, start)
        if not is_count(lams) or not trial.curve.improves_beyond(len(grid) - 1):
            break
        grid = geometric_grid(grid[0], grid[-1] * (1e-4 if rows > columns else 1e-2), len(grid))
    return trial


def _try_grid(
    job: Job, splits: Splits, lams: np.ndarray, start: Any, scorer: Metric | Loss | None, keep: bool
) -> _Trial:
    whole, method = fit_or_explain(job, lams, start)
    # A fit with no minimiser has run far from anywhere useful to start. A solver that runs as
    # written stops short of the minimum, where a start from all rows would leak the test rows.
    usable = (whole.status == Status.CONVERGED) & (not job.runs_as_written)
    start = np.where(usable[..., None, None], whole.coefficients, np.nan)
    scoring = (
        job.with_problem(job.problem.replace(loss=scorer)) if isinstance(scorer, Loss) else job
    )
    scores, statuses, fold_paths = [], [], []
    for number, fold_job in enumerate(splits.training_jobs(job)):
        fit, fold_method = fold_job.fit(lams, start)
        path, rows = job.solution(fit, lams, fold_method), splits.rows_to_score(job.problem, number)
        if not len(rows):
            values = np.nan
        elif isinstance(scorer, Metric):
            values = metric_scores(take_rows(job.problem, rows), path, scorer)
        else:
            values = mean_losses(scoring, fit.coefficients, rows).sum(0)
        scores.append(np.where(np.isnan(path.objective), np.nan, values))
        statuses.append(path.status)
        fold_paths += [path] * keep
    curve = _curve(job, lams, np.array(scores, float), np.array(statuses), scorer)
    path = job.solution(whole, lams, method)
    # Indexing by a list copies, so that the one model does not keep the whole path alive.
    best, everything = path[[curve.index_best]][0], np.vstack([curve.status, path.status])
    return _Trial(job, curve, best, path if keep else None, fold_paths or None, (everything, lams))


def _try_each_target(
    job: Job, splits: Splits, lams: np.ndarray, start: Any, scorer: Metric | Loss | None
) -> _Trial:
    fit_or_explain(job, lams[:1], np.nan)  # bad input should fail before the long part
    curve = _curve(job, lams, *score_targets(job, splits, lams, scorer), scorer=scorer)
    chosen = curve.lam_best[None]
    fit, method = fit_or_explain(job, chosen, np.nan)
    job.warn_unconverged(fit.status, chosen, stacklevel=4)
    best = job.solution(fit, chosen, method)[0]
    return _Trial(job, curve, best, None, None, (curve.status.swapaxes(1, 2), lams))


def _curve(
    job: Job, lams: np.ndarray, scores: np.ndarray, status: np.ndarray, scorer: Metric | Loss | None
) -> Curve:
    name = f"{job.problem.loss.name} loss" if scorer is None else scorer.name
    curve = Curve(
        lams, scores, status, name, isinstance(scorer, Metric) and scorer.greater_is_better
    )
    if np.isnan(curve.mean).all():
        raise ValueError(
            f"No λ has a {name} score in every fold. Each fold needs test rows with weight, "
            "training rows of two classes or more, and a metric that is defined on its test "
            "rows. Use fewer folds, or another metric."
        )
    return curve


def _warn_about_choice(trial: _Trial, splits: Splits, is_default_grid: bool) -> None:
    curve, messages = trial.curve, []
    for number, classes in splits.missing_classes.items():
        messages.append(
            f"Fold {number} has no training rows of class {', '.join(map(str, classes))}, so it "
            "was fitted and scored without them. Use stratified folds, or merge rare classes."
        )
    if (unscored := ~curve.scored_folds.reshape(len(curve.scores), -1).any(1)).any():
        messages.append(
            f"Folds {np.flatnonzero(unscored).tolist()} have no score and were left "
            "out: their training or test rows lack a class, or weight. Use fewer folds."
        )
    top, bottom = int(curve.lams.argmax()), int(curve.lams.argmin())
    if curve.improves_beyond(bottom):
        messages.append(_CUT_OFF.format(curve.lams[bottom], "smallest", "smaller"))
    # Above a default grid, or a model with no penalised coefficient left, nothing changes.
    is_empty = not trial.best.coef[trial.job.batch.members.factors[0] > 0].any()
    if not (is_default_grid or is_empty) and curve.improves_beyond(top):
        messages.append(_CUT_OFF.format(curve.lams[top], "largest", "larger"))
    for message in messages:
        warnings.warn(message, CrossValidationWarning, stacklevel=3)


_CUT_OFF = (
    "The best λ, {:.3g}, is the {} in the grid, and the score is still improving there, so the "
    "grid cuts the optimum off. Pass lams with {} values."
)
