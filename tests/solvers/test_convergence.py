"""`minimize` is right, or says that it is not, whatever the units and the start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from benchmarks.problems import nist
from benchmarks.problems.fit_instances import build_fit
from benchmarks.problems.fit_reference import solve_quantile_regression
from benchmarks.suites.reliability import score_solution, solve_with_minimize
from optax_adaptive import StopReason

slow = pytest.mark.slow
both_precisions = pytest.mark.parametrize(
    "use_x64", [False, pytest.param(True, marks=slow)]
)


def compute_sse(params, matrix, targets):
    return jnp.sum((matrix @ params - targets) ** 2)


def compute_least_sse(matrix, targets):
    scaled = matrix / np.linalg.norm(matrix, axis=0)
    return np.sum((scaled @ np.linalg.lstsq(scaled, targets)[0] - targets) ** 2)


def assert_solved(result, expected_loss, rtol=0.01):
    assert result.converged, result.stop_reason
    assert float(result.value) <= expected_loss * (1 + rtol)


@both_precisions
def test_regression_in_any_units_from_any_start(use_x64):
    rng = np.random.default_rng(0)
    with jax.enable_x64(use_x64):
        for _ in range(10):
            units = 10 ** rng.uniform(-6, 6, 3)
            matrix = np.c_[np.ones(50), rng.normal(size=(50, 2))] / units
            targets = matrix @ (units * [5, 2, -1]) + 0.1 * rng.normal(size=50)
            optimum = np.linalg.lstsq(matrix * units, targets)[0] * units
            at_mean = units * [targets.mean(), 0, 0]
            for start in (0 * units, at_mean, optimum, 1e-12 * units, 1e12 * units):
                result = oa.minimize(compute_sse, start, args=(matrix, targets))
                assert_solved(result, compute_least_sse(matrix, targets))


@slow
@pytest.mark.parametrize("size", [33, 600])
def test_start_far_from_the_answer(size):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(2 * size, size))
    targets = matrix @ rng.normal(size=size) + 0.01 * rng.normal(size=2 * size)
    for start in (1e-12, 1e12):
        result = oa.minimize(compute_sse, np.full(size, start), args=(matrix, targets))
        assert_solved(result, compute_least_sse(matrix, targets))


@slow
def test_answer_far_from_the_start():
    counts = 9e15 + 2e15 * np.random.default_rng(0).normal(size=40)
    result = oa.minimize(lambda level: jnp.sum(((counts - level) / 2e15) ** 2), 0.0)
    assert_allclose(result.params, counts.mean(), rtol=1e-3)


@slow
@pytest.mark.parametrize("use_x64", [False, True])
@pytest.mark.parametrize("curve_count", [129, 400])
def test_many_parameters_in_mixed_units(curve_count, use_x64):
    def compute_loss(params, times, curves):
        decays = jnp.exp(-params["rate"][:, None] * times[None])
        return jnp.sum((params["height"][:, None] * decays - curves) ** 2)

    rng, times = np.random.default_rng(0), np.linspace(0, 2e4, 50)
    heights = rng.uniform(300, 700, (curve_count, 1))
    rates = rng.uniform(2e-4, 4e-4, (curve_count, 1))
    noise = rng.normal(size=(curve_count, 50))
    start = {"height": np.full(curve_count, 100.0), "rate": np.full(curve_count, 1e-3)}
    with jax.enable_x64(use_x64):
        curves = heights * np.exp(-rates * times) + noise
        result = oa.minimize(compute_loss, start, args=(times, curves))
    assert_solved(result, np.sum(noise**2))


@slow
def test_peak_positions_far_from_the_origin(enable_x64):
    def predict(p, x):
        squares = ((x[:, None] - p["center"][None]) / p["width"][None]) ** 2
        return (0.3 / (1 + squares) + 0.7 * 0.5**squares) @ p["height"] + p["base"]

    def compute_loss(p, x, y):
        return jnp.sum((predict(p, x) - y) ** 2 / y)

    rng, x = np.random.default_rng(0), 1600 + np.linspace(-100, 100, 600)
    truth = {
        "center": np.array([1580.0, 1598, 1640]),
        "width": np.array([6.0, 8, 4]),
        "height": np.array([5000.0, 2200, 600]),
        "base": 300.0,
    }
    y, solved_count = rng.poisson(predict(truth, x)).astype(float), 0
    for _ in range(100):
        start = jax.tree.map(lambda v: v * rng.lognormal(0, 0.4, np.shape(v)), truth)
        start["center"] = truth["center"] + 4 * rng.normal(size=3)
        result = oa.minimize(compute_loss, start, args=(x, y))
        solved_count += result.value < compute_loss(truth, x, y)
    assert solved_count >= 97


def compute_network_loss(params, x, y):
    hidden = jnp.tanh(x @ params["w"] + params["b"][None])
    return jnp.mean((hidden @ params["v"] + params["c"] - y) ** 2)


@slow
@pytest.mark.parametrize("use_x64", [False, True])
def test_rounding_level_gradients_set_no_scale(use_x64):
    """On a symmetric grid, the first gradient of zero biases is rounding error."""
    x = np.linspace(-1, 1, 50)[:, None]
    with jax.enable_x64(use_x64):
        for seed in range(10):
            w, v = np.random.default_rng(seed).normal(size=(2, 8))
            start = {"w": w[None], "b": np.zeros(8), "v": v / 3, "c": 0.0}
            args = x, np.sin(3 * x[:, 0])
            result = oa.minimize(compute_network_loss, start, args=args, max_steps=1000)
            assert result.value < 1e-3
            assert abs(result.params["b"]).max() < 1e3


@slow
@pytest.mark.parametrize("width", [6, 100])
def test_leaves_the_saddle_of_a_zero_network(width):
    rng = np.random.default_rng(0)
    x, zeros = rng.normal(size=(100, 4)), np.zeros(width)
    start = {"w": np.zeros((4, width)), "b": zeros, "v": zeros, "c": 0.0}
    args = x, np.sin(x @ rng.normal(size=4))
    assert oa.minimize(compute_network_loss, start, args=args).value < 1e-3


@slow
@pytest.mark.parametrize("size", [2, 2000])
def test_leaves_a_saddle_with_one_negative_direction(size):
    def compute_loss(x):
        return jnp.sum(jnp.arange(1, size) * x[1:] ** 2) + 2 + jnp.cos(x[0])

    result = oa.minimize(compute_loss, np.r_[0, np.ones(size - 1)])
    assert result.converged
    assert_allclose(result.value, 1, atol=1e-4)


@slow
def test_parameters_that_normalization_cancels_do_not_stop_the_fit():
    """Only rounding responds to `bias`, and little more to the size of `weight`."""

    def compute_loss(params, x):
        hidden = x[:, None] * params["weight"] + params["bias"]
        hidden = jax.nn.standardize(hidden, axis=0) * params["scale"][None]
        outputs = jnp.tanh(hidden + params["shift"][None]) @ params["output"]
        return jnp.mean((outputs - jnp.sin(3 * x)) ** 2)

    losses, x = [], np.linspace(-1, 2, 50)
    for seed in range(9):
        weight, output = np.random.default_rng(seed).normal(size=(2, 4))
        start = {"weight": weight[None], "bias": np.zeros((1, 4)), "output": output / 2}
        start |= {"scale": np.ones(4), "shift": np.zeros(4)}
        losses.append(oa.minimize(compute_loss, start, args=(x,), max_steps=1000).value)
    assert np.median(losses) < 5e-4


def test_narrow_valleys_in_float32():
    years = np.arange(2000.0, 2025)
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=25)
        targets = 5 + 0.3 * (years - 2000) + 0.05 * (years - 2012) ** 2 + noise
        args = np.vander(years, 3), targets
        result = oa.minimize(compute_sse, np.zeros(3), args=args)
        assert_solved(result, compute_least_sse(*args), rtol=0.1)

    days = np.arange(5.0)
    matrix = np.c_[np.ones(5), 1e9 + 86400 * days]
    result = oa.minimize(compute_sse, np.ones(2), args=(matrix, days))
    assert result.converged
    assert_allclose(result.params[1], 1 / 86400, rtol=1e-2)


@slow
def test_valley_that_float32_cannot_resolve_names_float64():
    years = np.arange(2000.0, 2025)
    for seed in range(250):  # Rounding passes for curvature in a few percent of these.
        noise = np.random.default_rng(seed).normal(size=25)
        args = np.vander(years, 4), 0.01 * (years - 2012) ** 3 + noise
        result = oa.minimize(compute_sse, np.zeros(4), args=args)
        assert not result.converged
        assert "float64" in str(result.stop_reason)
    with jax.enable_x64():
        result = oa.minimize(compute_sse, np.zeros(4), args=args)
    assert_solved(result, compute_least_sse(*args))


# Each case is a loss of two parameters, and its lowest value.
MINIMA = [
    (lambda x: jnp.abs(x - jnp.array([2.0, 1.0])).sum() + 1, 1),
    (lambda x: jnp.abs(x[0] - x[1]) + 0.1 * jnp.abs(x[0] + x[1] - 5) + 1, 1),
    (lambda x: jnp.sum(x**4), 0),
    (lambda x: jnp.sum((x - 3) ** 4) + 1, 1),
    (lambda x: (x[0] + x[1] - 7) ** 2 + 1, 1),
    (lambda x: (x[0] * x[1] - 7) ** 2 + 1, 1),
    (lambda x: (x[0] - 7) ** 2 + 1, 1),
    (lambda x: jnp.sum(jnp.maximum(3 - x, 0)), 0),
    (lambda x: jnp.sum(jnp.cos(x - 1)), -2),
    (lambda x: ((x[0] - 1) * (x[1] - 1) - 1) ** 2 + 1, 1),
    (lambda x: jnp.sum((x - 1) ** 3 + (x - 1) ** 4), -27 / 128),
    (lambda x: (x[0] - 1e6) ** 2 + (x[1] - 0.3) ** 2 + 1, 1),
    (lambda x: jnp.sum(x**2) - 2, -2),
]
NO_MINIMA = [
    lambda x: jnp.sum(1 - jnp.exp(-((x - 1e3) ** 2))),
    lambda x: jnp.sum(jnp.where(x < 2, -x, jnp.nan)),
    lambda x: jnp.sum(x),
    lambda x: -jnp.sum(jnp.log(x)),
    lambda x: x[0] ** 2 - x[1] ** 2,
    lambda x: x[0] ** 2 + (x[1] - 1) ** 3,
    lambda x: jnp.sum(x**2 - 4 * (x - jax.lax.stop_gradient(x))),
]


def minimize_case(losses, index):
    """Selects a loss inside the program, so that all of them compile once."""
    return oa.minimize(
        lambda x, index: jax.lax.switch(index, losses, x),
        np.ones(2),
        args=(np.array(index),),
    )


@both_precisions
def test_degenerate_and_non_smooth_minima_are_converged(use_x64):
    losses, expected = zip(*MINIMA, strict=True)
    with jax.enable_x64(use_x64):
        results = [minimize_case(losses, index) for index in range(len(losses))]
    assert_allclose([result.value for result in results], expected, atol=1e-4)
    assert_array_equal([result.converged for result in results], True)


@slow
@pytest.mark.parametrize("column_count", [4, 12])
def test_least_absolute_deviations_match_a_linear_program(column_count, enable_x64):
    """Kinks lie along narrow valleys, and the intercept's gradient is often 0."""

    def compute_loss(params, matrix, targets):
        return jnp.sum(jnp.abs(matrix @ params - targets))

    for seed in range(20):
        rng = np.random.default_rng(seed)
        features = 3 + rng.normal(size=(60, column_count - 1)).cumsum(axis=1) / 10
        matrix = np.c_[np.ones(60), features]
        data = matrix, matrix.sum(axis=1) + 0.03 * rng.normal(size=60)
        expected = solve_quantile_regression(features, data[1], 0.5)
        result = oa.minimize(compute_loss, np.zeros(column_count), args=data)
        assert_solved(result, compute_loss(expected, *data), rtol=1e-5)


