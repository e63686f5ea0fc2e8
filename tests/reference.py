"""Answers that owe nothing to jaxerm: a NumPy objective, and a conic solver."""

import warnings

import cvxpy as cp
import numpy as np
from scipy.special import logsumexp


def row_losses(loss, z, y):
    if loss == "squared":
        return 0.5 * (z - y) ** 2
    if loss.endswith("hinge"):
        return np.maximum(1 - np.where(y > 0, z, -z), 0) ** (1 if loss == "hinge" else 2)
    if loss == "logistic":
        return np.logaddexp(0, np.where(y > 0, -z, z))
    return logsumexp(z - z[np.arange(len(y)), y.astype(int)][:, None], axis=1)


def _parts(problem):
    """Row shares, centred columns, their means, and what each coefficient is penalised as."""
    X = np.asarray(problem.X, float)
    shares = np.ones(len(X)) if problem.weights is None else np.asarray(problem.weights, float)
    shares = shares / shares.sum()
    pilot = X[shares.argmax()]
    shift = shares @ (X - pilot)
    spread = np.sqrt(shares @ (X - pilot - shift) ** 2)
    factors = 1.0 if problem.penalty.factors is None else problem.penalty.factors
    units = spread if problem.standardize else np.ones_like(spread)
    return shares, X, pilot + shift, units, factors * np.ones_like(spread)


def objective(problem, lam, coef, intercept):
    shares, X, _, units, factors = _parts(problem)
    offset = 0 if problem.offset is None else problem.offset
    # Extended precision, because far-from-zero columns cancel against the intercept.
    z = (X.astype(np.longdouble) @ coef + intercept + offset).astype(float)
    live, ratio = shares > 0, problem.penalty.l1_ratio
    w = (units * np.asarray(coef, float).T).reshape(-1, len(units))
    terms = (ratio * abs(w) + 0.5 * (1 - ratio) * w**2).sum(0)
    penalty = factors[terms > 0] @ terms[terms > 0]
    return shares[live] @ row_losses(problem.loss.name, z[live], problem.y[live]) + lam * penalty


def conic_solution(problem, lam):
    """Coefficients and intercept from Clarabel, on columns scaled so that it can succeed."""
    shares, X, mean, units, factors = _parts(problem)
    live, loss, ratio = shares > 0, problem.loss.name, problem.penalty.l1_ratio
    centre = mean * problem.intercept
    scale = np.sqrt(shares @ (X - centre) ** 2)
    scale[scale == 0] = 1
    A, y, shares = ((X - centre) / scale)[live], np.asarray(problem.y, float)[live], shares[live]
    outputs = int(y.max()) + 1 if loss == "softmax" else 1
    w, b = cp.Variable((X.shape[1], outputs)), cp.Variable((1, outputs))
    z = A @ w + np.ones((len(A), 1)) @ b * problem.intercept
    if problem.offset is not None:
        z = z + problem.offset.reshape(len(X), -1)[live]
    if loss == "squared":
        losses = 0.5 * cp.square(z[:, 0] - y)
    elif loss.endswith("hinge"):
        losses = cp.pos(1 - cp.multiply(np.where(y > 0, 1, -1), z[:, 0]))
        losses = losses if loss == "hinge" else cp.square(losses)
    elif loss == "logistic":
        losses = cp.logistic(cp.multiply(np.where(y > 0, -1, 1), z[:, 0]))
    else:
        chosen = cp.sum(cp.multiply(z, np.eye(outputs)[y.astype(int)]), axis=1)
        losses = cp.log_sum_exp(z, axis=1) - chosen
    kept = np.isfinite(factors)
    strengths, units = lam * np.where(kept, factors, 0)[:, None], (units / scale)[:, None]
    penalty = cp.sum(cp.multiply(ratio * strengths * units, cp.abs(w)))
    penalty += 0.5 * cp.sum_squares(cp.multiply(np.sqrt((1 - ratio) * strengths) * units, w))
    program = cp.Problem(
        cp.Minimize(shares @ losses + penalty), [w[~kept] == 0] * bool((~kept).any())
    )
    with warnings.catch_warnings(action="ignore"):
        program.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-11, tol_feas=1e-11)
    coef = np.where(kept[:, None], w.value, 0) / scale[:, None]
    intercept = (b.value[0] - centre @ coef) * problem.intercept
    return (coef, intercept) if loss == "softmax" else (coef[:, 0], intercept[0])


def suboptimality(problem, fit):
    """How far the conic solver gets below `fit`, relative to the objective."""
    lam = float(fit.lam)
    best = objective(problem, lam, *conic_solution(problem, lam))
    return objective(problem, lam, np.asarray(fit.coef), np.asarray(fit.intercept)) / best - 1
