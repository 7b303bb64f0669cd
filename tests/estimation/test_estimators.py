import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from tests.helpers import load_recording

CHECKS = load_recording("estimator_checks")
METHODS = ["displacement", "covariance"]
KEY = jax.random.key(0)
GRID = np.mgrid[-4:5, -4:5].reshape(2, -1)
IDENTITY = np.array([1.0, 0, 0, 1, 0, 0])


def apply_affine(x):
    return (x[:4].reshape(2, 2) @ GRID + x[4:, None]).T


def compute_affine_cost(x, key):
    def render_image(x):
        u, v = apply_affine(x).T
        return np.array(CHECKS["c"]) @ jnp.stack([u * v, u, v])

    return jnp.mean((render_image(x) - render_image(np.array(CHECKS["x_true"]))) ** 2)


def compute_noisy_quadratic(x, key):
    return jnp.sum((x - 3 - jax.random.normal(key, x.shape)) ** 2) / 2


def get_first_gain(settings):
    return settings["gain"] / (settings["offset"] + 1)


def compute_iterates(settings, loss, params, steps=60):
    tx = oa.adaptive_sgd(**settings)

    def take_step(carry, key):
        updates, state = tx.update(jax.grad(loss)(carry[0], key), carry[1])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    keys = jax.random.split(jax.random.key(1), steps)
    return jax.lax.scan(take_step, (params, tx.init(params)), keys)[1]


def estimate_affine_gain(checks, **options):
    def estimate(scales):
        return oa.estimate_gain(
            compute_affine_cost,
            IDENTITY,
            KEY,
            positions_fn=apply_affine,
            scales=scales,
            **options,
        )

    return jax.jit(jax.vmap(estimate))(np.array([c["scales"] for c in checks]))


@pytest.mark.parametrize("rule", ["2sigma", "95percentile"])
def test_displacement_matches_elastix(rule, enable_x64):
    checks = CHECKS["displacement"]
    actual = estimate_affine_gain(checks, max_step=1.0, rule=rule)
    assert_allclose(actual["gain"], [c[f"a_{rule}"] for c in checks], rtol=1e-12)
    assert_array_equal(actual["power"], 1)


def test_covariance_matches_elastix(enable_x64):
    checks = CHECKS["covariance"]
    actual = estimate_affine_gain(
        checks, max_step=checks[0]["delta"], method="covariance"
    )
    assert_allclose(actual["gain"], [c["a"] for c in checks], rtol=1e-7)
    assert_allclose(actual["sigmoid_min"], [c["sigmoid_min"] for c in checks])


@pytest.mark.slow
def test_probed_covariance_matches_dense_jacobians():
    rng = np.random.default_rng(0)
    jacobians = rng.normal(size=(90, 2, 150)) * (rng.random((90, 1, 150)) < 0.1)
    jacobians *= rng.uniform(0.2, 2, (90, 1, 1))
    true_grad, sigma = rng.normal(size=150), 0.7
    c = np.einsum("ndi,ndj->ij", jacobians, jacobians) / 90
    b = jacobians @ c @ jacobians.swapaxes(1, 2)
    max_bound = np.max(np.trace(b, 0, 1, 2) + 8**0.5 * np.linalg.norm(b, axis=(1, 2)))
    signal, noise = true_grad @ true_grad / np.trace(c), 150 * sigma**2 / np.trace(c)
    signal_fraction = signal / (signal + noise)

    actual = oa.estimate_gain(
        lambda x, key: x @ (true_grad + sigma * jax.random.normal(key, (150,))),
        np.zeros(150),
        KEY,
        max_step=0.5,
        positions_fn=lambda x: jnp.asarray(jacobians) @ x,
        exact_loss_fn=lambda x: x @ true_grad,
        method="covariance",
    )
    assert_allclose(
        actual["gain"], signal_fraction * 10 / np.sqrt(signal * max_bound), rtol=0.05
    )
    assert_allclose(actual["sigmoid_min"], 0.98 * signal_fraction - 0.99, atol=0.02)
    assert_allclose(actual["sigmoid_scale"], 0.1 * noise * np.linalg.norm(c), rtol=0.1)


