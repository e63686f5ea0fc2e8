"""What a descent method provides, for `Lanes` to run it."""

from typing import Any, ClassVar, NamedTuple, Protocol

from jaxerm.pytree import Array
from jaxerm.solvers.batch import Batch
from jaxerm.solvers.line_search import Lane
from jaxerm.solvers.objective import Objective


class Setting(NamedTuple):
    """What a method may read, besides its lane."""

    batch: Batch
    objective: Objective
    shared: Any


class Inheritance(NamedTuple):
    """What a starting lane can take from the solved lanes on either side of it."""

    memories: list[Any]
    weights: Array
    """Both 0 when there is nothing to take."""
    close: Array
    """Whether the two are near enough for a blend of them to be trusted."""
    warm: Array
    """Whether the caller gave this lane a starting point."""


class Method(Protocol):
    """How one lane chooses its steps. Its large arrays are its `memory`."""

    name: ClassVar[str]
    max_idle_steps: ClassVar[int]
    inherits: ClassVar[bool]
    """Whether `start` uses the memories of solved lanes."""

    def share(self, batch: Batch, objective: Objective) -> Any: ...

    def blank(self, setting: Setting) -> tuple[Any, Any]:
        """A lane's notes and memory before it starts."""

    def start(self, setting: Setting, lane: Lane, inherited: Inheritance) -> tuple[Lane, Any]: ...

    def trial(self, lane: Lane) -> Array: ...

    def review(self, setting: Setting, lane: Lane) -> Lane:
        """React to the line search's verdict, perhaps by asking for new curvature."""

    def refresh(self, setting: Setting, lane: Lane, memory: Any) -> tuple[Lane, Any]:
        """Measure the curvature at the lane's point."""

    def lend(self, setting: Setting, lanes: Lane, memories: Any, lender: Array) -> tuple[Lane, Any]:
        """Let lanes that have no curvature yet use what `lender` has just measured."""

    def direct(self, setting: Setting, lane: Lane, memory: Any) -> tuple[Lane, Any]:
        """Choose the next direction, end the lane, or ask for new curvature."""
