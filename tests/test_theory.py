import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxerm as erm
from jaxerm import theory
from jaxerm.theory import chord_counterexample as chord
from jaxerm.theory import subgradient_counterexample as subgradient
from jaxerm.theory import tangent_counterexample as tangent

seeds = st.integers(0, 10_000)
POINTS = np.arange(100)
THRESHOLDS = [lambda x, cut=cut: x >= cut for cut in POINTS]


@given(seeds)
def test_closed_forms_match_complex_step_derivatives(toy, seed):
    w = np.random.default_rng(seed).normal(size=3)
    z, signs = toy.X @ (w[:, None] + 1e-30j * np.eye(3)), 2 * toy.c - 1
    for gradient, y, losses in [
        (theory.least_squares_gradient, toy.y, 0.5 * (z - toy.y[:, None]) ** 2),
        (theory.logistic_gradient, toy.c, np.log(1 + np.exp(z)) - toy.c[:, None] * z),
        (theory.logistic_gradient, signs, np.log(1 + np.exp(-signs[:, None] * z))),
    ]:
        summed = 1e30 * losses.imag.sum(0)
        np.testing.assert_allclose(gradient(w, toy.X, y, reduction="sum"), summed, rtol=1e-10)
        np.testing.assert_allclose(gradient(w, toy.X, y), summed / 200, rtol=1e-10)


def test_gradient_check_allows_rounding_at_a_minimum(toy):
    X, y = toy.X, toy.y
    best = np.linalg.lstsq(X, y)[0]
    assert theory.check_gradient(
        lambda w: 0.5 * ((X @ w - y) ** 2).sum(), lambda w: X.T @ X @ w - X.T @ y, best
    )


def test_gradient_check_judges_each_entry_at_its_own_scale():
    scales = np.array([1e30, 1e-30, 1, 1])
    claimed = scales * [1, 1.001, np.nan, np.inf]
    check = theory.check_gradient(lambda w: scales @ w, lambda w: claimed, np.ones(4))
    assert not check
    assert check.wrong.tolist() == [False, True, True, True]
    assert not theory.check_gradient(jnp.sqrt, lambda x: 1.0, 0.0)


def test_taylor_models():
    def f(w):
        return w[0] ** 2 * w[1]

    points = [[1.0, 2], [2, 4]]
    np.testing.assert_allclose(theory.taylor(f, [1, 2], order=1)(points), [2, 8], rtol=1e-15)
    model = theory.taylor(f, [1, 2])
    assert model(points[1]) == 14
    assert model.hessian.tolist() == [[4, 2], [2, 0]]
    assert model.hessian.dtype == np.float64


@pytest.mark.parametrize("search", [chord, tangent])
@pytest.mark.parametrize(
    ("f", "low", "high"),
    [
        (lambda x: (0.1 * x + 1e9) - 1e9, -1, 1),
        (lambda x: jnp.log(1 + jnp.exp(-x)), 30, 40),
        (lambda x: 1e200 * (x @ np.array([0.3, -0.3])), np.full(2, 1e8), 1e8 + 1),
        (lambda x: 0.3 * x.astype(jnp.float32), -1, 1),
    ],
)
def test_rounding_is_no_counterexample(search, f, low, high):
    assert search(f, low, high) is None


@given(st.integers(-200, 200), seeds)
def test_numpy_functions_at_any_scale(exponent, seed):
    scale, options = 10.0**exponent, {"trials": 40, "seed": seed}
    assert chord(lambda x: scale * ((float(x) / 3 + 1e6) - 1e6), -1, 1, **options) is None
    found = chord(lambda x: scale * math.sin(x), 0, 3, **options)
    middle = found.t * found.x + (1 - found.t) * found.y
    assert math.sin(middle) > found.t * math.sin(found.x) + (1 - found.t) * math.sin(found.y)


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1, 1e10)])
def test_tangent_test_finds_one_concave_axis(scale, shift):
    curvatures = np.r_[np.ones(49), -1]
    found = tangent(lambda x: shift + scale * (curvatures @ x**2), -np.ones(50), 1)
    assert curvatures @ (found.y - found.x) ** 2 < 0


def test_subgradients_of_the_one_norm():
    x, g = np.zeros(50), np.linspace(-1, 1, 50)
    assert subgradient(lambda w: jnp.abs(w).sum(), x, g) is None
    g[7] = 1.001
    found = subgradient(lambda w: jnp.abs(w).sum(), x, g)
    assert g @ found.y > abs(found.y).sum()


@given(seeds, st.sampled_from(["mean", "sum"]), st.sampled_from([2, 12]), st.floats(0.01, 1.1))
def test_iterates_match_a_loop_on_singular_data(seed, reduction, rows, share):
    random = np.random.default_rng(seed)
    X, y = random.normal(size=(rows, 3))[:, [0, 1, 2, 2]], random.normal(size=rows)
    descent = theory.LeastSquaresDescent(X, y, reduction=reduction, intercept=True)
    A, divisor = np.c_[X, np.ones(rows)], rows if reduction == "mean" else 1
    step, path = share * descent.step_limit, [random.normal(size=5)]
    for _ in range(20):
        path.append(path[-1] - step * A.T @ (A @ path[-1] - y) / divisor)
    np.testing.assert_allclose(descent.iterates(step, range(21), path[0]), path, atol=1e-9)
    np.testing.assert_allclose(descent.minimiser, np.linalg.lstsq(A, y)[0], atol=1e-9)
    assert descent.step_limit == pytest.approx(2 * divisor / np.linalg.eigvalsh(A.T @ A)[-1])
    assert descent.rate() <= descent.rate(step)
    assert descent.rate() < 1


