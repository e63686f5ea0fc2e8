"""The two pieces of JAX plumbing that every layer shares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax

T = TypeVar("T")
P = ParamSpec("P")

# A NumPy array in a plain call, a JAX array or tracer otherwise.
Array = Any


def static(**options: Any) -> Any:
    """Mark a field as part of the structure: changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX transformations pass through."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Trace every product in `function` at full precision; GPUs otherwise round to TF32."""

    @functools.wraps(function)
    def precise(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return precise


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a running transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
