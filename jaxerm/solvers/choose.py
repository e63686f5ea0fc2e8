"""Which solvers run, from shapes and types alone. Each takes the lanes that the one before left."""

import dataclasses
from functools import partial
from typing import Any

import jax

from jaxerm.data.device import LARGEST_MATRIX, sizes
from jaxerm.pytree import full_precision
from jaxerm.solvers.batch import RUNNING, Batch, Fit
from jaxerm.solvers.gram import Gram
from jaxerm.solvers.hinge import Hinge
from jaxerm.solvers.lanes import Lanes
from jaxerm.solvers.lbfgs import LBFGS
from jaxerm.solvers.loop import Solver, run
from jaxerm.solvers.newton import Newton
from jaxerm.solvers.newton_stopping import LARGEST_STRIDE
from jaxerm.solvers.refinement import Refinement
from jaxerm.solvers.svd import SVD
from jaxerm.status import Status

SMALL_PROBLEM = 1_200_000
"""Up to this many values in X, a single fit is cheap enough to finish to rounding."""
_LARGEST_FACTORISED = 100_000_000
"""The most values in an X that is factorised whole."""


def choose(batch: Batch) -> tuple[Solver, ...]:
    if batch.solver is not None:
        return batch.solver.stages(batch)
    if batch.members.loss.kinked:
        return (interior_point(batch),)
    if is_least_squares(batch):
        return _least_squares(batch)
    return _descent(batch)


def uses_gram(batch: Batch) -> bool:
    return isinstance(choose(batch)[0], Gram)


def is_least_squares(batch: Batch) -> bool:
    """Whether the loss is squared and the members differ only in their targets."""
    members = batch.members
    shared = all(len(leaf) == 1 for leaf in (members.weights, members.l1_ratio, members.factors))
    return members.loss.quadratic and shared


def can_factorise_whole(batch: Batch) -> bool:
    rows, columns = batch.data.shape
    return min(rows, columns) < LARGEST_MATRIX and rows * columns <= _LARGEST_FACTORISED


def _least_squares(batch: Batch) -> tuple[Solver, ...]:
    """Cheapest first. Each hands on the lanes for which it is not precise enough."""
    (rows, columns), (targets, count) = batch.data.shape, batch.lams.shape
    is_narrow = _is_narrow(batch)
    to_rounding = count == 1 and targets <= 16 and rows * columns <= SMALL_PROBLEM
    if not batch.smooth:
        if not is_narrow or (to_rounding and targets == 1):
            return _descent(batch)
        return gram(batch), newton(batch)
    others = least_squares_fallbacks(batch)
    has_many_targets = targets > max(columns, 16)
    if (columns >= max(rows, 100) or has_many_targets) and can_factorise_whole(batch):
        return SVD(), *others
    return (gram(batch), *others) if is_narrow and not to_rounding else others


def least_squares_fallbacks(batch: Batch) -> tuple[Solver, ...]:
    if _is_narrow(batch):
        return Refinement(orthogonal=False), Refinement(orthogonal=True)
    return _descent(batch)


def _is_narrow(batch: Batch) -> bool:
    rows, columns = batch.data.shape
    return columns < LARGEST_MATRIX and columns <= max(2 * rows, 400)


def _descent(batch: Batch) -> tuple[Solver, ...]:
    (rows, columns), size = batch.data.shape, batch.size
    if size > LARGEST_MATRIX:
        return (lbfgs(batch),)
    is_wide = columns > rows
    if size > (400 if batch.smooth or is_wide else 1500):
        return lbfgs(batch, max_steps=5000 if is_wide else max(size // 10, 100)), newton(batch)
    return (newton(batch),)


def interior_point(batch: Batch) -> Hinge:
    rows, columns = batch.data.shape
    if not (columns < min(rows + 1, LARGEST_MATRIX) or can_factorise_whole(batch)):
        raise ValueError(
            f"The hinge loss needs a matrix as long as the shorter side of X, and {rows:,} × "
            f"{columns:,} is too large for that. Use the squared_hinge loss, or "
            "solver=GradientDescent()."
        )
    smallest = max(rows // 16, 20 * columns, 2000)
    return Hinge(tuple(size for size in (smallest, 3 * smallest) if 2 * size < rows))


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
    # Closed-over targets and default weights are constants, which XLA would spend seconds folding.
    batch = dataclasses.replace(batch, members=jax.lax.optimization_barrier(batch.members))
    first, *others = choose(batch)
    fit = run(first, batch, start)
    for solver in others:
        fit = reopen(batch, fit)
        # Not a loop of at most one trip: XLA would hoist the solver's first pass out of that.
        fit = jax.lax.cond(
            (fit.status == RUNNING).any(), partial(run, solver, batch), lambda same: same, fit
        )
    return fit


def gram(batch: Batch) -> Gram:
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


def newton(batch: Batch) -> Lanes:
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


def lbfgs(batch: Batch, max_steps: int | None = None) -> Lanes:
    """`max_steps` is where it hands over to Newton's method, if that runs next."""
    (rows, columns), outputs = batch.data.shape, batch.shape[0]
    spectral = batch.smooth and columns < min(rows, LARGEST_MATRIX)
    leading = min(400 // outputs, 64, columns) if spectral and outputs <= 32 else 0
    stride = min(max(rows // max(6 * columns, 4000), 1), LARGEST_STRIDE) if spectral else 1
    grouping = _grouping(batch, 30 * batch.size + (outputs * (leading + 1)) ** 2 * bool(leading))
    return Lanes(
        LBFGS(stride, spectral, leading, defers=max_steps is not None),
        **grouping,
        max_steps=max_steps or 20_000,
        together=sizes().batches_algebra,
        refreshes_per_step=4,
    )
