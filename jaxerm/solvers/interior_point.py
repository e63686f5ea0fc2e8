"""The hinge loss, by Mehrotra's predictor-corrector method on its kinks.

Each row's loss and each coefficient's L1 term is one kink: the largest value of α·r for α in an
interval, where the residual r is linear in the coefficients. The method keeps every α inside its
interval, and needs about twenty steps whatever λ and the conditioning are.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve

from jaxerm.data.block import Block, Frame
from jaxerm.data.rows import Rows, Subset
from jaxerm.pytree import Array
from jaxerm.solvers.scaling import Strengths
from jaxerm.solvers.spectrum import without_pinned


class Iterate(NamedTuple):
    """All but `point` have one entry for each row, and then one for each coefficient."""

    point: Array
    residual: Array
    share: Array
    """Where α lies in its interval, from 0 to 1."""
    rest: Array
    """1 − share, kept apart so that it stays accurate when tiny."""
    below: Array
    above: Array
    """At the solution, the residual's negative and positive parts."""


class Program(NamedTuple):
    """One lane's problem on a working set of rows. The other rows' α are held at an end."""

    data: Rows
    frame: Frame
    signs: Array
    weights: Array
    """0 outside the working set."""
    subset: Subset | None
    held_gradient: Array
    """The gradient of the loss of the rows outside it."""
    strengths: Strengths

    @property
    def widths(self) -> Array:
        return jnp.concatenate([self.weights, 2 * self.strengths.l1])

    def margins(self, point: Array) -> Array:
        return self.signs * self.data.map_blocks(
            lambda block: block.scores(point[None])[0], self.frame, self.subset
        )

    def pull(self, per_row: Array) -> Array:
        """The transpose of `margins`, weighted."""
        return self._sum(
            lambda block, weights, values: block.pull((weights * values)[None])[0],
            self.signs * per_row,
        )

    def loss_gradient(self, iterate: Iterate) -> Array:
        """The subgradient of the loss that the rows' α stand for."""
        return self.held_gradient - self.pull(iterate.share[: len(self.signs)])

    def complementarity(self, iterate: Iterate) -> Array:
        return self.widths @ (iterate.share * iterate.below + iterate.rest * iterate.above)

    def factorise(self, stiffness: Array, diagonal: Array) -> Callable[[Array], Array]:
        """A solver for diag(diagonal) + Σᵢ weightᵢ·stiffnessᵢ·xᵢxᵢᵀ, through its shorter side."""
        rows, columns = self.data.shape
        pinned, jitter = self.strengths.pinned, 10 * jnp.finfo(diagonal.dtype).eps
        if columns > rows:
            return self._factorise_by_rows(stiffness, diagonal, jitter)

        def sums(block: Block, weights: Array, stiffness: Array) -> tuple[Array, Array]:
            return block.gram(weights * stiffness), block.pull((weights * stiffness)[None])

        gram, edge = self._sum(sums, stiffness)
        matrix = jnp.concatenate([jnp.concatenate([gram, edge[:, :-1].T], 1), edge])
        diagonal += (
            jitter * len(diagonal) ** 0.5 * jnp.diagonal(matrix) + jnp.finfo(matrix.dtype).tiny
        )
        factor = cho_factor(without_pinned(matrix + jnp.diag(diagonal), pinned))
        return lambda vector: cho_solve(factor, jnp.where(pinned, 0, vector))

    def _factorise_by_rows(
        self, stiffness: Array, diagonal: Array, jitter: Array
    ) -> Callable[[Array], Array]:
        """Woodbury's identity, refined because it needs a small ridge on the free coefficients."""
        whole, pinned = self.data.whole(self.frame), self.strengths.pinned
        table = jnp.sqrt(self.weights * stiffness)[:, None] * jnp.pad(
            whole, ((0, 0), (0, 1)), constant_values=1
        )
        least = jnp.where(diagonal > 0, diagonal, jnp.inf).min(initial=1)
        inverse = jnp.where(pinned, 0, 1 / jnp.where(diagonal > 0, diagonal, 1e-3 * least))
        scaled = table * jnp.sqrt(inverse)
        kernel = scaled @ scaled.T
        factor = cho_factor(
            kernel + jnp.diag(1 + jitter * len(kernel) ** 0.5 * jnp.diagonal(kernel))
        )

        def once(vector: Array) -> Array:
            return inverse * (vector - cho_solve(factor, table @ (inverse * vector)) @ table)

        def solve(vector: Array) -> Array:
            def refine(_: int, x: Array) -> Array:
                return x + once(vector - diagonal * x - (table @ x) @ table)

            return lax.fori_loop(0, 3, refine, jnp.zeros_like(vector))

        return solve

    def _sum(self, function: Callable, per_row: Array) -> Array:
        return self.data.sum_blocks(function, self.frame, self.weights, per_row, subset=self.subset)


def first_iterate(point: Array, row_residuals: Array) -> Iterate:
    residual = jnp.concatenate([row_residuals, -point])
    half = jnp.full_like(residual, 0.5)
    return Iterate(
        point, residual, half, half, jnp.maximum(-residual, 0) + 1, jnp.maximum(residual, 0) + 1
    )


def advance(program: Program, now: Iterate) -> Iterate:
    """One step: predict where the kinks are heading, then correct towards the central path."""
    rows, widths, (l1, l2, _) = len(program.signs), program.widths, program.strengths
    share, rest, below, above = now[2:]
    stiffness = 1 / (below / share + above / rest)
    solve = program.factorise(stiffness[:rows], l2 + 2 * l1 * stiffness[rows:])

    def direction(lower: Array, upper: Array) -> tuple[Iterate, Array]:
        """The Newton step that changes share·below by `lower`, and rest·above by `upper`."""
        push = now.residual - above + below + lower / share - upper / rest
        aimed = share + stiffness * push
        right = program.pull(aimed[:rows]) + l1 * (2 * aimed[rows:] - 1)
        step = solve(right - program.held_gradient - l2 * now.point)
        change = jnp.where(widths > 0, -jnp.concatenate([program.margins(step), step]), 0)
        moved = jnp.where(widths > 0, stiffness * (push + change), 0)
        parts = (lower - below * moved) / share, (upper + above * moved) / rest
        delta = Iterate(
            step, change, moved, -moved, *(jnp.where(widths > 0, part, 0) for part in parts)
        )
        steepest = jnp.stack(
            [-d / value for d, value in zip(delta[2:], now[2:], strict=True)]
        ).max()
        return delta, 1 / jnp.maximum(1, steepest / 0.995)

    def along(delta: Iterate, length: Array) -> Iterate:
        return Iterate(*(value + length * d for value, d in zip(now, delta, strict=True)))

    delta, length = direction(-share * below, -rest * above)
    before, after = program.complementarity(now), program.complementarity(along(delta, length))
    centre = before / (2 * widths.sum()) * (after / before) ** 3
    return along(
        *direction(
            centre - share * below - delta.share * delta.below,
            centre - rest * above - delta.rest * delta.above,
        )
    )