@slow
def test_large_saddle_at_zero_loss_and_large_slope_out_of_the_domain():
    losses = [MINIMA[8][0], NO_MINIMA[1]]
    start = 1 + np.pi * (np.arange(600) % 2)
    saddle, slope = (
        oa.minimize(loss, x) for loss, x in zip(losses, [start, -start], strict=True)
    )
    assert_solved(saddle, -599, rtol=0)
    assert not slope.converged


@both_precisions
def test_loss_without_a_minimum_is_not_converged(use_x64):
    with jax.enable_x64(use_x64):
        results = [minimize_case(NO_MINIMA, index) for index in range(len(NO_MINIMA))]
    assert_array_equal([result.converged for result in results], False)
    assert np.isfinite([result.value for result in results]).all()


@slow
def test_minimum_of_a_loss_that_is_singular_at_its_bound():
    base = np.array([120.0, 340, 560, 410, 90])
    observed = np.array([118.0, 317, 529, 392, 86])

    def compute_deviance(shift):
        model = base * (1 + shift)
        return 2 * jnp.sum(model - observed + observed * jnp.log(observed / model))

    result = oa.minimize(compute_deviance, 0.0, lower=-1.0, upper=1.0)
    assert result.converged
    # Rounding in this loss hides 2% of the standard error.
    assert_allclose(result.params, observed.sum() / base.sum() - 1, atol=5e-4)


