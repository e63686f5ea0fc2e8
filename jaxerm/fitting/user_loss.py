"""Look inside a user's loss once, before it is compiled into a solver."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxerm.losses import Custom, Loss
from jaxerm.pytree import Array, is_traced


def is_elementwise(loss: Loss, targets: int) -> bool:
    """Whether a row of targets gives a row of losses, so that each target is its own problem."""
    if not isinstance(loss, Custom):
        return loss.targets != "classes"
    row, one = np.zeros(targets), np.zeros(())
    try:
        shapes = [jax.eval_shape(loss, value, value).shape for value in (row, one)]
    except (TypeError, ValueError, IndexError):
        return False
    return shapes == [row.shape, ()]


def inspect_loss(loss: Loss, score: Any, target: Any) -> Loss:
    """Check a user's loss on one example, and expose whatever it closes over.

    Tracers in its closure become leaves, so that transformations see them. Other values go into
    a fingerprint, so that a function whose globals have changed is compiled afresh.
    """
    if not isinstance(loss, Custom):
        return loss
    try:
        program, result = jax.make_jaxpr(lambda *inputs: inputs[0](*inputs[1:]), return_shape=True)(
            loss, score, target
        )
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            f"The loss {loss.name!r} failed on a score of shape {score.shape} and a target of "
            f"shape {target.shape}. Write it as f(score, target) for one example, with jax.numpy "
            "(jnp.where in place of `if`), and set `outputs` if the score is a vector."
        ) from error
    if getattr(result, "shape", None) not in ((), (1,), score.shape):
        raise TypeError(f"The loss {loss.name!r} must return one number for one example.")
    constants = list(program.consts)
    if is_traced(constants):
        function = _Traced(program.jaxpr, loss.name)
        return Custom(jax.tree_util.Partial(function, constants, jax.tree.leaves(loss)))
    fingerprint = hash((str(program), *(np.asarray(value).tobytes() for value in constants)))
    return dataclasses.replace(loss, fingerprint=fingerprint)


class _Traced:
    """A traced loss, as a function of the values that it closed over."""

    def __init__(self, program: Any, name: str) -> None:
        self.program, self.__name__ = program, name

    def __call__(self, constants: list[Array], leaves: list[Array], *example: Array) -> Array:
        return jax.core.eval_jaxpr(self.program, constants, *leaves, *example)[0]
