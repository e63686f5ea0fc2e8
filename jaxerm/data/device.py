"""Sizes that suit the device, and the transfer to it."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jaxerm.pytree import Array

ALIGNMENT = 64
"""The CPU backend adopts a NumPy buffer only if its address is a multiple of this."""
LARGEST_MATRIX = 4000
"""The longest side of any square matrix that is formed."""


class Sizes(NamedTuple):
    block_values: int
    """Numbers in one block of rows."""
    block_rows: int
    """The most rows in one block."""
    pass_columns: int
    """Score columns (lanes × outputs) at which a pass over X stops being bound by memory."""
    state_values: int
    """Numbers that the lanes in flight may hold between them."""
    flops_per_second: float
    """A cautious rate, used only to keep each uninterruptible step short."""
    batches_algebra: bool
    """Whether to factorise all lanes' matrices at once, rather than only those that need it."""


# A CPU wants blocks that stay in its cache; an accelerator wants few, large kernels.
CPU = Sizes(400_000, 16_384, 12, 20_000_000, 5e10, batches_algebra=False)
ACCELERATOR = Sizes(64_000_000, 1 << 18, 128, 200_000_000, 5e12, batches_algebra=True)


def sizes() -> Sizes:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def prefers_matrices(values: int) -> bool:
    """Whether a product with two vectors beats one with a single vector.

    On a CPU, JAX 0.12 does not vectorise a matrix-vector product that asks for full precision.
    """
    return sizes() is CPU and values > 100_000 and jax.default_matmul_precision.value == "highest"


def block_rows(rows: int, values_per_row: int) -> int:
    """A block length that splits `rows` almost evenly."""
    longest = min(max(sizes().block_values // max(values_per_row, 1), 64), sizes().block_rows)
    return -(-rows // -(-rows // longest))


def to_device(values: np.ndarray, dtype: np.dtype, origin: np.ndarray | None = None) -> Array:
    """One C-ordered copy of `values − origin`. The CPU backend adopts it, as it is aligned."""
    if origin is None and values.size < 100_000:
        return np.asarray(values, dtype)
    size = values.size * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    aligned = memory[start : start + size].view(dtype).reshape(values.shape)
    # Short runs of rows keep a change of order within the cache.
    length = max(50_000 // values.shape[1], 32)

    def copy(firsts: np.ndarray) -> None:
        for first in firsts:
            run = slice(first, first + length)
            if origin is None:
                aligned[run] = values[run]
            else:
                np.subtract(values[run], origin, out=aligned[run])

    threads = min(os.cpu_count() or 1, 8, 1 + values.size // 2_000_000)
    mine, *others = np.array_split(np.arange(0, len(values), length), threads)
    with ThreadPoolExecutor() as pool:
        copies = pool.map(copy, others)
        copy(mine)
        list(copies)
    return jax.device_put(aligned)
