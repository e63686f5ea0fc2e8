"""Support vector machines against a conic solver."""

import cvxpy as cp
import jax
import numpy as np
import pytest
from awkward_data import KINDS, awkward
from numpy.testing import assert_allclose, assert_array_equal
from reference import conic_solution, objective, row_losses, suboptimality

import jaxerm as erm
from jaxerm import Problem, Status, max_margin, solve, solvers, sweep
from jaxerm.losses import hinge, logistic, squared, squared_hinge
from jaxerm.penalties import L1, ElasticNet


def test_the_intercept_is_free_on_shifted_data(toy):
    fit = solve(Problem(toy.X + 100, toy.c, hinge), 1 / 200)
    assert (fit.method, fit.converged) == ("interior point", True)
    assert_allclose(200 * fit.objective, 96.502, atol=1e-3)


@pytest.mark.parametrize("loss", [hinge, squared_hinge])
@pytest.mark.parametrize("kind", KINDS)
def test_paths_match_a_conic_solver(kind, loss):
    X, y = awkward(kind, loss.name, 300, 12, seed=1)
    random = np.random.default_rng(0)
    options = {"weights": random.integers(0, 3, 300), "offset": 0.3 * random.normal(size=300)}
    for ratio, index in ((0.0, 7), (0.5, 2), (1.0, 4)):
        problem = Problem(
            X, y, loss, ElasticNet(ratio, np.r_[1, 0.5, np.inf, np.ones(9)]), **options
        )
        path = sweep(problem, np.geomspace(1, 1e-7, 10))
        assert path.converged.all()
        assert suboptimality(problem, path[index]) < 1e-6


def test_l1_gives_exact_zeros_from_the_top_of_the_grid_down(toy):
    problem = Problem(toy.X, toy.c, hinge, L1())
    cv = erm.cross_validate(problem)
    assert not cv.path.coef[0].any()
    assert_array_equal(cv.path.coef[5] == 0, abs(conic_solution(problem, cv.lams[5])[0]) < 1e-7)
    test = cv.folds[0][1]
    scores = cv.fold_paths[0][30].predict(toy.X[test])
    assert_allclose(cv.scores[0, 30], row_losses("hinge", scores, toy.c[test]).mean())


def test_the_duality_gap(toy):
    problem = Problem(toy.X, toy.c, hinge)
    poor = solve(problem.replace(weights=toy.s), 0.01)
    excess = objective(problem, 0.01, poor.coef, poor.intercept) - objective(
        problem, 0.01, *conic_solution(problem, 0.01)
    )
    assert excess <= erm.duality_gap(problem, poor) <= excess + 1e-8


def test_under_vmap_in_float32(toy):
    problem = Problem(toy.X, toy.c, hinge)
    fits = jax.vmap(lambda lam: solve(problem, lam))(np.array([0.1, np.nan, 0, 1e-3]))
    assert_array_equal(fits.status, [0, Status.INVALID_INPUT, 0, 0])
    assert np.isnan(fits.coef[1]).all()
    assert max(suboptimality(problem, fits[lane]) for lane in (0, 2, 3)) < 1e-4


def test_working_sets_give_the_answer_of_all_rows():
    X, y = awkward("heavy tails", "hinge", 20_000, 10, seed=0)
    problem, lams = Problem(X, y, hinge), np.r_[np.geomspace(1e-5, 1e-2, 6), 10]
    path = sweep(problem, lams)
    assert path.converged.all()
    assert_allclose(path.objective, [solve(problem, lam).objective for lam in lams], rtol=1e-6)
    assert suboptimality(problem, path[3]) < 1e-6


def test_more_columns_than_rows():
    X, y = awkward("plain", "hinge", 40, 500, seed=0)
    for ratio, lam in ((0.0, 1.0), (1.0, 0.05)):
        problem = Problem(X, y, hinge, ElasticNet(ratio))
        assert suboptimality(problem, solve(problem, lam)) < 1e-6
    assert solve(problem, 0).objective == 0


def test_squared_hinge_on_separable_data(toy):
    problem = Problem(toy.X, toy.X[:, 0] > 0, squared_hinge)
    assert solve(problem).objective < 1e-20
    assert_allclose(solve(problem, 1e-13).coef, max_margin(toy.X, problem.y).coef, rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_the_hard_margin(toy, scale):
    signs = np.sign(toy.X @ [1, -2, 0.5] + 0.3)
    w, b = cp.Variable(3), cp.Variable()
    constraint = cp.multiply(signs, toy.X @ w + b) >= 1
    cp.Problem(cp.Minimize(cp.sum_squares(w)), [constraint]).solve(cp.CLARABEL)
    svm = max_margin(scale * (toy.X + 50), signs)
    assert svm.status is Status.CONVERGED
    assert_allclose(scale * svm.coef, w.value, rtol=1e-6)
    assert_allclose(svm.margin, 2 * scale / np.linalg.norm(w.value), rtol=1e-6)
    assert_array_equal(svm.support, np.flatnonzero(constraint.dual_value > 1e-3))
    assert_array_equal(svm.predict_labels(scale * (toy.X + 50)), signs)


def test_overlapping_classes_have_no_hard_margin(toy, x64):
    with pytest.warns(erm.ConvergenceWarning, match="INFEASIBLE.*hinge"):
        assert np.isnan(max_margin(toy.X, toy.c).coef).all()
    both = jax.vmap(max_margin, (None, 0))(toy.X, np.stack([toy.c, toy.X[:, 0] > 0]))
    assert_array_equal(both.status, [Status.INFEASIBLE, Status.CONVERGED])


@pytest.mark.parametrize(
    ("solver", "suits", "does_not", "alternative"),
    [
        (solvers.Newton(), logistic, hinge, "InteriorPoint"),
        (solvers.LBFGS(), logistic, hinge, "InteriorPoint"),
        (solvers.InteriorPoint(), hinge, logistic, "Newton"),
        (solvers.Gram(), squared, logistic, "Newton"),
        (solvers.QR(), squared, hinge, "InteriorPoint"),
        (solvers.SVD(), squared, logistic, "Newton"),
    ],
)
def test_solvers_by_name(toy, solver, suits, does_not, alternative):
    problem = Problem(toy.X, toy.c, suits)
    fit = solve(problem, 0.01, solver=solver)
    assert (
        fit.method.lower()
        .replace("-", "")
        .replace(" ", "")
        .startswith(type(solver).__name__.lower())
    )
    assert suboptimality(problem, fit) < 1e-9
    with pytest.raises(ValueError, match=alternative):
        solve(problem.replace(loss=does_not), 0.01, solver=solver)


def test_the_interior_points_trajectory(toy):
    problem = Problem(toy.X, toy.c, hinge)
    steps = erm.trajectory(problem, 0.01, solver=solvers.InteriorPoint(), steps=25)
    assert steps.objective[0] == pytest.approx(1)
    assert len(np.unique(steps.objective)) > 5
    assert_allclose(steps.objective[-1], solve(problem, 0.01).objective)
