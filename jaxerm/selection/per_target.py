"""Held-out scores for each of many targets, without holding every target's path."""

import dataclasses

import numpy as np

from jaxerm.data.convert import as_numbers, shape_offset
from jaxerm.fitting.evaluate import mean_losses
from jaxerm.fitting.job import Job
from jaxerm.fitting.layout import Layout
from jaxerm.losses import Loss, squared
from jaxerm.metrics import Metric, r2
from jaxerm.selection.splits import Splits, take_rows
from jaxerm.solvers import svd
from jaxerm.solvers.choose import can_factorise_whole, is_least_squares
from jaxerm.status import Status

_COEFFICIENTS_AT_ONCE = 2_000_000


def check_per_target(job: Job, scorer: Metric | Loss | None) -> None:
    if job.layout.targets is None:
        raise ValueError(
            "per_target needs y of shape (rows, targets) and a loss that treats each target "
            "alone. For a single target, leave it out."
        )
    if isinstance(scorer, Metric) and scorer is not r2:
        raise ValueError(
            f"per_target cannot score by {scorer.name}. Use the loss, jaxerm.metrics.r2, or a "
            "function f(score, target) of one example."
        )


def score_targets(
    job: Job, splits: Splits, lams: np.ndarray, scorer: Metric | Loss | None
) -> tuple[np.ndarray, np.ndarray]:
    """Scores and statuses, each of shape (fold, λ, target)."""
    loss = scorer if isinstance(scorer, Loss) else squared if scorer is r2 else job.problem.loss
    scores = np.full((len(splits.folds), len(lams), job.problem.y.shape[1]), np.nan)
    statuses = np.full(scores.shape, Status.CONVERGED, np.int8)
    for number in range(len(splits.folds)):
        fold = job.with_problem(job.problem.replace(weights=splits.training_weights(number)))
        rows = splits.rows_to_score(job.problem, number)
        if not len(rows):
            continue
        losses = _ridge_losses(fold, splits, lams, rows) if loss.quadratic else None
        if losses is None:
            losses, statuses[number] = _losses_in_chunks(job, fold, lams, rows, loss)
        scores[number] = _explained(job, splits, losses, rows) if scorer is r2 else losses
    return scores, statuses


def _ridge_losses(
    fold: Job, splits: Splits, lams: np.ndarray, rows: np.ndarray
) -> np.ndarray | None:
    """Every λ and target from one decomposition, where that is possible and accurate."""
    batch = fold.with_lams(lams)
    if (
        not (is_least_squares(batch) and batch.smooth and can_factorise_whole(batch))
        or batch.solver
    ):
        return None
    # Padding gives every fold the same shape, and so one program.
    padded = np.resize(rows, max(len(test) for _, test in splits.folds))
    shares = splits.weights[padded] * (np.arange(len(padded)) < len(rows))
    X = as_numbers(take_rows(fold.problem, padded).X, "rows")
    losses, reliable = svd.held_out_losses(batch, X, padded, shares / shares.sum())
    if not reliable.block_until_ready():
        return None
    fold.progress.finished += losses.size
    fold.progress.report("ridge", 0)
    return np.asarray(losses)


def _losses_in_chunks(
    job: Job, fold: Job, lams: np.ndarray, rows: np.ndarray, loss: Loss
) -> tuple[np.ndarray, np.ndarray]:
    y, offset = job.problem.y, job.problem.offset
    total = y.shape[1]
    chunks = -(-total * len(lams) * job.batch.size // _COEFFICIENTS_AT_ONCE)
    width = -(-total // chunks)
    losses, statuses = np.empty((len(lams), total)), np.empty((len(lams), total), np.int8)
    for first in range(0, total, width):
        targets = np.arange(first, first + width) % total
        fields = {"y": y[:, targets], "outputs": None}
        if offset is not None:
            fields["offset"] = np.broadcast_to(shape_offset(offset, y.shape), y.shape)[:, targets]
        chunk = dataclasses.replace(job, layout=Layout(width, None))
        fit, _ = chunk.with_problem(fold.problem.replace(**fields)).fit(lams)
        scoring = chunk.with_problem(job.problem.replace(loss=loss, **fields))
        losses[:, targets] = mean_losses(scoring, fit.coefficients, rows).T
        statuses[:, targets] = fit.status.T
    return losses, statuses


def _explained(job: Job, splits: Splits, losses: np.ndarray, rows: np.ndarray) -> np.ndarray:
    y, weights = np.asarray(job.problem.y, float)[rows], splits.weights[rows]
    y = y - y[0]
    variance = np.average(np.square(y - np.average(y, 0, weights)), 0, weights)
    return 1 - 2 * losses / np.where(variance > 0, variance, np.nan)