def test_iterates_along_a_nearly_flat_axis():
    descent = theory.LeastSquaresDescent(np.diag([1, 1e-10]), [1, 1], reduction="sum")
    np.testing.assert_allclose(descent.iterates(1, 3), [1, 3e-10])


def test_bounds():
    assert theory.finite_class_bound(10, 50, 0.1) == pytest.approx(math.log(100) / 50)
    assert theory.finite_class_bound(2**5000, 5001, 0.5) == pytest.approx(math.log(2))
    assert theory.hoeffding_bound(10, 50, 0.1) == pytest.approx(math.sqrt(math.log(200) / 25))


@given(st.integers(1, 2**1000), st.integers(1, 10**9), st.floats(1e-300, 0.99))
def test_sample_sizes_invert_the_bounds(size, n, delta):
    epsilon = theory.finite_class_bound(size, n, delta)
    assert theory.finite_class_sample_size(size, epsilon, delta) == n
    assert theory.hoeffding_sample_size(size, theory.hoeffding_bound(size, n, delta), delta) == n


def test_erm_with_a_loss():
    lines = (lambda x, slope=slope: slope * x for slope in (0, 2, 3))
    choice = theory.finite_class_erm(lines, [1, 2], [2, 4], erm.losses.squared)
    assert (choice.best, choice.risks.tolist()) == (1, [5, 0, 1.25])


@pytest.mark.parametrize("n", [10, 150])
def test_simulation_matches_the_exact_failure_rate(n):
    # All labels are 1, so a cut survives exactly when no point below it is drawn.
    result = theory.simulate_bound(THRESHOLDS, POINTS, np.ones(100), n, 0.9, trials=5000)
    exact = (1 - math.ceil(100 * result.bound) / 100) ** n
    assert abs(result.failure_rate - exact) < 4 * math.sqrt(exact / 5000)
    assert result.risks.shape == (5000,)
    mean = ((1 - POINTS[1:] / 100) ** n).sum() / 100
    assert result.risks.mean() == pytest.approx(mean, rel=0.08)


def test_only_hoeffding_survives_label_noise():
    noisy = (THRESHOLDS, POINTS, (POINTS >= 30) ^ (POINTS % 5 == 2), 200, 0.05)
    assert theory.simulate_bound(*noisy).failure_rate == 1
    assert theory.simulate_bound(*noisy, hoeffding=True).failure_rate == 0


@pytest.fixture(scope="module")
def quadratic():
    """The shapes of the manual's example, whose compilations these tests share."""
    random = np.random.default_rng(1)
    x = random.uniform(-1, 1, 2020)
    X, y = x[:, None] ** np.arange(1, 11), 2 * x**2 + 0.2 * random.normal(size=2020)
    return [erm.Problem(X[rows], y[rows], erm.losses.squared) for rows in np.s_[:20, 20:]]


def test_complexity_curve_matches_polyfit(quadratic):
    curve = theory.risk_by_complexity(*quadratic, [0, 1, 2, 10])
    fits = [np.polyfit(quadratic[0].X[:, 0], quadratic[0].y, degree) for degree in curve.sizes]
    for problem, risks in zip(quadratic, (curve.training, curve.expected), strict=True):
        errors = [np.polyval(fit, problem.X[:, 0]) - problem.y for fit in fits]
        np.testing.assert_allclose(risks, 0.5 * np.square(errors).mean(1), rtol=1e-5)
    assert (np.diff(curve.training) < 0).all()
    assert curve.expected.argmin() == 2


def test_sample_size_curve_closes_the_gap(quadratic):
    train, population = quadratic
    train = train.replace(penalty=erm.penalties.L2(np.r_[1, 1, np.full(8, np.inf)]))
    curve = theory.risk_by_sample_size(train, population, [3, 20], repeats=4)
    residuals = np.polyfit(train.X[:, 0], train.y, 2, full=True)[1][0]
    np.testing.assert_allclose(curve.training, [0, residuals / 40], atol=1e-10)
    assert curve.expected[0] > curve.expected[1]
    with pytest.raises(ValueError, match="from 1 to 20"):
        theory.risk_by_sample_size(train, population, [21])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chord(jnp.log, -1, 1), "NaN or infinite"),
        (lambda: subgradient(lambda x: float(x) * math.nan, 0, 0, trials=4), "NaN or infinite"),
        (lambda: chord(abs, 1, -1), "low < high"),
        (lambda: chord(abs, [0, 0], 1), "one real number"),
        (lambda: tangent(np.exp, 0, 1), "jax.numpy"),
        (lambda: subgradient(sum, [0, 0], 1), r"g has shape \(\)"),
        (lambda: theory.taylor(jnp.sqrt, 0), "not finite"),
        (lambda: theory.logistic_gradient([0], [[1], [2]], [1, 2]), "positive_label"),
        (lambda: theory.LeastSquaresDescent([[0]], [1]), "Rescale"),
        (lambda: theory.LeastSquaresDescent([[1]], [1], reduction="total"), "'mean'"),
        (lambda: theory.finite_class_bound(0, 10, 0.1), "n_hypotheses is 0"),
        (lambda: theory.finite_class_bound(2, math.nan, 0.1), "n_samples is nan"),
        (lambda: theory.hoeffding_bound(2, 10, 5), "below 1"),
        (lambda: theory.finite_class_erm([], [1], [1]), "empty"),
        (lambda: theory.finite_class_erm([lambda x: x * np.nan], [1], [1]), "hypothesis 0 has NaN"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
