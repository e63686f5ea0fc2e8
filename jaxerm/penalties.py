"""Penalties on the coefficients. The intercept is never penalised.

`factors` holds one number for each column: 0 frees the column, and ∞ excludes it.
"""

import jax.numpy as jnp

from jaxerm.pytree import Array, pytree

__all__ = ["L1", "L2", "ElasticNet", "Penalty"]


def soft_threshold(w: Array, threshold: Array) -> Array:
    """Move `w` towards zero by `threshold`, stopping exactly at zero."""
    return w - jnp.clip(w, -threshold, threshold)


class Penalty:
    """Σⱼ fⱼ·(r·|wⱼ| + ½(1 − r)·wⱼ²), with factors f and `l1_ratio` r."""

    l1_ratio: Array
    factors: Array | None

    def value(self, w: Array) -> Array:
        """The penalty of coefficients shaped (columns,) or (columns, outputs)."""
        excluded, factors = self._split_factors(w)
        terms = self.l1_ratio * w * jnp.sign(w) + 0.5 * (1 - self.l1_ratio) * jnp.square(w)
        return jnp.where(excluded & (w != 0), jnp.inf, factors * terms).sum()

    def prox(self, w: Array, step: Array) -> Array:
        """The v that minimises ½‖v − w‖² + step·value(v)."""
        excluded, factors = self._split_factors(w)
        shrunk = soft_threshold(w, step * factors * self.l1_ratio)
        return jnp.where(excluded, 0, shrunk / (1 + step * factors * (1 - self.l1_ratio)))

    def _split_factors(self, w: Array) -> tuple[Array, Array]:
        factors = jnp.asarray(1.0 if self.factors is None else self.factors)
        factors = factors.reshape(factors.shape + (1,) * (jnp.ndim(w) - factors.ndim))
        return jnp.isinf(factors), jnp.where(jnp.isinf(factors), 0, factors)


@pytree
class L2(Penalty):
    """The ridge penalty ½‖w‖²."""

    factors: Array | None = None
    l1_ratio = 0.0


@pytree
class L1(Penalty):
    """The lasso penalty ‖w‖₁, which sets coefficients exactly to zero."""

    factors: Array | None = None
    l1_ratio = 1.0


@pytree
class ElasticNet(Penalty):
    """r·‖w‖₁ + ½(1 − r)·‖w‖², where r is `l1_ratio`."""

    l1_ratio: Array
    factors: Array | None = None
