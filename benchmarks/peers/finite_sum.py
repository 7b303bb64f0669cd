"""The passes over the data that SGD variants, L-BFGS and SAGA need on a linear model.

Each Optax peer gets the best of a grid of learning rates and a cosine schedule that
ends exactly at the pass counted.
"""

import bisect
import functools
import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from benchmarks.problems.linear_models import BATCH_SIZE

TARGET_EXCESS, MAX_PASSES = 1e-5, 256
# The budgets that a peer is run with, four per doubling.
PASS_BUDGETS = sorted(
    {round(2 ** (k / 4)) for k in range(4 * int(math.log2(MAX_PASSES)) + 1)}
)


def make_schedule_free(rate, schedule):
    return optax.contrib.schedule_free(optax.contrib.prodigy(betas=(0, 0.999)), 1.0)


PEERS = {
    "SGD": (np.logspace(-2, 1, 10), lambda _, schedule: optax.sgd(schedule)),
    "Nesterov": (
        np.logspace(-3, 0, 10),
        lambda _, schedule: optax.sgd(schedule, 0.9, nesterov=True),
    ),
    "Adam": (np.logspace(-3.5, -0.5, 10), lambda _, schedule: optax.adam(schedule)),
    "schedule-free Prodigy": (np.ones(1), make_schedule_free),
}


def run_lbfgs(problem):
    """Returns the loss at every evaluation of SciPy's L-BFGS, down to the optimum."""
    shape, losses = problem.init_weights().shape, []
    evaluate = jax.jit(
        jax.value_and_grad(lambda w: problem.compute_loss(w.reshape(shape)))
    )

    def record_loss(weights):
        value, grad = evaluate(weights)
        losses.append(float(value))
        return losses[-1], np.asarray(grad)

    options = {"ftol": 0, "gtol": 1e-12}
    start = np.zeros(math.prod(shape))
    scipy.optimize.minimize(
        record_loss, start, jac=True, method="L-BFGS-B", options=options
    )
    return np.array(losses)


def run_saga(problem, passes):
    strength = problem.penalty * len(problem.x)
    options = {"solver": "saga", "tol": 0, "random_state": 0, "max_iter": passes}
    if problem.kind == "ridge":
        model = linear_model.Ridge(strength, fit_intercept=False, **options)
    else:
        model = linear_model.LogisticRegression(
            alpha=strength, fit_intercept=False, **options
        )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return problem.compute_loss(model.fit(problem.x, problem.y).coef_.T.squeeze())


def run_batches(problem, tx, carry, rows):
    def step(carry, rows):
        weights, state = carry
        loss = functools.partial(problem.compute_loss, rows=rows)
        updates, state = optax.with_extra_args_support(tx).update(
            jax.grad(loss)(weights), state, weights, value_fn=loss
        )
        return (weights + updates, state), None

    return jax.lax.scan(step, carry, rows)[0]


def compile_peer(problem, rates, make):
    """Returns a function from a pass count to the lowest final loss over `rates`."""

    def train(rate, passes, shuffle):
        steps = passes * len(problem.x) // BATCH_SIZE
        tx = make(rate, lambda t: rate * jnp.cos(jnp.pi / 2 * t / steps) ** 2)

        def run_pass(index, carry):
            rows = problem.draw_batches(jax.random.key(index), shuffle)
            return run_batches(problem, tx, carry, rows)

        start = problem.init_weights()
        weights, state = jax.lax.fori_loop(0, passes, run_pass, (start, tx.init(start)))
        if make is make_schedule_free:
            weights = optax.contrib.schedule_free_eval_params(state, weights)
        return problem.compute_loss(weights)

    return jax.jit(lambda *run: jnp.nanmin(jax.vmap(lambda r: train(r, *run))(rates)))


def find_min_passes(compute_final_loss, target_loss, limit=math.inf):
    """Bisects for the smallest budget under `limit` that reaches `target_loss`."""
    budgets = [passes for passes in PASS_BUDGETS if passes < limit]
    if not budgets or not compute_final_loss(budgets[-1]) <= target_loss:
        return math.inf
    reaches_target = functools.cache(
        lambda passes: bool(compute_final_loss(passes) <= target_loss)
    )
    return budgets[
        bisect.bisect_left(budgets, True, hi=len(budgets) - 1, key=reaches_target)
    ]


def find_first_pass(reached):
    return int(np.argmax(reached)) + 1 if reached.any() else math.inf


class PeerResults(NamedTuple):
    """Passes to the target. `best_optax` maps `shuffle` to passes and a peer."""

    initial_loss: float
    optimal_loss: float
    lbfgs: float
    saga: float
    best_optax: dict[bool, tuple[float, str]]


def measure_peers(problem, names) -> PeerResults:
    losses = run_lbfgs(problem)
    target_loss = losses.min() + TARGET_EXCESS * (losses[0] - losses.min())
    best_optax = dict.fromkeys((False, True), (math.inf, "none"))
    for name in names:
        train = compile_peer(problem, *PEERS[name])
        for shuffle, (limit, _) in best_optax.items():
            passes = find_min_passes(
                lambda n, train=train, shuffle=shuffle: train(n, shuffle),
                target_loss,
                limit,
            )
            if passes < limit:
                best_optax[shuffle] = passes, name
    saga = find_min_passes(functools.partial(run_saga, problem), target_loss)
    lbfgs = find_first_pass(losses <= target_loss)
    return PeerResults(losses[0], losses.min(), lbfgs, saga, best_optax)
