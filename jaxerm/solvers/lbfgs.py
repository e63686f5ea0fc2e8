"""L-BFGS for problems with too many coefficients for a full Hessian.

With a ridge, the preconditioner has two levels: the true Hessian on the few leading directions
of X, where outputs are coupled most, and the Gram matrix times the mean curvature on the rest.
With an L1 part it is diagonal, and steps stay within one orthant. A lane stops on its duality gap.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxerm.data.sample import Sample, draw_sample
from jaxerm.pytree import Array
from jaxerm.solvers.batch import RUNNING, Batch, pick, select
from jaxerm.solvers.gap import penalised_gap
from jaxerm.solvers.line_search import Lane
from jaxerm.solvers.method import Inheritance, Setting
from jaxerm.solvers.objective import MemberLoss, Objective
from jaxerm.solvers.points import centre_classes
from jaxerm.solvers.scaling import Strengths
from jaxerm.solvers.spectrum import Spectrum, geometric_mean, joint_spectrum, without_pinned
from jaxerm.status import Status

_HISTORY = 10
_SETTLED_AGE = 16
"""After this many steps, or from a warm start, the curvature changes only slowly."""
_UNCERTIFIED_MARGIN = 1e5
"""Without a gap, each of the last decrements must be this many times below the tolerance."""


class Notes(NamedTuple):
    age: Array
    lifetime: Array
    """The age at which the preconditioner is next measured."""
    pairs: Array
    decrements: Array
    lowest_decrement: Array


class Memory(NamedTuple):
    steps: Array
    changes: Array
    """Ring buffers of recent steps, and of the changes in the smooth gradient that they made."""
    curvature: Array
    """The loss's mean second derivative for each output."""
    diagonal: Array
    head: Array
    """The Cholesky factor of the Hessian on the leading directions and the intercept."""


