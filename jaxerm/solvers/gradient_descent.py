"""Gradient descent as the textbook writes it, with its proximal, subgradient and fast variants."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxerm import losses
from jaxerm.data.block import Block
from jaxerm.penalties import soft_threshold
from jaxerm.pytree import Array, is_traced, pytree, static
from jaxerm.solvers.as_written import LaneObjective, prepare_as_written
from jaxerm.solvers.batch import Batch, pick, select
from jaxerm.solvers.descent import Descent, Iterate, each_lane, first_that_holds, hides_tracer
from jaxerm.solvers.line_search import rounding_noise
from jaxerm.solvers.loop import Solver
from jaxerm.solvers.named import NamedSolver
from jaxerm.solvers.objective import total_loss
from jaxerm.solvers.smoothness import CURVATURE_BOUNDS, smoothness
from jaxerm.status import Status

_SMOOTH_STEPS = 100_000
_SUBGRADIENT_STEPS = 10_000
"""Subgradient descent seldom meets a stopping rule, so it usually spends its whole budget."""


@pytree
class GradientDescent(NamedSolver):
    """wₜ₊₁ = wₜ − η∇f(wₜ) from w₀ = 0, on the objective exactly as written.

    An L1 part takes a proximal step. The hinge takes a subgradient step, and returns the best
    iterate.

    Args:
        step_size: η, as a number or a schedule `f(t)`. None is 1/L, worked out from the data.
        stop: "gradient" for ‖∇f‖ < tol, or "objective" for |f(wₜ) − f(wₜ₊₁)| < tol.
        accelerated: add Nesterov's momentum (FISTA), restarted whenever it points uphill.

    >>> import jaxerm as erm
    >>> problem = erm.Problem([[0], [1], [2]], [1, 3, 5], erm.losses.squared)
    >>> erm.solve(problem, solver=erm.solvers.GradientDescent(0.5)).coef.round(4)
    array([2.])
    """

    step_size: Any = None
    stop: str = static(default="gradient")
    accelerated: bool = static(default=False)

    runs_as_written = True

    def __post_init__(self) -> None:
        if self.stop not in ("gradient", "objective"):
            raise ValueError(
                f"stop is {self.stop!r}. Pass 'gradient' for ‖∇f‖ < tol, or 'objective' for "
                "|f(wₜ) − f(wₜ₊₁)| < tol."
            )
        if callable(self.step_size) and not isinstance(self.step_size, Partial):
            object.__setattr__(self, "step_size", Partial(self.step_size))

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        self._check_step_size()
        if not batch.members.loss.kinked:
            return (_Steps("accelerated " * self.accelerated + "gradient descent"),)
        if self.accelerated:
            raise ValueError(
                f"Acceleration needs a smooth loss, but the {batch.members.loss.name} loss has a "
                "kink. Use GradientDescent(accelerated=False), or InteriorPoint() for an exact fit."
            )
        return (_Steps("subgradient descent"),)

    def explain(self, batch: Batch, status: Status) -> str | None:
        loss = batch.members.loss
        if status == Status.MAX_STEPS and loss.kinked:
            return (
                "ran out of steps, and returns its best iterate: a subgradient need not shrink "
                "near the minimum. Raise max_steps, or use InteriorPoint() for an exact fit."
            )
        if status == Status.MAX_STEPS:
            is_number = self.step_size is not None and not callable(self.step_size)
            if is_number and self.step_size >= 2 / float(_largest_smoothness(batch)):
                return f"ran out of steps, perhaps by overshooting. {self._name_limit(batch)}"
            return (
                "ran out of steps. Raise max_steps or tol, put the columns on one scale, or use "
                f"{'' if self.accelerated else 'accelerated=True or '}solver=None."
            )
        if status == Status.DIVERGED and self.step_size is not None:
            return f"saw its objective grow, so the result is NaN. {self._name_limit(batch)}"
        return None

    def _name_limit(self, batch: Batch) -> str:
        largest = float(_largest_smoothness(batch))
        given = "a schedule" if callable(self.step_size) else f"{float(self.step_size):.4g}"
        where = "" if type(batch.members.loss) in CURVATURE_BOUNDS else " near w = 0"
        momentum = f" (with momentum, stay within 1/L = {1 / largest:.4g})" * self.accelerated
        return (
            f"The stable limit{where} is 2/L = {2 / largest:.4g}{momentum}, and step_size is "
            f"{given}. Use a smaller step size, or None for 1/L."
        )

    def _check_step_size(self) -> None:
        size = self.step_size
        if callable(size):
            if hides_tracer(size.func):
                raise ValueError(
                    "The step_size schedule closes over a traced value. Bind that value with "
                    "jax.tree_util.Partial(schedule, value), so that transformations see it."
                )
        elif size is not None and not (
            np.ndim(size) == 0
            and (is_traced(size) or (np.asarray(size).dtype.kind in "fiu" and 0 < size < np.inf))
        ):
            raise ValueError(
                f"step_size is {size!r}. Pass one positive number, a schedule, or None for 1/L. "
                "To try several, use jax.vmap."
            )


class _Position(NamedTuple):
    point: Array
    value: Array
    gradient: Array
    """Of the loss alone."""


class _Memory(NamedTuple):
    here: _Position
    ahead: _Position | None
    """With acceleration: where momentum leads, and so where the next step starts."""
    momentum: Array | None
    best: _Position | None
    """Kept only by subgradient descent."""
    change: Array
    """How far the last step moved the objective."""
    default_size: Array | None
    ceiling: Array
    """No stable run ends with an objective above this."""


@dataclasses.dataclass(frozen=True)
class _Steps(Descent):
    def start(self, objective: LaneObjective, point: Array) -> tuple[_Memory, Array]:
        solver, here = objective.batch.solver, _Position(point, *objective.evaluate(point))
        size, one = solver.step_size, jnp.ones_like(here.value)
        highest = jnp.fmax(here.value, objective.loss_at_zero)
        memory = _Memory(
            here,
            ahead=here if solver.accelerated else None,
            momentum=one if solver.accelerated else None,
            best=here if objective.loss.loss.kinked else None,
            change=one * jnp.inf,
            default_size=1 / smoothness(objective, point) if size is None else None,
            ceiling=highest + abs(highest) * jnp.finfo(point.dtype).eps ** 0.5,
        )
        return memory, size is None or callable(size) or (size > 0) & (size < jnp.inf)

    def update(self, objective: LaneObjective, lane: Iterate) -> tuple[Array, _Memory]:
        old, strengths, loss = lane.memory, objective.strengths, objective.loss.loss
        origin, size = old.ahead or old.here, _step_size(objective.batch, lane)
        point = origin.point - size * (origin.gradient + strengths.l2 * origin.point)
        if not objective.batch.smooth:
            point = soft_threshold(point, size * strengths.l1)
        point = objective.hold_pinned(point)

        if old.ahead is None:
            new = old._replace(here=_Position(point, *objective.evaluate(point)))
        else:
            new = _with_momentum(objective, old, point)
        # A schedule that warms up from 0 stands still without having converged.
        change = jnp.where(size > 0, abs(new.here.value - old.here.value), jnp.inf)
        new = new._replace(change=change)
        if loss.kinked:
            new = new._replace(best=select(new.here.value < old.best.value, new.here, old.best))
        elif old.default_size is not None and type(loss) not in CURVATURE_BOUNDS:
            # L was only measured at the start, and the loss may bend more elsewhere.
            shorter = old._replace(default_size=size / 2, ahead=old.ahead and old.here)
            new = select(_descends(objective, origin, new.here, size), new, shorter)
        return new.here.point, new

    def verdict(self, objective: LaneObjective, lane: Iterate) -> Array:
        batch, here = objective.batch, lane.memory.here
        if batch.solver.stop == "gradient":
            progress = objective.gradient_norm(here.point, here.gradient)
        else:
            progress = lane.memory.change
        usual = _SUBGRADIENT_STEPS if batch.members.loss.kinked else _SMOOTH_STEPS
        budget = jnp.where(batch.max_steps >= 0, batch.max_steps, usual)
        return first_that_holds(
            (~jnp.isfinite(here.value) | jnp.isnan(progress), Status.DIVERGED),
            (progress < batch.tol, Status.CONVERGED),
            (lane.steps >= budget, Status.MAX_STEPS),
        )

    def result(self, objective: LaneObjective, lane: Iterate) -> tuple[Array, Array, Array]:
        point, value, _ = lane.memory.best or lane.memory.here
        spent, converged = lane.status == Status.MAX_STEPS, lane.status == Status.CONVERGED
        status = first_that_holds(
            (spent & (value > lane.memory.ceiling), Status.DIVERGED),
            ((spent | converged) & _separates(objective, point), Status.UNBOUNDED),
            otherwise=lane.status,
        )
        return point, value, status


def _step_size(batch: Batch, lane: Iterate) -> Array:
    size, dtype = batch.solver.step_size, lane.point.dtype
    if size is not None:
        return jnp.asarray(size(lane.steps) if callable(size) else size, dtype)
    if batch.members.loss.kinked:
        return lane.memory.default_size / jnp.sqrt(lane.steps.astype(dtype) + 1)
    return lane.memory.default_size


def _with_momentum(objective: LaneObjective, old: Any, point: Array) -> _Memory:
    moved = point - old.here.point
    momentum = jnp.where((old.ahead.point - point) @ moved > 0, 1, old.momentum)
    following = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
    ahead = point + (momentum - 1) / following * moved
    found = objective.evaluate_together(point, ahead)
    return old._replace(
        here=_Position(point, *pick(found, 0)),
        ahead=_Position(ahead, *pick(found, 1)),
        momentum=following,
    )


def _descends(objective: LaneObjective, old: _Position, new: _Position, size: Array) -> Array:
    """Whether a step gained half of what any step of at most 1/L must, up to rounding."""
    needed = jnp.square(new.point - old.point).sum() / (4 * size)
    return new.value <= old.value - needed + rounding_noise(old.value, objective.loss_at_zero)


def _separates(objective: LaneObjective, point: Array) -> Array:
    """Whether the unpenalised coefficients classify every row, so that no minimiser exists."""
    batch, member = objective.batch, objective.loss
    if not isinstance(member.loss, losses.Logistic | losses.Softmax):
        return False
    direction = jnp.where(objective.strengths.free, point, 0).reshape(batch.shape)

    def loss_far_along(block: Block, weights: Array, y: Array) -> Array:
        return total_loss(batch, member.loss, 1e12 * block.scores(direction), weights, y, None)

    return batch.data.sum_blocks(loss_far_along, None, member.weights, member.per_row[0]) == 0


@jax.jit
def _largest_smoothness(batch: Batch) -> Array:
    zero = jnp.zeros(batch.size, batch.lams.dtype)
    return each_lane(lambda lane: smoothness(lane, zero), batch, prepare_as_written(batch)).max()
