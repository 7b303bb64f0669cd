import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from tests.helpers import apply_gradients, load_recording, run_optimizer

TRACES = load_recording("gain_traces")


def get_time(state):
    return oa.diagnostics(state).time


def create_from_elastix(settings):
    options = dict(settings)
    gain, offset, power = options.pop("a"), options.pop("A"), options.pop("alpha")
    if options.pop("constant_step"):
        gain, power = gain / (offset + 1) ** power, 0.0
    return oa.adaptive_sgd(gain, offset=offset, power=power, **options)


@pytest.mark.parametrize("name", TRACES)
def test_replays_elastix(name, enable_x64):
    trace = TRACES[name]
    tx = create_from_elastix(trace["settings"])
    iterates, history = apply_gradients(
        tx, np.array(trace["x"][0]), trace["g"], observe_fn=oa.diagnostics
    )
    # elastix logs six decimals.
    assert_allclose(history.time[:-1], trace["time"][1:], atol=1e-6, rtol=0)
    assert_allclose(history.gain, trace["step"], rtol=5e-7)
    assert_allclose(iterates, trace["x"][1:], atol=3e-7, rtol=0)


def test_closed_form_elastix_run_through_autodiff(enable_x64):
    trace = TRACES["closed_form_affine"]
    c, points = trace["closed_form"]["c"], np.mgrid[-4:5, -4:5].reshape(2, -1)

    def render_image(x):
        u, v = x[:4].reshape(2, 2) @ points + x[4:, None]
        return c[0] * u * v + c[1] * u + c[2] * v

    def compute_cost(x):
        return jnp.mean(
            (render_image(x) - render_image(np.array(trace["closed_form"]["x_true"])))
            ** 2
        )

    iterates = run_optimizer(
        create_from_elastix(trace["settings"]),
        compute_cost,
        np.array(trace["x"][0]),
        60,
    )[2]
    assert_allclose(iterates, trace["x"][1:], atol=1e-13, rtol=0)


@pytest.mark.parametrize("width", [0.0, 0.7])
def test_matches_numpy_across_leaves(width, enable_x64):
    rng = np.random.default_rng(0)
    grads = rng.integers(-2, 3, (200, 5)).astype(float)
    grads[rng.random(200) < 0.1] = 0
    scales = 2.0 ** rng.integers(-2, 3, 5)
    x, t, previous, expected = np.zeros(5), 3.0, np.zeros(5), []
    for g in grads:
        x = x - 2 / (4 + t + 1) ** 0.7 * g / scales
        z = -g @ previous
        if width:
            t += -1.25 + 2.75 / (1 + np.exp(np.log(1.5 / 1.25) - z / width))
        else:
            t += 1.5 * (z > 0) - 1.25 * (z < 0)
        t, previous = max(t, 0), g / scales
        expected.append(x)

    def split_tree(a):
        return {"a": a[..., :2], "b": a[..., 2:]}

    options = {"sigmoid_max": 1.5, "sigmoid_min": -1.25, "sigmoid_scale": width}
    tx = oa.adaptive_sgd(
        2.0, offset=4, power=0.7, initial_time=3, scales=split_tree(scales), **options
    )
    iterates, _ = apply_gradients(tx, split_tree(np.zeros(5)), split_tree(grads))
    assert_allclose(np.c_[iterates["a"], iterates["b"]], expected, atol=1e-12)


def sample_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


@pytest.mark.parametrize("magnitude", [1e-30, 1e-20, 1e20, 1e30])
def test_time_is_invariant_to_gradient_scale(magnitude):
    tx, grads = oa.adaptive_sgd(1.0), sample_noise(30, 20_000)
    _, expected = apply_gradients(tx, jnp.zeros(20_000), grads, observe_fn=get_time)
    _, actual = apply_gradients(
        tx, jnp.zeros(20_000), grads * np.float32(magnitude), observe_fn=get_time
    )
    assert expected[-1] > 0
    assert_array_equal(actual, expected)


def test_large_tree_rescales_when_the_product_leaves_the_range():
    """Large trees reuse the scale, so jumps in magnitude must trigger a rescaling."""
    exponents = np.array([0, 0, -30, -30, -30, 30, 30, 30, -30, 0, 20, 20, -20, -20])
    grads = sample_noise(len(exponents), 2, 2**18)
    products = np.sum(np.float64(grads[1:]) * grads[:-1], axis=(1, 2))
    expected = 50 + np.cumsum(np.r_[0, np.where(products < 0, 1, -0.8)])
    grads = grads * np.float32(10.0**exponents)[:, None, None]
    tx, params = oa.adaptive_sgd(1.0, initial_time=50.0), (jnp.zeros(2**18),) * 2
    _, time = apply_gradients(tx, params, (grads[:, 0], grads[:, 1]), None, get_time)
    assert_allclose(time, expected, rtol=1e-6)