@dataclasses.dataclass(frozen=True)
class LBFGS:
    stride: int
    spectral: bool
    leading: int
    """How many leading directions get the true Hessian."""
    defers: bool
    """Whether Newton's method runs next, and can take over the lanes without a penalty."""
    name: ClassVar[str] = "L-BFGS"
    max_idle_steps: ClassVar[int] = 200
    inherits: ClassVar[bool] = False

    def share(self, batch: Batch, objective: Objective) -> tuple[Sample | None, Spectrum | None]:
        sample, weights, subset = None, objective.terms.weights.mean(0), None
        if self.stride > 1:
            sample = draw_sample(batch.data, objective.frame, objective.extent.max(), self.stride)
            weights, subset = sample.rows(weights)
        if not self.spectral:
            return sample, None
        gram = batch.data.sum_blocks(
            lambda block, weights, _: block.gram(weights), objective.frame, weights, subset=subset
        )
        strengths = pick(objective.terms.strengths, 0)
        pinned = strengths.pinned.reshape(batch.shape).all(0)[:-1]
        ridge = jnp.nan_to_num(strengths.l2[: len(gram)])
        ridge = ridge / geometric_mean(ridge, ~pinned) + 1e3 * jnp.finfo(ridge.dtype).eps
        return sample, joint_spectrum(without_pinned(gram, pinned), ridge)

    def blank(self, setting: Setting) -> tuple[Notes, Memory]:
        batch, dtype = setting.batch, setting.batch.lams.dtype
        head = batch.shape[0] * (self.leading + 1) if self.leading else 0
        history, zero = jnp.zeros((_HISTORY, batch.size), dtype), jnp.int32(0)
        never = jnp.full(_HISTORY, jnp.inf, dtype)
        memory = Memory(
            history,
            history,
            jnp.zeros(batch.shape[0], dtype),
            jnp.zeros(batch.shape, dtype),
            jnp.zeros((head, head), dtype),
        )
        return Notes(zero, zero, zero, never, never[0]), memory

    def start(self, setting: Setting, lane: Lane, inherited: Inheritance) -> tuple[Lane, Memory]:
        settled = inherited.warm | lane.needs_direction
        notes = lane.notes._replace(age=jnp.where(settled, jnp.int32(_SETTLED_AGE), 0))
        return lane._replace(needs_direction=jnp.bool_(False), notes=notes), self.blank(setting)[1]

    def trial(self, lane: Lane) -> Array:
        trial = lane.point + lane.length * lane.direction
        return jnp.where((lane.strengths.l1 > 0) & (trial * lane.point < 0), 0, trial)

    def review(self, setting: Setting, lane: Lane) -> Lane:
        notes = lane.notes._replace(age=lane.notes.age + lane.needs_direction)
        outdated = lane.needs_direction & (notes.age > notes.lifetime)
        return lane._replace(notes=notes, needs_curvature=outdated)

    def refresh(self, setting: Setting, lane: Lane, memory: Memory) -> tuple[Lane, Memory]:
        batch, (sample, spectrum) = setting.batch, setting.shared
        loss = MemberLoss(batch, setting.objective, lane.member)
        rows = (loss.weights, None) if sample is None else sample.rows(loss.weights)
        curvature = loss.mean_curvature(lane.point, rows)
        least = jnp.maximum(1e-4 * curvature.max(), 1e-2 * lane.least_curvature)
        curvature = jnp.maximum(curvature, least + jnp.finfo(least.dtype).tiny ** 0.5)
        ridge = lane.strengths.l2.reshape(batch.shape).max(0)[:-1]
        gram, head = jnp.ones_like(ridge), memory.head
        if self.spectral:
            gram = jnp.maximum(spectrum.curvature, 1e3 * jnp.finfo(ridge.dtype).eps)
            ridge = ridge @ jnp.square(spectrum.basis)
        elif batch.smooth:
            # In the ridge's own metric, steps stay in the row space, and so at the least norm.
            unit = pick(setting.objective.terms.strengths.l2, lane.member)[: len(ridge)]
            gram = jnp.where(unit > 0, unit / geometric_mean(unit, unit > 0), 1)
        diagonal = curvature[:, None] * jnp.append(gram, 1) + jnp.append(ridge, 0)
        if self.leading:
            lead = slice(-self.leading, None)
            head = loss.hessian(lane.point, rows, spectrum.basis[:, lead])
            floor = 0.01 * diagonal[:, -self.leading - 1 :] + jnp.append(ridge[lead], 0)
            head = jnp.linalg.cholesky(head + jnp.diag(floor.ravel()))
            plain = jnp.diag(jnp.sqrt(diagonal[:, -self.leading - 1 :].ravel()))
            head = jnp.where(jnp.isfinite(head).all(), head, plain)
        # Early pairs describe curvature that has since changed.
        early = lane.notes.age < _SETTLED_AGE
        steps, changes = select(early, (0, 0), (memory.steps, memory.changes))
        lane = lane._replace(
            notes=lane.notes._replace(lifetime=2 * lane.notes.age + 1),
            moved=jnp.where(early, 0, lane.moved),
            needs_curvature=jnp.bool_(False),
        )
        return lane, Memory(steps, changes, curvature, diagonal, head)

    def lend(self, setting: Setting, lanes: Lane, memories: Any, lender: Array) -> tuple[Lane, Any]:
        return lanes, memories

    def direct(self, setting: Setting, lane: Lane, memory: Memory) -> tuple[Lane, Memory]:
        batch, notes, strengths = setting.batch, lane.notes, lane.strengths
        slot = notes.pairs % _HISTORY
        memory = memory._replace(
            steps=memory.steps.at[slot].set(lane.moved),
            changes=memory.changes.at[slot].set(lane.gradient_change + strengths.l2 * lane.moved),
        )
        slope = strengths.steepest_slope(lane.point, lane.gradient)
        at_kink = (strengths.l1 > 0) & (lane.point == 0)
        face = ~strengths.pinned & ~(at_kink & (slope == 0))
        direction = -self._inverse_hessian(setting, strengths, memory, slot, face, slope)
        direction = jnp.where(at_kink & (direction * slope > 0), 0, direction)
        decrement = -0.5 * slope @ direction
        decrements = notes.decrements.at[slot].set(decrement)

        reach = jnp.linalg.norm(direction * setting.objective.extent)
        steady = lane.is_short(reach, memory.curvature.sum())
        certified, converged = _assess(batch, lane, decrement, decrements.max(), steady)

        unpenalised = (strengths.free | strengths.pinned).all() & strengths.frees_a_column(
            batch.shape
        )
        may_run_away = unpenalised & (not batch.members.loss.quadratic)
        # A loss that vanishes while the steps stay long has no minimiser. If only some rows are
        # separated, it takes a true Hessian to see it.
        vanished = abs(lane.value) <= 1e-12 * lane.loss_at_zero
        separated = vanished & (jnp.linalg.norm(direction) > 1e-3 * jnp.linalg.norm(lane.point))
        needs_newton = may_run_away & self.defers
        ending = jnp.where(needs_newton, Status.STALLED, Status.CONVERGED)
        status = jnp.where(
            may_run_away & separated, Status.UNBOUNDED, jnp.where(converged, ending, RUNNING)
        )

        improving = decrement < 0.5 * notes.lowest_decrement
        lowest = jnp.where(improving, decrement, notes.lowest_decrement)
        lane = lane.heading(direction, -2 * decrement)._replace(
            certified=certified & ~needs_newton,
            idle_steps=jnp.where(improving, 0, lane.idle_steps),
            status=status.astype(jnp.int32),
            notes=notes._replace(
                pairs=notes.pairs + 1, decrements=decrements, lowest_decrement=lowest
            ),
        )
        return lane, memory

    def _inverse_hessian(
        self,
        setting: Setting,
        strengths: Strengths,
        memory: Memory,
        newest: Array,
        face: Array,
        vector: Array,
    ) -> Array:
        """The two-loop recursion, restricted to `face`, on the pairs' inner products."""
        steps, changes = jnp.where(face, memory.steps, 0), jnp.where(face, memory.changes, 0)
        products = steps @ changes.T
        seen = jnp.diagonal(products)
        usable = seen > 1e-8 * jnp.linalg.norm(steps, axis=1) * jnp.linalg.norm(changes, axis=1)
        age = (newest - jnp.arange(_HISTORY)) % _HISTORY
        inverse_seen = jnp.where(usable, 1 / seen, 0)
        later = jnp.where(age < age[:, None], products, 0)

        def recur(first: Array, coupling: Array) -> Array:
            # The coupling is strictly triangular in order of age, so this ends exactly.
            return lax.fori_loop(
                0, _HISTORY, lambda _, x: inverse_seen * (first - coupling @ x), 0 * first
            )

        def confine(vector: Array) -> Array:
            return centre_classes(setting.batch, strengths, jnp.where(face, vector, 0))

        down = recur(steps @ vector, later)
        both = jnp.stack([vector - down @ changes, changes[newest]])
        core, tested = jax.vmap(confine)(
            self._precondition(setting, memory, jax.vmap(confine)(both))
        )
        core *= jnp.where(usable[newest], seen[newest] / (tested @ changes[newest]), 1)
        return core + recur(seen * down - changes @ core, later.T) @ steps

    def _precondition(self, setting: Setting, memory: Memory, vectors: Array) -> Array:
        batch = setting.batch
        tables = vectors.reshape(-1, *batch.shape)
        if not self.spectral:
            return (tables / memory.diagonal).reshape(vectors.shape)
        basis = setting.shared[1].basis
        tables = jnp.concatenate([tables[..., :-1] @ basis, tables[..., -1:]], -1)
        solved = tables / memory.diagonal
        if self.leading:
            lead = tables[..., -self.leading - 1 :]
            exact = cho_solve((memory.head, True), lead.reshape(len(lead), -1).T).T
            solved = solved.at[..., -self.leading - 1 :].set(exact.reshape(lead.shape))
        tables = jnp.concatenate([solved[..., :-1] @ basis.T, solved[..., -1:]], -1)
        return tables.reshape(vectors.shape)


def _assess(
    batch: Batch, lane: Lane, decrement: Array, recent: Array, steady: Array
) -> tuple[Array, Array]:
    """Whether the lane is within the tolerance, and whether it is done.

    `recent` is the largest of the last few decrements.
    """
    strengths, magnitude, eps = lane.strengths, lane.magnitude, jnp.finfo(decrement.dtype).eps
    loss = abs(lane.value - strengths.value(lane.point))
    gap = penalised_gap(strengths, lane.point, loss, lane.gradient)
    gap = jnp.where(strengths.frees_a_column(batch.shape), jnp.inf, gap)
    recent = jnp.where(decrement <= eps**1.3 * magnitude, decrement, recent)
    # The decrement covers the intercept, which the gap takes to be exact.
    error = jnp.minimum(2 * gap + 10 * decrement, _UNCERTIFIED_MARGIN * recent)
    trusted = steady | (2 * gap <= batch.tol * magnitude)
    certified = trusted & (error <= jnp.maximum(batch.tol, eps) * magnitude)
    reached = (batch.goal > 0) & (error <= batch.goal * magnitude)
    return certified, certified & (reached | (decrement <= (300 * eps) ** 2 * magnitude))
