import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from tests.helpers import apply_gradients, load_recording, run_optimizer

TRACES = load_recording("rprop_traces")
VARIANTS = {
    "RpropPlus": oa.rprop_plus,
    "RpropMinus": oa.rprop_minus,
    "IRpropPlus": oa.irprop_plus,
    "torch.optim.Rprop": oa.irprop_minus,
}
parametrize_variants = pytest.mark.parametrize(
    "factory", VARIANTS.values(), ids=lambda f: f.__name__
)


def get_step_sizes(state):
    return oa.diagnostics(state).step_sizes


@pytest.mark.parametrize("name", TRACES)
def test_replays_recorded_run(name, enable_x64):
    trace = TRACES[name]
    settings = trace["settings"]

    def is_inside(x):
        return (x >= np.array(settings["lower"])) & (x <= np.array(settings["upper"]))

    tx = VARIANTS[trace["variant"]](
        settings["delta0"],
        eta_minus=settings["eta_minus"],
        eta_plus=settings["eta_plus"],
        min_step_size=settings["delta_min"],
        max_step_size=settings["delta_max"],
        is_feasible=is_inside if settings["lower"] else None,
    )
    iterates, step_sizes = apply_gradients(
        tx, np.array(trace["x0"]), trace["gradient"], trace["error"], get_step_sizes
    )
    assert_allclose(iterates, trace["x"], rtol=1e-11, atol=1e-13)
    assert_allclose(step_sizes, trace["delta"], rtol=1e-11)


def run_reference(name, grads, values, size, low, high, lower=-np.inf, upper=np.inf):
    """The published algorithms, with three state arrays and no deferred decrease."""
    x, move, last_sign = np.zeros((3, grads.shape[1]))
    last_value, iterates, step_sizes = np.inf, [], []
    for grad, value in zip(grads, values, strict=True):
        is_active = (x <= lower) & (grad > 0) | (x >= upper) & (grad < 0)
        sign = np.where(is_active, 0, np.sign(grad))
        sign_changed = sign * last_sign < 0
        size = np.where(sign * last_sign > 0, np.minimum(size * 1.5, high), size)
        size = np.where(sign_changed, np.maximum(size * 0.5, low), size)
        sign_change_move = {
            "rprop_plus": -move,
            "irprop_plus": -move * (value > last_value),
            "irprop_minus": 0,
            "rprop_minus": -sign * size,
        }[name]
        move = np.clip(
            np.where(sign_changed, sign_change_move, -sign * size), lower - x, upper - x
        )
        last_sign = np.where(sign_changed & (name != "rprop_minus"), 0, sign)
        x, last_value = x + move, value
        iterates.append(x)
        step_sizes.append(size)
    return iterates, step_sizes


@parametrize_variants
@pytest.mark.parametrize("bounds", [{}, {"lower": -0.75, "upper": 0.5}])
def test_matches_numpy_on_random_gradients(factory, bounds, enable_x64):
    rng = np.random.default_rng(0)
    grads = rng.choice([-1, -0.0, 0, 1], (25, 200), p=[0.4, 0.05, 0.05, 0.5])
    grads *= 10.0 ** rng.integers(-200, 200, grads.shape)
    values = rng.integers(0, 3, 25).astype(float)
    # Short binary fractions keep both sides exact, so they agree on every tie.
    size, low, high = rng.integers(1, 40, (3, 200)) / np.array([[64], [1024], [16]])
    tx = factory(size, eta_plus=1.5, min_step_size=low, max_step_size=high, **bounds)
    actual = apply_gradients(tx, np.zeros(200), grads, values, get_step_sizes)
    expected = run_reference(factory.__name__, grads, values, size, low, high, **bounds)
    assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("factory", "fourth_update"), [(oa.rprop_plus, 0.144), (oa.irprop_minus, 0.0)]
)
def test_first_updates_match_hand_calculation(factory, fourth_update):
    iterates, _ = apply_gradients(factory(0.1), 0.0, [1, 1, 1, -1, 1])
    expected = [-0.1, -0.12, -0.144, fourth_update, -0.072]
    assert_allclose(np.diff(iterates, prepend=0), expected, atol=2e-7)


def test_scale_by_form_keeps_the_sign():
    grads = np.random.default_rng(0).normal(size=(20, 5)).astype("f4")
    positive_iterates = apply_gradients(oa.scale_by_rprop_plus(), jnp.zeros(5), grads)[
        0
    ]
    assert_array_equal(
        -positive_iterates, apply_gradients(oa.rprop_plus(), jnp.zeros(5), grads)[0]
    )


@pytest.mark.parametrize("grad", [1e-37, 1e-20, 1e30, np.inf])
def test_gradient_magnitude_is_ignored(grad):
    _, step_sizes = apply_gradients(
        oa.rprop_plus(), 0.0, [grad] * 10, observe_fn=get_step_sizes
    )
    assert_allclose(step_sizes[-1], 0.01 * 1.2**9, rtol=1e-5)


@parametrize_variants
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_step_size_recovers_from_minimum_and_never_overflows(factory, dtype):
    grads = [1, -1] * 200 + [1] * 1200
    _, step_sizes = apply_gradients(
        factory(), jnp.zeros((), dtype), grads, np.zeros(1600), get_step_sizes
    )
    assert step_sizes.min() == np.finfo("f4").smallest_normal
    assert_allclose(step_sizes[-1], np.sqrt(np.finfo("f4").max), rtol=1e-6)


def test_ten_million_steps_stay_finite(use_cpu):
    def take_step(_, carry):
        update, state = tx.update(jnp.float32(1), carry[1])
        return carry[0] + update, state

    tx = oa.rprop_plus(max_step_size=1e100)
    x, state = jax.lax.fori_loop(0, 10**7, take_step, (0.0, tx.init(0.0)))
    assert -np.inf < x < -1e25
    assert np.isfinite(get_step_sizes(state))


