"""How much of the difference between two computed numbers rounding could explain.

No fixed tolerance will do: 1e-30·sin(x) is not convex, while (x + 1e9) − 1e9 only seems not to be.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxerm.pytree import Array, full_precision

Sides = Callable[..., tuple[Array, Array]]

# The estimates count one rounding for each operand, but a long sum makes many.
_SAFETY = 64


@full_precision
def compare(sides: Sides, *cases: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both of `sides(*case)` for each case, and the largest difference to put down to rounding."""
    try:
        left, right, error = jax.jit(lambda: jax.lax.map(lambda one: _traced(sides, one), cases))()
    except Exception:  # Not a JAX function. If it is broken, calling it plainly says how.
        left = None
    if left is None:
        left, right, error = _opaque(sides, cases)
    return np.array(left, float), np.array(right, float), _SAFETY * np.asarray(error)


def _traced(sides: Sides, case: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """The first-order error bound Σ |∂(left − right)/∂v|·ε|v|, over every operand v."""
    program = jax.make_jaxpr(lambda *case: jnp.subtract(*sides(*case)))(*case)
    return *sides(*case), jax.grad(lambda meter: _run(program, case, meter)[0].astype(float))(0.0)


def _run(closed: Any, arguments: Any, meter: Array) -> list[Array]:
    program = closed.jaxpr
    known = dict(zip(program.constvars, closed.consts, strict=True))
    known.update(zip(program.invars, arguments, strict=True))

    def read(name: Any) -> Array:
        if isinstance(name, Literal):
            return name.val
        is_float = jnp.issubdtype(name.aval.dtype, jnp.floating)
        return _metered(known[name], meter) if is_float else known[name]

    for step in program.eqns:
        operands = [read(name) for name in step.invars]
        if inner := step.params.get("jaxpr" if step.primitive.name == "jit" else "call_jaxpr"):
            results = _run(inner, operands, meter)
        else:
            results = step.primitive.bind(*operands, **step.params)
            results = results if step.primitive.multiple_results else [results]
        known.update(zip(step.outvars, results, strict=True))
    return [read(name) for name in program.outvars]


@jax.custom_vjp
def _metered(value: Array, meter: Array) -> Array:
    """`value`. The backward pass adds the effect of rounding it to the gradient of `meter`."""
    return value


def _charge(value: Array, slope: Array) -> tuple[Array, Array]:
    limits = jnp.finfo(slope.dtype)
    effect = abs(slope).astype(float) * (limits.eps * abs(value) + limits.tiny)
    return slope, jnp.where(jnp.isfinite(effect), effect, 0).sum()


_metered.defvjp(lambda value, meter: (value, value), _charge)


def _opaque(sides: Sides, cases: tuple[np.ndarray, ...]) -> tuple[Array, Array, float]:
    """Measure the noise: over a tiny step, a second difference holds little else."""
    random = np.random.default_rng(0)
    nudges = [random.normal(size=c.shape) * (1e-7 * c.std(0) + 1e-15 * abs(c)) for c in cases]

    def shifted(sign: int) -> list[tuple[Array, Array]]:
        moved = [case + sign * nudge for case, nudge in zip(cases, nudges, strict=True)]
        return [sides(*case) for case in zip(*moved, strict=True)]

    with np.errstate(all="ignore"):
        pairs = shifted(0)
        values, eps = np.array(pairs, float), max(jnp.finfo(side.dtype).eps for side in pairs[0])
        noise = abs(np.array(shifted(1), float) - 2 * values + np.array(shifted(-1), float))
        noise += eps * abs(values)
    return values[:, 0], values[:, 1], noise.max(initial=0, where=np.isfinite(noise))
