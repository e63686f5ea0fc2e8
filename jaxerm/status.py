"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """The outcome of one fit. Paths and batches hold these as arrays of integers."""

    CONVERGED = 0
    """The objective is within `tol` of its minimum."""
    FINISHED = 1
    """The requested epochs ran."""
    MAX_STEPS = 2
    """The step budget ran out first."""
    STALLED = 3
    """No step made progress, yet the tolerance could not be confirmed."""
    DIVERGED = 4
    """The objective was not finite."""
    UNBOUNDED = 5
    """There is no minimiser: the coefficients grow without end."""
    INFEASIBLE = 6
    """No point meets the constraints."""
    INVALID_INPUT = 7
    """The input was invalid, and the results are NaN."""

    def __str__(self) -> str:
        return self.name


class ConvergenceWarning(UserWarning):
    """A fit ended without reaching its tolerance."""
