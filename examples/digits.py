"""Trains a Flax NNX classifier on scikit-learn's digits, beside Adam and AdamW."""

import time

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm.auto import trange

import optax_adaptive as oa

BATCH_SIZE, MINIBATCH_STEP_COUNT, FULL_BATCH_STEP_COUNT = 32, 500, 300
L2_PENALTY = 1e-4

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, random_state=0)


def create_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 10, rngs=rngs)
    )


def compute_loss(model, x, y):
    error = optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
    weights = nnx.state(model, nnx.Param)
    return error + L2_PENALTY * optax.tree.norm(weights, squared=True)


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(compute_loss)(model, x, y)
    optimizer.update(model, grads)
    return loss


def train_model(name, tx, step_count, batch_size=None):
    """Returns the training loss, the test accuracy and the elapsed seconds."""
    model = create_model()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    rng = np.random.default_rng(0)
    start_time = time.perf_counter()
    for _ in trange(step_count, desc=name, leave=False):
        rows = (
            rng.integers(len(x_train), size=batch_size) if batch_size else slice(None)
        )
        loss = train_step(model, optimizer, x_train[rows], y_train[rows])
    jax.block_until_ready(loss)
    seconds = time.perf_counter() - start_time
    # adaptive_soap averages its iterates; for the others this changes nothing.
    nnx.update(model, oa.get_eval_params(optimizer, nnx.state(model, nnx.Param)))
    accuracy = np.mean(model(x_test).argmax(axis=1) == y_test)
    return compute_loss(model, x_train, y_train), accuracy, seconds


def main():
    clipped_sgd = optax.chain(optax.clip_by_global_norm(1.0), oa.adaptive_sgd(5.0))
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.03, 25, MINIBATCH_STEP_COUNT)
    minibatch = MINIBATCH_STEP_COUNT, BATCH_SIZE
    runs = [
        ("adaptive_soap", oa.adaptive_soap(), *minibatch),
        ("AdamW, rate 0.001", optax.adamw(1e-3), *minibatch),
        ("AdamW, rate 0.03, cosine", optax.adamw(schedule), *minibatch),
        ("adaptive_sgd, clipped", clipped_sgd, *minibatch),
        ("Rprop+", oa.rprop_plus(), FULL_BATCH_STEP_COUNT, None),
        ("Adam, rate 0.001", optax.adam(1e-3), FULL_BATCH_STEP_COUNT, None),
    ]
    print(f"{'':25} batch  steps  training loss  test accuracy  time with compile")
    for name, tx, step_count, batch_size in runs:
        loss, accuracy, seconds = train_model(name, tx, step_count, batch_size)
        print(
            f"{name:25} {batch_size or 'full':>5} {step_count:6} {loss:14.4f} "
            f"{accuracy:14.1%} {seconds:16.1f} s"
        )


if __name__ == "__main__":
    main()