@slow
def test_cancellation_inside_the_loss_is_not_a_discontinuity():
    def compute_deviance(shift, base, observed):
        model = base * (1 + shift)
        return 2 * jnp.sum(model - observed + observed * jnp.log(observed / model))

    for seed in range(60):
        rng = np.random.default_rng(seed)
        base = np.round(rng.uniform(3e3, 2e4, 5))
        observed = rng.poisson(0.95 * base).astype(float)
        result = oa.minimize(compute_deviance, 0.0, args=(base, observed), lower=-1.0)
        assert result.converged
        # A tenth of the standard error.
        assert_allclose(result.params, observed.sum() / base.sum() - 1, atol=4e-4)


@pytest.mark.parametrize(
    "size", [20, *(pytest.param(n, marks=slow) for n in (100, 600))]
)
def test_active_bounds_match_scipy(size, enable_x64):
    rng = np.random.default_rng(0)
    matrix, targets = rng.random((2 * size, size)), 5 + rng.standard_normal(2 * size)
    expected, _ = scipy.optimize.nnls(matrix, targets)
    for start in (np.ones(size), np.zeros(size)):
        result = oa.minimize(compute_sse, start, args=(matrix, targets), lower=0.0)
        assert result.converged
        assert_array_equal(result.params == 0, expected == 0)
        assert_allclose(result.params, expected, atol=1e-6)


