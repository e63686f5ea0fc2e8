"""Proximal Newton steps, on Hessians that are sampled, shared and reused for as long as they work.

Gradients are always exact, so a poor Hessian costs steps and never accuracy. Between
measurements, BFGS updates correct it.
"""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax

from jaxerm.data.sample import Sample, draw_sample
from jaxerm.pytree import Array
from jaxerm.solvers import active_set
from jaxerm.solvers.batch import RUNNING, Batch, ranks_and_slots, select
from jaxerm.solvers.line_search import Lane
from jaxerm.solvers.method import Inheritance, Setting
from jaxerm.solvers.newton_stopping import LOCAL, NEARBY, Notes, Step, assess
from jaxerm.solvers.objective import MemberLoss, Objective
from jaxerm.status import Status

_NEVER = 1_000_000
"""The age of a Hessian that has yet to be measured."""


@dataclasses.dataclass(frozen=True)
class Newton:
    stride: int
    patience: int
    """How many slow steps a new Hessian is worth. With 0, every step gets one."""
    name: ClassVar[str] = "Newton"
    max_idle_steps: ClassVar[int] = 30
    inherits: ClassVar[bool] = True

    def share(self, batch: Batch, objective: Objective) -> Sample | None:
        if self.stride == 1:
            return None
        return draw_sample(batch.data, objective.frame, objective.extent.max(), self.stride)

    def blank(self, setting: Setting) -> tuple[Notes, Array]:
        size, dtype = setting.batch.size, setting.batch.lams.dtype
        zero, no, eps = jnp.zeros((), dtype), jnp.bool_(False), float(jnp.finfo(dtype).eps)
        notes = Notes(
            age=jnp.int32(_NEVER),
            measured_nearby=no,
            may_borrow=no,
            overshot=no,
            may_sample=jnp.bool_(self.stride > 1),
            sampled=no,
            jitter=zero + max(4 * size**0.5 * eps, eps**0.85),
            stiffening=zero,
            decrement=zero + jnp.inf,
            reach=zero + jnp.inf,
            runaway_steps=jnp.int32(0),
            blind_steps=jnp.int32(0),
        )
        return notes, jnp.zeros((size, size), dtype)

    def start(self, setting: Setting, lane: Lane, inherited: Inheritance) -> tuple[Lane, Array]:
        inherits = inherited.weights.any() & lane.needs_direction
        notes = lane.notes._replace(
            age=jnp.where(inherits, jnp.int32(1), jnp.int32(_NEVER)),
            measured_nearby=inherited.close & inherits,
            may_borrow=~inherits & (~inherited.warm | setting.batch.members.loss.quadratic),
            sampled=jnp.bool_(self.stride > 1),
        )
        blend = zip(inherited.weights, inherited.memories, strict=True)
        hessian = sum(jnp.where(weight != 0, weight * memory, 0) for weight, memory in blend)
        return lane._replace(notes=notes, needs_direction=inherits), hessian

    def trial(self, lane: Lane) -> Array:
        return lane.point + lane.length * lane.direction

    def review(self, setting: Setting, lane: Lane) -> Lane:
        notes, accepted = lane.notes, lane.needs_direction
        short = accepted & (lane.length < 0.3)
        failing = (lane.rejections == 3) & jnp.isfinite(lane.value)
        misled = (short | failing) & (notes.age == 0) & notes.sampled
        stale = (short | failing & (notes.age > 0) | misled) | accepted & (self.patience == 0)
        outdated = stale & (not setting.batch.members.loss.quadratic)
        outdated |= accepted & (notes.age >= _NEVER)

        # Steps that a true Hessian makes far too long are a sign of rows without curvature.
        too_long = (lane.length < 0.1) & (notes.age == 0) & ~notes.sampled
        eased = notes.stiffening * jnp.where(lane.length == 1, 0.3, 2)
        stiffening = jnp.minimum(jnp.where(too_long & (eased == 0), 0.1, eased), 1)
        outdated |= accepted & (stiffening > 0)
        notes = notes._replace(
            age=jnp.where(jnp.isinf(lane.value), _NEVER, notes.age + accepted),
            overshot=jnp.where(accepted, lane.length < 1, notes.overshot),
            may_sample=notes.may_sample & ~misled,
            stiffening=jnp.where(accepted, stiffening, notes.stiffening),
        )
        return lane._replace(notes=notes, needs_curvature=outdated)

    def refresh(self, setting: Setting, lane: Lane, memory: Array) -> tuple[Lane, Array]:
        notes, loss = lane.notes, MemberLoss(setting.batch, setting.objective, lane.member)
        sample = setting.shared
        rows = (
            (loss.weights, None) if sample is None else sample.rows(loss.weights, ~notes.may_sample)
        )
        hessian = loss.hessian(lane.point, rows, stiffening=notes.stiffening)
        if setting.batch.members.loss.targets == "classes":
            hessian += _class_shift_curvature(setting.batch, lane, hessian)
        if self.patience == 0 and setting.batch.members.loss.analytic:
            hessian *= _flattening(lane)
        notes = notes._replace(
            age=jnp.int32(0), sampled=notes.may_sample, may_borrow=jnp.bool_(False)
        )
        lane = lane._replace(
            notes=notes,
            moved=jnp.zeros_like(lane.moved),
            needs_curvature=jnp.bool_(False),
            needs_direction=jnp.bool_(True),
        )
        return lane, hessian

    def lend(
        self, setting: Setting, lanes: Lane, memories: Array, lender: Array
    ) -> tuple[Lane, Any]:
        batch, notes, hessian = setting.batch, lanes.notes, memories[lender]
        quadratic, alike = batch.members.loss.quadratic, lanes.member == lanes.member[lender]
        # Lanes near the lender have nearly its Hessian, even in the directions of rare columns.
        apart = lanes.point - lanes.point[lender]
        reach = jnp.square(apart * setting.objective.extent).max(1)
        reach *= _score_curvature(batch, hessian)
        energy = ((apart @ hessian) * apart).sum(1)
        close = (reach <= 0.1 * lanes.magnitude) & (energy <= NEARBY * lanes.magnitude)
        will_do = (reach <= 0.5 * lanes.magnitude) & (notes.decrement > LOCAL * lanes.magnitude)
        borrows = alike & (close & (notes.age > 1) | (close | will_do) & lanes.needs_curvature)
        borrows &= notes.may_sample | ~notes.sampled[lender]
        borrows &= (notes.stiffening == 0) & (notes.stiffening[lender] == 0)
        # At a cold start any member's Hessian is a fair guess, unless it has to be exact.
        anyones = len(batch.members.weights) == 1 if quadratic else len(batch.members.y) == 1
        borrows |= notes.may_borrow & lanes.needs_curvature & (alike | anyones)
        notes = select(
            borrows,
            notes._replace(
                age=1,
                may_borrow=False,
                measured_nearby=close & alike,
                sampled=notes.sampled[lender],
            ),
            notes,
        )
        lanes = lanes._replace(
            notes=notes,
            moved=select(borrows, 0, lanes.moved),
            needs_direction=lanes.needs_direction | borrows & lanes.needs_curvature,
            needs_curvature=lanes.needs_curvature & ~borrows,
        )
        borrowers = ranks_and_slots(borrows)[1]
        return lanes, lax.fori_loop(
            0, borrows.sum(), lambda i, table: table.at[borrowers[i]].set(hessian), memories
        )

    def direct(self, setting: Setting, lane: Lane, memory: Array) -> tuple[Lane, Array]:
        batch, notes, extent = setting.batch, lane.notes, setting.objective.extent
        quadratic, evaluated = batch.members.loss.quadratic, jnp.isfinite(lane.value)
        hessian = memory
        if self.patience and not quadratic:
            hessian = lax.cond(lane.moved.any(), _bfgs_update, lambda same, _: same, memory, lane)
        curvature, jitter = _score_curvature(batch, hessian), _jitter(lane, hessian)
        damping = _leash(lane, hessian, curvature, extent) * (not quadratic)
        model = active_set.Model(
            lane.point, lane.gradient, hessian, jitter + damping, lane.strengths
        )
        guess = lane.point + jnp.where(evaluated, 0, lane.direction)
        target, decrement, exact = active_set.minimise(model, guess, batch.smooth)
        direction = target - lane.point
        reach = jnp.linalg.norm(direction if quadratic else direction * extent)
        step = Step(
            decrement,
            reach,
            curvature,
            exact & ~damping.any() & (notes.stiffening == 0),
            jitter * direction @ direction,
        )
        verdict = assess(batch, lane, step, self.patience)

        slope = -decrement - 0.5 * direction @ model.bend(direction)
        onward = lane.heading(direction, slope)._replace(
            certified=verdict.certified, notes=verdict.notes
        )
        # BFGS updates can spoil a Hessian; one that is new and still singular needs more jitter.
        singular, updated = ~jnp.isfinite(decrement), evaluated & (notes.age > 0) & (not quadratic)
        too_stiff = verdict.small & (notes.stiffening > 0)
        retry = lane._replace(
            moved=onward.moved,
            needs_curvature=verdict.outdated | too_stiff | singular & updated,
            notes=notes._replace(
                may_sample=notes.may_sample & ~verdict.sample_failed,
                jitter=notes.jitter * jnp.where(singular & ~updated, 16, 1),
                stiffening=jnp.where(too_stiff, 0.03 * (notes.stiffening > 1e-4), 1)
                * notes.stiffening,
            ),
        )
        hopeless = singular & (notes.jitter > 1e3) | (notes.blind_steps > self.max_idle_steps)
        status = jnp.where(hopeless, Status.STALLED, RUNNING)
        status = jnp.where(verdict.converged, Status.CONVERGED, status)
        status = jnp.where(verdict.unbounded, Status.UNBOUNDED, status)
        lane = select(verdict.outdated | singular | too_stiff, retry, onward)
        return lane._replace(status=status.astype(jnp.int32)), hessian


