import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

import optax_adaptive as oa
from examples import svrg_reestimate
from tests.helpers import apply_gradients, load_recording

TRACES = load_recording("svrg_traces")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 4))
SCORES = X @ RNG.normal(size=(4, 3)) + RNG.normal(size=(240, 3))
PENALTY = 0.05
BATCHES = np.arange(240).reshape(-1, 8)
ALL_ROWS = slice(None)


def compute_ridge_loss(w, rows=ALL_ROWS):
    residuals = jnp.asarray(X)[rows] @ w - jnp.asarray(SCORES)[rows, 0]
    return jnp.mean(residuals**2) / 2 + PENALTY * jnp.sum(w**2) / 2


RIDGE_OPTIMUM = linear_model.Ridge(240 * PENALTY, fit_intercept=False)
RIDGE_OPTIMUM = RIDGE_OPTIMUM.fit(X, SCORES[:, 0]).coef_


def take_step(tx, loss, carry, rows):
    params, state = carry
    batch_loss = functools.partial(loss, rows=rows)
    grads = jax.grad(batch_loss)(params)
    updates, state = tx.update(grads, state, params, value_fn=batch_loss)
    return (optax.apply_updates(params, updates), state), None


def train(tx, loss, params, epochs=30):
    rows = np.random.default_rng(1).integers(240, size=(epochs * 30, 8))
    body = functools.partial(take_step, tx, loss)
    return jax.lax.scan(body, (params, tx.init(params)), rows)[0][0]


def get_sigmoid_settings(settings):
    names = ("sigmoid_max", "sigmoid_min", "sigmoid_scale", "initial_time")
    return {name: settings[name] for name in names}


@pytest.mark.parametrize("name", [name for name in TRACES if "asvrg" in name])
def test_replays_elastix(name, enable_x64):
    trace, settings = TRACES[name], TRACES[name]["settings"]
    epoch_length = settings["inner_iterations"]
    closed_form = trace.get("closed_form")

    def compute_cost(x):
        if closed_form is None:
            return 0.0 * x.sum()
        return (
            np.array(closed_form["c"][1:]) @ (x - np.array(closed_form["x_true"]))
        ) ** 2

    def create_optimizer(gain):
        return oa.adaptive_svrg(
            gain,
            jax.grad(compute_cost),
            epoch_length=epoch_length,
            weight=0.8,
            offset=settings["A"],
            power=settings["alpha"],
            scales=settings["scales"] and np.array(settings["scales"]),
            **get_sigmoid_settings(settings),
        )

    def step_fn(carry, inputs):
        (x, state), (gain, logged_grad) = carry, inputs
        # The log holds corrected gradients. A zero cost only multiplies them by 0.8.
        grad = jax.grad(compute_cost)(x) if closed_form else logged_grad / 0.8
        update, state = create_optimizer(gain).update(
            grad, state, x, value_fn=compute_cost
        )
        return (x + update, state), (x + update, oa.diagnostics(state))

    x = np.array(trace["x"][0])
    gains = np.repeat(
        settings.get("a_per_epoch", [settings["a"]] * (60 // epoch_length)),
        epoch_length,
    )
    # elastix ignores the initial time in the first epoch.
    state = oa.reset_time(create_optimizer(1.0).init(x), 0.0)
    inputs = gains, None if closed_form else np.array(trace["g"])
    iterates, history = jax.lax.scan(step_fn, (x, state), inputs)[1]
    assert_allclose(history.gain, trace["step"], rtol=1e-7)
    assert_allclose(iterates, trace["x"][1:], atol=1e-8, rtol=0)
    same_epoch = np.arange(1, 60) % epoch_length > 0
    assert_allclose(
        history.time[:-1][same_epoch],
        np.array(trace["time"][1:])[same_epoch],
        atol=1e-6,
    )


@pytest.mark.parametrize("name", [name for name in TRACES if "psgd" in name])
def test_replays_preconditioned_elastix_through_scales(name, enable_x64):
    trace, settings = TRACES[name], TRACES[name]["settings"]
    tx = oa.adaptive_sgd(
        settings["noise_factor"] * settings["a"] * settings["A"],
        offset=settings["A"] - 1,
        power=1.0,
        scales=1 / np.array(settings["preconditioner"]),
        **get_sigmoid_settings(settings),
    )
    iterates, history = apply_gradients(
        tx, np.array(trace["x"][0]), trace["g"], observe_fn=oa.diagnostics
    )
    assert_allclose(history.time, trace["time"], atol=1e-6)
    assert_allclose(iterates, trace["x"][1:], atol=1e-6, rtol=0)


def test_corrected_gradients_average_to_the_full_gradient():
    tx, anchor, w = oa.svrg(), jnp.ones(4), jnp.arange(4.0)
    state = oa.refresh_anchor(tx.init(w), anchor, jax.grad(compute_ridge_loss)(anchor))
    (new_params, _), _ = jax.vmap(
        functools.partial(take_step, tx, compute_ridge_loss, (w, state))
    )(BATCHES)
    assert_allclose(new_params.mean(0) - w, jax.grad(compute_ridge_loss)(w), atol=1e-5)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "softmax"])
