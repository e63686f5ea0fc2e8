"""The one loop that runs every solver: whole under a trace, in short chunks when called plainly."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch, Fit

CHUNK_SECONDS = 0.25


class Solver(Protocol):
    """A hashable description of an algorithm, as pure functions of its state."""

    @property
    def name(self) -> str: ...

    def begin(self, batch: Batch, start: Fit) -> tuple[Any, Any]:
        """What stays fixed during the run, and the first state."""

    def step(self, batch: Batch, fixed: Any, state: Any) -> Any:
        """A piece of work short enough not to need interrupting."""

    def remaining(self, state: Any) -> Array:
        """How many lanes are still running."""

    def end(self, batch: Batch, fixed: Any, state: Any, start: Fit) -> Fit: ...


@partial(jax.jit, static_argnums=0)
def run(solver: Solver, batch: Batch, start: Fit) -> Fit:
    """Solve the running lanes of `start` in one program."""
    fixed, state = solver.begin(batch, start)
    state = lax.while_loop(
        lambda state: solver.remaining(state) > 0, partial(solver.step, batch, fixed), state
    )
    return solver.end(batch, fixed, state, start)


def run_in_chunks(solver: Solver, batch: Batch, start: Fit, report: Callable[[int], None]) -> Fit:
    """Like `run`, returning to Python often enough for Ctrl-C, and reporting the lanes left."""
    batch, start = jax.device_put((batch, start))
    fixed, state = _begin(solver, batch, start)
    steps = 1
    while True:
        began = time.perf_counter()
        state, remaining, fit = _advance(solver, batch, fixed, state, start, steps)
        # Unlike a conversion to NumPy, this wait can be interrupted.
        remaining = int(remaining.block_until_ready())
        report(remaining)
        if remaining == 0:
            return fit
        affordable = steps * CHUNK_SECONDS / (time.perf_counter() - began)
        steps = max(1, min(4 * steps, int(affordable), 1000))


@partial(jax.jit, static_argnums=0)
def _begin(solver: Solver, batch: Batch, start: Fit) -> tuple[Any, Any]:
    return solver.begin(batch, start)


@partial(jax.jit, static_argnums=0, donate_argnames="state")
def _advance(
    solver: Solver, batch: Batch, fixed: Any, state: Any, start: Fit, steps: int
) -> tuple[Any, Array, Fit]:
    state, _ = lax.while_loop(
        lambda carry: (solver.remaining(carry[0]) > 0) & (carry[1] < steps),
        lambda carry: (solver.step(batch, fixed, carry[0]), carry[1] + 1),
        (state, jnp.int32(0)),
    )
    return state, solver.remaining(state), solver.end(batch, fixed, state, start)
