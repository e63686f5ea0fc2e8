"""Plots. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import TYPE_CHECKING

from jaxerm.selection.result import CrossValidation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["cross_validation"]


def cross_validation(cv: CrossValidation, ax: "Axes | None" = None) -> "Axes":
    """The mean held-out score against λ, with one standard error, and both chosen λ marked."""
    if cv.mean.ndim > 1:
        raise ValueError(
            "This result has a curve for each target. Plot a column of `cv.mean` against `cv.lams`."
        )
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    order = cv.lams.argsort()
    lams, mean, error = cv.lams[order], cv.mean[order], cv.standard_error[order]
    ax.errorbar(lams, mean, error, fmt="o-", markersize=2.5, linewidth=1, ecolor="0.8")
    ax.axvline(cv.lam_best, color="C1", label=f"best λ = {cv.lam_best:.3g}")
    ax.axvline(
        cv.lam_1se, color="C2", linestyle="--", label=f"one standard error: λ = {cv.lam_1se:.3g}"
    )
    if lams[0] > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set_xlabel("λ")
    ax.set_ylabel(f"held-out {cv.metric}", parse_math=False)
    ax.legend()
    return ax
