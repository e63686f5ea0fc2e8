"""The objective in the data's own units, as a hand-written loop would see it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxerm.data import device
from jaxerm.data.block import Frame
from jaxerm.data.dense import Dense
from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch, per_member, pick, select
from jaxerm.solvers.objective import MemberLoss, Objective, prepare
from jaxerm.solvers.scaling import Strengths, column_strengths

_FEW_SCORE_COLUMNS = 4


def prepare_as_written(batch: Batch) -> Objective:
    """Like `prepare`, but nothing is centred, rescaled or set aside, and the start is 0."""
    tuned, outputs = prepare(batch), batch.shape[0]
    ones, terms = jnp.ones_like(tuned.frame.scale), tuned.terms
    identity = Frame(jnp.zeros_like(ones), ones)

    def per_coefficient(columns: Array, intercept: Any) -> Array:
        return jnp.tile(jnp.append(columns, intercept), outputs)

    def strengths(in_frame: Strengths, *penalty: Array) -> Strengths:
        scale = per_coefficient(tuned.frame.scale, 1)
        standardised = (in_frame.l1 * scale, in_frame.l2 * scale * scale)
        useless = in_frame.pinned.reshape(batch.shape)[:, :-1].all(0)
        l1, l2, excluded = column_strengths(batch, identity, ones, ones, *penalty)
        plain = (per_coefficient(l1, 0), per_coefficient(l2, 0))
        standardize = jnp.asarray(batch.standardize)
        pinned = per_coefficient(excluded | (standardize & useless), not batch.intercept)
        l1, l2 = select(standardize, standardised, plain)
        return Strengths(l1, l2, pinned)

    members = batch.members
    terms = terms._replace(
        strengths=per_member(strengths, terms.strengths, members.l1_ratio, members.factors),
        floor=jnp.zeros_like(terms.floor),
        start=jnp.zeros_like(terms.start),
    )
    return tuned._replace(frame=identity, terms=terms)


def on_rows(
    batch: Batch, objective: Objective, rows: Array, live: Array
) -> tuple[Batch, Objective]:
    """The problem on the `live` ones of `rows`: an unbiased estimate, if they are random."""
    members = batch.members
    y, offset, weights = jax.tree.map(
        lambda leaf: leaf[:, rows], (members.y, members.offset, objective.terms.weights)
    )
    weights = jnp.where(live, weights * batch.data.shape[0] / live.sum(dtype=weights.dtype), 0)
    batch = dataclasses.replace(
        batch, data=Dense(batch.data.rows_at(rows)), members=members._replace(y=y, offset=offset)
    )
    return batch, objective._replace(terms=objective.terms._replace(weights=weights))


class LaneObjective:
    """One member's objective at one λ, given the result of `prepare_as_written`."""

    def __init__(self, batch: Batch, objective: Objective, member: Array, lam: Array) -> None:
        # `near_origin` spares each pass from moving every row into the identity frame. With few
        # score columns, slicing X into blocks would cost as much as the products do.
        is_narrow = batch.lams.size * batch.shape[0] <= _FEW_SCORE_COLUMNS
        data = dataclasses.replace(batch.data, near_origin=True, one_block=is_narrow)  # type: ignore[type-var]
        self.batch, terms = dataclasses.replace(batch, data=data), objective.terms
        self.loss = MemberLoss(self.batch, objective, member)
        self.strengths = pick(terms.strengths, member).times(lam)
        self.loss_at_zero = pick(terms.loss_at_zero, member)
        self.valid = pick(terms.valid, member) & (lam >= 0)

    def evaluate(self, point: Array) -> tuple[Array, Array]:
        """The objective, and the gradient of its loss alone."""
        batch = self.batch
        is_vector = batch.lams.size * batch.shape[0] == 1
        if is_vector and device.prefers_matrices(math.prod(batch.data.shape)):
            return pick(self.evaluate_together(point, point), 0)
        loss, gradient = self.loss.value_and_gradient(point)
        return loss + self.strengths.value(point), gradient

    def evaluate_together(self, *points: Array) -> tuple[Array, Array]:
        """`evaluate` at several points, in one pass over the data."""
        losses, gradients = jax.vmap(self.loss.value_and_gradient)(jnp.stack(points))
        return losses + self.strengths.value(jnp.stack(points)), gradients

    def gradient_norm(self, point: Array, loss_gradient: Array) -> Array:
        """‖∇F‖; with an L1 part, the length of the shortest subgradient."""
        return jnp.linalg.norm(self.strengths.steepest_slope(point, loss_gradient))

    def hold_pinned(self, point: Array) -> Array:
        return jnp.where(self.strengths.pinned, 0, point)
