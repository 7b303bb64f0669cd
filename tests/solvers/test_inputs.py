"""`minimize` reads its data anew at each call, in whatever form users hold it."""

import dataclasses
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa

slow = pytest.mark.slow


@pytest.fixture
def compilations():
    events = []

    def record(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@dataclasses.dataclass
class Loss:
    """An unhashable callable."""

    target: np.ndarray
    offset: float

    def __call__(self, x):
        return jnp.sum((x - self.target - self.offset) ** 2)


def test_changed_data_is_seen_without_compiling(compilations):
    loss = Loss(np.array([1.0, 2.0]), 0.0)
    assert_allclose(oa.minimize(loss, np.zeros(2)).params, [1, 2], atol=1e-5)
    compilations.clear()
    loss.target[0] = 7
    assert_allclose(oa.minimize(loss, np.zeros(2)).params, [7, 2], atol=1e-5)
    loss.offset = 1.0
    assert_allclose(oa.minimize(loss, np.zeros(2)).params, [8, 3], atol=1e-5)
    result = oa.minimize(lambda x: Loss(np.ones(2), 3.0)(x), np.zeros(2))
    assert_allclose(result.params, 4, atol=1e-5)
    assert not compilations


def test_resuming_on_changed_data_starts_anew():
    first = oa.minimize(Loss(np.ones(2), 0.0), np.zeros(2))
    second = oa.minimize(Loss(np.ones(2), 5.0), first.params, state=first.state)
    assert second.converged
    assert_allclose(second.params, 6, atol=1e-5)


def test_closure_and_its_data_are_released():
    loss = Loss(np.ones(2), 1.0)
    oa.minimize(loss, np.zeros(2))
    references = weakref.ref(loss), weakref.ref(loss.target)
    del loss
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@slow
def test_data_inside_a_scan_or_a_custom_rule_is_seen():
    def create_loss(target):
        @jax.custom_vjp
        def compute_square(x):
            return (x - target) ** 2

        compute_square.defvjp(
            lambda x: (compute_square(x), x), lambda x, g: (2 * g * (x - target),)
        )
        return lambda x: jax.lax.scan(
            lambda total, _: (total + compute_square(x), None), 0.0, length=2
        )[0]

    for target in (1.0, 5.0):
        assert_allclose(oa.minimize(create_loss(target), 0.0).params, target, atol=1e-4)


@slow
def test_optimizer_is_traced_anew(compilations):
    def fit(rate):
        return oa.minimize(Loss(np.ones(2), 0.0), [0, 0], optax.sgd(rate), max_steps=1)

    assert_allclose(fit(0.1).params, 0.2)
    compilations.clear()
    assert_allclose(fit(0.2).params, 0.4)
    assert not compilations


X = np.arange(6.0)
Y = 3 + 2 * X + np.array([1, -1, 0, 0, -1, 1])
FRAME = pd.DataFrame({"one": np.ones(6), "x": X, "y": Y})


def compute_line_loss(p, x, y):
    return jnp.sum((p[0] + p[1] * x - y) ** 2)


@pytest.mark.parametrize(
    ("start", "args"),
    [
        (np.array([0, 1]), (X, Y)),
        ([0, 1], (X.tolist(), Y.tolist())),
        (pd.Series([0, 1]), (FRAME["x"], FRAME["y"])),
        pytest.param((0, 1.0), (list(range(6)), Y), marks=slow),
    ],
)
def test_integers_lists_and_series(start, args):
    result = oa.minimize(compute_line_loss, start, args=args)
    assert_allclose(result.params, [3, 2], rtol=1e-4)
    assert isinstance(result.params, list) == isinstance(start, list)


@slow
@pytest.mark.parametrize(
    "compute_residuals",
    [
        lambda p, table: p[0] + p[1] * table["x"] - table.y,
        lambda p, table: table[["one", "x"]] @ p - table.to_numpy()[:, 2],
        lambda p, table: jnp.dot(table, jnp.append(p, -1)),
    ],
)
def test_data_frame(compute_residuals):
    result = oa.minimize(
        lambda *args: jnp.sum(compute_residuals(*args) ** 2), [0, 0], args=(FRAME,)
    )
    assert_allclose(result.params, [3, 2], rtol=1e-4)


def test_int64_data_never_wraps():
    times = (1.7e12 + 1e8 * np.arange(6)).astype(np.int64)
    for data in (times, pd.Series(times), times.tolist()):
        with pytest.raises(ValueError, match=r"args\[0\] has dtype int64"):
            oa.minimize(compute_line_loss, [0, 0], args=(data, Y))
    for data in (times, times[0]):
        with pytest.raises(ValueError, match="int64"):
            oa.minimize(lambda p, x=data: compute_line_loss(p, x, Y), [0, 0])


INPUTS = np.linspace(-1, 2, 50, dtype="f4")[:, None]


@slow
@pytest.mark.parametrize("use_running_average", [True, False])
def test_nnx_model_trains_only_its_parameters(use_running_average):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(1, 4, rngs=rngs),
        nnx.BatchNorm(4, use_running_average=use_running_average, rngs=rngs),
        nnx.Dropout(0.5, deterministic=True, rngs=rngs),
        nnx.tanh,
        nnx.Linear(4, 1, rngs=rngs),
    )

    def compute_loss(model):
        return jnp.mean((model(INPUTS) - np.sin(3 * INPUTS)) ** 2)

    kernel = np.array(model.layers[0].kernel[...])
    fixed = {"layers": {4: {"bias": True}}}
    result = oa.minimize(compute_loss, model, fixed=fixed, max_steps=1000)
    assert result.value < 1e-2
    assert not result.params.layers[1].mean[...].any()
    assert not result.params.layers[4].bias[...].any()
    assert_allclose(compute_loss(result.params), result.value, atol=1e-5)
    assert_array_equal(model.layers[0].kernel[...], kernel)


@slow
def test_equinox_model_trains_only_its_arrays():
    class Model(eqx.Module):
        network: eqx.nn.MLP
        dropout: eqx.nn.Dropout
        counter: jax.Array

        def __call__(self, x):
            return self.dropout(self.network(x), inference=True) + self.dropout.p

    network = eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    model = Model(network, eqx.nn.Dropout(0.25), jnp.int32(3))
    result = oa.minimize(
        lambda model: jnp.mean((jax.vmap(model)(INPUTS) - np.sin(3 * INPUTS)) ** 2),
        model,
        max_steps=200,
    )
    assert result.value < 1e-2
    assert (result.params.dropout.p, result.params.counter) == (0.25, 3)
    assert result.params.network.activation is jnp.tanh


def test_argument_changed_in_place_is_seen_although_jax_has_converted_it():
    targets = Y.copy()
    compute_total = jax.jit(lambda x: x * targets)
    compute_total(1.0)
    targets += 1
    result = oa.minimize(compute_line_loss, [0, 0], args=(X, targets))
    assert_allclose(result.params, [4, 2], rtol=1e-4)
