"""Paths agree with single fits, and `CONVERGED` is true on data that troubles solvers."""

import numpy as np
import pandas as pd
import pytest
from awkward_data import KINDS, awkward
from numpy.testing import assert_allclose, assert_array_equal
from reference import conic_solution, objective, suboptimality
from scipy.special import expit
from scipy.special import softmax as probabilities
from sklearn.datasets import load_digits, load_iris, load_svmlight_file

import jaxerm as erm
from jaxerm import Problem, solve, sweep
from jaxerm.losses import logistic, softmax, squared
from jaxerm.penalties import L1, L2, ElasticNet

PAIRS = [(squared, "y", L2()), (squared, "y", L1()), (logistic, "c", L2()), (logistic, "c", L1())]


def assert_all_optimal(problem, path, tol=1e-6):
    assert path.converged.all()
    gaps = erm.duality_gap(problem, path)
    assert (gaps <= tol * path.objective).all()


@pytest.mark.parametrize(("loss", "target", "penalty"), PAIRS)
def test_any_grid_is_answered_in_the_order_given(toy, loss, target, penalty):
    lams = np.random.default_rng(0).permutation(
        np.r_[np.geomspace(1e-9, 1e6, 95), 0, 0, 0.1, 0.1, np.inf]
    )
    problem = Problem(toy.X, getattr(toy, target), loss, penalty)
    path = sweep(problem, lams)
    assert_array_equal(path.lam, lams)
    assert path.converged.all()
    assert_allclose(path.coef, [solve(problem, lam).coef for lam in lams], atol=1e-9)


def test_the_grid_starts_exactly_where_the_model_empties(toy):
    path = sweep(Problem(toy.X + 50, toy.y > 2.5, logistic, L1()))
    assert_allclose(path.lam[0], 0.16169, atol=1e-5)
    assert not path.coef[0].any()
    assert path.coef[1].any()


def test_the_grids_top_allows_for_free_columns(toy):
    path = sweep(Problem(toy.X, toy.c, logistic, L1([0, 1, 1])))
    residuals = expit(path[0].predict(toy.X)) - toy.c
    assert path.coef[0, 0] != 0
    assert not path.coef[0, 1:].any()
    assert_allclose(path.lam[0], abs(residuals @ toy.X).max() / 200, rtol=1e-8)


@pytest.mark.parametrize("penalty", [L1(), L2()])
def test_a_constant_target_has_a_finite_grid(toy, penalty):
    path = sweep(Problem(toy.X, np.full(200, 2.5), squared, penalty))
    assert (np.isfinite(path.lam) & (path.lam > 0)).all()
    assert path.converged.all()
    assert_allclose(path.predict(toy.X), 2.5)


@pytest.mark.parametrize("penalty", [L1(), L2()])
def test_the_grid_spans_empty_to_unpenalised_on_raw_columns(toy, penalty):
    X = toy.X * [1e4, 1e-3, 1]
    path, free = (fit(Problem(X, toy.y, squared, penalty)) for fit in (sweep, solve))
    assert abs(path.coef[0] / free.coef).max() < 0.02
    assert_allclose(path.coef[-1], free.coef, rtol=0.02)


def test_a_nearly_perfect_fit_keeps_its_digits(toy):
    y = toy.X @ [1, 2, 3] + 1e-7 * toy.s
    problem = Problem(toy.X, y, squared)
    path = sweep(problem, np.geomspace(1, 1e-18, 100))
    residuals = np.linalg.lstsq(np.c_[toy.X, np.ones(200)], y)[1]
    assert path.converged.all()
    assert_allclose(erm.risk(problem, path)[-1], residuals / 400, rtol=1e-6)


@pytest.mark.parametrize("loss", [squared, logistic, softmax])
@pytest.mark.parametrize("kind", KINDS)
def test_converged_is_true_on_awkward_data(kind, loss):
    X, y = awkward(kind, loss.name, 300, 12, seed=len(kind))
    weights = np.random.default_rng(0).exponential(size=300) ** 2
    for ratio, index in ((0.0, 22), (1.0, 14)):
        problem = Problem(X, y, loss, ElasticNet(ratio), weights=weights)
        path = sweep(problem, np.geomspace(1, 1e-7, 30))
        assert path.converged.all()
        assert suboptimality(problem, path[index]) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_hessians_still_reach_the_tolerance(kind):
    X, y = awkward(kind, "logistic", 42_000, 30, seed=1)
    order = np.argsort(y)
    problem = Problem(X[order], y[order], logistic, ElasticNet(len(kind) % 2))
    path = sweep(problem, np.geomspace(1, 1e-7, 30))
    assert_all_optimal(problem, path)
    assert_allclose(
        path.objective[20],
        objective(problem, path.lam[20], path.coef[20], path.intercept[20]),
        rtol=1e-9,
    )


