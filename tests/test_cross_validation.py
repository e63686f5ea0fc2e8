import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import row_losses
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, TimeSeriesSplit

import jaxerm as erm
from jaxerm import CrossValidationWarning, Problem, cross_validate, solve
from jaxerm.losses import logistic, softmax, squared
from jaxerm.metrics import Metric
from jaxerm.penalties import L1, ElasticNet

GRID = np.geomspace(1, 1e-6, 100)


@pytest.mark.parametrize(("loss", "target"), [(squared, "y"), (logistic, "c")])
@pytest.mark.parametrize("folds", [5, TimeSeriesSplit(3)])
def test_scores_equal_a_loop_of_single_fits(toy, loss, target, folds):
    X, y = toy.X * [1, 5, 0.2] + np.arange(200)[:, None] / 50, getattr(toy, target)
    problem = Problem(X, y, loss, L1(), weights=toy.s, standardize=True)
    cv = cross_validate(problem, GRID, folds=folds, predictions=True)
    for scores, (train, test) in zip(cv.scores, cv.folds, strict=True):
        fold = problem.replace(weights=toy.s * np.isin(np.arange(200), train))
        for index in (10, 40, cv.index_best):
            z = solve(fold, GRID[index]).predict(X[test])
            assert_allclose(
                scores[index], np.average(row_losses(loss.name, z, y[test]), weights=toy.s[test])
            )
        assert_allclose(cv.predictions[test], z, atol=1e-8)
    mean, error = cv.scores.mean(0), cv.scores.std(0, ddof=1) / np.sqrt(len(cv.scores))
    assert cv.lam_best == GRID[mean.argmin()]
    assert cv.lam_1se == GRID[mean <= mean.min() + error[mean.argmin()]].max()
    assert_allclose(cv.best.coef, solve(problem, cv.lam_best).coef, atol=1e-9)
    assert not cv.status.any()


def test_weights_equal_repeated_rows(toy):
    counts, fold_of = np.where(toy.X[:, 1] > 1, 20, 1), np.arange(200) % 4
    rows = np.repeat(np.arange(200), counts)

    def folds(labels):
        return [(labels != fold, labels == fold) for fold in range(4)]

    weighted = cross_validate(
        Problem(toy.X, toy.y, squared, L1(), weights=counts), folds=folds(fold_of)
    )
    repeated = cross_validate(
        Problem(toy.X[rows], toy.y[rows], squared, L1()), folds=folds(fold_of[rows])
    )
    assert_allclose(weighted.lams[0], 1.6168, atol=1e-4)
    assert_allclose(weighted.lams, repeated.lams)
    assert_allclose(weighted.scores, repeated.scores)
    assert_allclose(weighted.path.coef, repeated.path.coef, atol=1e-9)


def test_default_folds_are_shuffled_stratified_and_seeded(toy):
    y = np.arange(200) < 15
    problem = Problem(toy.X + y[:, None], y, logistic, L1())
    first, again, other = (cross_validate(problem, seed=seed).folds for seed in (0, 0, 1))
    assert [(y[test].sum(), len(test)) for _, test in first] == [(3, 40)] * 5
    assert_array_equal(first[0][1], again[0][1])
    assert not np.array_equal(first[0][1], other[0][1])


def test_groups_stay_together(toy):
    groups = np.array([f"patient {row % 23}" for row in range(200)], object)
    problem = Problem(toy.X, toy.c, logistic, L1())
    folds = cross_validate(problem, groups=groups).folds
    assert all(set(groups[train]).isdisjoint(groups[test]) for train, test in folds)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(200))
    with pytest.raises(ValueError, match="both its train and test"):
        cross_validate(problem, groups=groups, folds=list(KFold(5).split(toy.X)))


def test_a_class_missing_from_a_fold(toy):
    y = np.where(np.arange(200) < 2, 2, toy.c)
    problem = Problem(toy.X, y, softmax, ElasticNet(0.0))
    with pytest.warns(CrossValidationWarning, match="Fold 0 has no training rows of class 2"):
        cv = cross_validate(problem, [10, 0.01, 1e-4], folds=KFold(5))
    # With two classes, softmax is logistic regression under half the ridge.
    two = solve(Problem(toy.X, toy.c, logistic, weights=np.arange(200) >= 40), 0.005)
    assert cv.path.coef.shape == (3, 3, 3)
    assert_allclose(
        cv.scores[0, 1], row_losses("logistic", two.predict(toy.X[2:40]), y[2:40]).mean()
    )
    assert not cv.fold_paths[0].predict_proba(toy.X)[..., 2].any()


