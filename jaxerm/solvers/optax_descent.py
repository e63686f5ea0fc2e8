"""Any optax optimiser, on all the rows or on shuffled minibatches."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm.pytree import Array, is_traced
from jaxerm.solvers.as_written import LaneObjective
from jaxerm.solvers.batch import Batch
from jaxerm.solvers.descent import Descent, Iterate, first_that_holds, hides_tracer
from jaxerm.solvers.loop import Solver
from jaxerm.solvers.named import NamedSolver
from jaxerm.status import Status

_BLOW_UP = 1e6
"""An objective this many times its start has diverged; noise alone can leave it a little above."""

_LEAF_TYPES = (float, np.floating, np.ndarray, jax.Array, jax.tree_util.Partial)


@jax.tree_util.register_pytree_node_class
class Optax(NamedSolver):
    """An optax optimiser, run from w₀ = 0 on the objective exactly as written.

    It sees the parameters `{"coef": ..., "intercept": ...}`. An L1 part adds λ·sign(w) to the
    gradient, so coefficients come near zero without reaching it.

    Args:
        optimizer: an optimiser such as `optax.adam(0.1)`, or its factory, such as `optax.adam`.
        batch_size: the rows in each update, reshuffled every epoch. None uses all of them.
        epochs: how many times to visit every row. There is no other stopping rule.
        hyperparameters: the factory's arguments. Floats and arrays are leaves, which change
            without recompiling and can be mapped by `vmap`.

    >>> import jaxerm as erm, optax
    >>> problem = erm.Problem([[0], [1], [2]], [1, 3, 5], erm.losses.squared)
    >>> erm.solve(problem, solver=erm.solvers.Optax(optax.sgd, learning_rate=0.5)).coef.round(4)
    array([2.])
    """

    runs_as_written = True

    def __init__(
        self,
        optimizer: Any,
        *,
        batch_size: int | None = None,
        epochs: Any = 100,
        **hyperparameters: Any,
    ) -> None:
        if not (callable(optimizer) or hasattr(optimizer, "init")):
            raise TypeError(
                f"optimizer is {optimizer!r}. Pass an optax optimiser such as optax.adam(0.1), or "
                "its factory with hyperparameters: Optax(optax.adam, learning_rate=0.1)."
            )
        if hyperparameters and not callable(optimizer):
            raise TypeError(
                f"The optimiser is already built, so it cannot take {', '.join(hyperparameters)}. "
                "Pass its factory: Optax(optax.adam, learning_rate=0.1)."
            )
        if batch_size is not None and not (
            isinstance(batch_size, numbers.Integral) and batch_size > 0
        ):
            raise ValueError(
                f"batch_size is {batch_size!r}. Pass a positive integer, or None for all the rows."
            )
        self.optimizer, self.batch_size, self.epochs = optimizer, batch_size, epochs
        named = sorted(hyperparameters.items())
        self._leaves = {name: value for name, value in named if isinstance(value, _LEAF_TYPES)}
        self._options = tuple(item for item in named if item[0] not in self._leaves)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return self._leaves | dict(self._options)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (self.epochs, self._leaves), (self.optimizer, self.batch_size, self._options)

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], leaves: tuple[Any, ...]) -> "Optax":
        solver = object.__new__(cls)
        solver.optimizer, solver.batch_size, solver._options = structure
        solver.epochs, solver._leaves = leaves
        return solver

    def __repr__(self) -> str:
        settings = {"batch_size": self.batch_size, "epochs": self.epochs} | self.hyperparameters
        listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return f"Optax({getattr(self.optimizer, '__name__', '<optimiser>')}, {listed})"

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        epochs = self.epochs if is_traced(self.epochs) else np.asarray(self.epochs)
        if epochs.ndim or epochs.dtype.kind not in "iu" or (not is_traced(epochs) and epochs < 0):
            raise ValueError(f"epochs is {self.epochs!r}. Pass one integer that is not negative.")
        for name, value in self._leaves.items():
            if shape := getattr(value, "shape", ()):
                raise ValueError(
                    f"{name} has shape {shape}. Pass one number; to try several, use jax.vmap."
                )
        if hides_tracer((self.optimizer, self._options)):
            raise ValueError(
                "The optimiser or its schedule closes over a traced value. Pass that value beside "
                "a factory, as in Optax(optax.adam, learning_rate=rate)."
            )
        rows = batch.data.shape[0]
        size = min(int(self.batch_size or rows), rows)
        return (_Updates("optax", size if size < rows else None, -(-rows // size)),)

    def explain(self, batch: Batch, status: Status) -> str | None:
        return {
            Status.DIVERGED: (
                "saw its objective blow up, so the result is NaN. Lower the learning rate, put the "
                "columns on one scale, or use solver=None, which needs no step size."
            ),
            Status.MAX_STEPS: "reached max_steps before its last epoch. Raise it, or leave it out.",
        }.get(status)

    def build(self) -> Any:
        """The optimiser, able to ignore the extra arguments that only some need."""
        import optax  # It would slow `import jaxerm`.

        made = self.optimizer
        return optax.with_extra_args_support(
            made(**self.hyperparameters) if callable(made) else made
        )


class _Memory(NamedTuple):
    optimizer_state: Any
    ceiling: Array


@dataclasses.dataclass(frozen=True)
class _Updates(Descent):
    def start(self, objective: LaneObjective, point: Array) -> tuple[_Memory, Array]:
        batch = objective.batch
        state = batch.solver.build().init(_to_params(batch, point))
        size = jnp.fmax(abs(objective.evaluate(point)[0]), abs(objective.loss_at_zero))
        ceiling = jnp.where(size > 0, _BLOW_UP * size, jnp.inf)
        # A weak type would not survive an update, and the loop would then compile twice.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
        return _Memory(state, ceiling), batch.solver.epochs >= 0

    def update(self, objective: LaneObjective, lane: Iterate) -> tuple[Array, _Memory]:
        batch, strengths = objective.batch, objective.strengths

        def value_and_gradient(point: Array) -> tuple[Array, Array]:
            value, gradient = objective.evaluate(point)
            gradient += strengths.l2 * point + strengths.l1 * jnp.sign(point)
            return value, objective.hold_pinned(gradient)

        def value_fn(params: dict[str, Array]) -> Array:
            """For line searches. Its derivative reuses the pass, so no block is kept for it."""
            point = _to_point(batch, params)
            frozen = lax.stop_gradient(point)
            value, gradient = value_and_gradient(frozen)
            return value + gradient @ (point - frozen)

        value, gradient = value_and_gradient(lane.point)
        params, grad = _to_params(batch, lane.point), _to_params(batch, gradient)
        updates, state = batch.solver.build().update(
            grad, lane.memory.optimizer_state, params, value=value, grad=grad, value_fn=value_fn
        )
        point = objective.hold_pinned(lane.point + _to_point(batch, updates))
        return point, lane.memory._replace(optimizer_state=state)

    def verdict(self, objective: LaneObjective, lane: Iterate) -> Array:
        batch = objective.batch
        return first_that_holds(
            (~jnp.isfinite(lane.point).all(), Status.DIVERGED),
            (lane.steps // self.updates_per_epoch >= batch.solver.epochs, Status.FINISHED),
            ((batch.max_steps >= 0) & (lane.steps >= batch.max_steps), Status.MAX_STEPS),
        )

    def result(self, objective: LaneObjective, lane: Iterate) -> tuple[Array, Array, Array]:
        value = objective.evaluate(lane.point)[0]
        ran = (lane.status == Status.FINISHED) | (lane.status == Status.MAX_STEPS)
        blew_up = ran & ~(jnp.isfinite(value) & (value <= lane.memory.ceiling))
        status = first_that_holds((blew_up, Status.DIVERGED), otherwise=lane.status)
        return lane.point, value, status


def _to_params(batch: Batch, point: Array) -> dict[str, Array]:
    """Shaped as in `Solution.params`, since masks and layer-wise optimisers go by the leaves."""
    table = point.reshape(batch.shape).T if batch.outputs else point
    return {"coef": table[:-1], "intercept": table[-1]}


def _to_point(batch: Batch, params: dict[str, Array]) -> Array:
    table = jnp.concatenate([params["coef"], params["intercept"][None]])
    return table.T.ravel().astype(batch.lams.dtype)
