"""One basis that diagonalises a Gram matrix and a ridge, so that any λ costs only products."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxerm.pytree import Array


class Spectrum(NamedTuple):
    """basisᵀ·gram·basis = diag(curvature), and basisᵀ·diag(ridge)·basis is diagonal too."""

    basis: Array
    curvature: Array
    """In [0, 1] and rising: the Gram matrix's share of each direction, beside the ridge's."""


def joint_spectrum(gram: Array, ridge: Array) -> Spectrum:
    """Whitening by the sum first keeps this accurate when the ridge spans many decades."""
    root = jnp.linalg.cholesky(gram + jnp.diag(ridge))
    inverse = solve_triangular(root, jnp.eye(len(ridge), dtype=gram.dtype), lower=True)
    curvature, rotation = jnp.linalg.eigh(inverse @ gram @ inverse.T)
    return Spectrum(inverse.T @ rotation, curvature)


def geometric_mean(values: Array, where: Array) -> Array:
    """Of the positive, finite values that `where` selects; 1 if there are none."""
    where &= (values > 0) & (values < jnp.inf)
    return jnp.exp(jnp.log(jnp.where(where, values, 1)).sum() / jnp.maximum(where.sum(), 1))


def without_pinned(gram: Array, pinned: Array) -> Array:
    """`gram`, with each pinned column cut loose from the others."""
    return jnp.where(pinned | pinned[:, None], jnp.eye(len(pinned), dtype=gram.dtype), gram)
