import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxerm as erm
from jaxerm import Problem, Status, solve, sweep
from jaxerm.data import device
from jaxerm.losses import logistic, softmax, squared
from jaxerm.penalties import L1, ElasticNet

LAMS = np.random.default_rng(0).permutation(np.geomspace(1, 1e-5, 30))


def test_vmap_over_lam_in_float32_matches_single_fits_and_compiles_once(toy, compilations):
    problem = Problem(toy.X, toy.c, logistic, L1())
    fit_all = jax.jit(jax.vmap(chex.assert_max_traces(solve, n=1), (None, 0)))
    fits = fit_all(problem, LAMS)
    compilations.clear()
    fit_all(problem.replace(X=2 * toy.X, y=2 * toy.c - 1), 3 * LAMS)
    assert compilations == []
    assert isinstance(fits.coef, jax.Array)
    assert (fits.coef.dtype, fits.coef.shape) == (np.float32, (30, 3))
    singles = np.array([solve(problem, lam).coef for lam in LAMS])
    assert_allclose(fits.coef, singles, atol=2e-5)
    assert_array_equal(fits.coef == 0, singles == 0)
    assert_allclose(
        erm.risk(problem, fits)[3], erm.risk(problem, solve(problem, LAMS[3])), rtol=1e-5
    )


def test_closed_over_data_is_centred_before_it_is_rounded(toy):
    problem = Problem(toy.X + np.array([1.7e9, 0, 0]), toy.c, logistic)
    fits = jax.vmap(lambda lam: solve(problem, lam))(jnp.array([0, 0.1]))
    assert_allclose(fits.objective[0], 0.43197, atol=1e-5)
    assert_allclose(fits.coef[1], solve(problem, 0.1).coef, rtol=1e-4)


def test_a_closed_over_target_is_centred_too(toy):
    fit = jax.jit(lambda lam: solve(Problem(toy.X, toy.y + 1e8, squared), lam))(0.0)
    assert_allclose(fit.coef, [0.9910, -2.0096, 0.5053], atol=1e-4)
    assert_allclose(fit.intercept, 1e8)


@pytest.mark.parametrize(("loss", "target"), [(squared, "y"), (logistic, "c")])
def test_each_lane_has_its_own_status(toy, x64, loss, target):
    y, ones = 1.0 * getattr(toy, target), np.ones(200)
    lanes = [
        (0.01, toy.s, y),
        (100, ones, y),
        (0.01, 0 * ones, y),
        (np.nan, ones, y),
        (-1, ones, y),
        (0.01, toy.s - 1, y),
        (0.01, ones, np.where(np.arange(200) == 5, np.nan, y)),
        (0.02, ones, y[::-1]),
    ]

    def fit(lam, weights, y):
        return solve(Problem(toy.X, y, loss, L1(), weights=weights, standardize=True), lam)

    fits = jax.jit(jax.vmap(fit))(*(np.array(column, float) for column in zip(*lanes, strict=True)))
    assert_array_equal(fits.status[2:7], Status.INVALID_INPUT)
    assert np.isnan(fits.coef[2:7]).all()
    assert np.isnan(fits.objective[2:7]).all()
    for lane in (0, 1, 7):
        assert fits.converged[lane]
        assert_allclose(fits.coef[lane], fit(*lanes[lane]).coef, atol=1e-9)


def test_nested_maps_over_targets_and_lam(toy, x64):
    def fit(y, lam):
        return solve(Problem(toy.X, y, squared, L1()), lam).coef

    Y = np.stack([toy.y, toy.s])
    expected = np.array([[fit(y, lam) for lam in LAMS] for y in Y])
    assert_allclose(jax.vmap(jax.vmap(fit, (None, 0)), (0, None))(Y, LAMS), expected, atol=1e-9)
    assert_allclose(
        jax.vmap(jax.vmap(fit, (0, None)), (None, 0))(Y, LAMS), expected.swapaxes(0, 1), atol=1e-9
    )


def test_vmap_of_a_default_sweep_over_l1_ratio(toy, x64):
    def path(ratio):
        return sweep(Problem(toy.X, toy.c, logistic, ElasticNet(ratio)))

    paths = jax.vmap(path)(np.array([0.3, 1.0]))
    for mapped, ratio in zip(paths, (0.3, 1.0), strict=True):
        assert_allclose(mapped.lam, path(ratio).lam)
        assert_allclose(mapped.coef, path(ratio).coef, atol=1e-8)


def test_vmap_over_data_sets(toy, x64):
    def fit(X):
        return solve(Problem(X, toy.c, logistic), 0.01)

    fits = jax.vmap(fit)(np.stack([toy.X, toy.X**2, np.where(toy.X > 2, np.inf, toy.X)]))
    assert_allclose(fits.coef[:2], [fit(toy.X).coef, fit(toy.X**2).coef], atol=1e-9)
    assert fits.status[2] == Status.INVALID_INPUT


def test_vmap_over_a_value_in_a_losss_closure(toy, x64):
    def fit(shift):
        return solve(Problem(toy.X, toy.y, lambda z, y: (z - y - shift) ** 2))

    plain = solve(Problem(toy.X, toy.y, squared))
    assert_allclose(jax.vmap(fit)(np.array([0.0, 3])).intercept, plain.intercept + np.array([0, 3]))


def test_concrete_arguments_inside_jit_and_half_precision(toy):
    X = jnp.asarray(toy.X, jnp.bfloat16)
    problem = Problem(X, toy.c, logistic)
    fit = jax.jit(lambda: solve(problem, 0.01))()
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.coef, solve(problem.replace(X=np.asarray(X, float)), 0.01).coef, rtol=1e-4)


def test_a_mapped_fit_holds_one_copy_of_x():
    X, y = (
        jax.ShapeDtypeStruct((400_000, 100), np.float32),
        jax.ShapeDtypeStruct((400_000,), np.float32),
    )
    fit = jax.jit(jax.vmap(lambda X, y, lam: solve(Problem(X, y, logistic), lam), (None, None, 0)))
    memory = fit.lower(X, y, LAMS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.25 * X.size * 4


@pytest.mark.parametrize(("loss", "columns", "outputs"), [(squared, 150, None), (softmax, 150, 4)])
def test_every_product_asks_for_full_precision(loss, columns, outputs):
    def everything(X, y):
        problem = Problem(X, y, loss, outputs=outputs)
        path = sweep(problem, 20)
        return (
            path.predict(X),
            erm.risk(problem, path),
            erm.risk(problem, path, erm.metrics.accuracy),
        )

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((50_000, columns), (50_000,)))
    program = jax.export.export(jax.jit(everything), platforms=["cuda"])(*shapes).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert len(products) > 10
    assert all("HIGHEST, HIGHEST" in product for product in products)


def test_an_accelerators_sizes_give_the_same_answer(toy, monkeypatch):
    problem = Problem(toy.X[:150], toy.c[:150], logistic, L1())
    monkeypatch.setattr(device, "CPU", device.ACCELERATOR)
    path = sweep(problem, LAMS)
    monkeypatch.undo()
    padded = Problem(toy.X, toy.c, logistic, L1(), weights=np.arange(200) < 150)
    assert_allclose(path.coef, [solve(padded, lam).coef for lam in LAMS], atol=1e-9)


def test_unsupported_transformations_are_refused(toy):
    problem = Problem(toy.X, toy.y, squared)
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(lambda lam: solve(problem, lam).objective)(0.1)
    with pytest.raises(TypeError, match="Call it plainly"):
        jax.jit(erm.cross_validate)(problem)
