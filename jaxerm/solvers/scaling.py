"""The standardised coordinates that solvers work in, and the penalty expressed in them."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxerm.data.block import Frame
from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch


class Strengths(NamedTuple):
    """The penalty Σⱼ l1ⱼ·|wⱼ| + ½·l2ⱼ·wⱼ², with the `pinned` coefficients held at 0."""

    l1: Array
    l2: Array
    pinned: Array

    @property
    def free(self) -> Array:
        return (self.l1 == 0) & (self.l2 == 0) & ~self.pinned

    def frees_a_column(self, shape: tuple[int, int]) -> Array:
        """Whether any coefficient besides the intercepts is unpenalised."""
        return self.free.reshape(shape)[:, :-1].any()

    def times(self, lam: Array) -> "Strengths":
        """At strength `lam`. An infinite strength pins whatever it penalises."""
        l1, l2 = (jnp.where(unit > 0, lam * unit, 0) for unit in (self.l1, self.l2))
        pinned = self.pinned | ~(l1 + l2 < jnp.finfo(l1.dtype).max ** 0.75)
        return Strengths(jnp.where(pinned, 0, l1), jnp.where(pinned, 0, l2), pinned)

    def value(self, w: Array) -> Array:
        return (self.l1 * abs(w) + 0.5 * self.l2 * w * w).sum(-1)

    def change(self, old: Array, new: Array) -> Array:
        """value(new) − value(old), without cancellation."""
        return (self.l1 * (abs(new) - abs(old)) + 0.5 * self.l2 * (new - old) * (new + old)).sum(-1)

    def steepest_slope(self, w: Array, loss_gradient: Array) -> Array:
        """The objective's smallest subgradient at `w`: 0 exactly at the minimum."""
        smooth = loss_gradient + self.l2 * w
        kink = jnp.where(w == 0, -jnp.clip(smooth, -self.l1, self.l1), self.l1 * jnp.sign(w))
        return jnp.where(self.pinned, 0, smooth + kink)


def standard_frame(batch: Batch, mean: Array, spread: Array) -> Frame:
    """Unit-sized columns. Only an intercept can absorb a shift, so only then are they centred."""
    size = spread if batch.intercept else jnp.hypot(mean, spread)
    return Frame(mean if batch.intercept else jnp.zeros_like(mean), jnp.where(size > 0, size, 1))


def column_strengths(
    batch: Batch, frame: Frame, mean: Array, spread: Array, l1_ratio: Array, factors: Array
) -> Strengths:
    """One member's penalty at λ = 1, on the coefficients of the columns in `frame`."""
    unit = jnp.where(batch.standardize, spread, 1) / frame.scale
    useless = (spread == 0) & (batch.intercept | (mean == 0))
    pinned = useless | jnp.isinf(factors)
    factors = jnp.where(pinned, 0, factors)
    ridge = factors * (1 - l1_ratio)
    return Strengths(factors * l1_ratio * unit, ridge * unit * unit, pinned)


def penalty_is_valid(l1_ratio: Array, factors: Array) -> Array:
    return (l1_ratio >= 0) & (l1_ratio <= 1) & (factors >= 0).all()


def weights_are_valid(weights: Array) -> Array:
    return ((weights >= 0) & (weights < jnp.inf)).all() & (weights > 0).any()


def normalise_weights(weights: Array) -> tuple[Array, Array]:
    """Weights that sum to 1, and whether those given were valid."""
    valid = weights_are_valid(weights)
    weights = jnp.where(valid, weights / weights.max(), 1)
    return weights / weights.sum(), valid


def to_frame(frame: Frame, coefficients: Array) -> Array:
    slopes, intercept = coefficients[..., :-1], coefficients[..., -1:]
    shift = (slopes * frame.centre).sum(-1, keepdims=True)
    return jnp.concatenate([slopes * frame.scale, intercept + shift], -1)


def from_frame(frame: Frame, coefficients: Array) -> Array:
    slopes = coefficients[..., :-1] / frame.scale
    shift = (slopes * frame.centre).sum(-1, keepdims=True)
    return jnp.concatenate([slopes, coefficients[..., -1:] - shift], -1)