@slow
@pytest.mark.parametrize("name", ["BoxBOD", "Hahn1", "MGH09", "Lanczos3"])
def test_reaches_certified_values_from_both_starts(name, enable_x64):
    for start in nist.get_starts(name):
        result = oa.minimize(nist.build_loss(name), start)
        assert result.converged
        assert nist.is_solved(name, result.params, result.value)


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64"])
def test_other_dtypes(dtype):
    target = np.array([2, -1]) * (1 + 1j if dtype == "complex64" else 1)
    result = oa.minimize(
        lambda x: jnp.sum(jnp.abs(x - jnp.asarray(target, dtype)) ** 2),
        jnp.ones(2, dtype),
    )
    assert result.params.dtype == dtype
    assert result.converged
    assert_allclose(np.complex64(result.params), target, atol=0.05)


def test_non_finite_start_stops_at_once():
    args = np.ones((50, 3)), np.full(50, np.nan)
    result = oa.minimize(compute_sse, np.ones(3), args=args)
    assert (result.stop_reason, result.steps) == (StopReason.NON_FINITE, 0)


@slow
def test_curved_valley_is_not_a_minimum(enable_x64):
    start = nist.get_starts("MGH10")[0]
    result = oa.minimize(nist.build_loss("MGH10"), start, max_steps=300)
    assert result.value > 2 * nist.DATA["MGH10"]["residual"]
    assert not result.converged


