import functools
import re

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from tests.helpers import apply_gradients, create_rotated_hessian, run_optimizer


def get_learning_rate(state):
    return oa.diagnostics(state).learning_rate


def test_first_step_is_the_reported_rate_times_the_sign():
    params = {"w": jnp.full((2, 2), 4.0), "u": jnp.ones((2, 2)), "b": jnp.full(2, 9.0)}
    grads = jax.tree.map(
        lambda x: jnp.broadcast_to(jnp.array([3.0, -1]), x.shape), params
    )
    mask = {"w": True, "u": False, "b": False}
    tx = oa.adaptive_soap(weight_decay=0.5, weight_decay_mask=lambda _: mask)
    # Weights that are loaded after init set the scale.
    updates, state = tx.update(grads, tx.init(optax.tree.zeros_like(params)), params)
    # The initial rate, one step of warm-up, and the mean RMS of the matrices.
    rate = 1.5e-4 / 20 * 2
    assert_allclose(get_learning_rate(state), rate, rtol=1e-5)
    expected = jax.tree.map(
        lambda g, x, flag: -rate * (jnp.sign(g) + flag * 0.5 * x), grads, params, mask
    )
    chex.assert_trees_all_close(updates, expected, rtol=1e-4)


def test_rotation_accelerates_a_correlated_matrix():
    rows, columns = create_rotated_hessian(12, 300), create_rotated_hessian(8, 300)
    start = jnp.asarray(np.random.default_rng(0).normal(size=(12, 8)), "float32")

    def compute_loss(w):
        return jnp.sum(w * (rows @ w @ columns))

    def compute_final_loss(tx):
        params, state, _ = run_optimizer(tx, compute_loss, start, 300)
        return compute_loss(oa.get_eval_params(state, params))

    rotated = compute_final_loss(oa.adaptive_soap())
    assert rotated < 0.1 * compute_final_loss(oa.adaptive_soap(max_axis_size=1))


