import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from tests.helpers import (
    apply_gradients,
    compute_rosenbrock,
    create_rotated_hessian,
    run_optimizer,
)


@pytest.mark.parametrize("with_value", [True, False])
def test_solves_rosenbrock_and_remains_at_the_minimum(with_value):
    tx = oa.rotated_rprop()
    if not with_value:
        tx = tx._replace(update=lambda g, s, p, update=tx.update, **_: update(g, s))
    path = run_optimizer(tx, compute_rosenbrock, jnp.array([-1.2, 1.0]), 3000)[2]
    assert_allclose(path[120:], 1, atol=1e-3)


@pytest.mark.slow
def test_eigenbasis_accelerates_a_large_correlated_leaf():
    rows, columns = create_rotated_hessian(30, 300), create_rotated_hessian(20, 300)

    def compute_final_loss(**options):
        def loss(w):
            return jnp.sum((w - 1) * (rows @ (w - 1) @ columns))

        return loss(
            run_optimizer(oa.rotated_rprop(**options), loss, jnp.zeros((30, 20)), 300)[
                0
            ]
        )

    assert compute_final_loss() < 1e-3 * compute_final_loss(max_axis_size=1)


@pytest.mark.slow
def test_path_ignores_the_units_of_the_loss():
    def compute_path(scale):
        start = jnp.array([-1.2, 1.0])
        return run_optimizer(
            oa.rotated_rprop(), lambda x: scale * compute_rosenbrock(x), start, 80
        )[2]

    for scale in (1e-30, 1e30):
        assert_allclose(compute_path(scale)[:8], compute_path(1.0)[:8], atol=1e-3)
        assert_allclose(compute_path(scale)[-1], 1, atol=1e-3)


def test_backtracks_from_a_non_finite_loss():
    start = jnp.array([1.0, 2.0])
    tx = oa.rotated_rprop(8.0)
    x, _, path = run_optimizer(tx, lambda x: jnp.sum(x - 0.125 * jnp.log(x)), start, 80)
    assert path[0].min() < 0
    assert_allclose(path[1], start, atol=1e-6)
    assert_allclose(x, 0.125, rtol=1e-4)


@pytest.mark.parametrize(("grads", "values"), [([1, np.nan], None), ([1], [np.inf])])
def test_unrecoverable_input_gives_nan_immediately(grads, values):
    path, _ = apply_gradients(oa.rotated_rprop(), 1.0, grads, values)
    assert_array_equal(np.isnan(path), np.arange(len(grads)) == len(grads) - 1)


def test_zero_infinite_and_constant_gradients():
    grads = [[0, 0]] * 30 + [[np.inf, -1]] * 3 + [[1, -1]] * 2000
    path, _ = apply_gradients(oa.rotated_rprop(), jnp.zeros(2), grads)
    assert_array_equal(path[:30], 0)
    assert np.isfinite(path).all()
    assert path[-1] @ np.array([-1, 1]) > 1e6


def test_follows_a_loss_that_changes():
    def take_step(carry, center):
        x, state = carry
        value, grad = jax.value_and_grad(
            lambda x: compute_rosenbrock(x - center) + center
        )(x)
        update, state = tx.update(grad, state, value=value)
        return (x + update, state), None

    tx, start = oa.rotated_rprop(), jnp.zeros(2)
    (x, _), _ = jax.lax.scan(
        take_step, (start, tx.init(start)), jnp.repeat(jnp.arange(2.0), 2000)
    )
    assert_allclose(x, 2, atol=1e-2)


def test_memory_is_bounded_at_ten_million_parameters():
    shapes = [(2000, 4000), (1000, 1000), (1_000_000,)]
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    state = jax.eval_shape(oa.rotated_rprop().init, params)
    assert sum(x.size for x in jax.tree.leaves(state)) < 17.5 * 10**7


@pytest.mark.parametrize("use_x64", [False, True])
def test_rounding_level_gradient_of_the_intercept_sets_no_scale(use_x64):
    rng = np.random.default_rng(0)
    matrix = np.c_[np.ones(50), rng.normal(size=(50, 2))]
    targets = matrix @ [5, 2, -1] + 0.1 * rng.normal(size=(20, 1, 50))[:, 0]

    def fit(target):
        start = jnp.zeros(3).at[0].set(target.mean())
        return run_optimizer(
            oa.rotated_rprop(), lambda x: jnp.sum((matrix @ x - target) ** 2), start, 30
        )[0]

    with jax.enable_x64(use_x64):
        expected = np.linalg.lstsq(matrix, targets.T)[0].T
        assert_allclose(jax.vmap(fit)(targets), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("use_x64", [False, True])
def test_rounding_level_gradient_of_zero_biases_sets_no_scale(use_x64):
    def compute_loss(params):
        x = jnp.linspace(-1, 1, 50)
        hidden = jnp.tanh(jnp.outer(x, params["w"]) + params["b"][None])
        return jnp.mean((hidden @ params["v"] + params["c"] - jnp.sin(3 * x)) ** 2)

    def fit(w, v):
        start = {"w": w, "b": jnp.zeros(8), "v": v / 3, "c": jnp.zeros(())}
        params = run_optimizer(oa.rotated_rprop(), compute_loss, start, 300)[0]
        return compute_loss(params), abs(params["b"]).max()

    with jax.enable_x64(use_x64):
        weights = np.random.default_rng(0).normal(size=(2, 10, 8))
        losses, biases = jax.vmap(fit)(*weights)
        assert losses.max() < 1e-3
        assert biases.max() < 1e3


@pytest.mark.slow
@pytest.mark.parametrize("as_one_leaf", [False, True])
def test_large_tree_with_mixed_scales(as_one_leaf):
    rng, times = np.random.default_rng(0), np.linspace(0, 2e4, 50)
    height, rate = rng.uniform(300, 700, (129, 1)), rng.uniform(2e-4, 4e-4, (129, 1))
    noise = rng.normal(size=(129, 50))
    curves = height * np.exp(-rate * times) + noise

    def compute_loss(params):
        model = params[0][:, None] * jnp.exp(-jnp.outer(params[1], times))
        return jnp.sum((model - curves) ** 2)

    start = [jnp.full(129, 100.0), jnp.full(129, 1e-3)]
    start = jnp.stack(start) if as_one_leaf else start
    params = run_optimizer(oa.rotated_rprop(), compute_loss, start, 300)[0]
    assert compute_loss(params) < np.sum(noise**2)
