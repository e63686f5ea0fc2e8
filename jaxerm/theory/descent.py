"""Gradient descent on least squares, in closed form."""

from typing import Any

import numpy as np

from jaxerm.theory.inputs import Reduction, finite, positive, table


class LeastSquaresDescent:
    """What w ← w − η∇f(w) does on f = ½‖Xw − y‖², divided by n unless `reduction` is "sum".

    `intercept=True` appends a column of ones, so the last weight is the intercept. With the mean,
    that is the objective of `Problem(X, y, losses.squared)` at λ = 0.

    Descent never moves along the null space of X, so zero eigenvalues play no part.

    Attributes:
        curvatures: the Hessian's non-zero eigenvalues, from λ_max down to λ_min.
        step_limit: 2/λ_max. Descent converges from every start exactly when η is below it.
        best_step: 2/(λ_max + λ_min), the η with the smallest `rate`.
        minimiser: the one of least norm, which is where descent from zero ends.
    """

    def __init__(
        self, X: Any, y: Any, *, reduction: Reduction = "mean", intercept: bool = False
    ) -> None:
        X, y, divisor = table(X, y, reduction)
        X = np.column_stack([X, np.ones(len(X))]) if intercept else X
        # Forming XᵀX would lose half the digits of the small eigenvalues.
        left, singular, right = np.linalg.svd(X, full_matrices=False)
        if not 1e-140 < singular[0] < 1e140:
            raise ValueError(
                f"X has norm {singular[0]:.1e}, so XᵀX vanishes or overflows. Rescale it."
            )
        kept = singular > singular[0] * max(X.shape) * np.finfo(float).eps
        self._axes = right[kept]
        self._target = y @ left[:, kept] / singular[kept]
        self.curvatures = singular[kept] ** 2 / divisor
        self.step_limit = float(2 / self.curvatures[0])
        self.best_step = float(2 / (self.curvatures[0] + self.curvatures[-1]))
        self.minimiser = self._target @ self._axes

    def rate(self, step_size: float | None = None) -> float:
        """The worst factor by which a step scales ‖w − w*‖; by default at `best_step`."""
        step = self.best_step if step_size is None else positive(step_size, "step_size")
        return float(abs(1 - step * self.curvatures).max())

    def iterates(self, step_size: float, t: Any, init: Any = None) -> np.ndarray:
        """wₜ = w* + (I − η∇²f)ᵗ(w₀ − w*), for one t or an array. w₀ is `init`, or zero."""
        shares, t = positive(step_size, "step_size") * self.curvatures, finite(t, "t")[..., None]
        if (t < 0).any() or (t % 1).any():
            raise ValueError("t counts steps. Pass whole numbers, 0 or more.")
        shape = self.minimiser.shape
        start = np.zeros(shape) if init is None else finite(init, "init", shape)
        with np.errstate(all="ignore"):
            # 1 − ηλ rounds to 1 along a nearly flat axis, where w* may be huge.
            done = np.where(shares < 0.5, -np.expm1(t * np.log1p(-shares)), 1 - (1 - shares) ** t)
            return start + (done * (self._target - self._axes @ start)) @ self._axes
