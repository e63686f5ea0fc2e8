"""What the direct least-squares solvers share: members that differ only in their targets."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxerm.data.block import Frame
from jaxerm.data.moments import Moments, column_moments
from jaxerm.pytree import Array
from jaxerm.solvers import scaling
from jaxerm.solvers.batch import RUNNING, Batch, Fit, select
from jaxerm.solvers.scaling import Strengths
from jaxerm.status import Status


class Design(NamedTuple):
    weights: Array
    """They sum to 1."""
    moments: Moments
    frame: Frame
    unit: Strengths
    """The columns' penalty at λ = 1."""
    y_mean: Array
    """For each target; 0 without an intercept."""
    valid: Array
    """For each lane."""

    @property
    def norm_weights(self) -> Array:
        """What "minimum norm" weighs each column by: its ridge, or very little if it is free."""
        return jnp.where(self.unit.l2 > 0, self.unit.l2, 1e-12 / jnp.square(self.frame.scale))


def describe(batch: Batch) -> Design:
    members, targets = batch.members, batch.least_squares_targets
    weights, valid = scaling.normalise_weights(members.weights[0])
    moments = column_moments(batch.data, weights)
    frame = scaling.standard_frame(batch, moments.mean, moments.spread)
    penalty = members.l1_ratio[0], members.factors[0]
    unit = scaling.column_strengths(batch, frame, moments.mean, moments.spread, *penalty)
    pilot = targets[:, weights.argmax()]
    y_mean = pilot + (targets - pilot[:, None]) @ weights
    valid &= scaling.penalty_is_valid(*penalty) & jnp.isfinite(moments.mean + moments.spread).all()
    valid &= jnp.isfinite(y_mean * y_mean)[:, None] & (batch.lams >= 0)
    return Design(weights, moments, frame, unit, y_mean * batch.intercept, valid)


def conclude(design: Design, start: Fit, fit: Fit) -> Fit:
    """`fit` for the lanes that were running in `start`, with NaN for the invalid ones."""
    invalid = Fit(jnp.nan, jnp.nan, jnp.int32(Status.INVALID_INPUT), start.steps)
    return select(start.status == RUNNING, select(design.valid, fit, invalid), start)
