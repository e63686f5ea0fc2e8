"""Proximal Newton steps, on Hessians that are sampled, shared and reused for as long as they work.

Gradients are always exact, so a poor Hessian costs steps and never accuracy. Between
measurements, BFGS updates correct it. A lane stops on its Newton decrement, with a margin, and
only when a recent Hessian stands behind that figure.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxerm.data.sample import Sample, draw_sample
from jaxerm.pytree import Array
from jaxerm.solvers import active_set
from jaxerm.solvers.batch import RUNNING, Batch, ranks_and_slots, select
from jaxerm.solvers.lanes import Inheritance, Setting
from jaxerm.solvers.line_search import Lane
from jaxerm.solvers.objective import MemberLoss, Objective
from jaxerm.status import Status

import os

CAP = float(os.environ.get("CAP", 2))
START = int(os.environ.get("START", 3))
MARGIN = 10
"""The decrement must be this many times below the tolerance."""
LARGEST_STRIDE = 8
"""A sample of one row in k can overstate curvature k-fold, so k stays below the margin."""
_TRUSTED_AGE = 4
_LOCAL = 1e-4
"""Below this relative decrement, a Hessian is worth measuring to finish on."""
_NEVER = 1_000_000


class Notes(NamedTuple):
    age: Array
    """Steps since the Hessian was measured."""
    measured_nearby: Array
    """Whether that was close to the minimum."""
    may_borrow: Array
    overshot: Array
    """Whether the last step had to be shortened."""
    may_sample: Array
    sampled: Array
    jitter: Array
    """Relative damping that lets a singular Hessian be factorised."""
    damping: Array
    """Damping that holds back directions whose steps proved far too long."""
    decrement: Array
    reach: Array
    """About how far the last direction moves the score that it moves most."""
    runaway_steps: Array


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
        zero, no = jnp.zeros((), dtype), jnp.bool_(False)
        notes = Notes(
            age=jnp.int32(_NEVER),
            measured_nearby=no,
            may_borrow=no,
            overshot=no,
            may_sample=jnp.bool_(self.stride > 1),
            sampled=no,
            jitter=zero + 4 * size**0.5 * jnp.finfo(dtype).eps,
            damping=zero,
            decrement=zero + jnp.inf,
            reach=zero + jnp.inf,
            runaway_steps=jnp.int32(0),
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

        # Damp by the curvature that would have given the step the length that was accepted.
        squared_length = lane.moved @ lane.moved
        natural = -lane.slope * lane.length / jnp.where(squared_length > 0, squared_length, jnp.inf)
        too_long = (lane.length < 0.05) & (notes.age == 0) & ~notes.sampled
        damping = jnp.where(too_long, natural, notes.damping * jnp.where(lane.length == 1, 0.2, 2))
        notes = notes._replace(
            age=notes.age + accepted,
            overshot=jnp.where(accepted, lane.length < 1, notes.overshot),
            may_sample=notes.may_sample & ~misled,
            damping=jnp.where(accepted, damping, notes.damping),
        )
        return lane._replace(notes=notes, needs_curvature=outdated)

    def refresh(self, setting: Setting, lane: Lane, memory: Array) -> tuple[Lane, Array]:
        notes, loss = lane.notes, MemberLoss(setting.batch, setting.objective, lane.member)
        sample = setting.shared
        rows = (
            (loss.weights, None) if sample is None else sample.rows(loss.weights, ~notes.may_sample)
        )
        hessian = loss.hessian(lane.point, rows)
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
        reach = jnp.square(apart * setting.objective.extent).max(1) * _score_curvature(
            batch, hessian
        )
        close = (reach <= 0.1 * lanes.magnitude) & (
            ((apart @ hessian) * apart).sum(1) <= 1e-2 * lanes.magnitude
        )
        will_do = (reach <= 0.5 * lanes.magnitude) & (notes.decrement > _LOCAL * lanes.magnitude)
        borrows = alike & (close & (notes.age > 1) | (close | will_do) & lanes.needs_curvature)
        borrows &= notes.may_sample | ~notes.sampled[lender]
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
        batch, notes = setting.batch, lane.notes
        quadratic, eps = batch.members.loss.quadratic, jnp.finfo(memory.dtype).eps
        hessian = memory if quadratic or self.patience == 0 else _bfgs_update(memory, lane)
        diagonal = jnp.diagonal(hessian)
        # Where the loss is straight, the gradient still gives the curvature a scale.
        straight = jnp.nan_to_num(lane.gradient @ lane.gradient / lane.magnitude, posinf=0)
        jitter = notes.jitter * (diagonal + eps * jnp.maximum(diagonal.max(), straight))
        jitter += jnp.finfo(memory.dtype).tiny
        # A column whose few rows have lost their curvature must not be thrown far past its optimum.
        curvature = _score_curvature(batch, hessian)
        pull = (
            abs(lane.strengths.steepest_slope(lane.point, lane.gradient)) * setting.objective.extent
        )
        leash = jnp.maximum(
            pull * jnp.sqrt(curvature / lane.magnitude) / CAP - diagonal - lane.strengths.l2, 0
        )
        leash = jnp.where(notes.overshot & (leash > 0) & (not quadratic), leash, 0)
        model = active_set.Model(
            lane.point, lane.gradient, hessian, jitter + leash + notes.damping, lane.strengths
        )
        evaluated = jnp.isfinite(lane.value)
        guess = lane.point + jnp.where(evaluated, 0, lane.direction)
        target, decrement, exact = active_set.minimise(model, guess, batch.smooth)
        step = target - lane.point

        # A small decrement proves nothing while the step is long: the curvature can change
        # along it (an outlying row, separated classes), or the jitter may be all that limits it.
        reach = jnp.linalg.norm(step if quadratic else step * setting.objective.extent)
        steady = reach * reach * curvature <= 0.01 * lane.magnitude

        fresh = (notes.age == 0) | quadratic
        measured = fresh & ~notes.sampled
        nearby = jnp.where(fresh, decrement <= 1e-2 * lane.magnitude, notes.measured_nearby)
        trusted = fresh | nearby & (notes.age <= _TRUSTED_AGE)
        small = evaluated & (MARGIN * decrement <= jnp.maximum(batch.tol, eps) * lane.magnitude)
        certified = small & steady & trusted & exact & (notes.damping == 0) & ~leash.any()
        slow = decrement > 0.25 * notes.decrement
        reached = MARGIN * decrement <= jnp.maximum(batch.goal, (300 * eps) ** 2) * abs(lane.value)
        at_rounding = slow & (measured | (decrement <= eps * lane.magnitude))
        converged = certified & (reached | at_rounding)

        # With no minimiser, exact steps keep their length while what they gain dwindles.
        has_free_columns = lane.strengths.free.reshape(batch.shape)[:, :-1].any()
        drifting = evaluated & ~steady & (decrement <= 1e-4 * abs(lane.loss_at_zero))
        runaway = drifting & (reach > 0.7 * notes.reach) & (decrement < 0.8 * notes.decrement)
        runaway_steps = jnp.where(runaway, notes.runaway_steps + 1, notes.runaway_steps // 2)
        exhausted = (decrement <= 1e-11 * abs(lane.loss_at_zero)) | (
            jitter * step @ step > 0.1 * decrement
        )
        unbounded = has_free_columns & runaway & (runaway_steps >= 4) & exhausted & (not quadratic)

        watch = drifting & (has_free_columns | small & (notes.age > 1))
        local = decrement <= _LOCAL * lane.magnitude
        outdated = (
            ~fresh
            & evaluated
            & (~trusted & local | slow & ((notes.age >= self.patience) | small) | watch)
        )
        sample_fails = (
            notes.sampled
            & evaluated
            & (watch & small | slow & (notes.age == 1) & notes.measured_nearby & (lane.steps > 1))
        )
        outdated = (outdated | sample_fails) & ~converged & ~unbounded
        singular = ~jnp.isfinite(decrement)
        overdamped = small & (notes.damping > 0)
        again = outdated | singular | overdamped

        status = jnp.where(singular & (notes.jitter > 1e3), Status.STALLED, RUNNING)
        status = jnp.where(
            unbounded, Status.UNBOUNDED, jnp.where(converged, Status.CONVERGED, status)
        )
        slope = -decrement - 0.5 * step @ model.bend(step)
        onward = lane.heading(step, slope)._replace(
            certified=certified,
            notes=notes._replace(
                measured_nearby=nearby,
                decrement=jnp.where(evaluated, decrement, jnp.inf),
                reach=reach,
                runaway_steps=runaway_steps,
            ),
        )
        retry = lane._replace(
            moved=onward.moved,
            needs_curvature=outdated | singular & ~fresh & evaluated,
            notes=notes._replace(
                may_sample=notes.may_sample & ~sample_fails,
                jitter=notes.jitter * jnp.where(singular & (fresh | ~evaluated), 16, 1),
                damping=jnp.where(overdamped, 0, notes.damping),
            ),
        )
        return select(again, retry, onward)._replace(status=status.astype(jnp.int32)), hessian


def _score_curvature(batch: Batch, hessian: Array) -> Array:
    """The loss's mean second derivative. Scores are measured in units of √(objective / this)."""
    return jnp.diagonal(hessian).reshape(batch.shape)[:, -1].sum()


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
