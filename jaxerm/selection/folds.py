"""Turn the `folds` and `groups` arguments into pairs of training and test rows."""

import numbers
from typing import Any

import numpy as np

from jaxerm.problem import Problem

Fold = tuple[np.ndarray, np.ndarray]

_MOST_INDICES = 1_000_000_000


def make_folds(problem: Problem, folds: Any, groups: Any, seed: int) -> list[Fold]:
    rows = len(problem.y)
    codes = None if groups is None else _group_codes(groups, rows)
    if isinstance(folds, numbers.Integral):
        fold_of = _deal(problem, int(folds), codes, np.random.default_rng(seed))
        return [(np.flatnonzero(fold_of != k), np.flatnonzero(fold_of == k)) for k in range(folds)]
    if isinstance(folds, str) or not (hasattr(folds, "split") or np.iterable(folds)):
        raise TypeError(f"folds is {folds!r}. Pass a count, (train, test) pairs or a splitter.")
    if hasattr(folds, "split"):
        y = np.asarray(problem.y)
        one_hot = y.ndim == 2 and problem.loss.targets == "classes"
        folds = folds.split(
            problem.X, y.argmax(1) if one_hot else y, None if groups is None else np.asarray(groups)
        )
    pairs = [_checked_pair(pair, number, rows, codes) for number, pair in enumerate(folds)]
    if not pairs:
        raise ValueError("folds is empty. If it is a generator, it has been used up: pass a list.")
    return pairs


def is_partition(folds: list[Fold], rows: int) -> bool:
    """Whether each row is tested once, and trained on in every other fold."""

    def covers(*parts: np.ndarray) -> bool:
        return bool((np.bincount(np.concatenate(parts), minlength=rows) == 1).all())

    return covers(*(test for _, test in folds)) and all(covers(*fold) for fold in folds)


def _group_codes(groups: Any, rows: int) -> np.ndarray:
    labels = np.asarray(groups)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups has shape {labels.shape}, but X has {rows} rows. Pass one label for each row."
        )
    labels = labels.ravel()
    if labels.dtype == object:
        labels = labels.astype(str)
        missing = np.isin(labels, ["None", "nan", "<NA>", "NaT"])
    else:
        missing = labels != labels
    if missing.any():
        raise ValueError(
            f"groups is missing at row {missing.argmax()}. Give that row a group, or drop it."
        )
    return np.unique(labels, return_inverse=True)[1]


def _deal(
    problem: Problem, count: int, groups: np.ndarray | None, random: np.random.Generator
) -> np.ndarray:
    """Each row's fold: groups are lined up by class and size, then dealt out in turn.

    scikit-learn's splitters do not do here: they ignore weights, refuse small classes, and take
    longer than the fits when there are many groups.
    """
    rows = len(problem.y)
    live = np.ones(rows, bool) if problem.weights is None else np.ravel(problem.weights) > 0
    available = live.sum() if groups is None else len(np.unique(groups[live]))
    if not 2 <= count <= available:
        raise ValueError(
            f"folds is {count}, and there are {available} {'rows' if groups is None else 'groups'} "
            "to share out. Pass a count from 2 up to that number."
        )
    if count * rows > _MOST_INDICES:
        raise ValueError(f"{count:,} folds of {rows:,} rows are too many to list. Use fewer folds.")
    # Rare classes come first, and rows without weight last.
    classes = _classes(problem)
    rarity = np.argsort(
        np.argsort(np.bincount(classes[live], minlength=classes.max() + 1), stable=True)
    )
    strata = np.where(live, rarity[classes], len(rarity))
    if groups is None:
        order = random.permutation(rows)
        order = order[
            np.argsort(strata[order].astype(np.min_scalar_type(len(rarity))), stable=True)
        ]
        fold_of = np.empty(rows, np.int32)
        fold_of[order] = np.arange(rows) % count
        return fold_of
    group_strata = np.full(groups.max() + 1, len(rarity))
    np.minimum.at(group_strata, groups, strata)
    sizes = np.bincount(groups, live)
    order = np.lexsort((random.permutation(len(sizes)), -sizes, group_strata))
    # Turning back at each end keeps the first fold from always getting the larger group.
    turn = np.argsort(order) % (2 * count)
    return np.minimum(turn, 2 * count - 1 - turn)[groups]


def _classes(problem: Problem) -> np.ndarray:
    """Each row's class; all 0 where the targets are not classes."""
    y = np.asarray(problem.y)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim == 2:
        return y.argmax(1) if problem.loss.targets == "classes" else np.zeros(len(y), int)
    lowest, highest = y.min(), y.max()
    if ((y == lowest) | (y == highest)).all():
        return (y == highest).astype(int)
    if problem.loss.targets == "classes" or (problem.outputs and y.dtype.kind in "iu"):
        return np.unique(y, return_inverse=True)[1]
    return np.zeros(len(y), int)


def _checked_pair(pair: Any, number: int, rows: int, groups: np.ndarray | None) -> Fold:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(
            f"Fold {number} is not a (train, test) pair. For a vector of fold labels, pass "
            "folds=sklearn.model_selection.PredefinedSplit(labels)."
        )
    parts = []
    for name, part in zip(("train", "test"), map(np.asarray, pair), strict=True):
        part = np.flatnonzero(part) if part.dtype == bool and part.shape == (rows,) else part
        if part.size == 0:
            raise ValueError(f"Fold {number} has no {name} rows. Remove it, or give it some.")
        if part.ndim != 1 or part.dtype.kind not in "iu" or part.min() < 0 or part.max() >= rows:
            raise ValueError(
                f"Fold {number}'s {name} rows are not positions in X. Pass integers from 0 to "
                f"{rows - 1}, or a boolean mask of length {rows}."
            )
        parts.append(part.astype(np.intp, copy=False))
    train, test = parts
    if groups is not None and (shared := np.isin(groups[test], groups[train])).any():
        raise ValueError(
            f"Fold {number} has the group of row {test[shared.argmax()]} in both its train and "
            "test rows. Pass a count of folds, or a splitter that keeps groups together."
        )
    return train, test