def _flattening(lane: Lane) -> Array:
    """Far from the minimum, expect the loss to flatten along a step as it did along the last."""
    seen = lane.moved @ (lane.gradient_change + lane.strengths.l2 * lane.moved) / -lane.slope
    is_far = (lane.notes.decrement > NEARBY * lane.magnitude) & (lane.length == 1)
    return jnp.where(is_far & (seen > 0.5), jnp.minimum(seen, 1), 1)


def _jitter(lane: Lane, hessian: Array) -> Array:
    diagonal, limits = jnp.diagonal(hessian), jnp.finfo(hessian.dtype)
    floor = limits.eps * jnp.maximum(diagonal.max(), lane.least_curvature)
    return lane.notes.jitter * (diagonal + floor) + limits.tiny


def _leash(lane: Lane, hessian: Array, score_curvature: Array, extent: Array) -> Array:
    """After an overshoot: damping that lets no column move a score by more than two units.

    It acts on rare columns whose few rows have lost their curvature, and leaves the rest alone.
    """
    pull = abs(lane.strengths.steepest_slope(lane.point, lane.gradient)) * extent
    needed = pull * jnp.sqrt(score_curvature / lane.magnitude) / 2
    lacking = needed - jnp.diagonal(hessian) - lane.strengths.l2
    return jnp.where(lane.notes.overshot & (lacking > 0), lacking, 0)


