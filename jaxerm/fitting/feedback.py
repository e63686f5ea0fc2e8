"""What a plain call tells the user: progress while it runs, and warnings when it ends."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxerm.status import ConvergenceWarning, Status

_QUIET_SECONDS = 2.0

_CAUSES = {
    Status.MAX_STEPS: "ran out of steps. Raise max_steps, or use a stronger penalty.",
    Status.STALLED: (
        "stopped improving before the tolerance was confirmed. The loss may not be smooth, or "
        "columns may be almost dependent. Use a smooth loss, a stronger penalty or a larger tol."
    ),
    Status.DIVERGED: (
        "has a loss or gradient that is not finite at its start, so the result is NaN. Make the "
        "loss finite at a score of 0, or pass `init`."
    ),
    Status.UNBOUNDED: (
        "has no minimiser, because of separation: some combination of unpenalised columns "
        "predicts some rows perfectly, so the coefficients grow without end. Add a penalty "
        "(lam > 0) that covers those columns."
    ),
}


def warn_unconverged(
    status: np.ndarray, lams: np.ndarray, explain: Callable[[Status], str | None], stacklevel: int
) -> None:
    """One warning for each kind of failure. `explain` may replace the usual cause."""
    if not status.any():
        return
    for code, cause in _CAUSES.items():
        if (affected := status == code).any():
            which = np.broadcast_to(lams, status.shape)[affected]
            low, high = f"{which.min():.3g}", f"{which.max():.3g}"
            several = f"Each of {len(which)} fits with λ from {low} to {high}"
            subject = several if len(which) > 1 else f"The fit at λ = {high}"
            message = f"{code.name}: {subject} {explain(code) or cause}"
            warnings.warn(message, ConvergenceWarning, stacklevel + 1)


class Progress:
    """A bar that appears only once a call has spent a while solving, rather than compiling."""

    def __init__(self) -> None:
        self.total = 0
        self.finished = 0
        self._bar: Any = None
        self._seconds = 0.0
        self._compiled: set[object] = set()
        self._last_report = time.perf_counter()

    def report(self, program: object, also_finished: int) -> None:
        now = time.perf_counter()
        self._seconds += now - self._last_report if program in self._compiled else 0
        self._compiled.add(program)
        self._last_report = now
        done = self.finished + also_finished
        if self._bar is None and self._seconds > _QUIET_SECONDS:
            from tqdm import tqdm

            self._bar = tqdm(desc="jaxerm", total=self.total, initial=done, unit="fit", leave=False)
        if self._bar is not None:
            self._bar.total, self._bar.n = max(self.total, done), done
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
