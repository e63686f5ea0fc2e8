"""Time each entrant in its own process, at the loosest tolerance that is accurate enough."""

import os
import select
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from .peers import PEERS, REFERENCES

HERE = Path(__file__).parent
ACCURACY = 1e-6
SLOW = 60  # seconds, after which a peer that is still far off gets no tighter tolerance
PATIENCE = 600  # seconds that a call may take when there is no time to beat
REPEAT_SECONDS, REPEAT_CALLS = 2, 200  # a warm time is the best call, repeating until either is met


class EntrantError(Exception):
    """An entrant crashed, or answered with something other than the whole path."""


class Race:
    def __init__(self, job, folder, interpreters, best=None):
        self.job, self.folder, self.interpreters = job, folder, interpreters
        job.save(folder)
        self.best = self.reference() if best is None else np.reshape(best, (job.folds + 1, -1))

    def reference(self):
        name, tol = REFERENCES[f"{self.job.loss} {self.job.penalty}"]
        with self.entrant(name, self.interpreters["scikit-learn"]) as (_, call):
            call(tol, len(self.job.lams), None)
        return self.objectives(len(self.job.lams))

    @contextmanager
    def entrant(self, name, python=None):
        """Start a worker; yield its version and `call(tol, count, limit) -> (seconds, peak)`."""
        program = python or self.interpreters[PEERS[name].package]
        command = [program, "-m", "benchmarks.worker", name, self.folder]
        if name == "glmnet":
            command = [program, HERE / "glmnet.R", self.folder, self.job.loss, self.job.penalty]
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            environment.pop(variable, None)

        def reply(limit):
            if not select.select([process.stdout], [], [], limit)[0]:
                raise TimeoutError(f"no answer in {limit:.3g} s")
            if not (line := process.stdout.readline()):
                raise EntrantError("crashed")
            return line.decode().split()

        def call(tol, count, limit):
            process.stdin.write(f"{tol} {count}\n".encode())
            return tuple(map(float, reply(limit)))

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(
            command, cwd=HERE.parent, env=environment, process_group=0, **pipes
        ) as process:
            try:
                yield reply(PATIENCE)[0], call
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the group, since R forks for folds

    def objectives(self, count):
        job = self.job
        outputs = int(job.y.max()) + 1 if job.loss == "softmax" else 1
        shape = (job.folds + 1, count, job.X.shape[1] + 1, outputs)
        paths = np.fromfile(self.folder / "paths")
        if paths.size != np.prod(shape) or not np.isfinite(paths).all():
            raise EntrantError("incomplete path")
        return job.objectives(paths.reshape(shape))

    def suboptimality(self, count):
        """Judge the latest answer by its worst λ and fold."""
        values, best = self.objectives(count), self.best[:, :count]
        if (gain := np.max(1 - values / best)) > ACCURACY / 100:
            print(
                f"  the best objective fell by {gain:.0e}: rerun this workload to judge all by it"
            )
        np.minimum(best, values, out=best)
        return float(np.max(values / best - 1))

    def warm(self, call, tol, times, to_beat=np.inf):
        while sum(times) < REPEAT_SECONDS and len(times) < REPEAT_CALLS:
            times.append(call(tol, len(self.job.lams), PATIENCE)[0])
            if min(times) > 2 * to_beat:
                break
        return min(times)

    def jaxerm(self, python):
        """Return the version of JAX and jaxerm's result."""
        count = len(self.job.lams)
        with self.entrant("jaxerm", python) as (version, call):
            first, _ = call(0, count, PATIENCE)
            second, peak = call(0, count, PATIENCE)
            result = {"seconds": self.warm(call, 0, [second]), "first": first, "peak": peak}
        return version, result | {"suboptimality": self.suboptimality(count)}

    def peer(self, name, tol, to_beat):
        """Tighten `tol` until the peer is accurate, or slower than `to_beat` seconds."""
        count, previous, result = len(self.job.lams), None, {}
        # The margin lets a cold first call through, where it would win once warm.
        limit = min(PATIENCE, 1.1 * to_beat + 0.3)
        with self.entrant(name) as (version, call):
            for _ in range(20):
                try:
                    # Most loose tolerances already fail at the head of the path, which is cheap.
                    for length in sorted({min(4, count), count}):
                        seconds, _ = call(tol, length, limit)
                        if (error := self.suboptimality(length)) > ACCURACY:
                            break
                except TimeoutError:
                    if to_beat < PATIENCE:
                        return {"tol": tol, "slower_than": to_beat}
                    break
                if length == count and error < result.get("suboptimality", np.inf):
                    result = {"version": version, "seconds": seconds, "suboptimality": error}
                if error <= ACCURACY:
                    seconds = self.warm(call, tol, [seconds], to_beat)
                    return result | {"tol": tol, "seconds": seconds}
                if tol < 1e-15 or (seconds > SLOW and error > 100 * ACCURACY):
                    break
                # Rungs are half a decade apart. The error falls no faster than tol², which says how
                # many can be skipped; a tolerance that changed nothing is far from binding.
                rungs = max(int(np.log10(error / ACCURACY)), 2 if error == previous else 1)
                tol, previous = float(f"{10 ** (round(2 * np.log10(tol) - rungs) / 2):.0e}"), error
        return result | {"tol": tol}


def fastest(peers):
    """Name the fastest accurate peer or, failing that, the most accurate."""
    timed = [name for name in peers if "seconds" in peers[name]]
    return min(
        timed,
        key=lambda name: (max(peers[name]["suboptimality"], ACCURACY), peers[name]["seconds"]),
        default=None,
    )


def time_to_beat(peers):
    accurate = [peer for peer in peers.values() if peer.get("suboptimality", 1) <= ACCURACY]
    return min((peer["seconds"] for peer in accurate), default=np.inf)