def test_a_fold_that_cannot_be_fitted_is_left_out(toy):
    y = np.arange(200) < 20
    with pytest.warns(CrossValidationWarning, match=r"Folds \[0\] have no score"):
        cv = cross_validate(Problem(toy.X, y, logistic, L1()), folds=KFold(5))
    assert (cv.status[0] == erm.Status.INVALID_INPUT).all()
    assert_allclose(cv.mean, cv.scores[1:].mean(0))


def test_metrics_are_maximised_or_minimised_as_they_say(toy):
    problem = Problem(toy.X, toy.c, logistic, L1())
    by_auc = cross_validate(problem, GRID, metric=erm.metrics.auc)
    test = by_auc.folds[0][1]
    assert_allclose(
        by_auc.scores[0, 50],
        roc_auc_score(toy.c[test], by_auc.fold_paths[0][50].predict(toy.X[test])),
    )
    assert by_auc.mean[by_auc.index_best] == by_auc.mean.max()
    by_errors = cross_validate(problem, GRID, metric=erm.losses.zero_one)
    by_accuracy = cross_validate(problem, GRID, metric=erm.metrics.accuracy)
    assert_allclose(by_errors.scores, 1 - by_accuracy.scores, atol=1e-12)
    assert by_errors.lam_best == by_accuracy.lam_best


def test_nan_never_wins(toy):
    correlation = Metric(
        lambda scores, y: np.corrcoef(scores - scores[0], y)[0, 1], greater_is_better=True
    )
    cv = cross_validate(Problem(toy.X, toy.y, squared, L1()), 10 * GRID, metric=correlation)
    assert np.isnan(cv.mean[0])
    assert cv.mean[cv.index_best] == np.nanmax(cv.mean)


def test_a_grid_that_cuts_the_optimum_off_warns(toy):
    with pytest.warns(CrossValidationWarning, match="smallest in the grid"):
        cross_validate(Problem(toy.X, toy.y, squared), np.geomspace(100, 1, 100))
    noise = np.random.default_rng(3).normal(size=200)
    with pytest.warns(CrossValidationWarning, match="largest in the grid"):
        cross_validate(Problem(toy.X, noise, squared), np.geomspace(0.3, 1e-3, 100))


@pytest.mark.parametrize("penalty", [L1(), erm.penalties.L2()])
def test_the_default_grid_reaches_far_enough_on_raw_data(toy, penalty):
    cv = cross_validate(Problem(toy.X * [1e5, 1e-3, 1], toy.y, squared, penalty))
    assert len(cv.lams) == 100
    assert cv.mean[cv.index_best] < 0.0054


def test_a_second_hyperparameter_shares_the_folds(toy):
    problem = Problem(toy.X, toy.c, logistic, ElasticNet(0.5))
    joint = cross_validate(problem, over={"l1_ratio": [0.2, 1.0]})
    apart = {
        ratio: cross_validate(problem.replace(penalty=ElasticNet(ratio))) for ratio in (0.2, 1.0)
    }
    best = min(apart, key=lambda ratio: apart[ratio].mean.min())
    assert joint.hyperparameters == {"l1_ratio": best}
    assert_allclose(joint.best.coef, apart[best].best.coef)
    for values, curve in joint.candidates:
        assert_allclose(curve.scores, apart[values["l1_ratio"]].scores)
    assert "l1_ratio" in repr(joint)


def test_a_losss_own_parameter_can_be_searched(toy):
    loss = jax.tree_util.Partial(lambda z, y, shift: (z - y - shift) ** 2, shift=1.0)
    problem = Problem(toy.X, toy.y, loss)
    cv = cross_validate(problem, [1e-5], over={"shift": [1.0, 0.0, -2.0]}, metric=erm.metrics.r2)
    assert cv.hyperparameters == {"shift": 0.0}


def test_dropping_the_path_changes_nothing_else(toy):
    problem = Problem(toy.X, toy.c, logistic, L1())
    kept, dropped = (
        cross_validate(problem, predictions=True, keep_path=keep) for keep in (True, False)
    )
    assert (dropped.path, dropped.fold_paths) == (None, None)
    assert_array_equal(dropped.best.coef, kept.best.coef)
    assert_allclose(dropped.predictions, kept.predictions, atol=1e-9)


def test_other_folds_and_values_do_not_recompile(toy, compilations):
    cross_validate(Problem(toy.X, toy.c, logistic, L1()))
    compilations.clear()
    cv = cross_validate(
        Problem(toy.X * 2, 1 - toy.c, logistic, L1(), weights=toy.s), folds=7, seed=3
    )
    for rows in range(1, 200):
        cv.best.predict_proba(toy.X[:rows])
    assert compilations == []