@slow
def test_constant_term_does_not_hide_a_valley():
    rng = np.random.default_rng(0)
    for _ in range(20):
        matrix = rng.normal(size=(30, 6)) * np.geomspace(1, 1e-2, 6)
        matrix = matrix @ np.linalg.qr(rng.normal(size=(6, 6)))[0]
        args = matrix, matrix @ rng.normal(size=6)
        result = oa.minimize(lambda *a: compute_sse(*a) + 1e3, np.zeros(6), args=args)
        assert result.converged
        assert compute_sse(result.params, *args) < 1e-4


@slow
def test_many_narrow_valleys_and_a_large_plateau_are_not_converged():
    years, noise = (
        np.arange(2000.0, 2025),
        np.random.default_rng(0).normal(size=(200, 25)),
    )
    matrix, curves = np.vander(years, 3), 0.05 * (years - 2012) ** 2 + noise
    result = oa.minimize(
        lambda x: jnp.sum((x.reshape(200, 3) @ matrix.T - curves) ** 2), np.zeros(600)
    )
    assert result.stop_reason == StopReason.PRECISION_LIMIT
    assert oa.minimize(NO_MINIMA[0], np.ones(600)).stop_reason == StopReason.STALLED


@slow
def test_saddle_whose_loss_cancels_to_zero():
    for center in (13.0, 40.0, 300.0):
        start = center + np.pi * (np.arange(600) % 2)
        result = oa.minimize(
            lambda x, c: jnp.sum(jnp.cos(x - c)), start, args=(np.array(center),)
        )
        assert result.converged
        assert_allclose(result.value, -600, rtol=1e-4)


@slow
def test_rounding_inside_the_loss_never_hides_a_standard_error():
    def compute_deviance(params, base, observed, design):
        model = base * (1 + design @ params)
        return 2 * jnp.sum(model - observed + observed * jnp.log(observed / model))

    converged_count = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        base = np.round(1e6 * rng.uniform(0.3, 2, 40))
        observed = rng.poisson(0.95 * base).astype(float)
        design = np.c_[np.ones(40), rng.uniform(-1, 1, (2, 40)).T]
        args = base, observed, design
        result = oa.minimize(compute_deviance, np.zeros(3), args=args, lower=-1.0)
        if result.converged:
            converged_count += 1
            model = base * (1 + design @ np.float64(result.params))
            grad = 2 * design.T @ (base * (1 - observed / model))
            hessian = 2 * (design.T * observed * (base / model) ** 2) @ design
            assert grad @ np.linalg.solve(hessian, grad) / 2 < 0.2
    assert converged_count > 20


@slow
@pytest.mark.parametrize(
    ("family", "seeds"),
    [
        ("weibull_strikes", [29]),  # A probe meets an exponential barrier.
        ("gamma_scotland", [44, 49]),  # Every direction ends in overflow.
        ("template_counts", [99]),  # One ulp from a singularity at a bound.
        ("network_sine", [19, 52]),  # Rounding is near the loss, in a curved valley.
    ],
)
def test_rounding_far_from_the_origin_is_not_convergence(family, seeds):
    for seed in seeds:
        fit = build_fit(family, seed)
        outcome = score_solution(fit, solve_with_minimize(fit, 32), 32)
        assert not outcome.falsely_converged


def build_joint_decays(curve_count, seed):
    """Returns the loss of `(heights, rates)`, and its value at the true ones."""
    times, rng = np.linspace(0, 2e4, 12), np.random.default_rng(seed)
    truth = np.array([[500], [2e-4]]) * rng.lognormal(0, 0.3, (2, curve_count))
    noise = 5 * rng.normal(size=(curve_count, 12))
    curves = truth[0, :, None] * np.exp(-truth[1, :, None] * times) + noise

    def compute_loss(params):
        heights, rates = params
        decays = jnp.exp(-rates[:, None] * times[None])
        return jnp.sum((heights[:, None] * decays - curves) ** 2)

    return compute_loss, np.sum(noise**2)


