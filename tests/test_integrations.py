"""Integration with the libraries that call an Optax optimizer."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
import orbax.checkpoint as ocp
import pytest
from chex import assert_trees_all_equal
from flax import nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import optax_adaptive as oa

X = np.random.default_rng(0).normal(size=(32, 2)).astype("f4")
W = np.array([[0.5], [-1.0]], "f4")
Y = X @ W + 0.25

OPTIMIZERS = {
    "rprop_plus": oa.rprop_plus(),
    "bounded": oa.rprop_plus(lower=-5.0, upper=5.0),
    "rotated_rprop": oa.rotated_rprop(),
    "adaptive_sgd": oa.adaptive_sgd(1.5),
    "with_adaptive_gain": oa.with_adaptive_gain(optax.sgd(0.2, momentum=0.5)),
}
parametrize_optimizers = pytest.mark.parametrize(
    "tx", OPTIMIZERS.values(), ids=OPTIMIZERS
)
parametrize_with_value = pytest.mark.parametrize(
    "tx", [*OPTIMIZERS.values(), oa.irprop_plus()], ids=[*OPTIMIZERS, "irprop_plus"]
)


def compute_mse(predictions):
    return jnp.mean((predictions - Y) ** 2)


def run_nnx_steps(model, optimizer, steps):
    @nnx.jit
    def take_step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: compute_mse(m(X)))(model)
        optimizer.update(model, grads, value=value)

    for _ in range(steps):
        take_step(model, optimizer)


@parametrize_with_value
def test_nnx(tx, tmp_path):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    template = jax.tree.map(jnp.zeros_like, nnx.state(optimizer))
    run_nnx_steps(model, optimizer, 120)
    assert_allclose(model.kernel[...], W, atol=1e-3)

    result = oa.diagnostics(optimizer)
    assert isinstance(
        result.max_step_size if result.gain is None else result.gain, jax.Array
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(optimizer))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", template)
    assert_trees_all_equal(restored, nnx.state(optimizer))


@pytest.mark.parametrize("convert_fn", [lambda s: s, nnx.as_pure, nnx.to_pure_dict])
def test_nnx_settings_per_leaf(convert_fn):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    limit = convert_fn(
        jax.tree.map(lambda p: jnp.full_like(p, 0.125), nnx.state(model))
    )
    tx = oa.rprop_plus(limit, min_step_size=limit, upper=limit)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    run_nnx_steps(model, optimizer, 20)
    assert model.kernel[0, 0] == 0.125
    assert oa.diagnostics(optimizer).max_step_size >= 0.125


def test_nnx_time_can_be_reset():
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, oa.adaptive_sgd(1, initial_time=9), wrt=nnx.Param)
    optimizer.opt_state = oa.reset_time(optimizer.opt_state)
    run_nnx_steps(model, optimizer, 1)
    assert oa.diagnostics(optimizer).time == 0


@parametrize_optimizers
def test_linen_train_state(tx):
    model = nn.Dense(1)
    params = model.init(jax.random.key(0), X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @jax.jit
    def take_step(state):
        grads = jax.grad(lambda p: compute_mse(state.apply_fn(p, X)))(state.params)
        return state.apply_gradients(grads=grads)

    for _ in range(120):
        state = take_step(state)
    assert_allclose(state.params["params"]["kernel"], W, atol=1e-3)


@parametrize_with_value
def test_equinox_model_with_functions_in_it(tx):
    model = eqx.nn.MLP(2, 1, 0, 0, key=jax.random.key(0))
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def take_step(model, state):
        value, grads = eqx.filter_value_and_grad(lambda m: compute_mse(jax.vmap(m)(X)))(
            model
        )
        updates, state = tx.update(grads, state, model, value=value)
        return eqx.apply_updates(model, updates), state

    for _ in range(120):
        model, state = take_step(model, state)
    assert_allclose(model.layers[0].weight, W.T, atol=1e-3)


@parametrize_with_value
@pytest.mark.slow
def test_optimistix_with_implicit_derivative(tx):
    def solve(shift):
        solver = optimistix.OptaxMinimiser(tx, rtol=1e-6, atol=1e-6)
        return optimistix.minimise(
            lambda p, shift: compute_mse(X @ p[0] + p[1] - shift),
            solver,
            (jnp.zeros((2, 1)), jnp.zeros(())),
            shift,
            max_steps=1000,
        ).value[1]

    assert_allclose(jax.value_and_grad(solve)(1.0), (1.25, 1), atol=1e-3)


@parametrize_with_value
def test_numpyro_svi(tx):
    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.sample("observed", dist.Normal(mean, 1), obs=3.0)

    svi = SVI(model, AutoDelta(model), tx, Trace_ELBO())
    result = svi.run(jax.random.key(0), 150, progress_bar=False)
    assert_allclose(result.params["mean_auto_loc"], 1.5, atol=1e-3)


def test_diagnostics_through_wrappers_under_jit():
    tx = optax.inject_hyperparams(oa.adaptive_sgd)(3.0)
    tx = optax.MultiSteps(optax.chain(optax.clip(9.0), tx), 1)
    state = tx.init(jnp.zeros(()))
    for grad in jnp.array([1.0, -2.0, 4.0]):
        update, state = tx.update(grad, state)
        result = jax.jit(oa.diagnostics)(state)
        assert_allclose(update, -result.gain * grad, rtol=1e-6)
    assert result.time == 2
    assert result.step_sizes is None


def test_groups_keep_their_own_settings_and_diagnostics():
    params = dict.fromkeys("abcd", jnp.zeros(2))
    rprop = oa.rprop_plus({"a": 0.5, "b": 2.0, "c": 8.0, "d": 8.0}, lower={"a": -0.25})
    groups = {"a": rprop, "b": oa.rprop_plus(2.0)}
    groups |= {"c": oa.adaptive_sgd(1, initial_time=3), "d": oa.adaptive_sgd(1)}
    tx = optax.partition(groups, {key: key for key in params})
    updates, state = tx.update(optax.tree.ones_like(params), tx.init(params), params)
    result = oa.diagnostics(state)
    assert_allclose(updates["a"], -0.25)
    assert_allclose(result.time, [3, 0])
    assert_allclose(result.step_sizes[0]["a"], 0.5)
    assert result.max_step_size == 2
