"""When a Newton step shows that a lane is done, has no minimiser, or needs a better Hessian."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch
from jaxerm.solvers.line_search import Lane

MARGIN = 10
"""The decrement must be this many times below the tolerance."""
LARGEST_STRIDE = 8
"""A sample of one row in k can overstate curvature k-fold, so k stays below the margin."""
LOCAL = 1e-4
"""Below this relative decrement, a Hessian is worth measuring to finish on."""
NEARBY = 1e-2
"""Below this one, the Hessian is much as it will be at the minimum."""
_TRUSTED_AGE = 4


class Notes(NamedTuple):
    age: Array
    """Steps since the Hessian was measured."""
    measured_nearby: Array
    may_borrow: Array
    """Whether the lane starts cold, so that any other lane's first Hessian will do."""
    may_sample: Array
    sampled: Array
    overshot: Array
    """Whether the last step had to be shortened."""
    jitter: Array
    """Relative damping that lets a singular Hessian be factorised."""
    stiffening: Array
    """See `MemberLoss.hessian`. It rises when steps prove far too long, and fades otherwise."""
    decrement: Array
    reach: Array
    runaway_steps: Array
    blind_steps: Array
    """Steps in a row along directions whose curvature is lost in rounding."""


class Step(NamedTuple):
    decrement: Array
    """How far the objective's quadratic model falls."""
    reach: Array
    """About the most that any row's score moves."""
    score_curvature: Array
    exact: Array
    """Whether this is the model's true minimum, held back by nothing but the jitter."""
    jitter_energy: Array


class Verdict(NamedTuple):
    small: Array
    """Whether the decrement is within the tolerance, whatever else may be in doubt."""
    certified: Array
    converged: Array
    unbounded: Array
    outdated: Array
    """Whether to measure the Hessian again before stepping."""
    sample_failed: Array
    notes: Notes


def assess(batch: Batch, lane: Lane, step: Step, patience: int) -> Verdict:
    notes, decrement, magnitude = lane.notes, step.decrement, lane.magnitude
    quadratic, eps = batch.members.loss.quadratic, jnp.finfo(decrement.dtype).eps
    evaluated = jnp.isfinite(lane.value)
    fresh = (notes.age == 0) | quadratic
    nearby = jnp.where(fresh, decrement <= NEARBY * magnitude, notes.measured_nearby)
    trusted = fresh | nearby & (notes.age <= _TRUSTED_AGE)
    slow = decrement > 0.25 * notes.decrement

    # A small decrement proves nothing while the step is long: the curvature can change along it
    # (an outlying row, separated classes), or the jitter may be all that limits it.
    steady = lane.is_short(step.reach, step.score_curvature)
    # Rows about to lose their curvature can hide progress, by the ratio of objective to loss.
    loss = abs(lane.value - lane.strengths.value(lane.point))
    margin = MARGIN * (
        1
        if batch.members.loss.analytic
        else jnp.clip(jnp.nan_to_num(lane.strengths.value(lane.point) / loss), 1, 1 / eps)
    )
    small = evaluated & (margin * decrement <= jnp.maximum(batch.tol, eps) * magnitude)
    certified = small & steady & trusted & step.exact
    reached = margin * decrement <= jnp.maximum(batch.goal, (300 * eps) ** 2) * abs(lane.value)
    at_rounding = slow & (fresh & ~notes.sampled | (decrement <= eps * magnitude))
    converged = certified & (reached | at_rounding)

    # With no minimiser, exact steps keep their length while what they gain dwindles.
    may_run_away = lane.strengths.frees_a_column(batch.shape) & (not quadratic)
    drifting = evaluated & ~steady & (decrement <= LOCAL * abs(lane.loss_at_zero))
    runaway = drifting & (step.reach > 0.7 * notes.reach) & (decrement < 0.8 * notes.decrement)
    runaway_steps = jnp.where(runaway, notes.runaway_steps + 1, notes.runaway_steps // 2)
    negligible = decrement <= 1e-11 * abs(lane.loss_at_zero)
    unresolvable = step.jitter_energy > 0.1 * decrement
    unbounded = may_run_away & runaway & (runaway_steps >= 4) & (negligible | unresolvable)

    # Drifting can be told from converging only with a true Hessian.
    in_doubt = drifting & (may_run_away | small & (notes.age > 1))
    needs_proof = ~trusted & (decrement <= LOCAL * magnitude)
    dragging = slow & ((notes.age >= patience) | small)
    slow_when_new = slow & (notes.age == 1) & notes.measured_nearby & (lane.steps > 1)
    sample_failed = evaluated & notes.sampled & (in_doubt & small | slow_when_new)
    outdated = sample_failed | evaluated & ~fresh & (in_doubt | needs_proof | dragging)
    notes = notes._replace(
        measured_nearby=nearby,
        decrement=jnp.where(evaluated, decrement, jnp.inf),
        reach=step.reach,
        runaway_steps=runaway_steps,
        blind_steps=jnp.where(step.jitter_energy > 1.8 * decrement, notes.blind_steps + 1, 0),
    )
    outdated &= ~converged & ~unbounded
    return Verdict(small, certified, converged, unbounded, outdated, sample_failed, notes)
