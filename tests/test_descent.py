"""Gradient descent, optax and trajectories, against loops written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import jaxerm as erm
from jaxerm import Status
from jaxerm.pytree import pytree
from jaxerm.solvers import GradientDescent, Optax, choose
from jaxerm.solvers.named import NamedSolver

SQUARED, LOGISTIC = erm.losses.squared, erm.losses.logistic


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


def stacked(fit):
    return np.concatenate([fit.coef, np.asarray(fit.intercept)[..., None]], -1)


def least_squares(toy):
    """The problem, its Hessian and its minimiser."""
    A = with_ones(toy.X)
    return erm.Problem(toy.X, toy.y, SQUARED), A.T @ A / len(A), np.linalg.lstsq(A, toy.y)[0]


@pytest.mark.parametrize("step_size", [0.1, 2.5])
def test_descent_on_least_squares_follows_the_closed_form(toy, step_size):
    problem, hessian, best = least_squares(toy)
    init = {"coef": np.array([3.0, 1, -1]), "intercept": 2.0}
    path = erm.trajectory(problem, solver=GradientDescent(step_size), steps=400, every=7, init=init)
    assert_array_equal(path.step, [*range(0, 400, 7), 400])
    assert_array_equal(path.passes, path.step)
    contraction = np.eye(4) - step_size * hessian
    errors = np.array(
        [np.linalg.matrix_power(contraction, t) @ ([3, 1, -1, 2] - best) for t in path.step]
    )
    assert isinstance(path.coef, np.ndarray)
    assert_allclose(stacked(path), best + errors, rtol=1e-9, atol=1e-13)
    assert_allclose(path.gradient_norm, np.linalg.norm(errors @ hessian, axis=1), 1e-9, 1e-13)
    residuals = stacked(path) @ with_ones(toy.X).T - toy.y
    assert_allclose(path.objective, 0.5 * (residuals**2).mean(1), rtol=1e-9)


@pytest.mark.parametrize("stop", ["gradient", "objective"])
def test_stopping_rules_match_a_hand_written_loop(toy, stop):
    problem, hessian, best = least_squares(toy)
    error, steps, progress = -best, 0, np.inf
    while progress >= 1e-5:
        old, error, steps = error, error - 0.2 * hessian @ error, steps + 1
        fall = (old @ hessian @ old - error @ hessian @ error) / 2
        progress = np.linalg.norm(hessian @ error) if stop == "gradient" else fall
    fit = erm.solve(problem, solver=GradientDescent(0.2, stop), tol=1e-5)
    assert (fit.status, fit.steps) == (Status.CONVERGED, steps)
    assert_allclose(stacked(fit), best + error, atol=1e-13)


@pytest.mark.parametrize("max_steps", [50, None])
def test_too_large_a_step_diverges_and_names_the_limit(toy, max_steps):
    problem, hessian, _ = least_squares(toy)
    limit = 2 / np.linalg.eigvalsh(hessian)[-1]
    with pytest.warns(erm.ConvergenceWarning, match=f"DIVERGED.*2/L = {limit:.4g}"):
        fit = erm.solve(problem, solver=GradientDescent(1.1 * limit), max_steps=max_steps)
    assert fit.status == Status.DIVERGED
    assert np.isnan(fit.coef).all()
    assert erm.solve(problem, solver=GradientDescent(0.99 * limit)).converged


@pytest.mark.parametrize("standardize", [False, True])
def test_proximal_steps_of_the_default_size_with_every_option(toy, standardize):
    X, s, offset = toy.X * [1, 3, 0.5] + 1, toy.s / toy.s.sum(), toy.y / 10
    penalty = erm.penalties.ElasticNet(0.7, np.array([0, 2, np.inf]))
    problem = erm.Problem(
        X, toy.c, LOGISTIC, penalty, weights=toy.s, offset=offset, standardize=standardize
    )
    A = with_ones(X[:, :2])
    unit = np.sqrt(np.cov(X[:, 1], aweights=s, ddof=0)) if standardize else 1
    l1, l2 = np.array([0, 0.05 * 2 * 0.7 * unit, 0]), np.array([0, 0.05 * 2 * 0.3 * unit**2, 0])
    size, w = 1 / np.linalg.eigvalsh(A.T * s @ A / 4 + np.diag(l2))[-1], np.zeros(3)
    for _ in range(20):
        w = w - size * (s * (expit(A @ w + offset) - toy.c) @ A + l2 * w)
        w = np.sign(w) * np.maximum(abs(w) - size * l1, 0)
    with pytest.warns(erm.ConvergenceWarning, match="MAX_STEPS"):
        fit = erm.solve(problem, 0.05, solver=GradientDescent(), max_steps=20)
    assert_allclose(stacked(fit), np.insert(w, 2, 0), atol=1e-12)


def test_softmax_follows_a_schedule_on_unscaled_columns(toy):
    X = toy.X * [1, 3, 0] + 1
    A, schedule, W = with_ones(X), optax.linear_schedule(0.25, 0.125, 8), np.zeros((4, 3))
    for t in range(10):
        gradient = A.T @ (softmax(A @ W, 1) - np.eye(3)[toy.k]) / len(A)
        W = W - float(schedule(t)) * (gradient + 0.1 * W * [[1], [1], [1], [0]])
    problem = erm.Problem(X, toy.k, erm.losses.softmax)
    path = erm.trajectory(problem, 0.1, solver=GradientDescent(schedule), steps=10)
    assert_allclose(np.vstack([path.coef[-1], path.intercept[-1]]), W, atol=1e-12)


def test_subgradient_descent_returns_its_best_iterate(toy):
    rows, iterates, values = toy.X * (2 * toy.c - 1)[:, None], [np.zeros(3)], []
    for _ in range(31):
        w = iterates[-1]
        values.append(np.maximum(1 - rows @ w, 0).mean() + 0.05 * w @ w)
        iterates.append(w - 6 * (0.1 * w - (rows @ w < 1) @ rows / len(rows)))
    assert np.argmin(values) < 30
    problem = erm.Problem(toy.X, toy.c, erm.losses.hinge, intercept=False)
    with pytest.warns(erm.ConvergenceWarning, match="best iterate"):
        fit = erm.solve(problem, 0.1, solver=GradientDescent(6.0), max_steps=30)
    assert_allclose(fit.coef, iterates[np.argmin(values)], atol=1e-12)
    assert_allclose(fit.objective, min(values))


def test_acceleration_sweeps_several_targets_in_few_steps(toy):
    X, Y, lams = toy.X * [1, 30, 1], np.column_stack([toy.y, toy.s]), np.array([1e-2, 1e-3])
    problem = erm.Problem(X, Y, SQUARED, intercept=False)
    path = erm.sweep(problem, lams, solver=GradientDescent(accelerated=True), tol=1e-9)
    assert path.converged.all()
    assert path.steps.max() < 1500  # The condition number is about 900: plain descent takes 18,000.
    for lam, coef in zip(lams, path.coef, strict=True):
        exact = np.linalg.solve(X.T @ X / 200 + lam * np.eye(3), X.T @ Y / 200)
        assert_allclose(coef, exact, atol=1e-8)


def test_default_step_shrinks_for_a_users_loss_of_unbounded_curvature(toy):
    counts = np.round(20 * np.exp(toy.y / 4))
    problem = erm.Problem(toy.X, counts, lambda z, y: jnp.exp(z) - y * z)
    fit = erm.solve(problem, solver=GradientDescent(), tol=1e-5)
    assert fit.converged
    assert_allclose((np.exp(fit.predict(toy.X)) - counts) @ with_ones(toy.X) / 200, 0, atol=1e-5)


def test_separable_classes_are_not_called_converged(toy):
    problem = erm.Problem(toy.X + np.sign(toy.X), toy.X[:, 0] > 0, LOGISTIC)
    with pytest.warns(erm.ConvergenceWarning, match="separation"):
        assert erm.solve(problem, solver=GradientDescent(), tol=1e-2).status == Status.UNBOUNDED
    assert erm.solve(problem, 0.1, solver=GradientDescent()).converged


def test_mapped_step_sizes_each_have_their_own_status(toy):
    problem, _, best = least_squares(toy)
    sizes = np.array([0.1, 0.9, 5, -1])
    fits = jax.vmap(lambda size: erm.solve(problem, solver=GradientDescent(size)))(sizes)
    assert fits.status.tolist() == [0, 0, Status.DIVERGED, Status.INVALID_INPUT]
    assert fits.steps[0] > fits.steps[1]
    assert_allclose(stacked(fits)[:2], [best, best], atol=1e-3)
    assert np.isnan(fits.coef[2:]).all()


@pytest.mark.parametrize(
    "optimizer", [optax.lamb(optax.cosine_decay_schedule(0.1, 9)), optax.lbfgs()]
)
def test_optax_matches_a_hand_written_loop(toy, optimizer):
    problem = erm.Problem(toy.X, toy.c, LOGISTIC, erm.penalties.ElasticNet(0.5))
    fit = erm.solve(problem, 0.01, solver=Optax(optimizer, epochs=6))

    def objective(params):
        w = params["coef"]
        z = toy.X @ w + params["intercept"]
        loss = (jnp.logaddexp(0, z) - toy.c * z).mean()
        return loss + 0.01 * (0.5 * w @ jnp.sign(w) + 0.25 * w @ w)

    @jax.jit
    def update(params, state):
        value, grad = jax.value_and_grad(objective)(params)
        extras = {"value": value, "grad": grad, "value_fn": objective}
        updates, state = optimizer.update(grad, state, params, **extras)
        return optax.apply_updates(params, updates), state, value

    with jax.enable_x64(True):
        params = {"coef": np.zeros(3), "intercept": np.zeros(())}
        state = jax.tree.map(np.asarray, jax.jit(optimizer.init)(params))
        for _ in range(6):
            params, state, _ = update(params, state)
        assert_allclose(fit.objective, update(params, state)[2], rtol=1e-10)
    assert (fit.status, fit.steps) == (Status.FINISHED, 6)
    assert_allclose(fit.coef, params["coef"], atol=1e-10)


def test_minibatches_use_every_row_once_an_epoch_in_a_fresh_order():
    # With X = I, an update moves exactly the coefficients of its own rows.
    problem = erm.Problem(np.eye(10), np.ones(10), SQUARED, intercept=False)
    solver = Optax(optax.sgd, learning_rate=0.5, batch_size=4, epochs=2)
    path = erm.trajectory(problem, solver=solver, steps=9, seed=3)
    visited = (np.diff(path.coef, axis=0) != 0).reshape(3, 3, 10)
    assert (visited.sum(1) == 1).all()
    assert (visited[0] != visited[1]).any()
    assert_allclose(path.passes[:5], [0, 0.4, 0.8, 1, 1.4])
    w = np.zeros(10)
    for rows in visited.reshape(9, 10):
        w = w - 0.5 * rows * (w - 1) / rows.sum()
    assert_allclose(path.coef[-1], w)

    fit = erm.solve(problem, solver=solver, seed=3)
    assert (fit.status, fit.steps) == (Status.FINISHED, 6)
    assert_allclose(fit.coef, path.coef[6])
    assert (erm.solve(problem, solver=solver, seed=4).coef != fit.coef).any()
    with pytest.warns(erm.ConvergenceWarning, match="before its last epoch"):
        assert_allclose(erm.solve(problem, solver=solver, seed=3, max_steps=4).coef, path.coef[4])


def test_hyperparameters_change_without_recompiling(toy, compilations):
    def fit(rate, epochs=5):
        solver = Optax(
            optax.sgd, learning_rate=rate, momentum=0.5, nesterov=True, batch_size=64, epochs=epochs
        )
        return erm.solve(erm.Problem(toy.X, toy.y, SQUARED), solver=solver)

    slow = fit(0.01)
    compilations.clear()
    with pytest.warns(erm.ConvergenceWarning, match="DIVERGED.*learning rate"):
        assert np.isnan(fit(10.0, epochs=3).coef).all()
    assert not compilations
    mapped = jax.vmap(fit)(jnp.array([0.01, 10]))
    assert mapped.status.tolist() == [Status.FINISHED, Status.DIVERGED]
    assert_allclose(mapped.coef[0], slow.coef, rtol=1e-4)


def test_trajectory_under_transformations_keeps_only_what_is_recorded(toy):
    X, Y = np.random.default_rng(0).normal(size=(20, 300)), toy.X[:20, :2]

    def follow(size, lam):
        return erm.trajectory(
            erm.Problem(X, Y, SQUARED, intercept=False),
            lam,
            solver=GradientDescent(size),
            steps=2000,
            record=lambda params: {"first": params["coef"][0]},
        )

    settings = jnp.array([0.01, 0.01]), jnp.array([0.0, -1])
    program = jax.jit(jax.vmap(follow)).lower(*settings).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2000 * 300
    paths = program(*settings)
    assert_allclose(paths.coef["first"][0, 1], 0.01 * X[:, 0] @ Y / 20, rtol=1e-4)
    assert_allclose(paths.coef["first"][0, -1], (np.linalg.pinv(X) @ Y)[0], atol=1e-5)
    assert np.isnan(paths.objective[1]).all()


@pytree
class Relay(NamedSolver):
    def stages(self, batch):
        return choose.lbfgs(batch, max_steps=2), choose.newton(batch)


def test_trajectory_follows_tuned_stages_and_repeats_the_last_iterate(toy):
    path = erm.trajectory(erm.Problem(toy.X + 5, toy.c, LOGISTIC), 0.01, solver=Relay(), steps=20)
    assert_array_equal(path.passes[:5], range(5))
    assert (np.diff(path.objective[:3]) < 0).all()
    assert path.passes[-1] == path.passes[-5] < 15
    assert_array_equal(path.coef[-1], path.coef[-5])
    A = with_ones(toy.X + 5)
    gradients = (expit(stacked(path) @ A.T) - toy.c) @ A / 200 + 0.01 * stacked(path) * [1, 1, 1, 0]
    assert_allclose(path.gradient_norm, np.linalg.norm(gradients, axis=1), atol=1e-12)
    assert path.gradient_norm[-1] < 1e-10


def test_mistakes_are_refused_with_a_remedy(toy):
    problem = erm.Problem(toy.X, toy.c, erm.losses.hinge)

    def solve(solver):
        return erm.solve(problem, solver=solver)

    def mapped(make):
        return jax.vmap(lambda rate: solve(make(rate)))(np.ones(2))

    for message, mistake in {
        "accelerated=False": lambda: solve(GradientDescent(accelerated=True)),
        "positive number": lambda: solve(GradientDescent(0)),
        "jax.vmap": lambda: solve(GradientDescent([0.1, 0.2])),
        "'objective'": lambda: GradientDescent(stop="loss"),
        "Partial": lambda: mapped(lambda rate: GradientDescent(optax.constant_schedule(rate))),
        "beside": lambda: mapped(lambda rate: Optax(optax.adam(rate))),
        "already built": lambda: Optax(optax.adam(0.1), b1=0.5),
        "optax optimiser": lambda: Optax("adam"),
        "batch_size": lambda: Optax(optax.adam(0.1), batch_size=0),
        "epochs": lambda: solve(Optax(optax.adam(0.1), epochs=1.5)),
        "every": lambda: erm.trajectory(problem, solver=GradientDescent(), steps=5, every=0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_the_theorys_iterates_are_the_solvers(toy):
    theory = erm.theory.LeastSquaresDescent(toy.X, toy.y, intercept=True)
    problem = erm.Problem(toy.X, toy.y, erm.losses.squared)
    path = erm.trajectory(problem, solver=erm.solvers.GradientDescent(theory.best_step), steps=10)
    expected = theory.iterates(theory.best_step, np.arange(11))
    np.testing.assert_allclose(np.c_[path.coef, path.intercept], expected, atol=1e-12)


def test_a_trajectory_is_in_the_units_of_shifted_data(toy):
    problem = erm.Problem(toy.X + 10, toy.y + 100, erm.losses.squared)
    path = jax.jit(lambda: erm.trajectory(problem, solver=erm.solvers.Newton(), steps=3))()
    np.testing.assert_allclose(path.intercept[-1], erm.solve(problem).intercept, rtol=1e-5)
