"""Turn what users hold (arrays, lists, frames, tensors) into numeric arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.pytree import Array, is_traced

Names = tuple[str, ...] | None

_SMALL_WHEN_DENSE = 5_000_000
_ENCODE_COLUMN = "Encode it as numbers (for example with pandas.get_dummies), or drop it."
_ENCODE_LABELS = (
    "Encode labels as 0 to K − 1, for example with numpy.unique(y, return_inverse=True)."
)


def column_names(table: Any) -> Names:
    names = getattr(table, "columns", None)
    return None if names is None else tuple(map(str, names))


def describe_column(index: int, names: Names) -> str:
    return f"column {index}" if names is None else f"column {index} ({names[index]!r})"


def as_numbers(values: Any, argument: str) -> Array:
    """A real-valued array, sharing memory with `values` where it can. Missing values become NaN."""
    if isinstance(values, list | tuple) and is_traced(values):
        return jnp.asarray(values)
    if type(values).__name__ == "LazyFrame":
        raise TypeError(f"{argument} is a lazy frame. Call .collect() on it first.")
    if hasattr(values, "columns"):
        return _from_frame(values, argument)
    if is_sparse(values):
        return _from_sparse(values) if argument == "X" else as_numbers(values.toarray(), argument)
    if type(values).__module__.startswith("jax.experimental.sparse"):
        raise TypeError(f"{argument} is a JAX sparse array. Pass a SciPy one, or a dense array.")
    if hasattr(type(values), "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(float).filled(np.nan)
    try:
        array: Array = values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{argument} has rows of different lengths. Make them equal.") from error
    if _is_real(array.dtype):
        return array
    if array.ndim == 2:
        return _stack(list(array.T), argument, None)
    remedy = _ENCODE_LABELS if argument == "y" else "Pass real numbers."
    return _from_objects(array, argument, remedy)


def is_sparse(values: Any) -> bool:
    return hasattr(type(values), "tocsr")


def _from_sparse(matrix: Any) -> Any:
    """Dense while that is small, and so faster; otherwise canonical CSR."""
    import scipy.sparse

    if matrix.dtype.kind == "c" or math.prod(matrix.shape) <= _SMALL_WHEN_DENSE:
        return as_numbers(matrix.toarray(), "X")
    matrix = scipy.sparse.csr_array(matrix)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _is_real(dtype: Any) -> bool:
    return dtype.kind in "biuf" or dtype == jnp.bfloat16


def _from_frame(frame: Any, argument: str) -> np.ndarray:
    if len(set(frame.dtypes)) == 1 and _is_real((array := np.asarray(frame)).dtype):
        return array
    # Column by column, because a whole frame of mixed types converts through Python objects.
    is_pandas = hasattr(frame, "items")
    columns = [column for _, column in frame.items()] if is_pandas else frame.get_columns()
    return _stack([np.asarray(column) for column in columns], argument, column_names(frame))


def _stack(columns: list[np.ndarray], argument: str, names: Names) -> np.ndarray:
    table = np.empty((len(columns), len(columns[0]) if columns else 0))
    for index, column in enumerate(columns):
        place = f"{argument}, {describe_column(index, names)},"
        is_real = _is_real(column.dtype)
        table[index] = column if is_real else _from_objects(column, place, _ENCODE_COLUMN)
    return table.T


def _from_objects(array: np.ndarray, place: str, remedy: str) -> np.ndarray:
    if array.dtype.kind in "mMc":
        kind = "complex numbers" if array.dtype.kind == "c" else "dates or durations"
        raise ValueError(f"{place} holds {kind}, not real numbers. {remedy}")
    numbers = np.empty(array.size)
    for row, value in enumerate(array.ravel().tolist()):
        missing = value is None or type(value).__name__ == "NAType"
        # Digits in a string may be a code rather than a quantity, so they are not parsed.
        if not missing and (isinstance(value, str | bytes) or not hasattr(value, "__float__")):
            kind = "text" if isinstance(value, str | bytes) else f"a {type(value).__name__}"
            raise ValueError(f"{place} holds {kind} ({value!r:.40} in row {row}). {remedy}")
        numbers[row] = np.nan if missing else value
    return numbers.reshape(array.shape)


def match_columns(X: Array, names: Names, fitted_names: Names, fitted_count: int) -> Array:
    """`X` with its columns in the order that a model was fitted on."""
    if names is not None and fitted_names is not None and names != fitted_names:
        if sorted(names) != sorted(fitted_names) or len(set(names)) < len(names):
            missing = [name for name in fitted_names if name not in set(names)]
            extra = [name for name in names if name not in set(fitted_names)]
            raise ValueError(
                f"X does not have the columns of the fit: missing {missing[:10]}, "
                f"unexpected {extra[:10]}. Select the fitted columns, `solution.columns`."
            )
        position = {name: index for index, name in enumerate(names)}
        return X[..., np.array([position[name] for name in fitted_names])]
    if X.ndim not in (1, 2) or X.shape[-1] != fitted_count:
        raise ValueError(
            f"X has shape {X.shape}, but the fit has {fitted_count} columns. "
            f"Pass an array of shape (rows, {fitted_count})."
        )
    return X


def require_finite(values: Array, argument: str, names: Names = None) -> None:
    """Raise an error that locates the first NaN or infinity."""
    stored = values.data if is_sparse(values) else np.asarray(values)
    if stored.dtype.kind in "biu" or (finite := np.isfinite(stored)).all():
        return
    first = finite.argmin()
    if is_sparse(values):
        place: tuple = tuple(axis[first] for axis in values.tocoo().coords)
    else:
        place = np.unravel_index(first, stored.shape)
    column = f", {describe_column(int(place[1]), names)}" if len(place) == 2 else ""
    where = f" at row {place[0]}{column}" if place else ""
    kind = "NaN (a missing value)" if np.isnan(stored.flat[first]) else "infinity"
    raise ValueError(
        f"{argument} has {kind}{where}; {finite.size - finite.sum()} of its values are not "
        "finite. Drop those rows, or replace the values."
    )


def shape_offset(offset: Array, scores: tuple[int, ...]) -> Array:
    """`offset`, shaped to broadcast against scores of shape (rows,) or (rows, outputs)."""
    if offset.shape not in ((), scores[:1], (scores[0], 1), scores):
        raise ValueError(
            f"offset has shape {offset.shape}, but the scores have shape {scores}. "
            "Pass one offset for each row, or one for each score."
        )
    return offset.reshape(scores[0], *[-1] * (len(scores) - 1)) if offset.ndim else offset
