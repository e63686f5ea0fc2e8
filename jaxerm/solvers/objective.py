"""The objective in standardised coordinates: its value, gradient and Hessian at a point.

A point is one lane's coefficients, flattened from (outputs, columns + 1).
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.block import Block, Frame
from jaxerm.data.moments import Moments, column_moments, robust_centre
from jaxerm.data.rows import Subset
from jaxerm.losses import Loss
from jaxerm.pytree import Array
from jaxerm.solvers import scaling
from jaxerm.solvers.batch import Batch, per_member, pick
from jaxerm.solvers.scaling import Strengths

ABSENT = -1e30
"""The score of a class that has no weight. It gives probability 0, and unlike −∞, no NaN."""

Weighted = tuple[Array, Subset | None]
"""Weights, and the rows to sum them over."""


class Terms(NamedTuple):
    """What each member's objective needs besides the batch."""

    weights: Array
    """They sum to 1."""
    strengths: Strengths
    floor: Array
    """Added to the scores: `ABSENT` or 0 for each output."""
    start: Array
    loss_at_zero: Array
    valid: Array


class Objective(NamedTuple):
    frame: Frame
    extent: Array
    """For each coefficient, the most that a unit change moves any row's score."""
    terms: Terms


def prepare(batch: Batch) -> Objective:
    """Measure the columns, check the values, and express every member in one frame."""
    members = batch.members
    weights, weights_valid = per_member(scaling.normalise_weights, members.weights)
    pooled = column_moments(
        batch.data, (weights * weights_valid[:, None]).sum(0) / weights_valid.sum()
    )
    frame = scaling.standard_frame(batch, pooled.mean, pooled.spread)
    if batch.intercept:
        frame = frame._replace(centre=robust_centre(batch.data, pooled))
    if len(weights) == 1:
        moments = jax.tree.map(lambda leaf: leaf[None], pooled)
    else:
        moments = jax.lax.map(lambda own: column_moments(batch.data, own), weights)

    def describe(
        y: Array, offset: Array, loss: Loss, weights: Array, moments: Moments, *penalty: Array
    ) -> tuple[Array, ...]:
        mean_target, targets_valid = _mean_target(batch, loss, y, weights)
        absent = (mean_target == 0) & (loss.targets == "classes") & batch.intercept
        floor = jnp.where(absent, ABSENT, 0).astype(weights.dtype)
        score = jnp.where(absent | (not batch.intercept), 0, loss.starting_score(mean_target))
        if offset is not None and batch.intercept:
            score = jnp.where(absent, 0, score - weights @ offset)
        start = jnp.zeros(batch.shape, weights.dtype).at[:, -1].set(score)

        l1, l2, pinned = scaling.column_strengths(
            batch, frame, moments.mean, moments.spread, *penalty
        )
        strengths = Strengths(
            jnp.tile(jnp.append(l1, 0), len(floor)),
            jnp.tile(jnp.append(l2, 0), len(floor)),
            (jnp.append(pinned, not batch.intercept) | absent[:, None]).ravel(),
        )
        zeros = jnp.zeros((len(floor), len(y)), weights.dtype)
        valid = targets_valid & scaling.penalty_is_valid(*penalty)
        valid &= jnp.isfinite(moments.mean + moments.spread).all()
        for leaf in jax.tree.leaves(offset):
            valid &= jnp.isfinite(leaf).all()
        at_zero = total_loss(batch, loss, zeros, weights, y, offset)
        return strengths, floor, start.ravel(), at_zero, valid

    strengths, floor, start, at_zero, valid = per_member(
        describe,
        *(members.y, members.offset, members.loss, weights, moments),
        *(members.l1_ratio, members.factors),
    )
    extent = (pooled.extent + abs(pooled.mean - frame.centre)) / frame.scale
    terms = Terms(weights, strengths, floor, start, at_zero, valid & weights_valid)
    return Objective(frame, jnp.tile(jnp.append(extent, 1), batch.shape[0]), terms)