@pytest.mark.slow
def test_large_tree_under_vmap_and_grad():
    def compute_final_iterate(gain, size):
        tx = oa.adaptive_sgd(gain, sigmoid_scale=float(size))
        return run_optimizer(tx, lambda x: jnp.sum(x**2), jnp.ones(size), 5)[0][0]

    differentiate = jax.vmap(jax.value_and_grad(compute_final_iterate), (0, None))
    gains = jnp.array([1.0, 5.0])
    assert_allclose(differentiate(gains, 2**19), differentiate(gains, 1), rtol=1e-3)


@pytest.mark.parametrize(("dtype", "magnitude"), [("float16", 5e-5), ("bfloat16", 1.0)])
def test_time_is_exact_in_half_precision(dtype, magnitude):
    grads = [[magnitude] * 4, [-magnitude] * 4] * 200
    _, time = apply_gradients(
        oa.adaptive_sgd(1.0), jnp.zeros(4, dtype), grads, observe_fn=get_time
    )
    assert time[-1] == 399


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_time_ignores_a_non_finite_gradient(non_finite):
    grads = [[1, 1], [-1, -1], [non_finite, -non_finite], [1, 1], [-1, -1]]
    _, time = apply_gradients(
        oa.adaptive_sgd(1.0), jnp.zeros(2), grads, observe_fn=get_time
    )
    assert_array_equal(time, [0, 1, 1, 1, 2])


def test_time_advances_for_ten_million_steps(use_cpu):
    tx = oa.adaptive_sgd(1.0, initial_time=2.0**24)

    def take_step(i, state):
        return tx.update(jnp.where(i % 4 < 2, 1.0, -1.0), state)[1]

    state = jax.lax.fori_loop(0, 10**7, take_step, tx.init(0.0))
    assert_allclose(get_time(state) - 2.0**24, 1e6, rtol=1e-4)


@pytest.mark.parametrize("width", [0.0, 1e-30, 1e-8, 1.0])
@pytest.mark.slow
def test_derivatives_match_finite_differences(width, enable_x64):
    def compute_final_iterate(settings):
        tx = oa.adaptive_sgd(settings[0], sigmoid_scale=width * settings[1])
        return run_optimizer(tx, jnp.square, 1.0, 6)[0]

    point, shifts = np.array([5.0, 1.0]), 1e-6 * np.eye(2)
    outputs = jax.vmap(compute_final_iterate)(np.r_[point + shifts, point - shifts])
    assert_allclose(
        jax.grad(compute_final_iterate)(point),
        (outputs[:2] - outputs[2:]) / 2e-6,
        atol=1e-8,
    )


def test_scale_by_form_and_wrapper_follow_the_same_rule():
    def compute_iterates(tx):
        return apply_gradients(tx, jnp.zeros(3), sample_noise(50, 3))[0]

    expected = compute_iterates(oa.adaptive_sgd(2.1, power=1.0))
    assert_array_equal(
        -compute_iterates(oa.scale_by_adaptive_gain(2.1, power=1.0)), expected
    )
    wrapped = oa.with_adaptive_gain(optax.sgd(0.1), offset=20.0)
    assert_allclose(compute_iterates(wrapped), expected, atol=1e-6)


def test_wrapper_compares_the_gradient_with_the_last_update():
    grads, inner = sample_noise(100, 4), optax.adam(0.1)
    inner_updates = np.diff(
        apply_gradients(inner, jnp.zeros(4), grads)[0], axis=0, prepend=0
    )
    t, expected = 0.0, [inner_updates[0]]
    for grad, last_update, update in zip(
        grads[1:], inner_updates, inner_updates[1:], strict=False
    ):
        expected.append(update * 4 / (4 + t))
        t = max(0, t + (1 if grad @ last_update > 0 else -0.8))
    iterates, _ = apply_gradients(
        oa.with_adaptive_gain(inner, offset=3.0), jnp.zeros(4), grads
    )
    assert t > 0
    assert_allclose(iterates, np.cumsum(expected, axis=0), atol=1e-5)


def test_wrapper_passes_extra_arguments():
    tx = oa.with_adaptive_gain(optax.polyak_sgd())
    update, _ = tx.update(jnp.float32(4), tx.init(0.0), 0.0, value=2.0)
    assert update == -0.5


def test_reset_restarts_the_run():
    tx = optax.chain(optax.clip(1.0), oa.adaptive_sgd(30.0))
    _, state, _ = run_optimizer(tx, jnp.abs, 1.0, 10)
    assert get_time(state) > 1
    state = jax.jit(oa.reset_time)(state, 2.0)
    for grad in (1.0, -1.0):
        assert get_time(tx.update(grad, state)[1]) == 2
    with pytest.raises(ValueError, match="no adaptive gain"):
        oa.reset_time(oa.rprop_plus().init(0.0))


@pytest.mark.parametrize("tx", [oa.adaptive_sgd(1.0), oa.rprop_plus()])
def test_maximizes_after_a_negation(tx):
    x, _, _ = run_optimizer(
        optax.chain(optax.scale(-1), tx), lambda x: -((x - 2) ** 2), 0.0, 99
    )
    assert_allclose(x, 2, atol=1e-4)
