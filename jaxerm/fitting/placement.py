"""The precision that a problem is solved in, and how its X gets to the device."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxerm.data import device
from jaxerm.data.borrowed import Borrowed, can_borrow
from jaxerm.data.convert import is_sparse
from jaxerm.data.dense import Dense
from jaxerm.data.rows import Rows
from jaxerm.data.sparse import Sparse
from jaxerm.problem import Problem
from jaxerm.pytree import Array, is_traced
from jaxerm.solvers.choose import SMALL_PROBLEM

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Origin(NamedTuple):
    """What was taken from each row of X and from y, in float64, on the way to the device."""

    row: np.ndarray
    target: np.ndarray

    def intercept_change(self, slopes: Array) -> Array:
        """What to add to the solvers' intercept, for slopes of (members, λ, outputs, columns)."""
        return np.reshape(self.target, (-1, 1, 1, 1)) - (slopes * self.row).sum(-1, keepdims=True)


def result_dtype(problem: Problem, plain: bool) -> np.dtype:
    dtype = problem.X.dtype
    is_narrow = dtype.itemsize < 8 and dtype.kind not in "biu"
    return SINGLE if is_narrow or not (plain or jax.enable_x64.value) else DOUBLE


def needs_double(problem: Problem, tol: Any) -> bool:
    """Whether a plain call should work in float64, even though X is float32."""
    # float32 pays only on large problems, and only a descent method can afford its rounding.
    if math.prod(problem.X.shape) <= SMALL_PROBLEM or tol < 1e-5:
        return True
    if problem.loss.quadratic or problem.loss.kinked:
        return True
    reals = [
        np.asarray(values, float)
        for values in (problem.y, problem.offset)
        if values is not None and values.ndim
    ]
    return problem.loss.targets == "any" and any(
        abs(values).max() > 30 * values.std() for values in reals
    )


def place(
    problem: Problem, dtype: np.dtype, as_written: bool, plain: bool
) -> tuple[Rows, Origin | None]:
    """X for the device, and the origin of the problem that the solvers are to see.

    A large NumPy array is shared if it can be. Otherwise its one copy is the place to shift it:
    before any rounding to float32, and to spare an iterative solver from doing so on every pass.
    """
    X, y, weights = problem.X, problem.y, problem.weights
    may_shift = problem.intercept and not as_written

    def is_rounded(values: Array) -> bool:
        return isinstance(values, np.ndarray) and values.dtype.itemsize > dtype.itemsize == 4

    def some_rows(values: np.ndarray) -> np.ndarray:
        known = weights is not None and not is_traced(weights) and weights.any()
        live = np.flatnonzero(np.asarray(weights)) if known else np.arange(len(values))
        return values[live[:: max(len(live) // 100, 1) | 1]]

    def typical(values: np.ndarray) -> np.ndarray:
        return np.median(some_rows(values), axis=0)

    row, is_large = None, plain and not as_written and math.prod(X.shape) > SMALL_PROBLEM
    target = typical(y) if may_shift and problem.loss.quadratic and is_rounded(y) else None
    shifts_to_save_time = may_shift and is_large and not problem.loss.quadratic
    if is_sparse(X):
        data: Rows = Sparse.from_csr(X)
    elif isinstance(X, jax.Array):
        data = Dense(X)
    elif is_large and can_borrow(X, dtype):
        row = typical(X)
        # Shifting costs time on every pass, so it waits until a column would lose digits.
        with np.errstate(invalid="ignore"):
            spread = np.ptp(some_rows(X), axis=0)
        is_far = abs(row) > np.where(spread > 0, np.finfo(dtype).eps ** -0.2 * spread, 1)
        row = np.where(is_far & shifts_to_save_time, row, 0)
        data = Borrowed.of(X, row, near_origin=shifts_to_save_time)
    else:
        stored = X.dtype.newbyteorder("=") if X.dtype.itemsize < dtype.itemsize else dtype
        near_origin = shifts_to_save_time and stored == dtype
        row = typical(X) if near_origin or (may_shift and is_rounded(X)) else None
        data = Dense(device.to_device(X, stored, row), near_origin)
    if row is None and target is None:
        return data, None
    row = np.zeros(X.shape[1], dtype) if row is None else row
    return data, Origin(row, np.zeros((), dtype) if target is None else target)
