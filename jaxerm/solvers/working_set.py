"""One hinge problem, attempted on the rows near its margin and then checked on all of them."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxerm.data.rows import list_where, listed_rows
from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch, pick, select
from jaxerm.solvers.gap import infeasible_part, penalised_gap
from jaxerm.solvers.interior_point import Iterate, Program, first_iterate
from jaxerm.solvers.objective import Objective


class WorkingSet(NamedTuple):
    inside: Array
    listed: tuple[Array, Array]
    held: Array
    """Which rows outside it are taken to be on the wrong side of the margin."""
    held_gradient: Array


class Check(NamedTuple):
    """A candidate answer. The errors are relative to its objective."""

    point: Array
    value: Array
    gap: Array
    complementarity: Array
    outside: Array
    """The part of the gap due to rows outside the working set."""
    crossed: Array
    """Which of those rows have changed sides."""


class HingeProblem:
    def __init__(
        self, batch: Batch, objective: Objective, member: Array, lam: Array, narrows: bool
    ) -> None:
        terms, self.narrows = objective.terms, narrows
        y, offset = pick((batch.members.y, batch.members.offset), member)
        self.weights, unit, self.loss_at_zero = pick(
            (terms.weights, terms.strengths, terms.loss_at_zero), member
        )
        signs = jnp.where(y > 0, 1, -1).astype(self.weights.dtype)
        self.targets = jnp.ones_like(signs) if offset is None else 1 - signs * offset[:, 0]
        self.strengths = unit.times(lam)
        self.origin = jnp.zeros_like(self.strengths.l1)
        self.everywhere = Program(
            batch.data, objective.frame, signs, self.weights, None, self.origin, self.strengths
        )

    def on_all_rows(self) -> tuple[WorkingSet, Iterate]:
        inside, rows = self.weights > 0, len(self.weights)
        listed = jnp.arange(rows, dtype=jnp.int32), jnp.int32(rows)
        working = WorkingSet(inside, listed, jnp.zeros_like(inside), self.origin)
        return working, first_iterate(self.origin, self.targets)

    def near(self, guess: Array, size: Array, crossed: Array) -> tuple[WorkingSet, Iterate]:
        """The `crossed` rows, and about `size` that lie nearest to the margin of `guess`."""
        guess = select(self.strengths.pinned, 0, guess)
        residuals, live = self.residuals(guess), self.weights > 0
        distances = jnp.where(live, abs(residuals), jnp.inf)
        sample = jnp.sort(distances[:: max(len(distances) // 4096, 1)])
        threshold = sample[size // -(-len(distances) // len(sample))]
        inside = live & (crossed | (distances <= threshold))
        held = ~inside & (residuals > 0)
        working = WorkingSet(inside, list_where(inside), held, -self.everywhere.pull(held))
        return working, first_iterate(guess, residuals)

    def program(self, working: WorkingSet) -> Program:
        return self.everywhere._replace(
            weights=jnp.where(working.inside, self.weights, 0),
            subset=listed_rows(*working.listed) if self.narrows else None,
            held_gradient=working.held_gradient,
        )

    def residuals(self, point: Array) -> Array:
        return jnp.where(self.weights > 0, self.targets - self.everywhere.margins(point), 0)

    def check(self, working: WorkingSet, iterate: Iterate) -> Check:
        program, strengths, rows = self.program(working), self.strengths, len(self.weights)
        complementarity = program.complementarity(iterate)
        # A coefficient whose α is well inside its interval belongs at exactly zero.
        depth = jnp.minimum(iterate.share, iterate.rest)[rows:]
        at_kink = (strengths.l1 > 0) & (abs(iterate.point) < depth * jnp.sqrt(complementarity))
        point = jnp.where(at_kink, 0, iterate.point)

        residuals, gradient = self.residuals(point), program.loss_gradient(iterate)
        loss = self.weights @ jnp.maximum(residuals, 0)
        value = loss + strengths.value(point)
        shares = jnp.where(working.inside, iterate.share[:rows], working.held)
        rests = jnp.where(working.inside, iterate.rest[:rows], ~working.held)
        slack = self.weights * jnp.where(residuals > 0, rests, -shares) * residuals
        # The method closes the dual constraints as it goes; allow for what is still open.
        excess = infeasible_part(strengths, gradient)
        gap = slack.sum() + penalised_gap(strengths, point, loss - slack.sum(), gradient - excess)
        gap = jnp.minimum(abs(gap) + 4 * abs(excess) @ (abs(point) + 1), value)

        limits, outside = jnp.finfo(value.dtype), jnp.where(working.inside, 0, slack)
        unit = jnp.maximum(value, limits.eps * self.loss_at_zero) + limits.tiny
        return Check(
            point, value, gap / unit, complementarity / unit, outside.sum() / unit, outside > 0
        )
