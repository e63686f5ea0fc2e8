"""What `solve(..., solver=...)` accepts."""

from typing import ClassVar

from jaxerm.solvers.batch import Batch
from jaxerm.solvers.loop import Solver
from jaxerm.status import Status


class NamedSolver:
    """A user's choice of algorithm. It is a pytree, which its stages find in `batch.solver`."""

    runs_as_written: ClassVar[bool] = False
    """Whether X must reach it unshifted, and in its own precision."""

    def stages(self, batch: Batch) -> tuple[Solver, ...]:
        """The solvers to run in turn. Raises a `ValueError` if the problem does not suit."""
        raise NotImplementedError

    def explain(self, batch: Batch, status: Status) -> str | None:
        """The cause and remedy for a fit that ended so, if this solver has its own."""
        return None
