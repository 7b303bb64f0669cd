"""Runs any Optax optimizer on an exact loss, and lists the full-batch peers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import curves
from benchmarks.cache import hash_sources
from benchmarks.curves import BUDGET
from benchmarks.peers import broyden

SOURCE_HASH = hash_sources(__file__, broyden.__file__, curves.__file__)


class Curve(NamedTuple):
    """The loss at each step, and the gradient evaluations spent up to it."""

    losses: np.ndarray
    evaluations: np.ndarray


def compile_run(loss, make_optimizer):
    """Returns `run(params, setting, max_evaluations) -> Curve`.

    `setting`, the argument of `make_optimizer`, and `max_evaluations` are traced, so
    one compilation serves a sweep, a curve and a timing.
    """

    @jax.jit
    def run(params, setting, max_evaluations):
        tx = optax.with_extra_args_support(make_optimizer(setting))
        state = tx.init(params)
        has_line_search = optax.tree.get(state, "num_linesearch_steps") is not None

        def step(carry):
            index, evaluations, params, state, curve = carry
            if has_line_search:
                # This reuses the last gradient of the line search.
                value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
            else:
                value, grad = jax.value_and_grad(loss)(params)
            curve = Curve(
                curve.losses.at[index].set(value),
                curve.evaluations.at[index].set(evaluations),
            )
            updates, state = tx.update(
                grad, state, params, value=value, grad=grad, value_fn=loss
            )
            evaluations += optax.tree.get(state, "num_linesearch_steps", 1)
            params = optax.apply_updates(params, updates)
            return index + 1, evaluations, params, state, curve

        empty = Curve(jnp.full(BUDGET, jnp.inf), jnp.full(BUDGET, BUDGET))
        return jax.lax.while_loop(
            lambda carry: carry[1] <= max_evaluations,
            step,
            (0, 1, params, state, empty),
        )[-1]

    return run


PEERS = {
    "self-scaled Broyden": broyden.self_scaled_broyden,
    "optax.lbfgs": lambda _: optax.lbfgs(),
    "swept Adam": optax.adam,
    "optax.rprop": lambda _: optax.rprop(0.01),
}


def list_peers(params) -> list[str]:
    is_small = optax.tree.size(params) <= broyden.MAX_PARAMETER_COUNT
    return [name for name in PEERS if is_small or "Broyden" not in name]


def tune_peer(name, run, params) -> tuple[object, Curve]:
    """Returns a peer's best setting on a problem, with its curve."""

    def compute_curve(setting):
        return jax.device_get(run(params, setting, BUDGET))

    if name == "swept Adam":
        index, losses = curves.sweep_rates(lambda rate: compute_curve(rate).losses)
        return curves.get_rate(index), Curve(losses, np.arange(1, BUDGET + 1))
    settings = (False, True) if "Broyden" in name else (None,)
    results = {setting: compute_curve(setting) for setting in settings}
    target = min(curves.find_common_loss(curve.losses) for curve in results.values())
    return min(results.items(), key=lambda item: count_evaluations(item[1], target))


def count_evaluations(curve: Curve, target: float) -> float:
    """Returns the evaluations that `curve` needs to reach the loss `target`."""
    index = curves.find_first_index(curve.losses, target)
    return float(np.append(curve.evaluations, np.inf)[index])
