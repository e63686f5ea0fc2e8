"""Proximal Newton steps, on Hessians that are sampled, shared and reused for as long as they work.

Gradients are always exact, so a poor Hessian costs steps and never accuracy. Between
measurements, BFGS updates correct it. A lane stops on its Newton decrement, with a margin, and
only when a recent Hessian stands behind that figure.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from jaxerm.data.dense import sampled_rows
from jaxerm.pytree import Array
from jaxerm.solvers import active_set
from jaxerm.solvers.batch import RUNNING, Batch, select
from jaxerm.solvers.lanes import Inheritance, Setting
from jaxerm.solvers.line_search import Lane
from jaxerm.solvers.objective import MemberLoss, Objective
from jaxerm.status import Status

MARGIN = 10
"""The decrement must be this many times below the tolerance."""
LARGEST_STRIDE = 8
"""A sample of one row in k can overstate curvature k-fold, so k stays below the margin."""
_TRUSTED_AGE = 4
_NEVER = 1_000_000


class Notes(NamedTuple):
    age: Array
    """Steps since the Hessian was measured."""
    measured_nearby: Array
    """Whether that was close to the minimum."""
    may_borrow: Array
    stride: Array
    """The next measurement samples one row in this many."""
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

    def share(self, batch: Batch, objective: Objective) -> None:
        return None

    def blank(self, setting: Setting) -> tuple[Notes, Array]:
        size, dtype = setting.batch.size, setting.batch.lams.dtype
        zero, no = jnp.zeros((), dtype), jnp.bool_(False)
        notes = Notes(
            age=jnp.int32(_NEVER),
            measured_nearby=no,
            may_borrow=no,
            stride=jnp.int32(self.stride),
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
        weights = inherited.weights[:, None, None]
        hessian = jnp.where(weights != 0, weights * inherited.memories, 0).sum(0)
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
            stride=jnp.where(misled, 1, notes.stride),
            damping=jnp.where(accepted, damping, notes.damping),
        )
        return lane._replace(notes=notes, needs_curvature=outdated)

    def refresh(self, setting: Setting, lane: Lane, memory: Array) -> tuple[Lane, Array]:
        stride, loss = lane.notes.stride, MemberLoss(setting.batch, setting.objective, lane.member)
        if self.stride == 1:
            hessian = loss.hessian(lane.point, None)
        else:
            hessian = stride * loss.hessian(lane.point, sampled_rows(len(loss.weights), stride))
        notes = lane.notes._replace(
            age=jnp.int32(0), sampled=stride > 1, may_borrow=jnp.bool_(False)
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
        notes, batch = lanes.notes, setting.batch
        borrows = notes.may_borrow & lanes.needs_curvature
        if len(batch.members.y) > 1 and not batch.members.loss.quadratic:
            borrows &= lanes.member == lanes.member[lender]
        if len(batch.members.weights) > 1 and batch.members.loss.quadratic:
            borrows &= lanes.member == lanes.member[lender]
        notes = notes._replace(
            age=jnp.where(borrows, 1, notes.age), may_borrow=notes.may_borrow & ~borrows
        )
        lanes = lanes._replace(notes=notes, needs_curvature=lanes.needs_curvature & ~borrows)
        return lanes, select(borrows, memories[lender][None], memories)

    def direct(self, setting: Setting, lane: Lane, memory: Array) -> tuple[Lane, Array]:
        batch, notes = setting.batch, lane.notes
        quadratic, eps = batch.members.loss.quadratic, jnp.finfo(memory.dtype).eps
        hessian = memory if quadratic or self.patience == 0 else _bfgs_update(memory, lane)
        diagonal = jnp.diagonal(hessian)
        # Where the loss is straight, the gradient still gives the curvature a scale.
        straight = jnp.nan_to_num(lane.gradient @ lane.gradient / lane.magnitude, posinf=0)
        jitter = notes.jitter * (diagonal + eps * jnp.maximum(diagonal.max(), straight))
        jitter += jnp.finfo(memory.dtype).tiny
        model = active_set.Model(
            lane.point, lane.gradient, hessian, jitter + notes.damping, lane.strengths
        )
        evaluated = jnp.isfinite(lane.value)
        guess = lane.point + jnp.where(evaluated, 0, lane.direction)
        target, decrement, exact = active_set.minimise(model, guess, batch.smooth)
        step = target - lane.point

        # A small decrement proves nothing while the step is long: the curvature can change
        # along it (an outlying row, separated classes), or the jitter may be all that limits it.
        reach = jnp.linalg.norm(step if quadratic else step * setting.objective.extent)
        curvature = diagonal.reshape(batch.shape)[:, -1].sum()
        steady = reach * reach * curvature <= 0.01 * lane.magnitude

        fresh = (notes.age == 0) | quadratic
        measured = fresh & ~notes.sampled
        nearby = jnp.where(fresh, decrement <= 1e-2 * lane.magnitude, notes.measured_nearby)
        trusted = fresh | nearby & (notes.age <= _TRUSTED_AGE)
        small = evaluated & (MARGIN * decrement <= jnp.maximum(batch.tol, eps) * lane.magnitude)
        certified = small & steady & trusted & exact & (notes.damping == 0)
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

        watch = drifting & (has_free_columns | small)
        local = decrement <= 1e-4 * lane.magnitude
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
                stride=jnp.where(sample_fails, 1, notes.stride),
                jitter=notes.jitter * jnp.where(singular & (fresh | ~evaluated), 16, 1),
                damping=jnp.where(overdamped, 0, notes.damping),
            ),
        )
        return select(again, retry, onward)._replace(status=status.astype(jnp.int32)), hessian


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