def test_lasso_with_many_correlated_columns():
    X, y = awkward("plain", "squared", 400, 130, seed=0)
    problem = Problem(np.cumsum(X, 1), y, squared, L1(), standardize=True)
    path = sweep(problem, np.geomspace(1, 1e-4, 100))
    assert path.converged.all()
    assert max(suboptimality(problem, path[index]) for index in (30, 70, 99)) < 1e-6


@pytest.mark.parametrize("penalty", [L2(), L1()])
def test_more_columns_than_rows(penalty):
    X, y = awkward("plain", "logistic", 40, 500, seed=0)
    problem = Problem(X, y, logistic, penalty)
    path = sweep(problem, np.geomspace(0.3, 0.003, 20))
    assert path.converged.all()
    assert suboptimality(problem, path[-1]) < 1e-6
    assert np.count_nonzero(path.coef[-1]) <= 40 if penalty.l1_ratio else path.coef[-1].all()


def test_separation_among_many_columns():
    X, y = awkward("plain", "logistic", 40, 500, seed=0)
    factors = np.r_[0, np.ones(499)]
    # The penalised columns separate the classes too, but cannot run away.
    path = sweep(Problem(1e3 * X, y, logistic, L2(factors)), np.geomspace(1e10, 1e-6, 20))
    assert path.converged.all()
    X[:, 0] = np.arange(40) == y.argmax()
    with pytest.warns(erm.ConvergenceWarning, match="separation"):
        path = sweep(Problem(X, y, logistic, L2(factors)), np.geomspace(1, 0.01, 20))
    assert (path.status == erm.Status.UNBOUNDED).all()


def test_unpenalised_separation_among_many_columns():
    X, y = awkward("plain", "logistic", 3000, 410, seed=0)
    X[:, 5] = np.arange(3000) == y.argmax()
    with pytest.warns(erm.ConvergenceWarning, match="separation"):
        assert solve(Problem(X, y, logistic)).status is erm.Status.UNBOUNDED


def test_softmax_with_many_coefficients():
    X, y = load_digits(return_X_y=True)
    fit = solve(Problem(X, y, softmax), 1e-2)
    residuals = probabilities(fit.predict(X), axis=1) - np.eye(10)[y]
    assert (fit.method, fit.converged) == ("L-BFGS", True)
    assert_allclose(X.T @ residuals / len(X) + 1e-2 * fit.coef, 0, atol=1e-9)
    assert_allclose(residuals.mean(0), 0, atol=1e-9)


def test_softmax_as_classes_come_apart():
    problem = Problem(*load_iris(return_X_y=True), softmax)
    path = sweep(problem, np.geomspace(100, 1e-8, 30))
    assert path.converged.all()
    assert path.steps.max() < 40
    assert suboptimality(problem, path[20]) < 1e-6


@pytest.mark.parametrize(("loss", "target", "penalty"), PAIRS[1:3])
def test_the_duality_gap_is_a_tight_bound(toy, loss, target, penalty):
    problem = Problem(toy.X + 2, getattr(toy, target), loss, penalty, weights=toy.s)
    best = objective(problem, 0.05, *conic_solution(problem, 0.05))
    poor = solve(problem.replace(weights=None), 0.05)
    excess = objective(problem, 0.05, poor.coef, poor.intercept) - best
    assert excess <= erm.duality_gap(problem, poor) <= excess + 1e-8
    assert 0 <= erm.duality_gap(problem, solve(problem, 0.05)) < 1e-12


def test_there_is_no_gap_without_a_certificate(toy):
    problem = Problem(toy.X, toy.X[:, 0] > 0, logistic)
    with pytest.warns(erm.ConvergenceWarning):
        fit = solve(problem)
    assert erm.duality_gap(problem, fit) == np.inf
    assert erm.duality_gap(problem.replace(loss=lambda z, y: (z - y) ** 2), fit) == np.inf


def test_published_heart_disease_coefficients(data_folder):
    """Hastie, Tibshirani and Friedman, The Elements of Statistical Learning, table 4.2."""
    table = pd.read_csv(data_folder / "tabular/saheart.csv")
    table["famhist"] = table["famhist"] == "Present"
    X = table[["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]]
    fit = solve(Problem(X, table["chd"], logistic))
    published = [-4.130, 0.006, 0.080, 0.185, 0.939, -0.035, 0.001, 0.043]
    assert_allclose(np.r_[fit.intercept, fit.coef], published, atol=5e-4)


def test_census_data_with_rare_and_dependent_columns(data_folder):
    X, y = load_svmlight_file(data_folder / "libsvm/a9a.gz", zero_based=False)
    problem = Problem(X.toarray(), y, logistic, L1(), standardize=True)
    path = sweep(problem, np.geomspace(0.2, 1e-5, 20))
    assert_all_optimal(problem, path)
