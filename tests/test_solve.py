"""Single fits against closed forms, published values and a conic solver."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import conic_solution, objective, suboptimality
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxerm as erm
from jaxerm import Problem, Status, solve
from jaxerm.losses import logistic, softmax, squared
from jaxerm.penalties import L1, L2, ElasticNet


def test_least_squares_finishes_to_rounding(toy):
    fit = solve(Problem(toy.X, toy.y, squared))
    expected = np.linalg.lstsq(np.c_[toy.X, np.ones(200)], toy.y)[0]
    assert fit.status is Status.CONVERGED
    assert_allclose(np.r_[fit.coef, fit.intercept], expected, rtol=1e-11)


def test_a_perfect_fit_converges(toy):
    fit = solve(Problem(toy.X, toy.X @ [1, 2, 3] + 4, squared))
    assert fit.converged
    assert_allclose(np.r_[fit.coef, fit.intercept], [1, 2, 3, 4], rtol=1e-13)


def test_known_lasso_and_logistic_answers(toy):
    assert_allclose(
        solve(Problem(toy.X, toy.y, squared, L1()), 0.1).coef,
        [0.88455, -1.91385, 0.39262],
        atol=1e-5,
    )
    assert_allclose(solve(Problem(toy.X, toy.c, logistic)).objective, 0.43197, atol=1e-5)


def test_lasso_admits_a_column_that_looks_useless_at_first():
    random = np.random.default_rng(2)
    X = random.normal(size=(30, 1)) + 0.3 * random.normal(size=(30, 4))
    y = X @ [1, -1, 1, 0] + 0.1 * random.normal(size=30)
    coef = solve(Problem(X, y, squared, L1(), intercept=False), 0.03).coef
    assert_allclose(coef, [0.49516, -0.31639, 0.82782, 0], atol=1e-5)
    assert coef[3] == 0


@pytest.mark.parametrize(("loss", "target"), [(squared, "y"), (logistic, "c"), (softmax, "k")])
@given(
    ratio=st.sampled_from([0, 0.4, 1]),
    factors=st.lists(st.sampled_from([0, 0.5, 1, np.inf]), min_size=3, max_size=3),
    lam=st.sampled_from([1e-4, 0.02, 0.3]),
    standardize=st.booleans(),
)
def test_agrees_with_a_conic_solver(toy, loss, target, ratio, factors, lam, standardize):
    X, y = toy.X * [10, 1, 0.1] + 3, getattr(toy, target)
    problem = Problem(
        X, y, loss, ElasticNet(ratio, factors), weights=toy.s, standardize=standardize
    )
    fit = solve(problem, lam)
    assert fit.converged
    assert suboptimality(problem, fit) < 1e-9
    assert_allclose(fit.objective, objective(problem, lam, fit.coef, fit.intercept), rtol=1e-12)
    assert not fit.coef[np.isinf(factors)].any()


def test_offset_without_an_intercept(toy):
    problem = Problem(
        toy.X + 1, toy.c, logistic, offset=toy.s - 1, intercept=False, standardize=True
    )
    fit = solve(problem, 0.05)
    assert fit.intercept == 0
    assert_allclose(fit.coef, conic_solution(problem, 0.05)[0], atol=1e-5)


def test_the_intercept_is_never_penalised(toy):
    for lam in (1e12, np.inf):
        assert_allclose(
            solve(Problem(toy.X, np.arange(200) < 20, logistic), lam).intercept, np.log(1 / 9)
        )


@given(
    scales=st.lists(st.sampled_from([1e-9, 1e-5, 1, 1e7]), min_size=3, max_size=3),
    shifts=st.lists(st.sampled_from([0, 1e4, 1.7e9]), min_size=3, max_size=3),
)
def test_units_do_not_matter(toy, scales, shifts):
    for loss, y in ((squared, toy.y), (logistic, toy.c)):
        plain = solve(Problem(toy.X, y, loss))
        moved = solve(Problem((toy.X + shifts) * scales, y, loss))
        assert moved.converged
        assert_allclose(moved.coef * scales, plain.coef, rtol=1e-5)
        assert_allclose(moved.objective, plain.objective, rtol=1e-5)


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_targets_units_do_not_matter(toy, scale, shift):
    fit = solve(Problem(toy.X, scale * toy.y + shift, squared, L1()), 0.1 * scale)
    assert_allclose(fit.coef / scale, [0.88455, -1.91385, 0.39262], atol=1e-5)


def test_a_constant_column_gets_exactly_zero(toy):
    X = toy.X.copy()
    X[:, 1] = np.where(toy.s > 0, 0.1, 7)
    for penalty, lam in ((L2(), 0), (L1(), 0.01)):
        fit = solve(Problem(X, toy.y, squared, penalty, weights=toy.s, standardize=True), lam)
        assert fit.coef[1] == 0
        assert fit.coef[0] != 0


def test_a_row_without_weight_may_overflow(toy):
    wild = np.where(toy.s[:, None] > 0, toy.X, 1e30)
    fits = [solve(Problem(X, toy.c, logistic, weights=toy.s)) for X in (wild, toy.X)]
    assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-10)


@pytest.mark.parametrize("how", ["wholly", "by a rare column", "softmax"])
def test_separation_is_named(toy, how):
    X, y, loss = toy.X.copy(), toy.X[:, 0] > 0, logistic
    if how == "by a rare column":
        X[:, 2], y = np.isin(np.arange(200), np.flatnonzero(toy.c)[:2]), toy.c
    if how == "softmax":
        y, loss = np.where(y, 2, toy.c), softmax
    problem = Problem(X, y, loss, ElasticNet(0.0))
    with pytest.warns(erm.ConvergenceWarning, match="separation.*penalty"):
        assert solve(problem).status is Status.UNBOUNDED
    assert suboptimality(problem, solve(problem, 1e-6)) < 1e-6


def test_running_out_of_steps_warns(toy):
    with pytest.warns(erm.ConvergenceWarning, match="max_steps") as caught:
        fit = solve(Problem(toy.X, toy.c, logistic), max_steps=2)
    assert (fit.status, fit.steps, fit.converged) == (Status.MAX_STEPS, 2, False)
    assert caught[0].filename == __file__


def test_init_changes_only_the_work(toy):
    problem = Problem(toy.X, toy.c, logistic)
    fit = solve(problem, 0.01)
    assert solve(problem, 0.01, init=fit).steps <= 1 < fit.steps
    assert_allclose(solve(problem, 0.01, init=[1e8, -1e300, 3]).coef, fit.coef, rtol=1e-10)


def test_targets_are_fitted_separately_and_summed(toy):
    Y, lams = np.c_[toy.y, toy.s], [0.1, 0.02]
    fit = solve(Problem(toy.X, Y, squared, L1()), lams)
    singles = [
        solve(Problem(toy.X, y, squared, L1()), lam) for y, lam in zip(Y.T, lams, strict=True)
    ]
    assert_allclose(fit.coef.T, [single.coef for single in singles], atol=1e-10)
    assert_allclose(fit.objective, sum(single.objective for single in singles))
    assert fit.predict(toy.X).shape == Y.shape


def test_softmax_matches_scikit_learn(toy):
    fit = solve(Problem(toy.X, toy.k, softmax, ElasticNet(0.0)), 0.01)
    peer = LogisticRegression(solver="newton-cg", tol=1e-10)
    strength = {"alpha": 2.0} if "alpha" in peer.get_params() else {"C": 0.5}
    peer.set_params(**strength).fit(toy.X, toy.k)
    assert_allclose(fit.predict_proba(toy.X), peer.predict_proba(toy.X), atol=1e-7)
    assert_array_equal(fit.predict_labels(toy.X), peer.predict(toy.X))
    one_hot = solve(Problem(toy.X, np.eye(3)[toy.k], softmax, ElasticNet(0.0)), 0.01)
    assert_allclose(one_hot.coef, fit.coef, atol=1e-10)


def test_a_users_poisson_loss(toy):
    counts = np.random.default_rng(1).poisson(np.exp(5 + toy.X @ [0.5, -0.3, 0]))
    fit = solve(Problem(toy.X, counts, lambda z, y: jnp.exp(z) - y * z), 0.1)
    peer = PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12).fit(toy.X, counts)
    assert fit.converged
    assert_allclose(fit.coef, peer.coef_, atol=1e-8)


def huber(score, target, delta):
    size = abs(score - target)
    return jnp.where(size < delta, 0.5 * (score - target) ** 2, delta * (size - 0.5 * delta))


@pytest.mark.parametrize(("scale", "delta"), [(1, 0.05), (1e4, 500.0), (1e5, 1.35)])
def test_a_users_loss_that_is_mostly_straight(toy, scale, delta):
    y = 1e4 + scale * toy.y
    fit = solve(Problem(toy.X, y, jax.tree_util.Partial(huber, delta=delta)))
    A = np.c_[toy.X, np.ones(200)]
    residuals = A @ np.r_[fit.coef, fit.intercept] - y
    assert fit.converged
    assert_allclose(np.clip(residuals, -delta, delta) @ A / delta, 0, atol=1e-6)


def test_a_users_non_convex_loss(toy):
    fit = solve(Problem(toy.X, toy.y, lambda z, y: jnp.log1p((z - y) ** 2)))
    peer = minimize(lambda w: np.log1p((toy.X @ w[:3] + w[3] - toy.y) ** 2).mean(), [1, -2, 0.5, 0])
    assert_allclose(fit.coef, peer.x[:3], atol=1e-4)


def test_a_step_into_overflow_is_shortened(toy):
    def naive(score, target):
        p = 1 / (1 + jnp.exp(-score))
        return -jnp.log(jnp.where(target > 0, p, 1 - p))

    X = jnp.asarray(toy.X, jnp.float32)
    fit = jax.jit(lambda X, init: solve(Problem(X, toy.c, naive), init=init))
    for init in ([0.0, 0, 0], [3.0, -6, 1.5], [40.0, 40, 40]):
        assert_allclose(fit(X, jnp.array(init)).objective, 0.43197, atol=1e-4)


def test_a_loss_with_kinks_is_not_called_converged(toy):
    with pytest.warns(erm.ConvergenceWarning):
        assert not solve(Problem(toy.X, toy.y, lambda z, y: abs(z - y))).converged


def test_a_loss_whose_closure_changed_is_not_stale(toy):
    shift = 0.0

    def shifted(score, target):
        return (score - target - shift) ** 2

    before = solve(Problem(toy.X, toy.y, shifted))
    shift = 5.0
    assert_allclose(solve(Problem(toy.X, toy.y, shifted)).intercept, before.intercept + 5)


def test_a_fresh_copy_of_a_loss_does_not_recompile(toy, compilations):
    def fit(delta):
        return solve(
            Problem(
                toy.X, toy.y, functools.partial(lambda z, y, delta: huber(z, y, delta), delta=delta)
            )
        )

    first = fit(0.05)
    compilations.clear()
    assert fit(0.1).objective > first.objective
    assert compilations == []


def test_one_score_against_a_row_of_facts(toy):
    facts = np.c_[toy.c, np.ones(200)]
    fit = solve(Problem(toy.X, facts, lambda z, t: t[1] * jax.nn.softplus(z) - t[0] * z))
    assert_allclose(fit.coef, solve(Problem(toy.X, toy.c, logistic)).coef)


def test_a_users_vector_loss(toy):
    problem = Problem(toy.X, toy.k, lambda z, y: jax.nn.logsumexp(z) - z[y], outputs=3)
    expected = solve(Problem(toy.X, toy.k, softmax, ElasticNet(0.0)), 0.01)
    assert_allclose(solve(problem, 0.01).coef, expected.coef, atol=1e-8)
