"""The exact minimiser of a quadratic model plus an elastic-net penalty.

An active-set method: solve for the non-zero coefficients with their signs fixed, drop those that
cross zero, and admit those whose gradient beats the penalty. Its cost does not depend on
conditioning, which is what raw data needs.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm.pytree import Array
from jaxerm.solvers.scaling import Strengths

_FRACTIONS = np.array([1, 0.6, 0.35, 0.2, 0.1, 0.03, 0])


class Model(NamedTuple):
    """gradientᵀs + ½·sᵀ(hessian + diag(damping))s + penalty(point + s), for a step s."""

    point: Array
    gradient: Array
    hessian: Array
    damping: Array
    strengths: Strengths

    def bend(self, step: Array) -> Array:
        return step @ self.hessian + (self.damping + self.strengths.l2) * step

    def smooth_slope(self, at: Array) -> Array:
        return self.gradient + self.strengths.l2 * self.point + self.bend(at - self.point)

    def change(self, start: Array, slope: Array, ends: Array) -> Array:
        """How much the model rises from `start`, where its smooth part has gradient `slope`."""
        steps = ends - start
        kinks = self.strengths.l1 * (abs(ends) - abs(start))
        return ((slope + 0.5 * self.bend(steps)) * steps + kinks).sum(-1)

    def newton_step(self, face: Array, slope: Array) -> Array:
        """The step that zeroes `slope` on `face`, leaving the other coefficients alone."""
        return _solve(self.hessian, self.damping + self.strengths.l2, face, -slope)

    def sparse_newton_step(self, face: Array, slope: Array) -> Array:
        """`newton_step`, on a smaller matrix when the face fits into one."""
        size = len(face)
        capacities = [size // part for part in (8, 2) if size // part >= 60]

        def on_face(capacity: int) -> Array:
            kept = jnp.argsort(~face)[:capacity]
            diagonal = (self.damping + self.strengths.l2)[kept]
            step = _solve(self.hessian[kept][:, kept], diagonal, face[kept], -slope[kept])
            return jnp.zeros_like(slope).at[kept].set(step)

        options = [partial(on_face, capacity) for capacity in capacities]
        needed = (face.sum() > np.array(capacities)).sum()
        return lax.switch(needed, [*options, lambda: self.newton_step(face, slope)])


def _solve(matrix: Array, diagonal: Array, face: Array, vector: Array) -> Array:
    matrix = jnp.where(face & face[:, None], matrix, 0) + jnp.diag(jnp.where(face, diagonal, 1))
    # The matrix is symmetric, and its transpose is already in LAPACK's order.
    root = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    solution = jnp.where(face, vector, 0)[:, None]
    for transpose in (False, True):
        solution = lax.linalg.triangular_solve(
            root, solution, left_side=True, lower=True, transpose_a=transpose
        )
    return solution[:, 0]


class Minimum(NamedTuple):
    point: Array
    decrease: Array
    """NaN if the damped Hessian was not positive definite."""
    exact: Array


class _Search(NamedTuple):
    point: Array
    slope: Array
    signs: Array
    """The sign that each penalised coefficient is held to; 0 keeps it out of the face."""
    progress: Array
    """The change in the model since a face was last solved exactly."""
    done: Array
    rounds: Array


def minimise(model: Model, start: Array, smooth: bool) -> Minimum:
    """Minimise `model`, searching from `start`. `smooth` promises that there is no L1 part."""
    l1, _, pinned = model.strengths
    first_slope = model.gradient + model.strengths.l2 * model.point
    if smooth:
        step = model.newton_step(~pinned, first_slope)
        return Minimum(model.point + step, -0.5 * first_slope @ step, jnp.bool_(True))

    # The slack keeps rounding from admitting a coefficient exactly at λ_max.
    threshold = l1 * (1 + 64 * jnp.finfo(l1.dtype).eps)

    def admit(point: Array, slope: Array) -> Array:
        entering = (abs(slope) > threshold) & ~pinned
        return jnp.where(point != 0, jnp.sign(point), jnp.where(entering, -jnp.sign(slope), 0))

    def improve(search: _Search) -> _Search:
        point, slope, signs = search.point, search.slope, search.signs
        step = model.sparse_newton_step(((signs != 0) | (l1 == 0)) & ~pinned, slope + l1 * signs)
        crossing = (l1 > 0) & (signs * (point + step) < 0)
        reaches_zero = jnp.where(crossing, -point / step, jnp.inf)
        solved = ~crossing.any()

        # Stopping at the first crossing always descends; going further often drops many at once.
        first = jnp.where(point != 0, reaches_zero, 1).min(initial=1)
        fractions = jnp.append(first, _FRACTIONS.astype(step.dtype))[:, None]
        candidates = jnp.where(fractions >= reaches_zero, 0, point + fractions * step)
        changes = model.change(point, slope, candidates)
        may_stay = (crossing & (point == 0)).any()
        changes = jnp.where((fractions[:, 0] > 0) | may_stay, changes, jnp.inf)
        best = jnp.where(solved, 0, changes.argmin())

        point, progress = candidates[best], search.progress + changes[best]
        slope = model.smooth_slope(point)
        wanted = admit(point, slope)
        optimal = ((wanted == 0) | (point != 0) | (l1 == 0)).all()
        return _Search(
            point,
            slope,
            jnp.where(solved, wanted, jnp.where(crossing & (point == 0), 0, signs)),
            jnp.where(solved, 0, progress),
            solved & (optimal | ~(progress < 0)),
            search.rounds + 1,
        )

    slope = model.smooth_slope(start)
    unsolved = jnp.asarray(-jnp.inf, slope.dtype)
    end = lax.while_loop(
        lambda search: ~search.done & (search.rounds < 100 + len(start)),
        improve,
        _Search(start, slope, admit(start, slope), unsolved, jnp.bool_(False), jnp.int32(0)),
    )
    return Minimum(end.point, -model.change(model.point, first_slope, end.point), end.done)