def test_reaches_the_optimum_where_sgd_stalls(kind, enable_x64):
    loss, expected = compute_ridge_loss, RIDGE_OPTIMUM
    if kind != "ridge":
        labels = SCORES.argmax(1) if kind == "softmax" else SCORES[:, 0] > 0
        model = linear_model.LogisticRegression(
            fit_intercept=False, solver="newton-cg", tol=1e-12
        )
        weights = np.full(len(X), 1 / (len(X) * PENALTY))
        expected = model.fit(X, labels, weights).coef_.T.squeeze()
        cross_entropy = {
            "logistic": optax.sigmoid_binary_cross_entropy,
            "softmax": optax.softmax_cross_entropy_with_integer_labels,
        }[kind]

        def loss(w, rows=ALL_ROWS):
            data_loss = cross_entropy(
                jnp.asarray(X)[rows] @ w, jnp.asarray(labels)[rows]
            )
            return data_loss.mean() + PENALTY * jnp.sum(w**2) / 2

    def compute_batch_loss(w, key):
        return loss(w, jax.random.randint(key, (8,), 0, 240))

    start = jnp.zeros(expected.shape)
    settings = oa.estimate_gain(
        compute_batch_loss, start, jax.random.key(0), max_step=1.0
    )
    tx = oa.adaptive_svrg(full_grad_fn=jax.grad(loss), epoch_length=30, **settings)
    assert_allclose(train(tx, loss, start, 50), expected, atol=1e-9, rtol=0)
    sgd_params = train(oa.adaptive_sgd(**settings), loss, start, 50)
    assert np.abs(sgd_params - expected).max() > 1e-3


def test_manual_refresh_equals_scheduled_refresh():
    scheduled_tx = oa.adaptive_svrg(2.0, jax.grad(compute_ridge_loss), epoch_length=30)
    tx = optax.inject_hyperparams(oa.adaptive_svrg)(2.0)
    step_fn = jax.jit(
        functools.partial(take_step, tx, compute_ridge_loss), donate_argnums=0
    )
    params = jnp.zeros(4)
    state = tx.init(params)
    for index, rows in enumerate(np.random.default_rng(1).integers(240, size=(60, 8))):
        if index % 30 == 0:
            state = oa.refresh_anchor(
                state, params, jax.grad(compute_ridge_loss)(params)
            )
        (params, state), _ = step_fn((params, state), rows)
    assert_allclose(
        params, train(scheduled_tx, compute_ridge_loss, jnp.zeros(4), 2), rtol=1e-5
    )


def test_gradients_pass_unchanged_before_the_first_anchor():
    tx = oa.svrg()
    update, _ = tx.update(3.0, tx.init(1.0), 1.0, value_fn=jnp.log)
    assert update == 3


def test_full_gradient_runs_once_per_epoch():
    calls = []

    def compute_full_grad(w):
        jax.debug.callback(lambda: calls.append(1))
        return w

    tx = optax.chain(oa.svrg(compute_full_grad, epoch_length=7), optax.sgd(0.1))
    train(tx, compute_ridge_loss, jnp.zeros(4), 1)
    jax.effects_barrier()
    assert len(calls) == 5


def test_frozen_leaves():
    def loss(params, rows=ALL_ROWS):
        return compute_ridge_loss(params["free"] + params["frozen"], rows)

    groups = {"free": oa.adaptive_sgd(2.0), "frozen": optax.set_to_zero()}
    tx = optax.chain(
        oa.svrg(jax.grad(loss), epoch_length=30),
        optax.partition(groups, {"free": "free", "frozen": "frozen"}),
    )
    actual = train(tx, loss, {"free": jnp.zeros(4), "frozen": jnp.ones(4)})
    assert_array_equal(actual["frozen"], 1)
    assert_allclose(actual["free"], RIDGE_OPTIMUM - 1, atol=1e-5)


def test_complex_run_equals_the_real_one():
    def loss(z, rows=ALL_ROWS):
        return compute_ridge_loss(jnp.concatenate([z.real, z.imag]), rows)

    def compute_conjugate_grad(z):
        return jax.grad(loss)(z).conj()

    conjugate = optax.stateless(lambda grads, _: grads.conj())
    tx = optax.chain(
        conjugate, oa.adaptive_svrg(2.0, compute_conjugate_grad, epoch_length=30)
    )
    z = train(tx, loss, jnp.zeros(2, "c8"), 2)
    tx = oa.adaptive_svrg(2.0, jax.grad(compute_ridge_loss), epoch_length=30)
    assert_allclose(
        np.r_[z.real, z.imag], train(tx, compute_ridge_loss, jnp.zeros(4), 2), rtol=1e-5
    )