@slow
def test_large_joint_fit_from_small_amplitudes():
    compute_loss, true_loss = build_joint_decays(300, 0)
    for height in (0.0, 1e-12, 1e-4, 1.0, 10.0):
        result = oa.minimize(compute_loss, (np.full(300, height), np.full(300, 2e-4)))
        assert_solved(result, true_loss, rtol=0)


@slow
@pytest.mark.parametrize("curve_count", [1, 30, 300])
@pytest.mark.parametrize("pack", [tuple, np.stack])
def test_rate_that_starts_on_a_plateau(curve_count, pack):
    compute_loss, true_loss = build_joint_decays(curve_count, 0)
    for factor in (3e3, 1e8):
        rates = np.r_[2e-4 * factor, np.full(curve_count - 1, 2e-4)]
        result = oa.minimize(compute_loss, pack([np.full(curve_count, 300.0), rates]))
        assert_solved(result, true_loss, rtol=0)


@slow
def test_optimizer_that_overshoots_onto_a_plateau_is_not_converged():
    compute_loss, true_loss = build_joint_decays(1, 0)
    # The origin of the rate is on the plateau too.
    start = np.array([1000.0]), np.array([1e-4 - 1])
    result = oa.minimize(
        lambda x: compute_loss((x[0], x[1] + 1)), start, oa.irprop_plus(0.5)
    )
    assert not result.converged or result.value <= true_loss


@pytest.mark.parametrize("curve_count", [30, pytest.param(100, marks=slow)])
def test_joint_peaks_from_small_heights(curve_count):
    positions, rng = np.linspace(0, 10, 25), np.random.default_rng(0)

    def predict(params):
        offsets = (positions[None] - params["center"][:, None]) / params["width"]
        return params["height"][:, None] * jnp.exp(-(offsets**2) / 2) + params["base"]

    def create_params(heights, centers, width, base):
        return {"height": heights, "center": centers, "width": width, "base": base}

    heights = 500 * rng.lognormal(0, 0.3, curve_count)
    noise = 5 * rng.normal(size=(curve_count, 25))
    truth = create_params(heights, rng.uniform(4, 6, curve_count), 1.0, 20.0)
    curves, ones = predict(truth) + noise, np.ones(curve_count)
    for height in (1e-4, 1.0, 10.0):
        start = create_params(height * ones, 5 * ones, 1.5, 0.0)
        result = oa.minimize(lambda x: jnp.sum((predict(x) - curves) ** 2), start)
        assert_solved(result, np.sum(noise**2), rtol=0)


@slow
def test_loss_that_is_all_rounding_is_not_convergence():
    years = np.arange(1000.0, 1025)
    noise = np.random.default_rng(87).normal(size=25)
    data = np.vander(years, 4), 0.01 * (years - 1012) ** 3 + noise
    result = oa.minimize(compute_sse, np.zeros(4), args=data)
    assert result.stop_reason == StopReason.PRECISION_LIMIT


@slow
def test_inflated_cross_terms_do_not_pass_for_an_exact_fit():
    fit = build_fit("joint_decays", 56)
    assert not score_solution(fit, solve_with_minimize(fit, 64), 64).falsely_converged


@slow
@pytest.mark.parametrize("size", [40, 600])
@pytest.mark.parametrize(
    ("use_x64", "tiny_values"), [(False, (1e-28, 1e-37)), (True, (1e-100, 1e-300))]
)
def test_parameter_that_has_decayed_to_almost_zero(size, use_x64, tiny_values):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(2 * size, size))
    targets = matrix @ rng.normal(size=size) + 0.1 * rng.normal(size=2 * size)
    for value in tiny_values:
        start = np.r_[value, -value, np.ones(size - 2)]
        with jax.enable_x64(use_x64):
            result = oa.minimize(compute_sse, start, args=(matrix, targets))
        assert_solved(result, compute_least_sse(matrix, targets))
