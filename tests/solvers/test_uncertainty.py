"""Standard errors, against statsmodels, iminuit and NIST."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from benchmarks.problems import nist

slow = pytest.mark.slow


def compute_sse(params, matrix, targets):
    return jnp.sum((matrix @ params - targets) ** 2)


def estimate_regression(params, matrix, targets, **options):
    return oa.estimate_uncertainty(
        compute_sse,
        params,
        loss_type="sum_of_squares",
        observation_count=len(targets),
        args=(matrix, targets),
        **options,
    )


def test_longley_matches_statsmodels(enable_x64):
    data = sm.datasets.longley.load_pandas()
    matrix = sm.add_constant(data.exog).to_numpy()
    expected = sm.OLS(data.endog, matrix).fit()
    result = estimate_regression(expected.params, matrix, data.endog)
    assert result.is_valid
    assert_allclose(result.standard_errors, expected.bse, rtol=1e-6)
    assert_allclose(result.covariance, expected.cov_params(), rtol=1e-5)
    correlation = expected.cov_params() / np.outer(expected.bse, expected.bse)
    assert_allclose(result.correlation, correlation, atol=1e-6)


@slow
def test_float32_likelihood_matches_statsmodels():
    data = sm.datasets.spector.load_pandas()
    matrix, labels = sm.add_constant(data.exog), data.endog

    def compute_loss(params, matrix, labels):
        return jnp.sum(jax.nn.softplus((1 - 2 * labels) * (matrix @ params)))

    fit = oa.minimize(compute_loss, np.zeros(4), args=(matrix, labels))
    result = oa.estimate_uncertainty(
        compute_loss,
        fit.params,
        loss_type="negative_log_likelihood",
        args=(matrix, labels),
    )
    assert_allclose(
        result.standard_errors, sm.Logit(labels, matrix).fit(disp=0).bse, 1e-3
    )


@slow
@pytest.mark.parametrize("has_second_derivative", [True, False])
def test_chi_square_matches_hesse(has_second_derivative, enable_x64):
    iminuit = pytest.importorskip("iminuit")
    times = np.linspace(0, 2e4, 30)
    counts = 500 * np.exp(-3e-4 * times) + np.random.default_rng(0).normal(0, 5, 30)

    @jax.custom_vjp
    def exp(x):
        return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims")

    exp.defvjp(lambda x: (exp(x),) * 2, lambda y, cotangent: (y * cotangent,))

    def compute_loss(p, exp=jnp.exp if has_second_derivative else exp):
        return jnp.sum(((p[0] * exp(-p[1] * times) - counts) / 5) ** 2)

    minuit = iminuit.Minuit(lambda p: compute_loss(p, np.exp), [500, 3e-4])
    minuit.strategy, minuit.tol = 2, 1e-6
    minuit.migrad().hesse()
    fit = oa.minimize(compute_loss, [100, 1e-3])
    result = oa.estimate_uncertainty(compute_loss, fit.params, loss_type="chi_square")
    assert_allclose(fit.params, minuit.values, rtol=1e-5)
    assert_allclose(result.covariance, minuit.covariance, rtol=1e-3)


# NIST's certified standard deviations, and how far the full Hessian's differ from them.
@slow
@pytest.mark.parametrize(
    ("name", "certified", "rtol"),
    [
        ("Misra1a", [2.7070075241, 7.2668688436e-6], 0.01),
        (
            "Roszman1",
            [1.9172666023e-2, 3.2058931691e-6, 74.050983057, 49.573513849],
            0.02,
        ),
        (
            "Thurber",
            [
                *(4.6647963344, 39.571156086, 28.698696102, 5.5675370270),
                *(3.1333340687e-2, 1.4984928198e-2, 6.5842344623e-3),
            ],
            0.5,
        ),
    ],
)
def test_nist_standard_deviations(name, certified, rtol, enable_x64):
    params, count = np.array(nist.DATA[name]["certified"]), len(nist.DATA[name]["y"])
    residuals = nist.build_residuals(name)
    result = oa.estimate_uncertainty(
        nist.build_loss(name),
        params,
        loss_type="sum_of_squares",
        observation_count=count,
    )
    assert_allclose(result.standard_errors, certified, rtol=rtol)
    # NIST's Gauss-Newton form is the full Hessian of the linearized model.
    jacobian = jax.jacfwd(residuals)(params)
    linearized = estimate_regression(0 * params, jacobian, residuals(params))
    assert_allclose(linearized.standard_errors, certified, rtol=1e-6)


def test_fixed_parameters_and_active_bounds_are_left_out():
    rng = np.random.default_rng(0)
    matrix, targets = 1 + rng.normal(size=(30, 4)), rng.normal(size=30)
    expected = sm.OLS(targets - matrix[:, :2] @ [1, 2], matrix[:, 2:]).fit()
    result = estimate_regression(
        np.r_[1, 2, expected.params],
        matrix,
        targets,
        fixed=[True, False, False, False],
        lower=[None, 2, None, None],
    )
    assert_allclose(result.standard_errors, [0, 0, *expected.bse], rtol=1e-4)
    assert_array_equal(result.covariance[:2], 0)
    assert str(result).count("fixed or on bound") == 2


INVALID_LOSSES = [
    lambda p: (p["a"] + 1e3 * p["b"] - 1002) ** 2,
    lambda p: (p["a"] * p["b"] - 2.000001) ** 2,
    lambda p: (p["a"] * p["b"] - 1.999999) ** 2,
    lambda p: (p["a"] - 2) * (p["b"] - 1),
    lambda p: 0.0 * p["a"],
]


@pytest.mark.parametrize("use_x64", [False, pytest.param(True, marks=slow)])
def test_invalid_hessian_names_its_parameters_under_vmap(use_x64):
    def estimate(index):
        losses = [*INVALID_LOSSES, lambda p: (p["a"] - 2) ** 2 + (p["b"] - 1) ** 2]
        return oa.estimate_uncertainty(
            lambda p: jax.lax.switch(index, losses, p) + 4 * p["c"] ** 2,
            {"a": 2, "b": 1, "c": 0},
            loss_type="chi_square",
        )

    with jax.enable_x64(use_x64):
        results = jax.device_get(jax.vmap(estimate)(jnp.arange(6)))
    assert_array_equal(results.is_valid, [False] * 5 + [True])
    assert_array_equal(results.is_singular[:5], [[True, True, False]] * 5)
    assert np.isnan(results.standard_errors["a"][:5]).all()
    assert_allclose(results.standard_errors["c"][5], 0.5, rtol=1e-5)
    assert "1 of 6 fits are valid" in str(results)
    assert " in a, b." in str(jax.tree.map(lambda x: x[0], results))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_type": "mse"}, "loss_type must be one of"),
        ({"loss_type": "sum_of_squares"}, "observation_count must be given"),
        ({"observation_count": 5}, "observation_count must be given"),
        ({"loss_type": "sum_of_squares", "observation_count": 2}, "above the 2 free"),
        ({"params": np.zeros(3000)}, "at most 2048"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"params": np.zeros(2), "loss_type": "chi_square"} | changes
    with pytest.raises(ValueError, match=message):
        oa.estimate_uncertainty(lambda x: jnp.sum(x**2), **arguments)
