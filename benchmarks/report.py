"""Turn stored results into a table and a plot."""

from .race import ACCURACY, fastest
from .workloads import WORKLOADS

START, END = "<!-- benchmarks:start -->", "<!-- benchmarks:end -->"


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def times(ratio):
    return f"{ratio:.0f}×" if ratio >= 100 else f"{ratio:.1f}×" if ratio >= 1 else f"{ratio:.2f}×"


def jax_versions(results):
    """Newest first: the targets are for the newest."""
    versions = {version for row in results.values() for version in row["jaxerm"]}
    return sorted(versions, key=lambda v: [int(part) for part in v.split(".")[:2]], reverse=True)


def ratio(row, version, call="seconds"):
    peer, ours = fastest(row["peers"]), row["jaxerm"].get(version)
    return row["peers"][peer]["seconds"] / ours[call] if peer and ours else None


def cells(name, row, versions):
    workload, peer = WORKLOADS[name], fastest(row["peers"])
    yield "workload", name
    yield "fastest peer", peer or ""
    time = duration(row["peers"][peer]["seconds"]) if peer else ""
    if peer and (error := row["peers"][peer]["suboptimality"]) > ACCURACY:
        time += f" (reaches {error:.0e})"
    yield "its time", time
    first_target = f"; first call {workload.first_target}×" if workload.first_target else ""
    yield "target", f"{workload.target}×{first_target}"
    for version in versions:
        value = ratio(row, version)
        yield f"ratio, JAX {version}", times(value) if value else ""
    ours = row["jaxerm"].get(versions[0]) if versions else None
    first = ours and peer and f" ({times(ratio(row, versions[0], 'first'))})"
    worst = max((result["suboptimality"] for result in row["jaxerm"].values()), default=0)
    yield "jaxerm", ours and duration(ours["seconds"])
    yield "first call", ours and duration(ours["first"]) + (first or "")
    yield "suboptimality", ours and f"{worst:.0e}" + (" (too high)" if worst > ACCURACY else "")
    yield "peak MB (X)", ours and f"{ours['peak'] / 1e6:.0f} ({row['bytes'] / 1e6:.3g})"


def table(results):
    """Markdown, padded so that it also reads well in a terminal."""
    versions = jax_versions(results)
    rows = [dict(cells(name, row, versions)) for name, row in results.items()]
    lines = [list(rows[0]), *([cell or "" for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def write_table(results, document):
    before, _, rest = document.read_text().partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{document} needs the lines {START} and {END}")
    document.write_text(f"{before}{START}\n{table(results)}\n{END}{after}")


def plot(results, file):
    from matplotlib.figure import Figure

    versions = jax_versions(results)
    names = [name for name, row in results.items() if any(ratio(row, v) for v in versions)]
    if not names:
        raise SystemExit("nothing to plot: no workload has times for both jaxerm and a peer")
    figure = Figure((8, 1.2 + 0.3 * len(names)), layout="constrained")
    ax, height = figure.subplots(), 0.8 / len(versions)
    for k, version in enumerate(versions):
        ratios = {i: r for i, name in enumerate(names) if (r := ratio(results[name], version))}
        rows = [i - 0.4 + (k + 0.5) * height for i in ratios]
        style = {"color": "#2166ac", "alpha": 0.45**k, "label": f"JAX {version}"}
        bars = ax.barh(rows, [r - 1 for r in ratios.values()], height, left=1, **style)
        ax.bar_label(bars, map(times, ratios.values()), padding=3, fontsize=7)
    targets = [WORKLOADS[name].target for name in names]
    ax.scatter(targets, range(len(names)), 200, "#d6604d", "|", label="target", zorder=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="fastest peer's time / jaxerm's warm time")
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.use_sticky_edges = False
    ax.margins(x=0.1)
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(left=False)
    figure.legend(loc="outside upper center", ncols=len(versions) + 1, frameon=False)
    figure.savefig(file, dpi=130)