def test_settings_per_leaf_and_per_element():
    params = {"a": jnp.zeros((2, 2)), "b": {"c": 0.0, "d": np.zeros(2)}, "e": 0.0}
    tx = oa.rprop_plus(
        {"a": [0.5, 0.25], "b": 2.0, "e": 1.0},
        lower={"a": None, "b": {"c": -1.0, "d": np.array([-4, -0.5])}, "e": None},
    )
    updates, _ = tx.update(optax.tree.ones_like(params), tx.init(params), params)
    assert jax.tree.map(lambda u: u.tolist(), updates) == {
        "a": [[-0.5, -0.25]] * 2,
        "b": {"c": -1.0, "d": [-2.0, -0.5]},
        "e": -1.0,
    }


@parametrize_variants
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [("float32",) * 2, ("bfloat16",) * 2, ("float16",) * 2, ("float32", "bfloat16")],
)
def test_bounds_are_reached_exactly_and_never_exceeded(factory, dtype, grad_dtype):
    rng = np.random.default_rng(1)
    draws = rng.normal(size=(3, 2000)) * 10.0 ** rng.integers(-2, 2, (3, 2000))
    lower, x, upper = jnp.asarray(np.sort(draws, axis=0), dtype)
    grads = jnp.asarray(np.r_[[1] * 6, [-1] * 7, rng.normal(size=30)], grad_dtype)
    grads = grads[:, None] * jnp.ones((1, 2000), grad_dtype)
    iterates, _ = apply_gradients(
        factory(1e3, lower=lower, upper=upper), x, grads, np.arange(43.0)
    )
    assert ((iterates >= lower[None]) & (iterates <= upper[None])).all()
    assert_array_equal(iterates[5], lower)
    assert_array_equal(iterates[12], upper)


def test_active_bound_keeps_the_step_size():
    iterates, _ = apply_gradients(
        oa.rprop_plus(0.25, lower=0.0), 0.125, [1] * 300 + [-1]
    )
    assert_array_equal(iterates, [0] * 300 + [0.25])


def test_backtracking_reverts_the_clipped_update():
    iterates, _ = apply_gradients(oa.rprop_plus(1.0, upper=1.0), 0.875, [-1, 1])
    assert_array_equal(iterates, [1, 0.875])


@parametrize_variants
def test_infeasible_start_and_step_wider_than_the_box(factory):
    tx = factory(100.0, lower=0.0, upper=1.0)
    target = np.array([0.3, 2.0, -1.0], "f4")
    x, _, iterates = run_optimizer(
        tx, lambda x: jnp.sum((x - target) ** 2), jnp.full(3, 5.0), 150
    )
    assert ((iterates >= 0) & (iterates <= 1)).all()
    assert_allclose(x, [0.3, 1, 0], atol=1e-6)


def test_scalar_flag_rejects_the_whole_update():
    tx = oa.rprop_plus(1.0, min_step_size=1.0, is_feasible=lambda x: x @ x <= 1)
    iterates, step_sizes = apply_gradients(
        tx, jnp.zeros(2), [[1, -1]] * 2, observe_fn=get_step_sizes
    )
    assert_array_equal(iterates, [[0, 0], [-0.5, 0.5]])
    assert_array_equal(step_sizes[0], [0.5, 0.5])


@parametrize_variants
@pytest.mark.parametrize("bounds", [{}, {"lower": -3.0}])
def test_backtracks_from_a_non_finite_loss(factory, bounds):
    def compute_loss(x):
        return jnp.sum(x - 0.125 * jnp.log(x))

    start = jnp.array([1.0, 8.0])
    x, _, iterates = run_optimizer(factory(4.0, **bounds), compute_loss, start, 200)
    assert_array_equal(iterates[:3], [[-3, 4], start, [-1, 6]])
    assert_allclose(x, 0.125, rtol=1e-5)


def test_non_finite_loss_reverts_a_backtracking_step():
    grads, values = [[1, 1], [-1, 1], [np.nan] * 2], [1, 1, np.inf]
    iterates, _ = apply_gradients(
        oa.rprop_plus(1.0, eta_plus=2.0), jnp.zeros(2), grads, values
    )
    assert_array_equal(iterates, [[-1, -1], [0, -3], [-1, -1]])


@pytest.mark.parametrize(
    "options", [{}, {"lower": -9.0}, {"is_feasible": lambda x: x > -9}]
)
@pytest.mark.parametrize(
    ("grads", "values"),
    [([1, np.nan], None), ([1], [np.nan]), ([1, 1, 1], [0, np.nan, np.inf])],
)
def test_unrecoverable_failure_gives_nan_immediately(options, grads, values):
    iterates, _ = apply_gradients(oa.rprop_plus(**options), 0.0, grads, values)
    assert np.isfinite(iterates[:-1]).all()
    assert np.isnan(iterates[-1])


def test_float64_loss_is_compared_in_float64(enable_x64):
    iterates, _ = apply_gradients(
        oa.irprop_plus(1.0), jnp.float32(0), [1, -1], [1 + 1e-12, 1 + 2e-12]
    )
    assert_array_equal(iterates, [-1, 0])


def test_differentiating_a_step_size_raises():
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda size: apply_gradients(oa.rprop_plus(size), 0.0, [1, 1])[0][-1])(
            0.1
        )


def test_derivative_with_respect_to_initial_params():
    derivative = jax.grad(
        lambda x: run_optimizer(oa.rprop_plus(), jnp.square, x, 3)[0]
    )(1.0)
    assert derivative == 1
