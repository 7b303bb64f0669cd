"""Runs any Optax optimizer on a noisy loss, and lists the peers for such losses.

Every optimizer is scored by the better of its own iterate and the polynomial average
that `minimize` returns.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

from benchmarks import curves
from benchmarks.cache import hash_sources
from benchmarks.curves import BUDGET, compute_running_minimum, sweep_rates

SOURCE_HASH = hash_sources(__file__, curves.__file__)
# The exact loss is evaluated after these numbers of steps, which are 11% apart.
CHECKPOINTS = np.unique(np.geomspace(5, BUDGET, 60).round().astype(int))
# A cosine schedule ends at each of these steps, which are a factor of 1.4 apart.
HORIZONS = np.geomspace(5, BUDGET, 18).round().astype(int)
AVERAGING_EXPONENT = 5  # That of `minimize`: iterate t has a weight of about t**5.
SEED_COUNT = 3
UNTUNED_PEERS = {
    "Adam": lambda: optax.adam(1e-3),
    "Prodigy": contrib.prodigy,
    "schedule-free Prodigy": lambda: contrib.schedule_free(
        contrib.prodigy(betas=(0, 0.999)), 1.0
    ),
    "DoG": contrib.dog,
    "DoWG": contrib.dowg,
    "D-Adaptation": contrib.dadapt_adamw,
    "COCOB": contrib.cocob,
    "Mechanic": lambda: contrib.mechanize(optax.adam(1.0)),
}


def compile_run(loss, make_optimizer):
    """Returns `run(params, checkpoints, settings, key)`, the exact loss at each.

    `settings`, the arguments of `make_optimizer`, are traced.
    """

    @jax.jit
    def run(params, checkpoints, settings, key):
        tx = optax.with_extra_args_support(make_optimizer(*settings))

        def step(index, carry):
            params, state, average = carry
            sample_key = jax.random.fold_in(key, index)
            value, grad = jax.value_and_grad(loss)(params, sample_key)
            updates, state = tx.update(grad, state, params, value=value)
            params = optax.apply_updates(params, updates)
            weight = (1 + AVERAGING_EXPONENT) / (1 + index + AVERAGING_EXPONENT)
            return params, state, optax.incremental_update(params, average, weight)

        def advance(carry, interval):
            params, state, average = carry = jax.lax.fori_loop(*interval, step, carry)
            if isinstance(state, contrib.ScheduleFreeState):
                params = contrib.schedule_free_eval_params(state, params)
            return carry, jnp.fmin(loss(params), loss(average))

        intervals = jnp.append(0, checkpoints[:-1]), checkpoints
        return jax.lax.scan(advance, (params, tx.init(params), params), intervals)[1]

    return run


def compute_median_curve(run) -> np.ndarray:
    """Returns the median over seeds of the lowest loss so far of `run(key)`."""
    losses = [run(jax.random.key(seed)) for seed in range(SEED_COUNT)]
    return np.median([compute_running_minimum(seed) for seed in losses], axis=0)


def measure_untuned(loss, params, make_optimizer) -> np.ndarray:
    run = compile_run(loss, make_optimizer)
    return compute_median_curve(functools.partial(run, params, CHECKPOINTS, ()))


def measure_swept(loss, params, make_optimizer) -> np.ndarray:
    run = functools.partial(compile_run(loss, make_optimizer), params, CHECKPOINTS)
    return sweep_rates(lambda r: compute_median_curve(functools.partial(run, (r,))))[1]


def make_cosine_adam(rate, horizon):
    # `optax.cosine_decay_schedule` does not accept a traced horizon.
    return optax.adam(lambda t: rate * jnp.cos(np.pi / 2 * t / horizon) ** 2)


def measure_cosine_adam(loss, params) -> np.ndarray:
    """Returns the final loss at `CHECKPOINTS` of a schedule that ends at each.

    Each horizon has its own sweep, from the best rate of the one before. Losses between
    horizons are interpolated in the logarithm of the step.
    """
    run = compile_run(loss, make_cosine_adam)

    def compute_final_loss(horizon, rate):
        arguments = params, np.array([horizon]), (rate, horizon)
        return compute_median_curve(functools.partial(run, *arguments))

    index, losses = curves.INITIAL_RATE_INDEX, []
    for horizon in HORIZONS:
        margin = 1 if losses else 4
        compute_losses = functools.partial(compute_final_loss, horizon)
        index, (final_loss,) = sweep_rates(compute_losses, index, margin)
        losses.append(final_loss)
    losses = compute_running_minimum(losses)
    return np.interp(np.log(CHECKPOINTS), np.log(HORIZONS), losses)


def measure_peers(loss, params) -> dict[str, np.ndarray]:
    return {
        **{k: measure_untuned(loss, params, make) for k, make in UNTUNED_PEERS.items()},
        "swept Adam": measure_swept(loss, params, optax.adam),
        "swept cosine Adam": measure_cosine_adam(loss, params),
    }
