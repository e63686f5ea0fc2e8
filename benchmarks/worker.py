"""One entrant's own process: `python -m benchmarks.worker ENTRANT FOLDER`.

It prints its version, then answers each line "tolerance count" by fitting the first `count` values
of λ, writing the paths to FOLDER/paths, and printing the seconds taken and its peak memory.
"""

import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np

from .job import Job
from .peers import PEERS


def jaxerm(job):
    import jax

    import jaxerm as erm

    jax.config.update("jax_enable_x64", job.vmap)
    batched = jax.jit(jax.vmap(lambda problem, lam: erm.solve(problem, lam), (None, 0)))
    loss, penalty = getattr(erm.losses, job.loss), getattr(erm.penalties, job.penalty.upper())
    y, splits = job.y.astype(int) if job.loss == "softmax" else job.y, job.splits()

    def run(lams, tol):
        problem = erm.Problem(job.X, y, loss, penalty())
        if splits:
            result = erm.cross_validate(problem, lams, folds=splits)
            fits = [result.path, *result.fold_paths]
        elif job.vmap:
            fits = [batched(problem, lams)]
        elif len(lams) == 1:
            fits = [erm.solve(problem, float(lams[0]), tol=tol or None)]
        else:
            fits = [erm.sweep(problem, lams, tol=tol or None)]
        return [(np.asarray(fit.coef), np.asarray(fit.intercept)) for fit in fits]

    return run


def peer(job, name):
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")  # the objective alone judges convergence
    fit, splits = PEERS[name].setup(job), job.splits()
    if not splits:
        return lambda lams, tol: [fit(job.X, job.y, lams, tol)]
    # scikit-learn fits a fold on each core. The others hold the GIL, so take the folds in turn.
    threads = os.cpu_count() if PEERS[name].package == "scikit-learn" else 1
    if threads > 1:
        threadpool_limits(1)

    def fit_fold(train, test, lams, tol):
        X = job.X[train] if job.X.flags.c_contiguous else job.X.T.take(train, axis=1).T
        result = fit(X, job.y[train], lams, tol)
        job.risk(as_path(job, lams, *result), test)  # scoring is part of the work
        return result

    def run(lams, tol):
        with ThreadPoolExecutor(threads) as pool:
            tasks = [pool.submit(fit, job.X, job.y, lams, tol)]
            tasks += [pool.submit(fit_fold, *split, lams, tol) for split in splits]
            return [task.result() for task in tasks]

    return run


def as_path(job, lams, coef, intercept):
    coef = coef.reshape(len(lams), job.X.shape[1], -1)
    return np.concatenate([coef, intercept.reshape(len(lams), 1, -1)], axis=1, dtype=float)


def peak_bytes():
    """Read the peak from Linux's /proc: `ru_maxrss` would include the parent's."""
    status = Path("/proc/self/status")
    return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0]) if status.exists() else 0


def main(name, folder):
    replies, sys.stdout = sys.stdout, sys.stderr
    ours = name == "jaxerm"
    job = Job.load(folder, "C" if ours else PEERS[name].order)
    run = jaxerm(job) if ours else peer(job, name)
    print(version("jax" if ours else PEERS[name].package), file=replies, flush=True)
    for tol, count in map(str.split, sys.stdin):
        lams, tol = job.lams[: int(count)], float(tol)
        start = time.perf_counter()
        fits = run(lams, tol)
        seconds = time.perf_counter() - start
        np.array([as_path(job, lams, *fit) for fit in fits]).tofile(folder / "paths")
        print(seconds, peak_bytes(), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
