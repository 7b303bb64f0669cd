"""Every public transformation, and one small problem that they can all run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_adaptive as oa


def compute_quadratic_loss(params):
    """A quadratic that couples the leaves, for any tree of real or complex leaves."""
    parts = [x for leaf in jax.tree.leaves(params) for x in (leaf.real, leaf.imag)]
    parts = [x.astype(jnp.result_type(x, jnp.float32)) for x in map(jnp.asarray, parts)]
    total = sum(jnp.sum(x) for x in parts)
    return sum(jnp.sum((x - 0.25) ** 2) for x in parts) + 0.03125 * total**2


def compute_gradient(params):
    return jax.tree.map(jnp.conj, jax.grad(compute_quadratic_loss)(params))


SVRG_OPTIONS = {"full_grad_fn": compute_gradient, "epoch_length": 3}
# The factory, settings that can be swept, and the arguments that must stay static.
CASES = {
    "rprop_plus": (oa.rprop_plus, {"initial_step_size": 0.125}, {}),
    "bounded": (oa.rprop_plus, {"lower": -0.5, "upper": 1.5}, {}),
    "feasible": (
        oa.rprop_plus,
        {"initial_step_size": 0.125},
        {"is_feasible": lambda p: compute_quadratic_loss(p) < 1e3},
    ),
    "rprop_minus": (oa.rprop_minus, {"eta_plus": 1.5}, {}),
    "irprop_plus": (oa.irprop_plus, {"eta_minus": 0.375}, {}),
    "irprop_minus": (oa.irprop_minus, {"max_step_size": 0.015625}, {}),
    "scale_by_rprop_plus": (oa.scale_by_rprop_plus, {"min_step_size": 0.0078125}, {}),
    "rotated_rprop": (oa.rotated_rprop, {"eta_plus": 1.25}, {}),
    "adaptive_soap": (
        oa.adaptive_soap,
        {"learning_rate_scale": 512.0, "weight_decay": 0.125},
        {},
    ),
    "adaptive_sgd": (oa.adaptive_sgd, {"gain": 4.0}, {}),
    "scale_by_adaptive_gain": (
        oa.scale_by_adaptive_gain,
        {"gain": 1.0, "scales": 2.0},
        {},
    ),
    "with_adaptive_gain": (
        oa.with_adaptive_gain,
        {"offset": 2.0},
        {"inner": optax.sgd(0.75)},
    ),
    "svrg": (oa.svrg, {"weight": 0.75}, SVRG_OPTIONS),
    "adaptive_svrg": (oa.adaptive_svrg, {"gain": 4.0}, SVRG_OPTIONS),
}
# The slow cases share nearly all their code with those that always run.
SLOW = set(CASES) - {
    "adaptive_soap",
    "rprop_plus",
    "rotated_rprop",
    "adaptive_sgd",
    "adaptive_svrg",
}
parametrize_cases = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in CASES]
)


def build_case(name, **overrides):
    factory, settings, static = CASES[name]
    return factory(**{**settings, **static, **overrides})


def create_params():
    return {"w": jnp.linspace(-0.375, 1, 8).reshape(4, 2), "b": jnp.ones(2)}


def take_step(tx, params, state):
    value, grads = compute_quadratic_loss(params), compute_gradient(params)
    updates, state = tx.update(
        grads,
        state,
        params,
        value=value,
        value_fn=compute_quadratic_loss,
        unknown_argument=1,
    )
    return optax.apply_updates(params, updates), state


def run_steps(tx, params, state=None, steps=5):
    carry = params, tx.init(params) if state is None else state
    return jax.lax.scan(lambda c, _: (take_step(tx, *c), None), carry, length=steps)[0]


@functools.cache
def get_expected_params(name):
    """Returns the parameters after five steps, the reference for other call modes."""
    params = jax.device_get(run_steps(build_case(name), create_params())[0])
    assert np.abs(params["w"] - create_params()["w"]).max() > 0.01
    return params
