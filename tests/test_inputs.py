"""Data as users hold it gives the same fit; bad data gets an error that locates it."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxerm as erm
from jaxerm import Problem, cross_validate, solve, sweep
from jaxerm.losses import logistic, softmax, squared
from jaxerm.penalties import L1, L2, ElasticNet

NAMES = ["age", "dose", "<b>"]
FORMS = {
    "list": np.ndarray.tolist,
    "column-major": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, 1)[:, ::2],
    "big-endian": lambda X: X.astype(">f8"),
    "long double": lambda X: X.astype(np.longdouble),
    "objects": lambda X: X.astype(object),
    "uint8": lambda X: X.astype("u1"),
    "int64": lambda X: X.astype(int),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "mixed pandas": lambda X: pd.DataFrame(X, columns=NAMES).astype({"age": "Int64", "dose": "f4"}),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES).cast({"age": pl.UInt8}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_x_does_not_matter(toy, form):
    X = np.round(128 + 30 * toy.X)
    fit = solve(Problem(FORMS[form](X), toy.y, squared))
    assert type(fit.coef) is np.ndarray
    assert fit.coef.dtype == np.float64
    assert_allclose(fit.coef, np.linalg.lstsq(np.c_[X, np.ones(200)], toy.y)[0][:3], rtol=1e-10)
    assert not jax.enable_x64.value


def test_boolean_columns(toy):
    fits = [solve(Problem(X, toy.y, squared)) for X in (toy.X > 0, 1.0 * (toy.X > 0))]
    assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-12)


def test_float32_far_from_zero_stays_float32_and_right(toy):
    fit = solve(Problem((toy.X + 1e4).astype("f4"), toy.y, squared))
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.coef, [0.9910, -2.0096, 0.5053], atol=1e-3)


def test_large_float32_falls_back_to_float64_when_it_must():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 700_000))
    y = b + random.logistic(size=len(b)) > 0
    X = np.c_[a, a + 1e-4 * b].astype("f4")
    fit = solve(Problem(X, y, logistic))
    assert (fit.converged, fit.coef.dtype) == (True, np.float32)
    assert_allclose(fit.coef, [-1e4, 1e4], rtol=0.03)


def test_a_large_array_is_read_in_place_at_any_address(compilations):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(140_000, 9)), random.normal(size=140_000)
    X[[0, -1]] *= 300
    expected = np.linalg.lstsq(np.c_[X, np.ones(len(X))], y)[0][:9]
    memory = np.empty(X.size + 8)
    for skipped in range(8):
        view = memory[skipped:][: X.size].reshape(X.shape)
        view[...] = X + (skipped % 2) * np.eye(9)[3] * 1e8
        compilations.clear()
        fit = solve(Problem(view, y, lambda z, y: (z - y) ** 2), tol=1e-12)
        assert_allclose(fit.coef, expected, atol=1e-9)
    assert compilations == []


def test_jax_arrays_come_back_as_jax_arrays_and_survive(toy):
    X = jnp.asarray(toy.X)
    fit = solve(Problem(X, toy.y, squared))
    assert isinstance(fit.coef, jax.Array)
    assert_array_equal(X, toy.X.astype("f4"))
    assert type(fit.predict(toy.X)) is np.ndarray


@pytest.mark.parametrize(
    "encode", [lambda c: 2 * c - 1, lambda c: c > 0, lambda c: c.astype("u1"), pd.Series]
)
def test_label_conventions_give_one_fit_and_come_back_unchanged(toy, encode):
    fit, plain = (solve(Problem(toy.X, y, logistic)) for y in (encode(toy.c), toy.c))
    positive = plain.predict(toy.X) >= 0
    assert_allclose(fit.coef, plain.coef, rtol=1e-12)
    assert_array_equal(fit.predict_labels(toy.X), encode(positive.astype(int)))
    assert_allclose(fit.predict_proba(toy.X)[:, 1], 1 / (1 + np.exp(-plain.predict(toy.X))))


def test_columns_are_matched_by_name(toy):
    frame = pd.DataFrame(toy.X, columns=NAMES)
    problem = Problem(frame, toy.y, squared)
    fit = pickle.loads(pickle.dumps(solve(problem)))
    assert_array_equal(fit.predict(frame[NAMES[::-1]]), fit.predict(frame))
    assert_allclose(erm.risk(problem.replace(X=frame[NAMES[::-1]]), fit), fit.objective)
    with pytest.raises(ValueError, match=r"missing \['dose'\], unexpected \['size'\]"):
        fit.predict(frame.rename(columns={"dose": "size"}))
    with pytest.raises(ValueError, match="3 columns"):
        fit.predict(toy.X[:, :2])
    with pytest.raises(ValueError, match=r"NaN.*row 4"):
        fit.predict(spoiled(toy.X, (4, 1), np.nan))


def test_default_column_labels_and_single_rows_are_matched_too(toy):
    frame = pd.DataFrame(toy.X)
    fit = solve(Problem(frame, toy.y, squared))
    assert_allclose(fit.predict(frame[[2, 1, 0]]), fit.predict(toy.X))
    assert_allclose(fit.predict(frame.iloc[7][::-1]), fit.predict(toy.X)[7])
    assert_allclose(fit.predict(toy.X, offset=toy.s[:, None]), fit.predict(toy.X) + toy.s)


def test_a_column_of_labels_scores_like_a_vector(toy):
    vector, column = (Problem(toy.X, y, logistic) for y in (toy.c, toy.c[:, None]))
    expected = np.mean(solve(vector).predict_labels(toy.X) == toy.c)
    for fitted, scored in itertools.product((vector, column), repeat=2):
        assert_allclose(erm.risk(scored, solve(fitted), erm.metrics.accuracy), expected)
        assert_allclose(erm.risk(scored, solve(fitted), erm.losses.zero_one), 1 - expected)


def test_risk_refuses_data_that_does_not_suit_the_solution(toy):
    problem = Problem(toy.X, toy.c, logistic)
    with pytest.raises(ValueError, match="score of shape"):
        erm.risk(problem.replace(y=toy.X > 0), solve(problem))
    with pytest.raises(ValueError, match="infinity at row 1"):
        erm.risk(
            problem.replace(X=spoiled(toy.X, (1, 1), np.inf)), solve(problem), erm.losses.zero_one
        )


def spoiled(array, place, value):
    array = array.astype(float)
    array[place] = value
    return array


BAD_PROBLEMS = {
    "NaN.*row 7, column 1 .'dose'": lambda t: {
        "X": pd.DataFrame(spoiled(t.X, (7, 1), np.nan), columns=NAMES)
    },
    "infinity at row 3, column 2": lambda t: {
        "X": spoiled(t.X, (3, 2), np.inf),
        "weights": np.arange(200) != 3,
    },
    "NaN.*row 0, column 0": lambda t: {"X": np.ma.masked_equal(t.X, t.X[0, 0])},
    "column 0, spans.*Rescale": lambda t: {"X": t.X * [1e200, 1, 1]},
    "column 1, spans.*Rescale": lambda t: {"X": t.X * [1, 1e-200, 1]},
    "y has NaN.*row 9": lambda t: {"y": spoiled(t.c, 9, np.nan)},
    "'dose'.*text.*get_dummies": lambda t: {"X": pd.DataFrame({"age": t.y, "dose": "high"})},
    "dates": lambda t: {"X": pd.DataFrame({"age": t.y, "day": pd.Timestamp(0)})},
    "y holds text.*unique": lambda t: {"y": np.where(t.c, "yes", "no")},
    "y has shape .199,., but X has 200": lambda t: {"y": t.c[1:]},
    "reshape": lambda t: {"X": t.y},
    "no rows": lambda t: {"X": t.X[:0], "y": t.c[:0]},
    "only one class": lambda t: {"y": np.ones(200)},
    "one class among the rows with positive weight": lambda t: {"weights": t.c},
    r"labels \[3, 7\]": lambda t: {"y": 3 + 4 * t.c},
    r"labels \[-1, 0, 1\]": lambda t: {"y": t.k - 1},
    "no row of class 0": lambda t: {"y": t.k + 1, "loss": softmax},
    "label 0.5": lambda t: {"y": t.k / 2, "loss": softmax},
    "label 1000000000000": lambda t: {"y": t.c * 10**12, "loss": softmax},
    "not one-hot": lambda t: {"y": t.X, "loss": softmax},
    "weights must not be negative.*row 2": lambda t: {"weights": spoiled(t.s, 2, -1)},
    "All weights are zero": lambda t: {"weights": 0 * t.s},
    "one weight for each row": lambda t: {"weights": t.s[1:]},
    "offset has shape": lambda t: {"offset": t.X},
    "offset has infinity": lambda t: {"offset": spoiled(t.y, 0, np.inf)},
    "one factor for each column": lambda t: {"penalty": L1([1, 2])},
    "factors must not be negative.*column 1": lambda t: {"penalty": L2([1, -2, 1])},
    "from 0 to 1": lambda t: {"penalty": ElasticNet(1.5)},
    "no slope": lambda t: {"loss": erm.losses.zero_one},
}


@pytest.mark.parametrize("message", BAD_PROBLEMS)
def test_bad_problems_are_explained(toy, message):
    with pytest.raises(ValueError, match=message):
        solve(Problem(toy.X, toy.c, logistic).replace(**BAD_PROBLEMS[message](toy)))


@pytest.mark.parametrize("call", [sweep, cross_validate])
@pytest.mark.parametrize("loss", [squared, logistic])
def test_every_entry_point_finds_a_nan(toy, call, loss):
    with pytest.raises(ValueError, match="row 199, column 2"):
        call(Problem(spoiled(toy.X, (199, 2), np.nan), toy.c, loss, L1()))


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (solve, {"lam": -1}, "must not be negative"),
        (solve, {"lam": [1, 2]}, "Use sweep"),
        (solve, {"tol": -1}, "tol"),
        (solve, {"init": [1, 2]}, "init has coefficients of shape"),
        (sweep, {"lams": [1, np.nan]}, "position 1"),
        (sweep, {"lams": 0.1}, "use solve"),
        (sweep, {"lams": 10**9}, "count from 1"),
        (cross_validate, {"folds": 201}, "200 rows"),
        (cross_validate, {"folds": [([0], [200])]}, "not positions"),
        (cross_validate, {"groups": [0, 1] * 100}, "2 groups"),
        (cross_validate, {"over": {"l1_ratio": [0.5]}}, "ElasticNet"),
    ],
)
def test_bad_arguments_are_explained(toy, call, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(Problem(toy.X, toy.c, logistic), **arguments)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss": "logistic"}, "must be a function"),
        ({"loss": lambda z, y: np.exp(z)}, "jax.numpy"),
        ({"penalty": L1}, "Pass an instance"),
        ({"X": pl.LazyFrame({"age": [1]})}, "collect"),
    ],
)
def test_wrong_kinds_of_thing_are_explained(toy, fields, message):
    with pytest.raises(TypeError, match=message):
        solve(Problem(toy.X, toy.c, logistic).replace(**fields))
