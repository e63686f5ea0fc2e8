"""The hinge loss, by Mehrotra's predictor-corrector method on its kinks.

Each row's loss and each coefficient's L1 term is one kink: the largest value of α·r for α in an
interval, where the residual r is linear in the coefficients. The method keeps every α inside its
interval, and needs about twenty steps whatever λ and the conditioning are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve

from jaxerm.data.block import Block, Frame
from jaxerm.data.rows import Rows, Subset
from jaxerm.pytree import Array
from jaxerm.solvers.scaling import Strengths
from jaxerm.solvers.spectrum import without_pinned

Solve = Callable[[Array], Array]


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

    def factorise(self, stiffness: Array, diagonal: Array, per_row: Array) -> tuple[Solve, Array]:
        """A solver for diag(diagonal) + the rows' stiffened Gram matrix, and `pull(per_row)`."""
        rows, columns = self.data.shape
        if columns > rows:
            table = jnp.pad(self.data.whole(self.frame), ((0, 0), (0, 1)), constant_values=1)
            table *= jnp.sqrt(self.weights * stiffness)[:, None] * ~self.strengths.pinned
            return _factorise_wide(table, diagonal, self.strengths.pinned), self.pull(per_row)

        def sums(block: Block, weights: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return block.gram(weights * pair[0]), block.pull(weights * jnp.stack(pair))

        gram, (edge, pulled) = self._sum(sums, (stiffness, self.signs * per_row))
        matrix = jnp.concatenate([jnp.concatenate([gram, edge[:-1, None]], 1), edge[None]])
        solve = _cholesky(without_pinned(matrix + jnp.diag(diagonal), self.strengths.pinned))
        return lambda vector: solve(jnp.where(self.strengths.pinned, 0, vector)), pulled

    def _sum(self, function: Callable, per_row: Any) -> Any:
        return self.data.sum_blocks(function, self.frame, self.weights, per_row, subset=self.subset)


def _cholesky(matrix: Array) -> Solve:
    limits = jnp.finfo(matrix.dtype)
    jitter = 10 * len(matrix) ** 0.5 * limits.eps * jnp.diagonal(matrix) + limits.tiny
    return partial(cho_solve, cho_factor(matrix + jnp.diag(jitter)))


def _factorise_wide(table: Array, diagonal: Array, pinned: Array) -> Solve:
    """Solve with diag(diagonal) + tableᵀ·table, through matrices no longer than the table is tall.

    Woodbury's identity divides by the diagonal, so the coefficients where it is smallest (the
    free ones, and those that L1 has released) are solved for directly instead.
    """
    rows, size = table.shape
    # When the free coefficients outnumber the rows, a slight ridge picks one step among equals.
    is_crowded = ((diagonal == 0) & ~pinned).sum() > rows
    diagonal = jnp.where(pinned, jnp.inf, jnp.maximum(diagonal, 1e-6 * is_crowded))
    direct = lax.top_k(-diagonal.astype(jnp.float32), min(rows + 1, size))[1]
    inverse = (1 / diagonal).at[direct].set(0)
    scaled, explicit = table * jnp.sqrt(inverse), table[:, direct]
    by_rows = _cholesky(scaled @ scaled.T + jnp.eye(rows, dtype=table.dtype))
    own = jnp.where(pinned, 1, diagonal)
    by_columns = _cholesky(explicit.T @ by_rows(explicit) + jnp.diag(own[direct]))

    def once(vector: Array) -> Array:
        vector = jnp.where(pinned, 0, vector)
        through = table @ (inverse * vector)
        part = by_columns(vector[direct] - by_rows(through) @ explicit)
        return (
            (inverse * (vector - by_rows(through + explicit @ part) @ table)).at[direct].set(part)
        )

    def solve(vector: Array) -> Array:
        def refine(_: int, x: Array) -> Array:
            return x + once(vector - own * x - (table @ x) @ table)

        return lax.fori_loop(0, 2, refine, jnp.zeros_like(vector))

    return solve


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

    def pushes(lower: Array, upper: Array) -> Array:
        return now.residual - above + below + lower / share - upper / rest

    def direction(lower: Array, upper: Array, pulled: Array | None = None) -> tuple[Iterate, Array]:
        """The Newton step that changes share·below by `lower`, and rest·above by `upper`."""
        push = pushes(lower, upper)
        aimed = share + stiffness * push
        right = (program.pull(aimed[:rows]) if pulled is None else pulled) + l1 * (
            2 * aimed[rows:] - 1
        )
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

    to_zero = -share * below, -rest * above
    aimed = share + stiffness * pushes(*to_zero)
    solve, pulled = program.factorise(
        stiffness[:rows], l2 + 2 * l1 * stiffness[rows:], aimed[:rows]
    )
    delta, length = direction(*to_zero, pulled)
    before, after = program.complementarity(now), program.complementarity(along(delta, length))
    centre = before / (2 * widths.sum()) * (after / before) ** 3
    return along(
        *direction(
            centre - share * below - delta.share * delta.below,
            centre - rest * above - delta.rest * delta.above,
        )
    )
