"""Between a `Fit`, in the data's units, and the points that solvers move."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxerm.pytree import Array
from jaxerm.solvers import scaling
from jaxerm.solvers.batch import RUNNING, Batch, Fit, flatten_lanes, pick, select, unflatten_lanes
from jaxerm.solvers.objective import ABSENT, Objective
from jaxerm.solvers.scaling import Strengths
from jaxerm.status import Status


def to_point(objective: Objective, member: Array, coefficients: Array) -> Array:
    """Coefficients in the data's units as a point; the member's own start where they are NaN."""
    point = scaling.to_frame(objective.frame, coefficients).ravel()
    start = pick(objective.terms.start, member)
    return jnp.where(jnp.isfinite(point).all() & (point > ABSENT / 2), point, start)


def to_coefficients(
    batch: Batch, objective: Objective, member: Array, lam: Array, point: Array
) -> Array:
    strengths, floor = pick((objective.terms.strengths, objective.terms.floor), member)
    coefficients = scaling.from_frame(objective.frame, point.reshape(batch.shape))
    return centre_classes(batch, strengths.times(lam), coefficients).at[:, -1].add(floor)


def centre_classes(batch: Batch, strengths: Strengths, coefficients: Array) -> Array:
    """Make softmax coefficients sum to zero over the classes, wherever there is no L1 part.

    That leaves the loss as it was, and can only lower a ridge.
    """
    if batch.members.loss.targets != "classes":
        return coefficients
    table = coefficients.reshape(batch.shape)
    movable = ((strengths.l1 == 0) & ~strengths.pinned).reshape(batch.shape)
    shift = jnp.where(movable, table, 0).sum(0) / jnp.maximum(movable.sum(0), 1)
    return jnp.where(movable, table - shift, table).reshape(coefficients.shape)


def mark_invalid(batch: Batch, objective: Objective, lanes: Fit) -> Fit:
    """Flattened `lanes`, with the running ones whose input is invalid ended as such."""
    valid = (objective.terms.valid[:, None] & (batch.lams >= 0)).ravel()
    invalid = (lanes.status == RUNNING) & ~valid
    return lanes._replace(status=jnp.where(invalid, jnp.int32(Status.INVALID_INPUT), lanes.status))


def to_fit(batch: Batch, objective: Objective, results: Fit, start: Fit) -> Fit:
    """`start`, with its running lanes taken from flattened `results`, which hold points."""
    start, members = flatten_lanes(start), jnp.arange(batch.lams.size) // batch.lams.shape[1]
    convert = jax.vmap(partial(to_coefficients, batch, objective))
    fit = results._replace(coefficients=convert(members, batch.lams.ravel(), results.coefficients))
    failed = (fit.status == Status.INVALID_INPUT) | (fit.status == Status.DIVERGED)
    fit = select(failed, fit._replace(coefficients=jnp.nan, objective=jnp.nan), fit)
    return unflatten_lanes(select(start.status == RUNNING, fit, start), batch)
