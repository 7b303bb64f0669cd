"""Runs whose final states are stored in `data/states`, beside those of the contract.

To record a format, run this file with that format's commit first on `PYTHONPATH`.
Existing files are never overwritten.
"""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import optax_adaptive as oa

DIRECTORY = pathlib.Path(__file__).parent / "data" / "states"
STEP_COUNT = 12


def create_params(is_large=False):
    """Over 256 parameters get one basis per axis; two leaves have equal shapes."""
    rng = np.random.default_rng(0)
    shapes = {"b": (2,), "w": (4, 2)}
    if is_large:
        shapes = {"b": (12,), "k": (2, 3, 4), "u": (16, 12), "w": (16, 12)}
    return {k: jnp.asarray(rng.normal(size=s), "float32") for k, s in shapes.items()}


def compute_loss(params, key=None):
    """Minimal at 0.25 everywhere, in expectation if `key` is given."""
    x = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)]) - 0.25
    if key is not None:
        x = x + 0.1 * jax.random.normal(key, x.shape, x.dtype)
    weights = jnp.geomspace(1, 30, x.size, dtype=x.dtype)
    return jnp.sum(weights * (x**2 + 0.1 * x**4)) + jnp.sum(jnp.diff(x) ** 2)


# Each case is a transformation, and whether its parameters are the large ones.
TRANSFORMATIONS = {
    "per_axis_basis": (oa.rotated_rprop(), True),
    "per_leaf_step_limits": (
        oa.rprop_plus(
            0.1, min_step_size={"b": 0.02, "w": 0.04}, max_step_size={"b": 1, "w": 0.2}
        ),
        False,
    ),
    "non_adaptive_gain": (oa.adaptive_sgd(0.02, adaptive=False), False),
}
# Each case holds keywords of `minimize`, and whether its parameters are the large ones.
MINIMIZE_RUNS = {
    "minimize_exact": ({}, False),
    "minimize_exact_large": ({}, True),
    "minimize_exact_bounded": ({"lower": 0.0}, False),
    "minimize_rprop": ({"optimizer": oa.rprop_plus(0.1)}, False),
    "minimize_noisy": ({"key": jax.random.PRNGKey(0)}, False),
    "minimize_noisy_large": ({"key": jax.random.PRNGKey(0)}, True),
    "minimize_noisy_bounded": ({"key": jax.random.PRNGKey(0), "lower": 0.0}, False),
}


def run_transformation(tx, params, state):
    def step(carry, _):
        value, grad = jax.value_and_grad(compute_loss)(carry[0])
        updates, state = tx.update(grad, carry[1], carry[0], value=value)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, state), length=STEP_COUNT)[0]


def write_once(name, content):
    if not (DIRECTORY / name).exists():
        (DIRECTORY / name).write_bytes(content)


def record_states():
    states = {}
    for name, (tx, is_large) in TRANSFORMATIONS.items():
        params = create_params(is_large)
        states[name] = run_transformation(tx, params, tx.init(params))
    for name, (options, is_large) in MINIMIZE_RUNS.items():
        params = create_params(is_large)
        result = oa.minimize(compute_loss, params, max_steps=STEP_COUNT, **options)
        states[name] = result.params, result.state
    for name, state in states.items():
        write_once(f"{name}.msgpack", serialization.to_bytes(state))

    params = create_params()
    annealed = oa.with_adaptive_gain(optax.chain(oa.svrg(), optax.sgd(0.1)))
    states["annealed_svrg"] = params, annealed.init(params)
    states["result"] = oa.minimize(compute_loss, params, max_steps=3, history=True)
    small = {k: v for k, v in states.items() if "large" not in k and "axis" not in k}
    write_once("format_1.pickle", pickle.dumps(jax.device_get(small)))


if __name__ == "__main__":
    record_states()
