"""Which solvers run, from shapes and types alone. Each takes the lanes that the one before left."""

from functools import partial
from typing import Any

import jax

from jaxerm.data.device import sizes
from jaxerm.pytree import full_precision
from jaxerm.solvers.batch import RUNNING, Batch, Fit
from jaxerm.solvers.gram import Gram
from jaxerm.solvers.lanes import Lanes
from jaxerm.solvers.lbfgs import LBFGS
from jaxerm.solvers.loop import Solver, run
from jaxerm.solvers.newton import Newton
from jaxerm.solvers.newton_stopping import LARGEST_STRIDE
from jaxerm.status import Status

SMALL_PROBLEM = 1_200_000
"""Up to this many values in X, a single fit is cheap enough to finish to rounding."""
LARGEST_MATRIX = 4000
"""The most coefficients for which a square matrix is ever formed."""


def choose(batch: Batch) -> tuple[Solver, ...]:
    if batch.solver is not None:
        return batch.solver.stages(batch)
    (rows, columns), size = batch.data.shape, batch.size
    if size > LARGEST_MATRIX:
        return (_lbfgs(batch, max_steps=20_000),)
    if uses_gram(batch):
        return _gram(batch), _newton(batch)
    is_wide = columns > rows
    if size > (400 if batch.smooth or is_wide else 1500):
        return _lbfgs(batch, max_steps=5000 if is_wide else max(size // 10, 100)), _newton(batch)
    return (_newton(batch),)


def uses_gram(batch: Batch) -> bool:
    members, (rows, columns) = batch.members, batch.data.shape
    shared = all(len(leaf) == 1 for leaf in (members.weights, members.l1_ratio, members.factors))
    to_rounding = batch.lams.size == 1 and rows * columns <= SMALL_PROBLEM
    affordable = columns < LARGEST_MATRIX and columns <= max(2 * rows, 400)
    return (
        batch.solver is None
        and members.loss.quadratic
        and shared
        and affordable
        and not to_rounding
    )


def reopen(batch: Batch, fit: Fit) -> Fit:
    """`fit`, with the lanes that another solver might finish marked as running."""
    out_of_steps = (fit.status == Status.MAX_STEPS) & (batch.max_steps < 0)
    unfinished = out_of_steps | (fit.status == Status.STALLED)
    return fit._replace(
        status=fit.status.__array_namespace__().where(unfinished, RUNNING, fit.status)
    )


@jax.jit
@full_precision
def run_chosen(batch: Batch, start: Fit) -> Fit:
    first, *others = choose(batch)
    fit = run(first, batch, start)
    for solver in others:
        fit = reopen(batch, fit)
        # Not a loop of at most one trip: XLA would hoist the solver's first pass out of that.
        fit = jax.lax.cond(
            (fit.status == RUNNING).any(), partial(run, solver, batch), lambda same: same, fit
        )
    return fit


def _gram(batch: Batch) -> Gram:
    columns = batch.data.shape[1]
    together = sizes().batches_algebra or columns <= 48
    width = min(batch.lams.size, 128, max(sizes().state_values // (4 * columns**2), 1))
    return Gram(rounds=max(columns // 8, 1), width=width if together else 1)


def _grouping(batch: Batch, values_per_lane: int) -> dict[str, Any]:
    """How many lanes share a pass, and how many of a path's lanes start cold."""
    (members, count), device = batch.lams.shape, sizes()
    affordable = max(device.state_values // values_per_lane, 2)
    anchors = min(max(device.pass_columns // batch.shape[0], 4 if count < 40 else 8), affordable)
    widest = min(3 * anchors + anchors // 3, affordable)
    if count <= anchors + anchors // 3:
        groups = -(-members * count // widest)
        widths, anchors = [anchors, -(-members * count // groups)], 0
    else:
        rest = max(count - 2 * anchors, anchors)
        widths = [anchors, max(-(-rest // -(-rest // widest)), anchors)]
    # Narrower passes repay their compilation only when a pass takes a while.
    is_slow = batch.data.shape[0] * (batch.size + 100) > device.flops_per_second * 1e-5
    narrower = {width for width in widths if is_slow and 0 < width <= 0.6 * widths[-1]}
    return {"widths": (*sorted(narrower), widths[-1]), "anchors": anchors}


def _newton(batch: Batch) -> Lanes:
    (rows, columns), size, outputs = batch.data.shape, batch.size, batch.shape[0]
    grouping = _grouping(batch, 3 * size**2)
    width = grouping["anchors"] or grouping["widths"][-1]
    wanted_rows = max(60 * columns * min(outputs, 3), 4000)
    stride = 1 if batch.members.loss.quadratic else min(max(rows // wanted_rows, 1), LARGEST_STRIDE)
    hessian_flops = rows * size * (size + columns)
    step_flops = rows * (4 * size + 200 * outputs) * (1 + 12 / width) + 4 * size**3 + 2e6
    patience = (
        0 if hessian_flops <= 6e6 else min(max(round(hessian_flops / stride / step_flops), 1), 8)
    )
    return Lanes(
        Newton(stride, patience),
        **grouping,
        max_steps=500,
        together=patience == 0 and (sizes().batches_algebra or size <= 48),
        refreshes_per_step=min(max(int(sizes().flops_per_second / 2 / hessian_flops), 1), 1000),
    )


def _lbfgs(batch: Batch, max_steps: int) -> Lanes:
    (rows, columns), outputs = batch.data.shape, batch.shape[0]
    spectral = batch.smooth and columns < min(rows, LARGEST_MATRIX)
    leading = min(400 // outputs, 64, columns) if spectral and outputs <= 32 else 0
    stride = min(max(rows // max(6 * columns, 4000), 1), LARGEST_STRIDE)
    grouping = _grouping(batch, 30 * batch.size + (outputs * (leading + 1)) ** 2 * bool(leading))
    return Lanes(
        LBFGS(stride, spectral, leading),
        **grouping,
        max_steps=max_steps,
        together=sizes().batches_algebra,
        refreshes_per_step=4,
    )