def targets_are_valid(loss: Loss, y: Array, outputs: int) -> Array:
    if loss.targets == "two classes":
        return ((y == 1) | (y == 0)).all() | ((y == 1) | (y == -1)).all()
    if loss.targets == "classes" and y.ndim == 1:
        return ((y >= 0) & (y < outputs) & (y == jnp.floor(y))).all()
    if loss.targets == "classes":
        return (y >= 0).all() & (abs(y.sum(1) - 1) < 1e-4).all()
    return jnp.isfinite(y).all()


def _mean_target(batch: Batch, loss: Loss, y: Array, weights: Array) -> tuple[Array, Array]:
    """The mean target (for classifiers, each class's share), and whether it can be fitted."""
    outputs = batch.shape[0]
    valid = targets_are_valid(loss, y, outputs)
    if loss.targets == "two classes":
        positive, negative = weights @ (y > 0), weights @ (y <= 0)
        return (positive / (positive + negative))[None], valid & (positive > 0) & (negative > 0)
    if loss.targets == "classes":
        shares = (
            weights @ y if y.ndim == 2 else jnp.bincount(y.astype(int), weights, length=outputs)
        )
        return shares, valid & ((shares > 0).sum() > 1)
    mean = weights @ y if batch.outputs is None and y.ndim == 1 else 0.0
    return jnp.full(outputs, mean, weights.dtype), valid


def total_loss(
    batch: Batch, loss: Loss, scores: Array, weights: Array, y: Array, offset: Array | None
) -> Array:
    return row_losses(batch, loss, scores, weights, y, offset).sum()


def row_losses(
    batch: Batch, loss: Loss, scores: Array, weights: Array, y: Array, offset: Array | None
) -> Array:
    """weightᵢ·loss(scoreᵢ + offsetᵢ, yᵢ), for scores of shape (outputs, rows)."""
    chex.assert_shape(scores, (batch.shape[0], len(weights)))
    # A row without weight may overflow, and 0 × NaN would spoil the gradient.
    scores = jnp.where(weights > 0, scores if offset is None else scores + offset.T, 0)

    def one(score: Array, target: Array) -> Array:
        return jnp.sum(loss(score if batch.outputs else score[0], target)).astype(score.dtype)

    return jnp.where(weights > 0, weights * jax.vmap(one, (1, 0))(scores, y), 0)


