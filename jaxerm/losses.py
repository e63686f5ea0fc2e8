"""Losses: pure functions `loss(score, target)` of one example.

Solvers take every derivative from `jax.grad`, so any such function works as a loss. The classes
here only add what differentiation cannot see, such as which labels are valid.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.pytree import Array, pytree

__all__ = ["Loss", "hinge", "logistic", "softmax", "squared", "squared_hinge", "zero_one"]


class Loss:
    """A loss, and the facts about it that solvers may rely on."""

    targets: ClassVar[Literal["any", "two classes", "classes"]] = "any"
    convex: ClassVar[bool] = False
    """Convex in the score and never negative, which is what a duality gap needs."""
    quadratic: ClassVar[bool] = False
    """Exactly ½(score − target)², so that one Gram matrix summarises the data."""
    analytic: ClassVar[bool] = False
    """Whether its curvature changes smoothly and is never zero."""
    kinked: ClassVar[bool] = False
    """Whether its slope jumps, so that `jax.grad` gives only a subgradient."""
    start_is_best: ClassVar[bool] = False
    """Whether `starting_score` is exactly the best constant score."""

    def __call__(self, score: Array, target: Array) -> Array:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def starting_score(self, mean_target: Array) -> Array:
        """A good constant score, given the mean target or each class's share of the rows."""
        return jnp.zeros_like(mean_target)


@pytree
class Squared(Loss):
    """½(z − y)²."""

    convex = analytic = start_is_best = True
    quadratic = True

    def __call__(self, score: Array, target: Array) -> Array:
        return 0.5 * jnp.square(score - target)

    def starting_score(self, mean_target: Array) -> Array:
        return mean_target


@pytree
class Logistic(Loss):
    """log(1 + exp(−z)) for a positive label, log(1 + exp(z)) for a label of 0, −1 or False."""

    targets = "two classes"
    convex = analytic = start_is_best = True

    def __call__(self, score: Array, target: Array) -> Array:
        error = jnp.where(target > 0, -score, score)
        # `where` keeps both derivatives right at 0; `maximum` and `abs` do not.
        wrong = error > 0
        return jnp.where(wrong, error, 0) + jnp.log1p(jnp.exp(jnp.where(wrong, -error, error)))

    def starting_score(self, mean_target: Array) -> Array:
        return jnp.clip(jax.scipy.special.logit(mean_target), -80, 36)


@pytree
class Hinge(Loss):
    """max(0, 1 − y·z), with y read as ±1."""

    targets = "two classes"
    convex = kinked = True

    def __call__(self, score: Array, target: Array) -> Array:
        shortfall = 1 - jnp.where(target > 0, score, -score)
        return jnp.where(shortfall <= 0, 0, shortfall)


@pytree
class SquaredHinge(Loss):
    """max(0, 1 − y·z)², with y read as ±1."""

    targets = "two classes"
    convex = start_is_best = True

    def __call__(self, score: Array, target: Array) -> Array:
        return jnp.square(hinge(score, target))

    @property
    def name(self) -> str:
        return "squared_hinge"

    def starting_score(self, mean_target: Array) -> Array:
        return 2 * mean_target - 1


@pytree
class Softmax(Loss):
    """log Σₖ exp(zₖ) − z_y, for a class number y or a one-hot row."""

    targets = "classes"
    convex = analytic = start_is_best = True

    def __call__(self, score: Array, target: Array) -> Array:
        score = jnp.asarray(score)
        classes = jnp.arange(score.shape[-1])
        if jnp.ndim(target) < score.ndim:
            target = jnp.expand_dims(target, -1) == classes
        # Treating the top class apart keeps tiny losses, and their gradients, accurate.
        tied = score == score.max(-1, keepdims=True)
        top = classes == jnp.where(tied, classes, len(classes)).min(-1, keepdims=True)
        behind = jnp.where(top, 0, jnp.where(top, score, 0).sum(-1, keepdims=True) - score)
        others = jnp.where(top, 0, jnp.exp(-behind)).sum(-1)
        return jnp.log1p(others) + jnp.where(target != 0, target * behind, 0).sum(-1)

    def starting_score(self, mean_target: Array) -> Array:
        return jnp.log(mean_target)


@pytree
class Custom(Loss):
    """A user's function. Arguments that `partial` has bound to it stay leaves."""

    function: jax.tree_util.Partial

    def __call__(self, score: Array, target: Array) -> Array:
        return self.function(score, target)

    @property
    def name(self) -> str:
        return getattr(self.function.func, "__name__", "custom")


def as_loss(loss: Callable[[Array, Array], Array]) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            f"loss must be a function f(score, target), but it is {loss!r}. "
            "Pass jaxerm.losses.squared, logistic or softmax, or a function of your own."
        )
    if isinstance(loss, jax.tree_util.Partial):
        return Custom(loss)
    if isinstance(loss, functools.partial):
        bound = [*loss.args, *loss.keywords.values()]
        if all(isinstance(value, float | np.ndarray | jax.Array) for value in bound):
            return Custom(jax.tree_util.Partial(loss.func, *loss.args, **loss.keywords))
    return Custom(jax.tree_util.Partial(loss))


def zero_one(score: Array, target: Array) -> Array:
    """1 for a misclassified example and 0 otherwise. It has no slope: use it as a metric."""
    if jnp.ndim(score) == 0:
        return 1.0 * ((score >= 0) != (target > 0))
    return 1.0 * (jnp.argmax(score) != (jnp.argmax(target) if jnp.ndim(target) else target))


squared = Squared()
logistic = Logistic()
softmax = Softmax()
hinge = Hinge()
squared_hinge = SquaredHinge()
