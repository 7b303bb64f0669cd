"""State restored under another x64 setting is converted or refused, never misread."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from numpy.testing import assert_allclose

import optax_adaptive as oa
from tests.helpers import compute_rosenbrock

CASES = {
    "rprop_plus": lambda: oa.rprop_plus(0.1),
    "bounded": lambda: oa.rprop_plus(0.1, lower=-1.25, upper=0.9),
    "rotated_rprop": oa.rotated_rprop,
    "adaptive_sgd": lambda: oa.adaptive_sgd(0.002),
}


def run_steps(tx, params, state):
    def take_step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(compute_rosenbrock)(params)
        update, state = tx.update(grad, state, params, value=value)
        return (params + update, state), None

    return jax.lax.scan(take_step, (params, state), length=3)[0]


def create_template(tx):
    params = jnp.array([-1.2, 0.7, 0.3, 0.85])
    return params, tx.init(params)


def save_with_flax(tree, path):
    path.write_bytes(serialization.to_bytes(tree))
    return lambda template: serialization.from_bytes(template, path.read_bytes())


def save_with_orbax(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)

    def restore(template):
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path, template)

    return restore


def summarize_state(state):
    return [np.asarray(x) for x in oa.diagnostics(state) if x is not None]


@pytest.mark.parametrize(
    "name",
    [
        "rprop_plus",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in CASES
            if name != "rprop_plus"
        ),
    ],
)
@pytest.mark.parametrize("saved_with_x64", [False, True])
@pytest.mark.parametrize("save_fn", [save_with_flax, save_with_orbax])
def test_restore_under_other_x64_setting(name, saved_with_x64, save_fn, tmp_path):
    tx = CASES[name]()
    advance = jax.jit(lambda params, state: run_steps(tx, params, state))
    with jax.enable_x64(saved_with_x64):
        params, state = advance(*create_template(tx))
        restore_fn = save_fn((params, state), tmp_path / "checkpoint")
        expected_summary = summarize_state(state)
        expected_params = np.asarray(advance(params, state)[0])

    with jax.enable_x64(not saved_with_x64):
        params, state = restore_fn(create_template(tx))
        actual_params = advance(params, state)[0]
        if (
            saved_with_x64
            and save_fn is save_with_orbax
            and isinstance(state, oa.RpropState)
        ):
            assert np.isnan(actual_params).all()
            with pytest.raises(ValueError, match="saved with float64"):
                tx.update(params, state, params)
            with pytest.raises(ValueError, match="saved with float64"):
                oa.diagnostics(state)
            return
        assert_allclose(actual_params, expected_params, rtol=1e-3)
        for actual, expected in zip(
            summarize_state(state), expected_summary, strict=True
        ):
            assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("save_fn", [save_with_flax, save_with_orbax])
def test_float32_state_saved_with_x64_is_accepted(save_fn, tmp_path):
    tx, grad = oa.rprop_plus(0.1), np.ones(2, np.float32)
    with jax.enable_x64():
        restore_fn = save_fn(tx.update(grad, tx.init(grad))[1], tmp_path / "checkpoint")
    update, _ = tx.update(grad, restore_fn(tx.init(grad)))
    assert_allclose(update, -0.12, rtol=1e-5)


def test_step_sizes_beyond_float32_are_clipped():
    with jax.enable_x64():
        tx = oa.rprop_plus(np.array([1e-200, 1e100]))
        saved = serialization.to_bytes(tx.init(jnp.ones(2)))
    state = serialization.from_bytes(oa.rprop_plus().init(jnp.ones(2)), saved)
    info = np.finfo(np.float32)
    expected = [info.smallest_normal, np.sqrt(info.max)]
    assert_allclose(oa.diagnostics(state).step_sizes, expected, rtol=1e-6)
