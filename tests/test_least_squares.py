import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxerm as erm
from jaxerm import Problem, cross_validate, solve, sweep
from jaxerm.losses import logistic, squared
from jaxerm.penalties import L1, L2

NIST = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{n}" for n in range(1, 6)),
]


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_coefficients(data_folder, name):
    lines = (data_folder / f"nist/{name}.dat").read_text().splitlines()
    certified = np.array(
        [line.split()[1] for line in lines[:60] if re.match(r"\s*B\d+ ", line)], float
    )
    table, intercept = np.loadtxt(lines[60:]), not name.startswith("NoInt")
    X = (
        table[:, 1:]
        if name == "Longley"
        else table[:, 1:] ** np.arange(1, len(certified) + 1 - intercept)
    )
    fit = solve(Problem(X, table[:, 0], squared, intercept=intercept))
    assert fit.converged
    # Filip's powers are rounded before the fit sees them, which costs it about eight digits.
    found = np.r_[fit.intercept, fit.coef][1 - intercept :]
    assert_allclose(found, certified, rtol=1e-7 if name == "Filip" else 1e-8)


def test_published_prostate_coefficients(data_folder):
    """Hastie, Tibshirani and Friedman, The Elements of Statistical Learning, table 3.2."""
    table = pd.read_csv(data_folder / "tabular/prostate.csv", sep=None, engine="python")
    X, train = table.loc[:, "lcavol":"pgg45"], table["train"] == "T"
    problem = Problem((X - X.mean()) / X.std(), table["lpsa"], squared)
    fit = solve(problem.replace(weights=train))
    published = [2.465, 0.680, 0.263, -0.141, 0.210, 0.305, -0.288, -0.021, 0.267]
    assert_allclose(np.r_[fit.intercept, fit.coef], published, atol=5e-4)
    assert_allclose(2 * erm.risk(problem.replace(weights=~train), fit), 0.521, atol=5e-4)


def least_norm(X, y):
    return np.linalg.pinv(X - X.mean(0), rcond=1e-11) @ (y - y.mean(0))


@pytest.mark.parametrize("third", [[3, 0], [1, -100], [1e-4, 0]])
def test_dependent_columns_get_the_minimum_norm(toy, third):
    X = np.c_[toy.X[:, :2], toy.X[:, :2] @ third] + 5
    fit = solve(Problem(X, toy.y, squared))
    assert fit.method == "QR with refinement"
    assert_allclose(fit.coef, least_norm(X, toy.y), rtol=1e-7)
    assert_allclose(sweep(Problem(X, toy.y, squared), np.linspace(1, 0, 100)).coef[-1], fit.coef)


@pytest.mark.parametrize(("columns", "method"), [(30, "QR with refinement"), (5000, "SVD")])
def test_wide_data_gets_the_minimum_norm(columns, method):
    random = np.random.default_rng(0)
    X, y = (
        random.normal(size=(20, columns)) * random.lognormal(size=columns),
        random.normal(size=20),
    )
    fit = solve(Problem(X, y, squared))
    assert (fit.method, fit.converged) == (method, True)
    assert_allclose(fit.coef, least_norm(X, y), atol=1e-12)


def test_the_method_follows_the_problem(toy):
    problem = Problem(toy.X, toy.y, squared)
    near_twins = problem.replace(X=toy.X[:, :1] + 1e-9 * toy.X)
    assert solve(problem).method == "Cholesky with refinement"
    assert solve(near_twins).method == "QR with refinement"
    assert_allclose(solve(near_twins).objective, solve(problem).objective, rtol=1e-5)
    assert sweep(problem).method == "Gram matrix"


@pytest.fixture(scope="module")
def targets(toy):
    """Forty targets, from nearly clean to nearly all noise."""
    random = np.random.default_rng(0)
    return toy.X @ random.normal(size=(3, 40)) + np.geomspace(0.1, 10, 40) * random.normal(
        size=(200, 40)
    )


def ridge(X, Y, weights, lam):
    shares = weights / weights.sum()
    A = X - shares @ X
    coef = np.linalg.solve(A.T * shares @ A + lam * np.eye(X.shape[1]), A.T * shares @ Y)
    return coef, shares @ (Y - X @ coef)


def test_many_targets_each_with_its_own_lam(toy, targets):
    lams = np.geomspace(1e-3, 10, 40)
    fit = solve(Problem(toy.X, targets, squared, weights=toy.s), lams)
    assert fit.method == "SVD"
    assert_allclose(
        fit.coef.T, [ridge(toy.X, y, toy.s, lam)[0] for y, lam in zip(targets.T, lams, strict=True)]
    )


@pytest.mark.parametrize("penalty", [L2(), L1()])
def test_cross_validation_picks_a_lam_for_each_target(toy, targets, penalty):
    problem, grid = (
        Problem(toy.X, targets, squared, penalty, weights=toy.s),
        np.geomspace(1e3, 1e-6, 100),
    )
    cv = cross_validate(problem, grid, per_target=True, predictions=True)
    assert (cv.scores.shape, cv.path) == ((5, 100, 40), None)
    for target in (0, 30):
        alone = cross_validate(problem.replace(y=targets[:, target]), grid, predictions=True)
        assert_allclose(cv.scores[..., target], alone.scores)
        assert (cv.lam_best[target], cv.lam_1se[target]) == (alone.lam_best, alone.lam_1se)
        assert_allclose(cv.best.coef[:, target], alone.best.coef, atol=1e-9)
        assert_allclose(cv.predictions[:, target], alone.predictions, atol=1e-9)
    assert "40 targets" in repr(cv)


def test_a_lam_for_each_target_by_r2(toy, targets):
    problem, grid = Problem(toy.X, targets, squared), np.geomspace(1e3, 1e-6, 100)
    cv = cross_validate(problem, grid, per_target=True, metric=erm.metrics.r2)
    alone = cross_validate(problem.replace(y=targets[:, 20]), grid, metric=erm.metrics.r2)
    assert_allclose(cv.scores[..., 20], alone.scores)
    assert cv.lam_best[20] == alone.lam_best


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_small_sparse_x_gives_the_dense_answer(toy, form):
    fit = solve(Problem(form(toy.X + 5), toy.y, squared, weights=toy.s), 0.1)
    assert_allclose(
        fit.predict(form(toy.X + 5)),
        toy.X @ ridge(toy.X, toy.y, toy.s, 0.1)[0] + ridge(toy.X, toy.y, toy.s, 0.1)[1],
    )


@pytest.mark.parametrize(
    ("shape", "loss"),
    [((60_000, 100), squared), ((3000, 50_000), squared), ((3000, 50_000), logistic)],
)
def test_large_sparse_x_is_solved_as_it_is(shape, loss):
    random = np.random.default_rng(0)
    X = scipy.sparse.random_array(shape, density=20 / shape[1], rng=random, format="csc")
    y = 1.0 * (X @ random.normal(size=shape[1]) > 0)
    problem = Problem(X, y, loss, weights=random.random(shape[0]))
    fit = solve(problem, 1e-3, tol=1e-12)
    scores = fit.predict(X)
    slopes = problem.weights * ((scores if loss is squared else 1 / (1 + np.exp(-scores))) - y)
    assert scipy.sparse.issparse(problem.X)
    assert fit.converged
    assert_allclose(slopes @ X / problem.weights.sum() + 1e-3 * fit.coef, 0, atol=1e-10)
    assert_allclose(slopes.mean(), 0, atol=1e-10)
