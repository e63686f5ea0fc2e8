"""How JAX's transformations pass through a fit.

Mapping the solver itself would give every lane its own Hessian and its own cold start. Instead,
`vmap` hands its axis to the solver as more λ or more members, and so gets the tuned path.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch, Fit
from jaxerm.solvers.choose import run_chosen


@jax.jit
def _probe() -> Array:
    return jnp.zeros(())


def is_staging() -> bool:
    """Whether the caller is inside `jit` or `scan`, where even constants become tracers."""
    return isinstance(_probe(), jax.core.Tracer)


@jax.custom_batching.custom_vmap
def _fit(batch: Batch, start: Fit) -> Fit:
    return run_chosen(batch, start)


@_fit.def_vmap
def _fit_mapped(size: int, mapped: list[Any], batch: Batch, start: Fit) -> tuple[Fit, Fit]:
    in_batch, in_start = mapped
    all_mapped = jax.tree.map(lambda _: True, start)
    if any(jax.tree.leaves(dataclasses.replace(in_batch, members=None, lams=None))):
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, (in_batch, in_start))
        return jax.vmap(run_chosen, axes)(batch, start), all_mapped

    def with_axis(leaf: Array, is_mapped: bool) -> Array:
        return leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape))

    lanes = jax.tree.map(with_axis, (batch.lams, start), (in_batch.lams, in_start))
    members, count = lanes[0].shape[1:]
    if not any(jax.tree.leaves(in_batch.members)):
        lams, start = jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1).reshape(members, size * count, *leaf.shape[3:]), lanes
        )
        fit = _fit(dataclasses.replace(batch, lams=lams), start)
        return jax.tree.map(
            lambda leaf: leaf.reshape(members, size, count, *leaf.shape[2:]).swapaxes(0, 1), fit
        ), all_mapped

    def as_members(leaf: Array, is_mapped: bool = True) -> Array:
        if not is_mapped and len(leaf) == 1:
            return leaf
        shape = leaf.shape[1 + is_mapped :]
        return jnp.broadcast_to(leaf, (size, members, *shape)).reshape(size * members, *shape)

    lams, start = jax.tree.map(as_members, lanes)
    merged = jax.tree.map(as_members, batch.members, in_batch.members)
    fit = _fit(dataclasses.replace(batch, members=merged, lams=lams), start)
    return jax.tree.map(lambda leaf: leaf.reshape(size, members, *leaf.shape[1:]), fit), all_mapped


@jax.custom_jvp
def fit_traced(batch: Batch, start: Fit) -> Fit:
    return _fit(batch, start)


@fit_traced.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    # Differentiating the iterations would give a plausible but wrong answer.
    raise NotImplementedError(
        "Derivatives through solve and sweep are not supported. Wrap their inputs in "
        "jax.lax.stop_gradient to treat the solution as a constant."
    )
