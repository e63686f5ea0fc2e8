"""ERM over a finite class, and a simulation of how often its bounds fail."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.pytree import Array
from jaxerm.theory.bounds import finite_class_bound, hoeffding_bound
from jaxerm.theory.inputs import Function, count, finite

_DRAWS_AT_ONCE = 128
_VALUES_AT_ONCE = 1_000_000


class Choice(NamedTuple):
    """The position of the first best hypothesis, and the mean loss of each."""

    best: int
    risks: np.ndarray


class Simulation(NamedTuple):
    """The share of trials that broke `bound`, each trial's L(ĥ), and the least L in the class."""

    failure_rate: float
    bound: float
    risks: np.ndarray
    best_risk: float


def finite_class_erm(
    hypotheses: Iterable[Function], X: Any, y: Any, loss: Callable | None = None
) -> Choice:
    """Minimise the mean loss over functions `h(X)` that each predict for all rows.

    `loss(prediction, target)` is for one example, as in a `Problem`. By default a prediction costs
    1 unless it equals its label.
    """
    risks = _risks(hypotheses, X, y, loss, np.mean)
    return Choice(int(risks.argmin()), risks)


def simulate_bound(
    hypotheses: Iterable[Function],
    X: Any,
    y: Any,
    n_samples: int,
    delta: float,
    *,
    hoeffding: bool = False,
    trials: int = 1000,
    seed: int = 0,
) -> Simulation:
    """Run zero-one ERM on many samples, and count those that break the bound.

    The rows are the whole population, drawn with replacement, so expected risks are exact. Ties go
    to the worst hypothesis, since the bounds cover every minimiser. The test is of
    `finite_class_bound`, which needs `best_risk` to be 0, or else of `hoeffding_bound`.
    """
    n_samples, trials = count(n_samples, "n_samples"), count(trials, "trials")
    mistakes = _risks(hypotheses, X, y, None, np.asarray)
    bound = (hoeffding_bound if hoeffding else finite_class_bound)(len(mistakes), n_samples, delta)
    width = min(max(_VALUES_AT_ONCE // (sum(mistakes.shape) + _DRAWS_AT_ONCE), 1), trials)
    with jax.enable_x64(True):
        on_device, key = jnp.asarray(mistakes), jax.random.key(seed)
        batches = (first + np.arange(width) for first in range(0, trials, width))
        chosen = [np.array(_trials(on_device, n_samples, key, batch)) for batch in batches]
    expected = mistakes.mean(1)
    risks, best = expected[np.concatenate(chosen)[:trials]], float(expected.min())
    return Simulation(float(np.mean(risks - best * hoeffding > bound)), bound, risks, best)


@jax.jit
def _trials(mistakes: Array, n_samples: Array, key: Array, numbers: Array) -> Array:
    rows, expected = mistakes.shape[1], mistakes.mean(1)

    def trial(number: Array) -> Array:
        # A sample is kept as a count for each row, so its size costs no memory.
        def draw(block: Array, counts: Array) -> Array:
            own = jax.random.fold_in(jax.random.fold_in(key, number), block)
            drawn = (rows * jax.random.uniform(own, (_DRAWS_AT_ONCE,))).astype(int)
            wanted = block * _DRAWS_AT_ONCE + jnp.arange(_DRAWS_AT_ONCE) < n_samples
            return counts.at[drawn].add(1.0 * wanted)

        errors = mistakes @ jax.lax.fori_loop(
            0, -(-n_samples // _DRAWS_AT_ONCE), draw, jnp.zeros(rows)
        )
        return jnp.where(errors == errors.min(), expected, -1).argmax()

    return jax.vmap(trial)(numbers)


def _risks(
    hypotheses: Iterable[Function], X: Any, y: Any, loss: Callable | None, reduce: Callable
) -> np.ndarray:
    X, y, risks = X if hasattr(X, "shape") else np.asarray(X), finite(y, "y"), []
    with jax.enable_x64(True):
        for index, hypothesis in enumerate(hypotheses):
            name = f"The prediction of hypothesis {index}"
            predicted = finite(hypothesis(X), name, y.shape if loss is None else None)
            if y.ndim == 0 or predicted.shape[:1] != y.shape[:1] or (loss is None and y.ndim > 1):
                raise ValueError(
                    f"{name} has shape {predicted.shape}, and y has shape {y.shape}. "
                    "Give one prediction and one label for each row."
                )
            losses = predicted != y if loss is None else jax.vmap(loss)(predicted, y)
            losses = finite(losses, f"The loss of hypothesis {index}")
            risks.append(reduce(losses.reshape(len(y), -1).sum(1)))
    if not risks:
        raise ValueError("hypotheses is empty. Pass at least one function h(X).")
    return np.array(risks)
