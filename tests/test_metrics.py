import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn import metrics as peer

import jaxerm as erm
from jaxerm import metrics

PEERS = [
    (metrics.auc, peer.roc_auc_score),
    (metrics.average_precision, peer.average_precision_score),
    (metrics.r2, peer.r2_score),
    (metrics.accuracy, lambda y, z, **weights: peer.accuracy_score(y, z >= 0, **weights)),
]


@pytest.mark.parametrize(("metric", "expected"), PEERS)
@given(seed=st.integers(0, 1000), weighted=st.booleans())
def test_matches_scikit_learn_with_ties_and_weights(toy, metric, expected, seed, weighted):
    scores = np.round(toy.c + np.random.default_rng(seed).normal(size=200), 1)
    weights = toy.s if weighted else None
    assert_allclose(metric(scores, toy.c, weights), expected(toy.c, scores, sample_weight=weights))


@pytest.mark.parametrize("metric", [metric for metric, _ in PEERS])
def test_works_under_jit(toy, metric):
    assert_allclose(jax.jit(metric)(toy.y, toy.c, toy.s), metric(toy.y, toy.c, toy.s), rtol=1e-5)


def test_auc_of_several_classes(toy):
    assert_allclose(
        metrics.auc(toy.X, toy.k), peer.roc_auc_score(toy.k, softmax(toy.X, 1), multi_class="ovr")
    )


def test_undefined_scores_are_nan(toy):
    assert np.isnan(metrics.auc(toy.y, np.ones(200)))
    assert np.isnan(metrics.accuracy(np.full(200, np.nan), toy.c))


def test_weights_are_never_dropped_in_silence(toy):
    with pytest.raises(ValueError, match="cannot take them"):
        metrics.Metric(lambda z, y: (z * y).mean(), True)(toy.y, toy.c, toy.s)


def test_risk_is_the_weighted_mean_without_the_penalty(toy):
    problem = erm.Problem(toy.X, toy.y, erm.losses.squared, weights=toy.s)
    path = erm.sweep(problem)
    errors = path.predict(toy.X) - toy.y
    assert_allclose(erm.risk(problem, path), 0.5 * np.average(errors**2, 1, toy.s))
    assert_allclose(
        erm.risk(problem, path[7], lambda z, y: abs(z - y)), np.average(abs(errors[7]), 0, toy.s)
    )
    expected = [peer.r2_score(toy.y, z, sample_weight=toy.s) for z in path.predict(toy.X)]
    assert_allclose(erm.risk(problem, path, metrics.r2), expected)