@pytest.mark.parametrize("exact", [None, jnp.sum])
@pytest.mark.slow
def test_noise_compensation_is_the_signal_fraction(exact):
    def loss(x, key):
        return x @ (1 + 2 * jax.random.normal(key, x.shape))

    estimate = functools.partial(
        oa.estimate_gain, loss, np.zeros(2000), KEY, max_step=0.1, exact_loss_fn=exact
    )
    uncompensated = estimate(noise_compensation=False, estimate_sigmoid=False)
    assert_allclose(estimate()["gain"] / uncompensated["gain"], 1 / 5, rtol=0.1)
    assert "sigmoid_min" not in uncompensated
    displacements = np.abs(compute_iterates(uncompensated, loss, jnp.zeros(2000), 1))
    assert_allclose(displacements.mean() + 2 * displacements.std(), 0.1, rtol=0.05)


@pytest.mark.slow
def test_pure_noise_gives_a_positive_gain():
    def estimate(key):
        def loss(x, key):
            return x * jax.random.rademacher(key, ())

        return get_first_gain(oa.estimate_gain(loss, 0.0, key, max_step=1.0))

    assert jax.vmap(estimate)(jax.random.split(KEY, 20)).min() >= 1 / 33


@pytest.mark.parametrize("method", METHODS)
def test_iterates_are_invariant_to_loss_scale(method):
    def run_estimated(factor):
        def loss(x, key):
            return factor * compute_noisy_quadratic(x, key)

        start = jnp.zeros(5)
        settings = oa.estimate_gain(loss, start, KEY, max_step=1.0, method=method)
        return compute_iterates(settings, loss, start), settings["gain"] * factor

    iterates, gains = jax.jit(jax.vmap(run_estimated))(
        np.array([1, 1e-6, 1e6, 1e-30, 1e30])
    )
    assert_allclose(iterates[0, -20:].mean(), 3, atol=0.3)
    assert_allclose(iterates[1], iterates[0], atol=1e-4)
    assert_allclose(iterates[2], iterates[0], atol=1e-4)
    assert_allclose(gains, gains[0], rtol=1e-4)


@pytest.mark.slow
def test_a_start_near_the_optimum_stays_stable():
    curvatures = np.geomspace(1, 50, 8)

    def loss(x, key):
        return jnp.sum(curvatures * x**2) / 2

    start = jnp.full(8, 1e-3)
    estimate = functools.partial(oa.estimate_gain, loss, start, KEY, max_step=1.0)
    assert_allclose(get_first_gain(estimate()), 2 / 50, rtol=0.05)
    assert np.abs(compute_iterates(estimate(), loss, start)).max() < 2e-3
    assert (
        np.abs(compute_iterates(estimate(curvature_limit=None), loss, start, 4)).max()
        > 1
    )


def test_curvature_limit_allows_for_batch_noise():
    def loss(x, key):
        return jnp.mean((jax.random.normal(key, (4, 40)) @ x) ** 2) / 2

    # With b Gaussian rows in d dimensions, descent diverges above 2b / (b + d + 1).
    actual = oa.estimate_gain(loss, jnp.ones(40), KEY, max_step=100.0, num_samples=64)
    assert_allclose(get_first_gain(actual), 8 / 45, rtol=0.2)


def test_any_tree_and_complex_numbers_as_pairs():
    def loss(params, key):
        parts = params["z"].real, 3 * params["z"].imag, 5 * params["half"]
        return sum(map(jnp.sum, parts)) + 7 * params["float"]

    params = {
        "z": np.ones(1, "c8"),
        "half": jnp.ones(1, jnp.bfloat16),
        "float": 1.0,
        "empty": [None, np.zeros(0)],
    }
    scales = {"z": 1.0, "half": 5.0, "float": 1.0, "empty": 1.0}
    actual = oa.estimate_gain(loss, params, KEY, max_step=1.0, scales=scales)
    displacements = np.array([1, 3, 1, 7])
    assert_allclose(
        get_first_gain(actual),
        1 / (displacements.mean() + 2 * displacements.std()),
        rtol=1e-5,
    )
    assert actual["scales"] is scales


@pytest.mark.parametrize("exact", [False, True])
def test_number_of_gradient_calls(exact):
    calls = []

    def loss(x, key=KEY):
        jax.debug.callback(lambda _: calls.append(1), x)
        return compute_noisy_quadratic(x, key)

    options = {"num_samples": 3, "exact_loss_fn": loss if exact else None}
    oa.estimate_gain(loss, np.zeros(100), KEY, max_step=1.0, **options)
    jax.effects_barrier()
    assert len(calls) == 12


