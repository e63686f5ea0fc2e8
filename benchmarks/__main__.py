"""Race jaxerm against the installed peers, to a relative suboptimality of 1e-6 at every λ.

JAXERM_DATA names the folder of real data sets, and FASHION_MNIST the folder of that set's files.
"""

import argparse
import json
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_limits

from . import report
from .peers import PEERS
from .race import HERE, EntrantError, Race, fastest, time_to_beat
from .workloads import WORKLOADS

OPTIMA = HERE / "optima.json"


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("workloads", nargs="*", default=["*"], help="names or glob patterns (default: all)")
    mode("--quick", action="store_true", help="race only the recorded fastest peer")
    mode("--tune", action="store_true", help="time only jaxerm, and store nothing")
    mode("--peers", nargs="+", metavar="GLOB", help="race only these; keep the others' times")
    mode("--show", action="store_true", help="run nothing: report the stored results")
    add("--no-jaxerm", action="store_true", help="time only the peers")
    add("--python", action="append", default=[], help="also time jaxerm in this interpreter")
    add("--adelie", metavar="PYTHON", help="an interpreter that has adelie")
    add("--skglm", metavar="PYTHON", help="an interpreter that has skglm")
    add("--rscript", default=shutil.which("Rscript"), help="an Rscript that has glmnet")
    add("--results", type=Path, default=HERE / "results.json", help="the file to merge rows into")
    add("--table", type=Path, metavar="DOC", help=f"write between {report.START} and {report.END}")
    add("--plot", type=Path, metavar="PNG", help="draw the ratios against their targets")
    options = parser.parse_args()
    for patterns, known in (options.workloads, WORKLOADS), (options.peers or [], PEERS):
        for pattern in patterns:
            if not matching(known, [pattern]):
                parser.error(f"{pattern!r} matches none of: {', '.join(known)}")
    return options


def matching(names, patterns):
    return list(dict.fromkeys(n for pattern in patterns for n in names if fnmatch(n, pattern)))


def find_interpreters(options):
    found = {"scikit-learn": sys.executable}
    for package in ("adelie", "skglm"):
        found[package] = getattr(options, package) or (find_spec(package) and sys.executable)
    probe = [options.rscript, "-e", "find.package('glmnet')"]
    if options.rscript and subprocess.run(probe, capture_output=True).returncode == 0:
        found["glmnet"] = options.rscript
    return found


def read(file):
    return json.loads(file.read_text()) if file.exists() else {}


def merge(file, key, value, digits):
    """Store one entry a line, rounded, which keeps the file and its diffs small."""
    value = json.loads(json.dumps(value), parse_float=lambda x: float(f"{float(x):.{digits}g}"))
    entries = sorted((read(file) | {key: value}).items())
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def race_peers(race, name, options):
    stored, like, job = read(options.results), WORKLOADS[name].like, race.job
    own, similar = (stored.get(key, {}).get("peers", {}) for key in (name, like))
    kind = f"{job.loss} {job.penalty} {'one' if len(job.lams) == 1 else 'sweep'}"
    able = [
        name
        for name, peer in PEERS.items()
        if race.interpreters.get(peer.package) and matching([kind], peer.solves)
    ]
    favourite = fastest(own) or fastest(similar)
    if options.tune:
        return own
    if options.peers:
        chosen = matching(able, options.peers)
    elif favourite in able and (options.quick or like):
        chosen = [favourite]
    else:
        chosen = sorted(able, key=lambda peer: peer != favourite)
    peers = {peer: own[peer] for peer in own if options.peers and peer not in chosen}
    for peer in chosen:
        tol = (similar | own).get(peer, {}).get("tol", PEERS[peer].loosest)
        try:
            peers[peer] = race.peer(peer, tol, time_to_beat(peers))
        except (EntrantError, TimeoutError) as error:
            peers[peer] = {"failed": str(error)}
        print(f"  {peer}: {summary(peers[peer])}", flush=True)
    # Peers that sat this run out keep their settings, but ratios use only this run's times.
    return {peer: {"tol": own[peer]["tol"]} for peer in own if "tol" in own[peer]} | peers


def summary(result):
    return ", ".join(f"{k} {v if isinstance(v, str) else f'{v:.3g}'}" for k, v in result.items())


def run(name, job, interpreters, options):
    # The key describes the numbers, so that a changed workload never meets stale optima.
    sums = " ".join(f"{(array**2).sum():.8g}" for array in (job.X, job.y, job.lams, job.fold))
    key = f"{job.loss} {job.penalty} {job.X.shape} {sums}"
    row = {"bytes": job.X.nbytes, "jaxerm": {}}
    with TemporaryDirectory() as folder:
        race = Race(job, Path(folder), interpreters, read(OPTIMA).get(key))
        for python in [] if options.no_jaxerm else [sys.executable, *options.python]:
            try:
                version, result = race.jaxerm(python)
                row["jaxerm"][version] = result
                print(f"  jaxerm on JAX {version}: {summary(result)}", flush=True)
            except (EntrantError, TimeoutError) as error:
                print(f"  jaxerm in {python} failed: {error}", flush=True)
        row["peers"] = race_peers(race, name, options)
    if not options.tune:
        merge(OPTIMA, key, race.best.ravel().tolist(), digits=10)
        merge(options.results, name, row, digits=4)
    return row


def main():
    options = parse()
    threadpool_limits(1)  # or this process's idle threads spin while an entrant is timed
    names, rows = matching(WORKLOADS, options.workloads), {}
    interpreters = {} if options.show or options.tune else find_interpreters(options)
    for name in [] if options.show else names:
        print(name, flush=True)
        try:
            job = WORKLOADS[name].job()
        except FileNotFoundError as error:
            print(f"  skipped: {error}")
            continue
        rows[name] = run(name, job, {"scikit-learn": sys.executable} | interpreters, options)
    stored = read(options.results)
    stored = {name: stored[name] for name in WORKLOADS if name in stored}
    if options.show:
        rows = {name: stored[name] for name in names if name in stored}
    if rows:
        print(f"\n{report.table(rows)}")
    if options.table and stored:
        report.write_table(stored, options.table)
    if options.plot:
        report.plot(stored, options.plot)


if __name__ == "__main__":
    main()