def test_zero_gradients_and_the_scale_of_the_loss_do_not_matter():
    rng = np.random.default_rng(0)
    start, grads = rng.normal(size=(3, 3)), 1 + rng.normal(size=(90, 3, 3))
    grads[:30] = 0
    scaled = jnp.float32([grads * scale for scale in (1, 1e-30, 1e30)])
    run = functools.partial(apply_gradients, oa.adaptive_soap(), jnp.float32(start))
    paths, _ = jax.vmap(run)(scaled)
    assert_array_equal(paths[0, 29], jnp.float32(start))
    assert (paths[0, -1] - start).mean() < -0.5
    assert_allclose(paths[1:], jnp.stack([paths[0]] * 2), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("start", [0.0, 0.3])
def test_reaches_weights_far_beyond_their_initial_scale(start):
    expected = jnp.array([[3e3, -1e3], [5e2, 2e3]])
    params, state, _ = run_optimizer(
        oa.adaptive_soap(),
        lambda w: jnp.sum((w - expected) ** 2),
        jnp.full((2, 2), start),
        2000,
    )
    assert_allclose(oa.get_eval_params(state, params), expected, rtol=0.01)


def test_steps_below_the_resolution_of_bfloat16_accumulate():
    params = {dtype: jnp.full(2, 100, dtype) for dtype in ("bfloat16", "float32")}
    grads = jax.tree.map(lambda x: jnp.ones((200, 2), x.dtype), params)
    tx = oa.adaptive_soap(learning_rate_scale=0.05, weight_decay=0.0)
    path, _ = apply_gradients(tx, params, grads)
    # Steps of under half of bfloat16's spacing, which is 0.5, round to nothing.
    step_count = np.sum(abs(np.diff(path["float32"][:, 0])) < 0.25)
    expected = path["float32"][:step_count]
    assert expected.min() < 99.5
    assert_allclose(np.float32(path["bfloat16"][:step_count]), expected, atol=0.3)


def test_eval_params_are_the_polynomial_average_through_wrappers():
    groups = {
        "soap": optax.chain(optax.clip(9.0), oa.adaptive_soap()),
        "sgd": optax.sgd(0.1),
    }
    tx = optax.apply_if_finite(optax.partition(groups, {"a": "soap", "b": "sgd"}), 1)
    start = {"a": jnp.ones(2), "b": jnp.ones(2)}
    params, state, path = run_optimizer(
        tx, lambda p: optax.tree.norm(p) ** 2, start, 40
    )
    iterates = np.vstack([start["a"], path["a"]])
    # Iterate t has weight t (t + 1) ... (t + 9).
    weights = np.prod(np.arange(1.0, 42)[:, None] + np.arange(10), axis=1)
    actual = jax.jit(oa.get_eval_params)(state, params)
    assert_allclose(actual["a"], np.average(iterates, 0, weights), rtol=1e-4)
    assert_array_equal(actual["b"], params["b"])
    with pytest.raises(ValueError, match=r"params\['a'\] of shape \(2,\)"):
        oa.get_eval_params(state, {"b": params["b"]})


def test_eval_params_of_an_nnx_model_keep_its_other_variables():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, oa.adaptive_soap(learning_rate_scale=1e3), wrt=nnx.Param
    )
    for _ in range(2):
        optimizer.update(model, optax.tree.ones_like(nnx.state(model, nnx.Param)))
    averaged = oa.get_eval_params(optimizer, model)
    assert model.bias[0] < averaged.bias[0] < 0
    assert_array_equal(averaged.var[...], model.var[...])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": -1.0}, "weight_decay must be .* got -1.0"),
        ({"learning_rate_scale": np.nan}, "learning_rate_scale must be .* got nan"),
        ({"max_axis_size": 0}, "max_axis_size must be .* got 0"),
        ({"weight_decay_mask": {"v": True}}, r"weight_decay_mask .* params\['w'\]"),
        ({}, "params must not be None"),
    ],
)
def test_invalid_input_is_refused(options, message):
    def update(params):
        tx = oa.adaptive_soap(**options)
        tx.update(params, tx.init(params))

    with pytest.raises(ValueError, match=message):
        update({"w": jnp.ones(2)})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_is_six_floats_per_parameter_plus_bounded_factors(dtype):
    shapes = [(50_000, 512), (12, 512, 2048), (3, 3, 256, 256), (512,), ()]
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    state = jax.eval_shape(oa.adaptive_soap().init, params)

    def count_floats(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 4

    factor_count = count_floats(state.soap_state.kronecker_factors)
    assert count_floats(state) - factor_count < 6 * optax.tree.size(params) + 20
    assert factor_count < 1.5 * optax.tree.size(params)


@pytest.mark.parametrize(
    ("tx", "pattern"), [(oa.adaptive_soap(), "potrf"), (oa.rotated_rprop(), "syevd")]
)
def test_decompositions_depend_on_distinct_shapes_only(tx, pattern):
    def count_decompositions(repeat_count):
        params = [jnp.ones((24, 16)), jnp.ones((16, 24))] * repeat_count
        lowered = (
            jax.jit(tx.update)
            .trace(params, tx.init(params), params)
            .lower(lowering_platforms=("cpu",))
        )
        return len(re.findall(pattern, lowered.as_text()))

    assert 0 < count_decompositions(1) == count_decompositions(10) <= 4


class AllLeafKinds(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(8, (3,))(nn.Embed(50_000, 8)(tokens))
        x += nn.MultiHeadAttention(2)(x)
        stacked = self.param("stacked", nn.initializers.normal(0.3), (3, 8, 8))
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stacked)
        logits = nn.Dense(4, kernel_init=nn.initializers.zeros)(x)
        return self.param("temperature", nn.initializers.ones, ()) * logits


@pytest.mark.slow
def test_trains_every_kind_of_leaf():
    tokens = np.random.default_rng(0).integers(50_000, size=(16, 6))
    model = AllLeafKinds()

    def compute_loss(params):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, tokens % 4
        ).mean()

    start = jax.jit(model.init)(jax.random.key(0), tokens)
    params, state, _ = run_optimizer(oa.adaptive_soap(), compute_loss, start, 80)
    assert compute_loss(oa.get_eval_params(state, params)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_equal_shapes_keep_their_different_shardings(axis_type):
    specs = [P("x", "y"), P("y", "x"), P(None, "x"), P("y")] * 3
    rng, tx = np.random.default_rng(0), oa.adaptive_soap(max_axis_size=4)
    params = list(rng.normal(size=(12, 8, 4)).astype("f4"))
    grads = list(1 + rng.normal(size=(12, 12, 8, 4)).astype("f4"))

    @jax.jit
    def take_step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def train(put_on_devices):
        carry = put_on_devices(params), tx.init(put_on_devices(params))
        for step_grads in grads:
            carry = jax.block_until_ready(
                take_step(*carry, put_on_devices(list(step_grads)))
            )
        return carry

    expected, _ = train(jax.device_put)
    mesh = jax.make_mesh(
        (2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")
    )
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    # The contract's test of meshes covers jax.set_mesh.
    actual, state = train(lambda tree: jax.device_put(tree, shardings))
    assert_allclose(
        np.subtract(actual, params), np.subtract(expected, params), atol=1e-5
    )
    trees = actual, *state.soap_state[:3], state.annealing_state.last_direction
    for tree in *trees, state.start_params, state.average_params:
        for leaf, sharding in zip(tree, shardings, strict=True):
            assert leaf.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.slow
def test_equinox_model_with_a_module_as_its_mask():
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    mask = jax.tree.map(lambda x: x.ndim > 1, params)
    tx = oa.adaptive_soap(weight_decay=1e3, weight_decay_mask=mask)
    updates, state = tx.update(optax.tree.zeros_like(params), tx.init(params), model)
    averaged = oa.get_eval_params(state, eqx.apply_updates(model, updates))
    assert averaged.activation is model.activation
    assert (abs(averaged.layers[0].weight) < abs(model.layers[0].weight)).all()
    assert_array_equal(averaged.layers[0].bias, model.layers[0].bias)
