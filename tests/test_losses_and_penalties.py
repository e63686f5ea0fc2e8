import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax

from jaxerm import losses
from jaxerm.penalties import L1, L2, ElasticNet

pytestmark = pytest.mark.usefixtures("x64")
W = np.array([0.3, -1.2, 2.0])


def summed_gradient(loss, X, y):
    return jax.grad(lambda w: jax.vmap(loss)(X @ w, y).sum())(W)


def test_least_squares_gradient_is_the_closed_form(toy):
    assert_allclose(summed_gradient(losses.squared, toy.X, toy.y), toy.X.T @ (toy.X @ W - toy.y))


def test_logistic_gradient_is_the_closed_form_for_both_conventions(toy):
    z, signs = toy.X @ W, 2 * toy.c - 1
    decay = np.exp(-signs * z)
    assert_allclose(summed_gradient(losses.logistic, toy.X, toy.c), toy.X.T @ (expit(z) - toy.c))
    assert_allclose(
        summed_gradient(losses.logistic, toy.X, signs), -toy.X.T @ (signs * decay / (1 + decay))
    )


@pytest.mark.parametrize("score", [0.0, 100.0, -100.0, 1e4])
@pytest.mark.parametrize("label", [0, 1])
def test_logistic_derivatives_at_zero_and_far_out(score, label):
    slope = jax.grad(losses.logistic)
    assert_allclose(slope(score, label), -expit(-score) if label else expit(score))
    assert_allclose(jax.grad(slope)(score, label), expit(score) * expit(-score))


@pytest.mark.parametrize("scores", [[0.0, 0, 0], [1.0, 1, -2], [100.0, -100, 0]])
@pytest.mark.parametrize("target", [1, np.array([0.0, 1, 0])])
def test_softmax_and_its_derivatives(scores, target):
    scores, p = np.array(scores), softmax(scores)
    assert_allclose(losses.softmax(scores, target), -log_softmax(scores)[1])
    assert_allclose(jax.grad(losses.softmax)(scores, target), p - [0, 1, 0], atol=1e-15)
    assert_allclose(
        jax.hessian(losses.softmax)(scores, target), np.diag(p) - np.outer(p, p), atol=1e-15
    )


def test_softmax_keeps_tiny_losses():
    assert_allclose(losses.softmax(np.array([50.0, 0]), 0), np.exp(-50))


@pytest.mark.parametrize("w", [0.0, 100.0, -100.0])
@pytest.mark.parametrize("penalty", [L1(), L2(), ElasticNet(0.3)])
def test_penalty_derivatives(penalty, w):
    point, ratio = jnp.array([w]), penalty.l1_ratio
    assert_allclose(jax.grad(penalty.value)(point), ratio * np.sign(w) + (1 - ratio) * w)
    assert_allclose(jax.hessian(penalty.value)(point), 1 - ratio)


@given(st.floats(-5, 5), st.floats(0, 3), st.floats(0, 1), st.floats(0, 2))
def test_prox_is_the_minimiser(w, step, ratio, factor):
    def cost(v):
        return 0.5 * (v - w) ** 2 + step * factor * (ratio * abs(v) + 0.5 * (1 - ratio) * v * v)

    best = minimize_scalar(cost, bounds=(-6, 6), options={"xatol": 1e-9}).x
    assert_allclose(
        ElasticNet(ratio, np.array([factor])).prox(np.array([w]), step), best, atol=1e-6
    )


def test_an_infinite_factor_excludes_its_column():
    penalty = L2(np.array([np.inf, 2]))
    assert penalty.value(np.array([0.0, 3])) == 9
    assert penalty.value(np.array([1.0, 3])) == np.inf
    assert_allclose(penalty.prox(np.array([1.0, 3]), 1), [0, 1])
