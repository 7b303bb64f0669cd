"""The options of `minimize`, with the default solver and with Optax optimizers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa
from optax_adaptive import StopReason
from tests.helpers import compute_rosenbrock, run_optimizer

slow = pytest.mark.slow
START = np.array([-1.2, 1.0], "f4")
RPROP = oa.rprop_plus()


def compute_quadratic_loss(x, scale=1.0, offset=0.0):
    return scale * (jnp.sum((x - jnp.array([2.0, 1.0])) ** 2) + offset)


@slow
@pytest.mark.parametrize("optimizer", [None, RPROP, optax.lbfgs(), optax.adam(0.1)])
def test_stops_early_whatever_the_units_of_the_loss(optimizer):
    for scale in [1e-20, 1.0, 1e20] if optimizer in (None, RPROP) else [1.0]:
        for offset in (0.0, 1e3):
            args = scale, offset
            result = oa.minimize(compute_quadratic_loss, START, optimizer, args=args)
            assert result.converged
            assert result.steps < 500
            assert "Converged" in str(result.stop_reason)
            assert_allclose(result.params, [2, 1], atol=1e-2 if offset else 7e-4)


@pytest.mark.parametrize("use_jit", [False, pytest.param(True, marks=slow)])
def test_matches_a_hand_loop_and_returns_its_best_point(use_jit):
    calls = []

    def fit(start):
        options = {"history": True, "callback": lambda *call: calls.append(call)}
        return oa.minimize(compute_rosenbrock, start, RPROP, max_steps=25, **options)

    result = jax.jit(fit)(START) if use_jit else fit(START)
    jax.effects_barrier()
    _, state, path = run_optimizer(RPROP, compute_rosenbrock, START, 25)
    path = np.r_[[START], path]
    losses = jax.vmap(compute_rosenbrock)(path)
    assert (result.steps, result.converged) == (25, False)
    assert result.stop_reason == StopReason.STEP_LIMIT
    assert_array_equal(result.params, path[losses.argmin()])
    assert_allclose(result.value, losses.min(), rtol=1e-6)
    assert_allclose(result.history.loss, losses[:-1], rtol=1e-6)
    assert result.history.step_size[-1] == oa.diagnostics(state).max_step_size
    assert [step for step, _, _ in calls] == list(range(25))
    assert_array_equal([params for _, params, _ in calls], path[:-1])


@pytest.mark.parametrize(
    "optimizer", [None, pytest.param(oa.irprop_plus(), marks=slow)]
)
@pytest.mark.parametrize("chunk_length", [1, 7])
def test_run_in_chunks_equals_one_run(optimizer, chunk_length):
    loss = compute_quadratic_loss if optimizer else compute_rosenbrock
    expected = oa.minimize(loss, START, optimizer)
    result = oa.minimize(loss, START, optimizer, max_steps=0)
    while not result.converged and result.state.total_steps <= expected.steps:
        options = {"state": result.state, "max_steps": chunk_length}
        result = oa.minimize(loss, result.params, optimizer, **options)
    assert expected.converged
    assert result.converged
    assert_allclose(result.params, expected.params, atol=1e-5)


@slow
@pytest.mark.parametrize("optimizer", [None, RPROP])
def test_each_rule_can_be_chosen_or_turned_off(optimizer):
    def run(**chosen):
        off = {"gradient_tolerance": 0.0, "step_tolerance": 0.0, "loss_tolerance": 0.0}
        options = {"args": (1.0, 1.0), "max_steps": 900} | off | chosen
        return oa.minimize(compute_quadratic_loss, START, optimizer, **options)

    assert run().steps == 900
    for chosen, reason in [
        ({"gradient_tolerance": 1e-3}, StopReason.GRADIENT_TOLERANCE),
        ({"step_tolerance": 1e-3}, StopReason.MIN_STEP_SIZE),
        ({"loss_tolerance": 1e-4}, StopReason.NO_PROGRESS),
    ]:
        result = run(**chosen)
        assert result.stop_reason == reason
        assert result.steps < 150
        assert_allclose(result.params, [2, 1], atol=1e-2)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(1e-12),
        optax.sgd(1.0),
        pytest.param(oa.rprop_plus(max_step_size=1e-12), marks=slow),
        pytest.param(
            oa.rprop_plus(is_feasible=lambda x: x @ x <= 1, lower=-5.0), marks=slow
        ),
    ],
)
def test_stuck_optimizer_is_not_converged(optimizer):
    result = oa.minimize(compute_quadratic_loss, np.full(2, 0.5), optimizer)
    assert result.stop_reason == StopReason.STALLED
    assert_allclose(result.value, compute_quadratic_loss(result.params), rtol=1e-6)


@slow
def test_given_optimizer_is_not_converged_on_a_saddle():
    def compute_loss(x):
        return x[0] ** 2 + jnp.cos(x[1])

    result = oa.minimize(compute_loss, np.array([1.0, 0.0]), RPROP)
    assert result.stop_reason == StopReason.STALLED


@slow
@pytest.mark.parametrize(
    "optimizer", [oa.rprop_plus(1e-15), optax.MultiSteps(optax.sgd(0.1), 2)]
)
def test_slow_optimizer_is_not_stalled(optimizer):
    result = oa.minimize(compute_quadratic_loss, START, optimizer)
    assert result.converged
    assert_allclose(result.params, [2, 1], rtol=1e-5)


def test_divergence_returns_a_finite_point():
    result = oa.minimize(compute_rosenbrock, START, optax.sgd(1.0))
    assert result.stop_reason == StopReason.NON_FINITE
    assert_array_equal(result.params, START)


@pytest.mark.parametrize("use_jit", [True, False])
@slow
def test_each_of_a_thousand_starts_has_its_own_status(use_jit):
    starts = np.random.default_rng(0).uniform(-2, 2, (1000, 2)).astype("f4")
    starts[3] = np.nan
    fit = jax.vmap(lambda x: oa.minimize(compute_rosenbrock, x))
    results = jax.jit(fit)(starts) if use_jit else fit(starts)
    assert_array_equal(results.converged, np.arange(1000) != 3)
    assert_allclose(np.delete(results.params, 3, axis=0), 1, atol=1e-3)
    assert results.steps[3] == 0
    assert "Non-finite" in str(results.stop_reason[3])
    assert "1 x Non-finite" in str(results.stop_reason)
    assert len(np.unique(results.steps)) > 3


@slow
@pytest.mark.parametrize("optimizer", [None, RPROP])
def test_nested_vmap_with_history(optimizer):
    def fit(a, b):
        return oa.minimize(
            lambda x: (x - a) ** 2 + (x - b) ** 2,
            0.0,
            optimizer,
            max_steps=300,
            history=True,
        )

    a, b = np.linspace(1, 2, 20), np.linspace(3, 4, 30)
    results = jax.vmap(jax.vmap(fit, (None, 0)), (0, None))(a, b)
    assert results.converged.all()
    assert_allclose(results.params, (a[:, None] + b[None]) / 2, atol=2e-3)
    assert_array_equal(np.isfinite(results.history.loss).sum(-1), results.steps)


@pytest.mark.parametrize("is_given", [False, pytest.param(True, marks=slow)])
def test_optimum_on_a_bound(is_given):
    points = []
    box = {"lower": {"x": None, "y": -1.0}, "upper": {"x": 0.7, "y": None}}

    def compute_loss(p):
        jax.debug.callback(points.append, p["x"])
        return compute_rosenbrock(jnp.stack([p["x"], p["y"]]))

    options = {"optimizer": optax.chain(oa.irprop_plus(**box))} if is_given else box
    result = oa.minimize(compute_loss, {"x": 0.0, "y": 0.0}, **options)
    jax.effects_barrier()
    assert result.converged
    assert max(points) == result.params["x"] == np.float32(0.7)
    assert_allclose(result.params["y"], 0.49, rtol=1e-4)


@slow
def test_corner_with_maximize_from_outside():
    options = {"lower": 0.0, "upper": [9.0, 0.5], "maximize": True}
    result = oa.minimize(compute_quadratic_loss, np.array([9.0, -0.3]), **options)
    assert result.converged
    assert_array_equal(result.params, [9, 0])
    assert result.value == 50


@pytest.mark.parametrize("optimizer", [None, pytest.param(optax.adam(0.1), marks=slow)])
def test_fixed_leaves_and_elements_with_aux(optimizer):
    def compute_loss(p):
        residuals = jnp.r_[p["w"] - 1, p["w"].sum() + p["a"] + p["b"], p["b"]]
        return jnp.sum(residuals**2), {"residuals": residuals}

    start = {"a": 2.0, "b": 0.0, "w": np.array([5.0, 0.0])}
    fixed = {"a": True, "w": [True, False]}
    result = oa.minimize(compute_loss, start, optimizer, fixed=fixed, has_aux=True)
    assert result.converged
    assert (result.params["a"], result.params["w"][0]) == (2, 5)
    expected = {"a": 2, "b": -8 / 3, "w": np.array([5, -5 / 3])}
    chex.assert_trees_all_close(result.params, expected, atol=1e-2)
    assert_allclose(
        result.aux["residuals"], compute_loss(result.params)[1]["residuals"]
    )


@pytest.mark.parametrize("use_jit", [False, pytest.param(True, marks=slow)])
def test_each_call_shows_its_own_progress_bar(use_jit, capsys):
    def fit(start):
        return oa.minimize(compute_rosenbrock, start, progress=True)

    for start in (START, -START):
        result = jax.jit(fit)(start) if use_jit else fit(start)
        jax.effects_barrier()
        assert f"{result.steps}/{result.steps}" in capsys.readouterr().err


def test_interrupt_leaves_the_best_point_and_closes_the_bar(capsys):
    def interrupt(step, params, value):
        if step == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        oa.minimize(compute_rosenbrock, START, callback=interrupt, progress=True)
    result = caught.value.result
    assert (result.stop_reason, result.steps) == (StopReason.INTERRUPTED, 10)
    assert result.value < compute_rosenbrock(START)
    assert capsys.readouterr().err.endswith("\n")
    assert oa.minimize(compute_rosenbrock, result.params, state=result.state).converged


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fun": lambda x: x}, "one real scalar"),
        ({"fun": lambda x: (x[0], x)}, "has_aux=True"),
        ({"has_aux": True}, r"must return \(loss, aux\)"),
        ({"fun": 3.0}, "fun must be callable"),
        ({"params": {"a": "1"}}, r"params\['a'\] must be a number"),
        ({"params": {}}, "no trainable leaves"),
        ({"lower": 0.0, "optimizer": optax.lbfgs()}, "cannot be imposed"),
        ({"lower": 1.0, "upper": 0.0}, "lower exceeds upper"),
        ({"params": {"a": 1.0}, "lower": {"b": 0.0}}, "lower has the key 'b'"),
        ({"params": {"a": 1.0}, "fixed": {"b": True}}, "fixed has the key 'b'"),
        ({"fixed": 0.5}, "fixed must be True or False"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"max_steps": 1e3}, "max_steps must be an integer"),
        ({"args": START}, "args must be a tuple"),
        ({"state": 3}, "state must be a MinimizeState"),
        ({"step_tolerance": -1.0}, "step_tolerance must be"),
        ({"key": jax.random.key(0), "loss_tolerance": 0.1}, "must be None when key"),
        ({"key": jax.random.key(0), "optimizer": RPROP}, "needs exact gradients"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"fun": lambda x, *_: compute_quadratic_loss(x), "params": START}
    with pytest.raises(ValueError, match=message):
        oa.minimize(**arguments | changes)


def test_state_of_another_run_is_refused():
    state = oa.minimize(compute_rosenbrock, START, max_steps=0).state
    with pytest.raises(ValueError, match="state does not match"):
        oa.minimize(compute_rosenbrock, np.ones(3), state=state)
    with pytest.raises(ValueError, match="state does not match"):
        oa.minimize(compute_rosenbrock, START, RPROP, state=state)


@slow
def test_parameters_on_an_explicit_mesh():
    axis_types, devices = (jax.sharding.AxisType.Explicit,), jax.devices("cpu")
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types, devices=devices)):
        start = jax.device_put(np.ones((4, 2), "f4"), jax.P("x"))
        result = oa.minimize(lambda x: jnp.sum((x - 2) ** 2), start, RPROP)
    assert result.converged
    assert result.params.sharding.is_equivalent_to(start.sharding, 2)
    assert_allclose(result.params, 2, atol=1e-3)
