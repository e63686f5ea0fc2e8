"""Look inside a user's loss, and freeze it into something that is safe to compile once."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.losses import Custom, Loss
from jaxerm.pytree import Array, is_traced

_SHAPE_ERRORS = (TypeError, ValueError, IndexError)


def result_shape(
    loss: Loss, score: tuple[int, ...], target: tuple[int, ...]
) -> tuple[int, ...] | None:
    """What `loss` returns for a score and a target of these shapes; None if it fails."""
    try:
        return jax.eval_shape(
            lambda *example: loss(*example), np.zeros(score), np.zeros(target)
        ).shape
    except _SHAPE_ERRORS:
        return None


def closes_over_tracers(loss: Loss, score: Any, target: Any) -> bool:
    return isinstance(loss, Custom) and is_traced(list(_trace(loss, score, target).consts))


def freeze(loss: Loss, score: Any, target: Any) -> Loss:
    """A user's loss as the program that it computes now, with what it closes over as leaves.

    Programs compare by what they compute. So a fresh lambda reuses compiled code, a function whose
    globals have changed does not, and transformations see the tracers in its closure.
    """
    if not isinstance(loss, Custom):
        return loss
    loss = jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), loss)
    traced = _trace(loss, score, target)
    leaves = [*traced.consts, *jax.tree.leaves(loss)]
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    draft = _Program((loss.function.func, str(traced)), traced.jaxpr, len(traced.consts))
    return Custom(jax.tree_util.Partial(_identify(draft, shapes, score, target), leaves))


def _trace(loss: Custom, score: Any, target: Any) -> Any:
    try:
        # The new lambda keeps JAX from answering out of its cache.
        trace = jax.make_jaxpr(lambda loss, *example: loss(*example), return_shape=True)
        traced, result = trace(loss, score, target)
    except _SHAPE_ERRORS as error:
        raise TypeError(
            f"The loss {loss.name!r} failed on a score of shape {score.shape} and a target of "
            f"shape {target.shape}. Write it as f(score, target) for one example, with jax.numpy "
            "(jnp.where in place of `if`), and set `outputs` if the score is a vector."
        ) from error
    if getattr(result, "shape", None) not in ((), (1,), score.shape):
        raise TypeError(f"The loss {loss.name!r} must return one number for one example.")
    return traced


@dataclasses.dataclass(frozen=True)
class _Program:
    identity: Any
    jaxpr: Any = dataclasses.field(compare=False)
    constants: int = dataclasses.field(compare=False)

    def __call__(self, leaves: list[Array], score: Array, target: Array) -> Array:
        constants, bound = leaves[: self.constants], leaves[self.constants :]
        return jax.core.eval_jaxpr(self.jaxpr, constants, *bound, score, target)[0]


@functools.lru_cache(maxsize=256)
def _identify(program: _Program, shapes: tuple[Any, ...], score: Any, target: Any) -> _Program:
    """Name a program by its lowered text, which also shows nested constants and custom rules."""

    def value(score: Array, leaves: list[Array], target: Array) -> Array:
        return jnp.sum(program(leaves, score, target), dtype=score.dtype)

    text = (
        jax.jit(jax.value_and_grad(value), keep_unused=True)
        .lower(score, list(shapes), target)
        .as_text()
    )
    return dataclasses.replace(program, identity=text)
