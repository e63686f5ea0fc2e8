"""Closed-form gradients, a check of any gradient, and Taylor models."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm.data.convert import as_numbers
from jaxerm.pytree import Array
from jaxerm.theory.inputs import Function, Reduction, autodiff, finite, positive, scalar, table
from jaxerm.theory.rounding import compare


def least_squares_gradient(w: Any, X: Any, y: Any, *, reduction: Reduction = "mean") -> np.ndarray:
    """Xᵀ(Xw − y), the gradient of ½‖Xw − y‖²; divided by n unless `reduction` is "sum"."""
    X, y, divisor = table(X, y, reduction)
    return X.T @ (X @ finite(w, "w", X.shape[1:]) - y) / divisor


def logistic_gradient(w: Any, X: Any, y: Any, *, reduction: Reduction = "mean") -> np.ndarray:
    """−Σ yᵢxᵢ·σ(−yᵢzᵢ) for ±1 labels, Xᵀ(σ(z) − y) for 0/1; over n unless `reduction` is "sum"."""
    X, y, divisor = table(X, y, reduction)
    if not ((labels := set(np.unique(y).tolist())) <= {0, 1} or labels <= {-1, 1}):
        raise ValueError(
            f"y holds the labels {sorted(labels)[:6]}, but must hold {{0, 1}}, {{-1, +1}} or "
            "booleans. Pass `y == positive_label`."
        )
    # The two forms are equal, and this one keeps its digits where σ(z) is close to 1.
    signs = np.where(y > 0, 1.0, -1.0)
    margins = signs * (X @ finite(w, "w", X.shape[1:]))
    return -X.T @ (signs * np.exp(-np.logaddexp(0, margins))) / divisor


@dataclasses.dataclass(frozen=True)
class GradientCheck:
    """True when every entry of `claimed` agrees with `autodiff`; `wrong` marks the others."""

    claimed: np.ndarray
    autodiff: np.ndarray
    wrong: np.ndarray

    def __bool__(self) -> bool:
        return not self.wrong.any()


def check_gradient(f: Function, gradient: Function, x: Any, *, rtol: float = 1e-6) -> GradientCheck:
    """Compare `gradient(x)` with `jax.grad(f)(x)`, entry by entry. NaN and infinity fail.

    An entry may be off by `rtol` of its size plus its rounding error, so the check also works at
    a minimum, where rounding is all that is left.
    """
    x, rtol = finite(x, "x"), positive(rtol, "rtol")
    with jax.enable_x64(True):
        true_gradient = autodiff(f, x)
        claimed = np.array(as_numbers(gradient(x.copy()), "gradient(x)"), float)
        if claimed.shape != x.shape:
            raise ValueError(
                f"gradient(x) has shape {claimed.shape}. Make it return the shape of x, {x.shape}."
            )
        true, _, rounding = compare(
            lambda j: (true_gradient(x).ravel()[jnp.rint(j).astype(int)], jnp.zeros(())),
            np.arange(x.size, dtype=float),
        )
    with np.errstate(invalid="ignore"):
        close = np.isfinite(true) & (abs(claimed.ravel() - true) <= rtol * abs(true) + rounding)
    return GradientCheck(claimed, true.reshape(x.shape), ~close.reshape(x.shape))


@dataclasses.dataclass(frozen=True)
class Taylor:
    """The model y ↦ f(x) + ∇fᵀv + ½vᵀ∇²f v, with v = y − x. At first order `hessian` is None."""

    x: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray | None

    def __call__(self, y: Any) -> Array:
        """The model at one point, or at many along leading axes."""
        y = finite(y, "y")
        leading = y.shape[: y.ndim - self.x.ndim]
        v = (finite(y, "y", leading + self.x.shape) - self.x).reshape(*leading, self.x.size)
        value = self.value + v @ self.gradient.ravel()
        if self.hessian is None:
            return value
        return value + 0.5 * (v @ self.hessian.reshape(self.x.size, -1) * v).sum(-1)


def taylor(f: Function, x: Any, order: int = 2) -> Taylor:
    """The first- or second-order model of `f` around `x`."""
    if order not in (1, 2):
        raise ValueError(f"order is {order!r}. Pass 1 or 2.")
    x = finite(x, "x").copy()
    with jax.enable_x64(True):
        gradient = autodiff(f, x)
        value, slope = float(scalar(f)(jnp.asarray(x))), np.array(gradient(x))
        hessian = np.array(jax.jacrev(gradient)(x)) if order == 2 else None
    if not all(np.isfinite(part).all() for part in (value, slope, hessian) if part is not None):
        raise ValueError(f"f or a derivative is not finite at x = {x}. Expand where f is smooth.")
    return Taylor(x, value, slope, hessian)