@pytest.mark.slow
def test_whole_equinox_model_as_params():
    model = eqx.nn.MLP(4, "scalar", 2, 1, key=jax.random.key(0))

    def loss(model, rows=ALL_ROWS):
        return jnp.mean((jax.vmap(model)(X[rows]) - 1) ** 2)

    tx = oa.svrg(eqx.filter_grad(loss), epoch_length=5)
    batch_loss = functools.partial(loss, rows=BATCHES[0])
    grads, state = eqx.filter_grad(batch_loss)(model), eqx.filter(model, eqx.is_array)
    updates, _ = eqx.filter_jit(tx.update)(
        grads, tx.init(state), model, value_fn=batch_loss
    )
    assert eqx.tree_equal(updates, eqx.filter_grad(loss)(model), atol=1e-6)


def test_refreshing_inside_an_nnx_optimizer():
    model = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, optax.chain(oa.svrg(), optax.sgd(1.0)), wrt=nnx.Param
    )

    def loss(params, rows=ALL_ROWS):
        return compute_ridge_loss(jax.tree.leaves(params)[0][:, 0], rows)

    params, start = nnx.state(model), model.kernel[:, 0]
    full_grad = jax.grad(loss)(params)
    optimizer.opt_state = oa.refresh_anchor(optimizer.opt_state, params, full_grad)
    batch_loss = functools.partial(loss, rows=BATCHES[0])
    optimizer.update(model, jax.grad(batch_loss)(params), value_fn=batch_loss)
    assert_allclose(
        model.kernel[:, 0], start - jax.grad(compute_ridge_loss)(start), atol=1e-6
    )


@pytest.mark.parametrize(
    ("call_fn", "message"),
    [
        (lambda: oa.svrg(jnp.sin), "epoch_length"),
        (lambda: oa.svrg(jnp.sin, epoch_length=0), "epoch_length"),
        (lambda: oa.svrg(jnp.sin, epoch_length=2.5), "positive integer"),
        (lambda: oa.svrg(jnp.ones(2), epoch_length=2), "full_grad_fn"),
        (lambda: oa.svrg(weight=-1.0), "weight"),
        (lambda: oa.svrg().update(1.0, oa.svrg().init(1.0), 1.0), "value_fn="),
        (lambda: oa.refresh_anchor(optax.sgd(1.0).init(1.0), 1.0, 1.0), "no svrg"),
        (lambda: oa.refresh_anchor(oa.svrg().init(1.0), 1.0, (1.0, 1.0)), "leaves"),
        (lambda: oa.refresh_anchor(oa.svrg().init(1.0), 1.0, np.ones(2)), "shape"),
        (lambda: oa.refresh_anchor(oa.svrg().init(1.0), np.ones(2), 1.0), "shape"),
    ],
)
def test_invalid_arguments_are_named(call_fn, message):
    with pytest.raises(ValueError, match=message):
        call_fn()


@pytest.mark.slow
def test_example_that_estimates_every_epoch_converges():
    gains, norms = np.array(list(svrg_reestimate.train(epochs=15))).T
    assert norms[-1] < 1e-4 * norms[0]
    assert len(set(gains)) == 15


@pytest.mark.parametrize(
    "wrap_fn",
    [
        lambda tx: optax.chain(optax.clip_by_global_norm(0.05), tx),
        lambda tx: optax.chain(optax.clip(0.05), tx),
        lambda tx: optax.chain(optax.scale(0.1), tx),
    ],
    ids=["clip_by_global_norm", "clip", "scale"],
)
def test_altered_gradients_disable_the_correction(wrap_fn):
    tx = oa.adaptive_svrg(2.0, jax.grad(compute_ridge_loss), epoch_length=30)
    actual = train(wrap_fn(tx), compute_ridge_loss, jnp.zeros(4), 10)
    expected = train(
        wrap_fn(oa.adaptive_sgd(2.0)), compute_ridge_loss, jnp.zeros(4), 10
    )
    assert_allclose(actual, expected, rtol=1e-4)


def test_inactive_clipping_keeps_the_correction():
    tx = oa.adaptive_svrg(2.0, jax.grad(compute_ridge_loss), epoch_length=30)
    tx = optax.chain(optax.clip_by_global_norm(100.0), tx)
    assert_allclose(
        train(tx, compute_ridge_loss, jnp.zeros(4)), RIDGE_OPTIMUM, atol=1e-5
    )


def test_enclosing_multi_steps_converges():
    tx = optax.MultiSteps(
        oa.adaptive_svrg(2.0, jax.grad(compute_ridge_loss), epoch_length=30), 8
    )
    assert_allclose(
        train(tx, compute_ridge_loss, jnp.zeros(4), 100), RIDGE_OPTIMUM, atol=0.1
    )
