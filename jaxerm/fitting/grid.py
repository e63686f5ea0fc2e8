"""The default λ grid: from where the model is empty to where the penalty no longer matters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.fitting.job import Job
from jaxerm.fitting.layout import namespace
from jaxerm.losses import logistic
from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch, pick
from jaxerm.solvers.objective import MemberLoss, prepare
from jaxerm.solvers.points import to_point
from jaxerm.solvers.spectrum import geometric_mean


def default_grid(job: Job, count: int) -> tuple[Array, Array]:
    """`count` falling values of λ, and the coefficients at the top (NaN if they are obvious)."""
    automatic = dataclasses.replace(job, batch=dataclasses.replace(job.batch, solver=None))
    if job.problem.loss.kinked:
        # The empty model's hinge gradient is not unique, but is at most twice the logistic one.
        smooth = automatic.with_problem(job.problem.replace(loss=logistic))
        return 2.02 * default_grid(smooth, count)[0], np.nan
    problem, infinite = job.problem, np.full(1 if job.layout.targets else count, np.inf)
    null = np.full((job.layout.targets or 1, 1, *job.batch.shape), np.nan, job.batch.lams.dtype)
    if (
        not problem.loss.start_is_best
        or problem.offset is not None
        or problem.penalty.factors is not None
    ):
        # With the shape of the sweep to come, this fit needs no program of its own.
        null = automatic.fit(infinite, only_first=True)[0].coefficients[:, :1]
    top, bottom = _ends(job.with_lams(infinite[:1]), null[:, 0])
    return geometric_grid(top, bottom, count), null


def geometric_grid(top: Array, bottom: Array, count: int) -> Array:
    xp = namespace((top, bottom))
    top, bottom = xp.asarray(top), xp.asarray(bottom)
    return top * (bottom / top) ** np.linspace(0, 1, count, dtype=top.dtype)


@jax.jit
def _ends(batch: Batch, null: Array) -> tuple[Array, Array]:
    objective = prepare(batch)

    def ends(member: Array, coefficients: Array) -> tuple[Array, Array]:
        loss, point = (
            MemberLoss(batch, objective, member),
            to_point(objective, member, coefficients),
        )
        value, gradient = loss.value_and_gradient(point)
        l1, l2, pinned = pick(objective.terms.strengths, member)
        sparse, ridged = (l1 > 0) & ~pinned, (l2 > 0) & ~pinned
        pull = jnp.where(sparse | ridged, abs(gradient), 0).max()
        straight = jnp.nan_to_num(pull * pull / abs(value), posinf=0)
        curvature = jnp.maximum(
            loss.mean_curvature(point, (loss.weights, None)).mean(), 0.1 * straight
        )

        # Tall data can be fitted almost without a penalty; wide data would be interpolated.
        is_tall = (loss.weights > 0).sum() > batch.data.shape[1]

        def lowest(scale: Array, unit: Array, where: Array, tall: float, wide: float) -> Array:
            """Low enough for a typical column, and to free the most heavily penalised one."""
            typical, heaviest = geometric_mean(unit, where), jnp.where(where, unit, 0).max()
            low = jnp.where(is_tall, jnp.minimum(tall / typical, 1e-2 / heaviest), wide / typical)
            return jnp.where(where.any(), scale * low, jnp.inf)

        # The margin keeps the first model exactly empty, whichever solver rounds it.
        margin = 1 + jnp.finfo(pull.dtype).eps ** 0.7
        empties = margin * jnp.where(sparse, abs(gradient) / l1, 0).max()
        shrinks = 100 * curvature * jnp.where(ridged, 1 / l2, 0).sum() / batch.shape[0]
        top = jnp.where(sparse.any(), empties, shrinks)
        bottom = lowest(pull, l1, sparse, 1e-4, 1e-2)
        bottom = jnp.where(
            sparse.any() & ~is_tall,
            bottom,
            jnp.minimum(bottom, lowest(curvature, l2, ridged, 1e-6, 1e-3)),
        )
        return top, jnp.where(bottom > 0, bottom, jnp.inf)

    tops, bottoms = jax.lax.map(
        lambda lane: ends(*lane), (jnp.arange(len(null)), null), batch_size=256
    )
    top = jnp.where((tops.max() > 0) & (tops.max() < jnp.inf), tops.max(), 1)
    return top, jnp.clip(bottoms.min(), 1e-30 * top, 1e-2 * top)
