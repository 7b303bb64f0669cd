"""Variance reduction with a gain that is re-estimated each epoch, as in elastix.

Softmax regression loses curvature as it converges, so later epochs can take longer
steps. Run with `python -m examples.svrg_reestimate`.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import optax_adaptive as oa

BATCH_SIZE, EPOCH_LENGTH, PENALTY = 16, 200, 1e-3


def train(epochs=15):
    """Yields each epoch's first gain, and the full gradient's norm at its end."""
    pixels, labels = map(jnp.asarray, load_digits(return_X_y=True))
    pixels = (pixels - pixels.mean(axis=0, keepdims=True)) / 16

    def compute_loss(weights, key=None):
        """The loss on a random batch, or with no key on all the data."""
        rows = (
            ... if key is None else jax.random.choice(key, len(pixels), (BATCH_SIZE,))
        )
        logits = pixels[rows] @ weights
        data_loss = optax.softmax_cross_entropy_with_integer_labels(
            logits, labels[rows]
        )
        return data_loss.mean() + PENALTY / 2 * jnp.sum(weights**2)

    create_optimizer = functools.partial(
        oa.adaptive_svrg, full_grad_fn=jax.grad(compute_loss), epoch_length=EPOCH_LENGTH
    )

    @jax.jit
    def run_epoch(weights, state, key):
        keys = jax.random.split(key, EPOCH_LENGTH + 1)
        # Near the optimum the curvature alone sets the gain, so keep a safety margin.
        settings = oa.estimate_gain(
            compute_loss, weights, keys[0], max_step=1.0, curvature_limit=1.0
        )
        tx = create_optimizer(**settings)

        def take_step(carry, key):
            weights, state = carry
            batch_loss = functools.partial(compute_loss, key=key)
            grads = jax.grad(batch_loss)(weights)
            updates, state = tx.update(grads, state, weights, value_fn=batch_loss)
            weights = optax.apply_updates(weights, updates)
            return (weights, state), oa.diagnostics(state).gain

        (weights, state), gains = jax.lax.scan(take_step, (weights, state), keys[1:])
        return (
            weights,
            state,
            gains[0],
            optax.tree.norm(jax.grad(compute_loss)(weights)),
        )

    weights = jnp.zeros((64, 10))
    state = create_optimizer(1.0).init(weights)  # The state is independent of the gain.
    for key in jax.random.split(jax.random.key(0), epochs):
        weights, state, gain, norm = run_epoch(weights, state, key)
        yield float(gain), float(norm)


if __name__ == "__main__":
    for epoch, (gain, norm) in enumerate(train(), 1):
        print(f"epoch {epoch:2}  gain {gain:5.2f}  gradient norm {norm:.1e}")
