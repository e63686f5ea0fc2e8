"""Where a lane starts, and what it inherits from the lanes already solved."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxerm.pytree import Array
from jaxerm.solvers.batch import RUNNING, Fit, pick, select
from jaxerm.solvers.line_search import Lane
from jaxerm.solvers.method import Inheritance, Setting
from jaxerm.solvers.objective import Objective
from jaxerm.solvers.points import centre_classes
from jaxerm.solvers.schedule import interpolation_weights
from jaxerm.status import Status

_TRUSTED_RATIO = 30
"""Between two λ this close, a blend of their Hessians can stand behind a stopping test."""


class Record(NamedTuple):
    """What is known of every lane. An index equal to the number of lanes means no lane."""

    results: Fit
    """With points in place of coefficients."""
    gradients: Array
    wanted: Array
    """Whether this run is to solve the lane."""
    warm: Array
    """Whether the caller gave it a starting point."""

    def has_status(self, index: Array, status: int) -> Array:
        exists = index < len(self.wanted)
        return exists & self.wanted[index] & (self.results.status[index] == status)


def new_lane(setting: Setting, record: Record, index: Array, notes: Any) -> Lane:
    """A lane at the caller's starting point, or else at the best constant model."""
    batch, terms, total = setting.batch, setting.objective.terms, len(record.wanted)
    member = jnp.minimum(index, total - 1) // batch.lams.shape[1]
    strengths, loss_at_zero, cold = pick((terms.strengths, terms.loss_at_zero, terms.start), member)
    strengths = strengths.times(batch.lams.ravel()[index])
    point = jnp.where(strengths.pinned, 0, record.results.coefficients[index])
    live = record.has_status(index, RUNNING)
    return idle_lane(setting.objective, notes, total)._replace(
        index=jnp.where(live, index, total),
        member=member,
        strengths=strengths,
        loss_at_zero=loss_at_zero,
        point=centre_classes(batch, strengths, point),
        refuge=centre_classes(batch, strengths, cold),
        ceiling=jnp.where(record.warm[index] & jnp.isfinite(loss_at_zero), loss_at_zero, jnp.inf),
        status=jnp.where(live, jnp.int32(RUNNING), jnp.int32(Status.FINISHED)),
    )


def interpolate(lams: Array, record: Record, lane: Lane, parents: Array) -> Lane:
    """Guess both the point and its gradient, so that one step needs no pass over the data.

    `parents` are the two nearest solved lanes on each side, in order of falling λ.
    """
    solved = record.has_status(parents, Status.CONVERGED)
    weights = interpolation_weights(jnp.log(lams[lane.index]), jnp.log(lams[parents]), solved)
    known = solved[:, None] & ~lane.strengths.pinned
    points = jnp.where(known, record.results.coefficients[parents], 0)
    point = weights @ points
    # Interpolation invents small values around the places where coefficients leave zero.
    invented = (lane.strengths.l1 > 0) & (point * (points[1] + points[2]) <= 0)
    # The next larger λ's answer does at least as well at this λ as at its own.
    above = record.results.objective[parents[1]]
    guess = lane._replace(
        point=point,
        gradient=weights @ jnp.where(known, record.gradients[parents], 0),
        direction=jnp.where(invented, -point, 0),
        needs_direction=jnp.bool_(True),
        refuge=jnp.where(solved[1], points[1], lane.refuge),
        ceiling=jnp.where(solved[1], above + 0.1 * abs(above), lane.loss_at_zero),
    )
    return select(solved.any(), guess, lane)


def inherit(
    lams: Array, record: Record, lane: Lane, donors: Array, memories: list[Any]
) -> Inheritance:
    """The inheritance from two `donors`, the one with the larger λ first."""
    solved = record.has_status(donors, Status.CONVERGED)
    # Blending in λ itself, not its logarithm, errs towards too little curvature: the safe side.
    weights = interpolation_weights(lams[lane.index], lams[donors], solved)
    close = solved.all() & (lams[donors[0]] <= _TRUSTED_RATIO * lams[donors[1]])
    return Inheritance(memories, weights, close, record.warm[lane.index])


def idle_lane(objective: Objective, notes: Any, nowhere: int) -> Lane:
    vector = jnp.zeros_like(objective.extent)
    zero, count, no = jnp.zeros((), vector.dtype), jnp.int32(0), jnp.bool_(False)
    return Lane(
        index=jnp.int32(nowhere),
        member=count,
        strengths=pick(objective.terms.strengths, 0),
        loss_at_zero=zero,
        point=vector,
        value=zero + jnp.inf,
        gradient=vector,
        refuge=vector,
        ceiling=zero,
        direction=vector,
        slope=zero,
        length=zero + 1,
        moved=vector,
        gradient_change=vector,
        rejections=count,
        idle_steps=count,
        certified=no,
        needs_direction=no,
        needs_curvature=no,
        status=jnp.int32(Status.FINISHED),
        steps=count,
        notes=notes,
    )
