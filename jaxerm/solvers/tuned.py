"""The automatic solvers, for picking by name. They centre and rescale X internally."""

import dataclasses

from jaxerm.data.device import LARGEST_MATRIX
from jaxerm.pytree import pytree
from jaxerm.solvers import choose, svd
from jaxerm.solvers.batch import Batch
from jaxerm.solvers.loop import Solver
from jaxerm.solvers.named import NamedSolver
from jaxerm.solvers.refinement import Refinement


@pytree
class Newton(NamedSolver):
    """Proximal Newton steps. For smooth losses, and up to 4,000 coefficients."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        _require(self, not batch.members.loss.kinked, "a smooth loss", "InteriorPoint()")
        _require(self, batch.size <= LARGEST_MATRIX, _FEW, "LBFGS()")
        return (choose.newton(batch),)


@pytree
class LBFGS(NamedSolver):
    """Preconditioned L-BFGS. For smooth losses, and any number of coefficients."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        _require(self, not batch.members.loss.kinked, "a smooth loss", "InteriorPoint()")
        return (choose.lbfgs(batch),)


@pytree
class InteriorPoint(NamedSolver):
    """Mehrotra's predictor-corrector method. For the hinge loss."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        _require(self, batch.members.loss.kinked, "the hinge loss", "Newton()")
        return (dataclasses.replace(choose.interior_point(batch), judges_every_step=True),)


@pytree
class Gram(NamedSolver):
    """Every λ from one Gram matrix. For the squared loss on well-conditioned columns."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        _require(self, choose.is_least_squares(batch), _LEAST_SQUARES, _general(batch))
        _require(self, batch.size <= LARGEST_MATRIX, _FEW, "LBFGS()")
        return (choose.gram(batch),)


@pytree
class QR(NamedSolver):
    """QR with extended-precision refinement. For the squared loss and L2, at any conditioning."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        _require(self, choose.is_least_squares(batch) and batch.smooth, _RIDGE, _general(batch))
        _require(self, batch.size <= LARGEST_MATRIX, _FEW, "SVD() or LBFGS()")
        return (Refinement(orthogonal=True),)


@pytree
class SVD(NamedSolver):
    """One decomposition of X. For the squared loss and L2, with wide X or many targets."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        _require(self, choose.is_least_squares(batch) and batch.smooth, _RIDGE, _general(batch))
        _require(self, choose.can_factorise_whole(batch), "a smaller X", "LBFGS()")
        return svd.SVD(), *choose.least_squares_fallbacks(batch)


_FEW = f"at most {LARGEST_MATRIX:,} coefficients"
_LEAST_SQUARES = "the squared loss, with weights and a penalty that vmap does not vary"
_RIDGE = "the squared loss and the L2 penalty, with weights and factors that vmap does not vary"


def _general(batch: Batch) -> str:
    return "InteriorPoint()" if batch.members.loss.kinked else "Newton()"


def _require(solver: NamedSolver, suits: bool, need: str, alternative: str) -> None:
    if not suits:
        raise ValueError(
            f"{type(solver).__name__} needs {need}. Use solver={alternative}, or leave the "
            "solver as None."
        )