class MemberLoss:
    """One member's mean loss, as a function of a point."""

    def __init__(self, batch: Batch, objective: Objective, member: Array) -> None:
        self.batch, self.frame = batch, objective.frame
        self.weights, self.floor = pick((objective.terms.weights, objective.terms.floor), member)
        self.loss, *self.per_row = pick(
            (batch.members.loss, batch.members.y, batch.members.offset), member
        )

    def value_and_gradient(self, point: Array) -> tuple[Array, Array]:
        # Where it loses nothing, moving the coefficients is cheaper than moving every row.
        data = self.batch.data
        is_raw = data.near_origin or not self.batch.intercept

        def to_rows_units(point: Array) -> Array:
            table = point.reshape(self.batch.shape)
            return (scaling.from_frame(self.frame, table) if is_raw else table).ravel()

        point, pull_back = jax.vjp(to_rows_units, point)

        def sums(block: Block, weights: Array, per_row: list[Array]) -> tuple[Array, Array]:
            value, slope = jax.value_and_grad(total_loss, 2)(
                self.batch, self.loss, self._scores(block, point), weights, *per_row
            )
            return value, block.pull(slope).ravel()

        value, gradient = data.sum_blocks(
            sums,
            None if is_raw else self.frame,
            self.weights,
            self.per_row,
            scratch=4 * len(self.floor),
        )
        return value, pull_back(gradient)[0]

    def hessian(
        self,
        point: Array,
        rows: Weighted,
        basis: Array | None = None,
        stiffening: Array | None = None,
    ) -> Array:
        """The Hessian summed over `rows`; with `basis`, for those combinations of columns.

        `stiffening` adds that share of each row's slope² / (2·loss): the curvature of a parabola
        that reaches zero loss. It is what rows on a straight stretch of the loss lack.
        """
        outputs = self.batch.shape[0]
        width = self.batch.shape[1] if basis is None else basis.shape[1] + 1
        upper = np.triu_indices(outputs)

        def sums(block: Block, weights: Array, per_row: list[Array]) -> tuple[Array, Array]:
            scores = self._scores(block, point)
            curvature = self._curvature(scores, weights, per_row)
            if stiffening is not None:
                losses, pull_back = jax.vjp(
                    lambda scores: row_losses(self.batch, self.loss, scores, weights, *per_row),
                    scores,
                )
                (slopes,) = pull_back(jnp.ones_like(losses))
                curvature += (
                    stiffening
                    * jnp.nan_to_num(slopes / (2 * abs(losses)), posinf=0, neginf=0)
                    * slopes[:, None]
                )
            # Ignoring negative curvature keeps a non-convex loss's steps downhill.
            curvature = jnp.maximum(curvature[0], 0) if outputs == 1 else curvature[upper]
            block = block if basis is None else block.project(basis)
            grams = block.gram(curvature[0])[None] if outputs == 1 else block.grams(curvature)
            return grams, block.pull(curvature)

        grams, edges = self.batch.data.sum_blocks(
            sums,
            self.frame,
            rows[0],
            self.per_row,
            subset=rows[1],
            scratch=width * len(upper[0]) // 4,
        )
        pairs = jnp.concatenate(
            [jnp.concatenate([grams, edges[:, :-1, None]], 2), edges[:, None]], 1
        )
        if outputs == 1:
            return pairs[0]
        pair_of = np.zeros((outputs, outputs), int)
        pair_of[upper] = pair_of.T[upper] = np.arange(len(upper[0]))
        return pairs[pair_of].transpose(0, 2, 1, 3).reshape(outputs * width, outputs * width)

    def mean_curvature(self, point: Array, rows: Weighted) -> Array:
        """For each output, the loss's second derivative averaged over the rows."""

        def sums(block: Block, weights: Array, per_row: list[Array]) -> tuple[Array, Array]:
            scores = self._scores(block, point)
            # Alternating signs along the rows cancel the terms between outputs, on average.
            signs = np.random.default_rng(0).choice([-1.0, 1.0], scores.shape).astype(scores.dtype)
            return (signs * self._bend(scores, signs, weights, per_row)).sum(1), weights.sum()

        total, weight = self.batch.data.sum_blocks(
            sums, self.frame, rows[0], self.per_row, subset=rows[1]
        )
        return jnp.where(weight > 0, abs(total) / weight, 0)

    def _scores(self, block: Block, point: Array) -> Array:
        return block.scores(point.reshape(self.batch.shape).at[:, -1].add(self.floor))

    def _bend(self, scores: Array, direction: Array, weights: Array, per_row: list[Array]) -> Array:
        def slope(scores: Array) -> Array:
            return jax.grad(total_loss, 2)(self.batch, self.loss, scores, weights, *per_row)

        bend = jax.jvp(slope, (scores,), (direction,))[1]
        return jnp.where(jnp.isfinite(bend), bend, 0)

    def _curvature(self, scores: Array, weights: Array, per_row: list[Array]) -> Array:
        """Each row's weighted Hessian in its scores: (outputs, outputs, rows)."""
        if len(scores) == 1:
            return self._bend(scores, jnp.ones_like(scores), weights, per_row)[None]
        axes = jnp.eye(len(scores), dtype=scores.dtype)[:, :, None] + jnp.zeros_like(scores)
        return jax.vmap(lambda axis: self._bend(scores, axis, weights, per_row))(axes)