def _score_curvature(batch: Batch, hessian: Array) -> Array:
    """The loss's mean second derivative in the score."""
    return jnp.diagonal(hessian).reshape(batch.shape)[:, -1].sum()


def _class_shift_curvature(batch: Batch, lane: Lane, hessian: Array) -> Array:
    """Softmax is flat when a column's coefficients all shift together; this holds them still.

    Lanes start centred across the classes, and only an L1 part has a reason to leave there.
    """
    outputs, width = batch.shape
    held = (lane.strengths.l1 == 0) & ~lane.strengths.pinned
    typical = jnp.diagonal(hessian).reshape(batch.shape).mean(0) / outputs
    column = jnp.arange(batch.size) % width
    same_column = column == column[:, None]
    return jnp.where(same_column & held & held[:, None], jnp.tile(typical, outputs), 0)


def _bfgs_update(hessian: Array, lane: Lane) -> Array:
    """Make `hessian` agree with the last step's change in gradient, unless that is only noise."""
    step, change = lane.moved, lane.gradient_change
    expected = hessian @ step
    seen, modelled = step @ change, step @ expected
    eps = jnp.finfo(step.dtype).eps
    usable = (seen > 1e-4 * modelled) & (modelled > 0) & (seen > 1e6 * eps * eps * lane.magnitude)
    gained = jnp.where(usable, change / jnp.sqrt(seen), 0)
    lost = jnp.where(usable, expected / jnp.sqrt(modelled), 0)
    return hessian + gained * gained[:, None] - lost * lost[:, None]
