import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

DATA = pathlib.Path(__file__).parent / "data"


def load_recording(name):
    return json.loads((DATA / f"{name}.json").read_text())


def apply_gradients(tx, params, grads, values=None, observe_fn=lambda state: None):
    """Applies given gradients. Returns each iterate and `observe_fn` of each state."""

    def take_step(carry, inputs):
        (params, state), (grad, value) = carry, inputs
        extra = {} if value is None else {"value": value}
        updates, state = tx.update(grad, state, params, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, observe_fn(state))

    if isinstance(grads, list):
        grads = jnp.asarray(grads, jnp.result_type(params))
    values = None if values is None else np.asarray(values)
    return jax.lax.scan(take_step, (params, tx.init(params)), (grads, values))[1]


def run_optimizer(tx, loss, params, steps):
    """Minimizes `loss`. Returns the last iterate, the last state and all iterates."""

    def take_step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        grad = jax.tree.map(jnp.conj, grad)
        updates, state = tx.update(grad, state, params, value=value, value_fn=loss)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    (params, state), iterates = jax.lax.scan(
        take_step, (params, tx.init(params)), length=steps
    )
    return params, state, iterates


def compute_rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def create_rotated_hessian(size, condition):
    """A Hessian with the given condition number and random eigenvectors."""
    q = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]
    return q * np.geomspace(1, condition, size) @ q.T
