"""One lane of a descent method, and the backtracking that accepts or shortens its steps."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxerm.pytree import Array
from jaxerm.solvers.batch import RUNNING, select
from jaxerm.solvers.scaling import Strengths
from jaxerm.status import Status

_SUFFICIENT_DECREASE = 1e-4
_MOST_REJECTIONS = 40


class Lane(NamedTuple):
    index: Array
    member: Array
    strengths: Strengths
    loss_at_zero: Array
    point: Array
    value: Array
    """The objective at `point`, or ∞ while `point` and `gradient` are only guesses."""
    gradient: Array
    """Of the loss alone."""
    refuge: Array
    ceiling: Array
    """A start whose objective is above `ceiling` is given up for `refuge`."""
    direction: Array
    slope: Array
    """The objective's change along `direction`, to first order."""
    length: Array
    moved: Array
    """The last accepted step, until a method has learnt from it."""
    gradient_change: Array
    rejections: Array
    idle_steps: Array
    """Steps since the objective last fell by more than rounding."""
    certified: Array
    """Whether `point` is known to be within the tolerance."""
    needs_direction: Array
    needs_curvature: Array
    status: Array
    steps: Array
    notes: Any
    """The method's own scalars."""

    @property
    def running(self) -> Array:
        return self.status == RUNNING

    @property
    def waiting(self) -> Array:
        return self.running & (self.needs_direction | self.needs_curvature)

    @property
    def magnitude(self) -> Array:
        """The size of the objective, against which the tolerance is relative."""
        return jnp.maximum(
            abs(self.value), jnp.finfo(self.value.dtype).eps * abs(self.loss_at_zero)
        )

    @property
    def least_curvature(self) -> Array:
        """A scale for the curvature where the loss is straight, taken from the gradient."""
        return jnp.nan_to_num(jnp.square(self.gradient).max() / self.magnitude, posinf=0)

    def is_short(self, reach: Array, score_curvature: Array) -> Array:
        """Whether scores move by under a tenth of their unit, √(objective / curvature)."""
        return reach * reach * score_curvature <= 0.01 * self.magnitude

    def heading(self, direction: Array, slope: Array) -> "Lane":
        """This lane, about to try a step along `direction`."""
        # A model that promises many times the whole objective has too little curvature.
        room = 4 * jnp.maximum(abs(self.value), abs(self.loss_at_zero))
        length = jnp.where((-slope > room) & (room > 0), room / -slope, 1)
        return self._replace(
            direction=direction,
            slope=slope,
            length=length,
            moved=jnp.zeros_like(direction),
            needs_direction=jnp.bool_(False),
        )


def rounding_noise(value: Array, loss_at_zero: Array) -> Array:
    """How far rounding can move an objective, allowing for scores that cancel against targets."""
    size = jnp.sqrt(abs(value))
    return 100 * jnp.finfo(value.dtype).eps * size * (size + jnp.sqrt(abs(loss_at_zero)))


def judge(lane: Lane, trial: Array, loss: Array, gradient: Array) -> Lane:
    """Move to `trial` if it is good enough, or else shorten the step."""
    value, moved = loss + lane.strengths.value(trial), trial - lane.point
    finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    predicted = lane.length * lane.slope
    needed = _SUFFICIENT_DECREASE * predicted
    noise = rounding_noise(value, lane.loss_at_zero)
    # Near the minimum, values differ only by rounding, but gradients still tell the change.
    by_gradients = 0.5 * (lane.gradient + gradient) @ moved + lane.strengths.change(
        lane.point, trial
    )
    rise = value - lane.value
    accepted = finite & jnp.where(abs(rise) <= noise, by_gradients <= needed, rise <= needed)
    first = jnp.isinf(lane.value)
    accepted = jnp.where(first, finite & (value <= lane.ceiling), accepted)

    advanced = lane._replace(
        point=trial,
        value=value,
        gradient=gradient,
        moved=jnp.where(first, 0, moved),
        gradient_change=gradient - lane.gradient,
        rejections=jnp.int32(0),
        certified=jnp.bool_(False),
        needs_direction=jnp.bool_(True),
    )
    parabola = -0.5 * predicted / (rise - predicted)
    shorter = lane._replace(
        length=lane.length * jnp.where(finite & (parabola > 0.1), jnp.minimum(parabola, 0.5), 0.1),
        rejections=lane.rejections + 1,
    )
    restarted = lane._replace(point=lane.refuge, direction=0, ceiling=jnp.inf, rejections=1)
    nowhere_to_go = ~accepted & first & (lane.rejections > 0)
    return select(accepted, advanced, select(first, restarted, shorter))._replace(
        steps=lane.steps + 1,
        idle_steps=jnp.where(accepted & (rise < -noise), 0, lane.idle_steps + accepted),
        status=jnp.where(nowhere_to_go, jnp.int32(Status.DIVERGED), lane.status),
    )


def enforce_budgets(lane: Lane, max_steps: Array, max_idle_steps: int) -> Lane:
    """End the lanes that are about to step but have run out of steps, or of progress."""
    rejected = lane.rejections > jnp.where(lane.certified, 2, _MOST_REJECTIONS)
    stuck, spent = rejected | (lane.idle_steps > max_idle_steps), lane.steps > max_steps
    ending = jnp.where(stuck, Status.STALLED, Status.MAX_STEPS)
    ending = jnp.where(lane.certified, Status.CONVERGED, ending).astype(jnp.int32)
    ends = lane.running & ~lane.waiting & jnp.isfinite(lane.value) & (stuck | spent)
    return lane._replace(status=jnp.where(ends, ending, lane.status))