def test_memory_is_linear_at_a_million_parameters():
    def estimate(x):
        def positions_fn(x):
            return (x + jnp.roll(x, 1)).reshape(-1, 2)

        options = {
            "method": "covariance",
            "scales": oa.estimate_scales(positions_fn, x),
        }
        return oa.estimate_gain(
            compute_noisy_quadratic,
            x,
            KEY,
            max_step=1.0,
            positions_fn=positions_fn,
            **options,
        )

    compiled = jax.jit(estimate).lower(jnp.zeros(10**6)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 4 * 10**6


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda x, key: jnp.sum(x**2), "are zero"),
        (lambda x, key: jnp.sum(x) * jnp.nan, "not finite"),
        (lambda x, key: jnp.sum(jnp.sqrt(x + 0.2)), "decrease max_step"),
    ],
)
def test_failures_raise_or_show_in_the_first_update(loss, reason):
    def first_update(x):
        tx = oa.adaptive_sgd(**oa.estimate_gain(loss, x, KEY, max_step=1.0))
        return tx.update(jnp.ones(3), tx.init(x))[0]

    with pytest.raises(ValueError, match=reason):
        first_update(jnp.zeros(3))
    assert np.isnan(jax.jit(first_update)(jnp.zeros(3))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_step": 0.0}, "max_step"),
        ({"num_samples": 1}, "num_samples"),
        ({"method": "Original"}, "covariance"),
        ({"method": "covariance", "rule": "95percentile"}, "rule"),
        ({"method": "covariance", "offset": 0.0}, "offset"),
        ({"scales": {"w": np.array([1.0, 0.0])}}, r"scales\['w'\]"),
        ({"scales": {"w": np.ones(3)}}, r"params\['w'\]"),
        ({"positions_fn": lambda params: params}, "positions_fn"),
        ({"params": {"w": np.arange(2)}}, r"params\['w'\]"),
        ({"params": {}}, "empty"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    options = {"params": {"w": np.ones(2)}, "max_step": 1.0, **options}
    with pytest.raises(ValueError, match=message):
        oa.estimate_gain(lambda p, key: p["w"].sum(), key=KEY, **options)


def test_scales_match_elastix():
    expected = np.array(CHECKS["jacobi_preconditioner"]) ** -2
    assert_allclose(oa.estimate_scales(apply_affine, IDENTITY), expected, rtol=1e-6)


@pytest.mark.parametrize(("points", "tolerance"), [(100, 1e-5), (900, 0.3)])
def test_probed_scales_match_the_dense_jacobian(points, tolerance):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(points, 500)) * np.geomspace(1e-3, 1e3, 500)
    actual = oa.estimate_scales(lambda x: matrix @ x, np.zeros(500), num_probes=400)
    assert_allclose(actual, np.mean(matrix**2, axis=0), rtol=tolerance)


def test_scales_of_unused_complex_and_damped_parameters():
    def positions_fn(params):
        return params["x"] * np.array([0.0, 1.0, 3.0]) + 2 * params["z"]

    params = {"x": np.ones(3), "z": 1j}
    actual = oa.estimate_scales(positions_fn, params)
    assert_allclose(actual["x"], [4, 1 / 3, 3], rtol=1e-6)
    assert_allclose(actual["z"], 4)
    damped = oa.estimate_scales(positions_fn, params, damping=0.9)
    assert_allclose(damped["x"], [1, 4 / 3, 4], rtol=1e-6)


@pytest.mark.parametrize("positions_fn", [jnp.square, jnp.sqrt])
def test_invalid_scales_raise_or_are_nan(positions_fn):
    estimate = functools.partial(oa.estimate_scales, positions_fn)
    with pytest.raises(ValueError, match="positions_fn"):
        estimate(jnp.zeros(2))
    assert np.isnan(jax.jit(estimate)(jnp.zeros(2))).all()


def test_rigid_fit_is_invariant_to_parameter_units():
    points = 30 * (GRID[0] + 1j * GRID[1])

    def run_estimated(units):
        def positions_fn(x):
            angle, u, v = x * units
            return jnp.exp(1j * angle) * points + u + 1j * v

        def loss(x, key):
            error = positions_fn(x) - (np.exp(0.2j) * points + 5 - 3j)
            return jnp.mean(jnp.abs(jax.random.choice(key, error, (8,))) ** 2)

        start = jnp.zeros(3)
        scales = oa.estimate_scales(positions_fn, start)
        settings = oa.estimate_gain(
            loss, start, KEY, max_step=4.0, positions_fn=positions_fn, scales=scales
        )
        return compute_iterates(settings, loss, start) * units[None]

    radians, degrees = jax.jit(jax.vmap(run_estimated))(
        np.array([[1, 1, 1], [0.01745, 1e3, 1]])
    )
    assert_allclose(degrees, radians, atol=1e-3)
    assert_allclose(radians[-1], [0.2, 5, -3], rtol=0.02)
