"""Losses and dense networks from which the convergence problems are built."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.problems.datasets import draw_normal, load_image
from examples.registration.metrics import interpolate

BATCH_SIZE = 32


def build_mean_loss(columns, compute_row_losses, weight_decay=0.0):
    """Returns the mean loss over all rows, or over a random batch given a key."""
    columns = [jnp.asarray(column) for column in columns]

    def compute_loss(params, key=None):
        batch = columns
        if key is not None:
            rows = jax.random.randint(key, (BATCH_SIZE,), 0, len(columns[0]))
            batch = [column[rows] for column in columns]
        loss = jnp.mean(compute_row_losses(params, *batch))
        if weight_decay:
            loss += weight_decay / 2 * optax.tree.norm(params, squared=True)
        return loss

    return compute_loss


def init_layers(*sizes, scale=1.0):
    return [
        {"w": scale * draw_normal(m, n) / np.sqrt(m), "b": np.zeros(n)}
        for m, n in itertools.pairwise(sizes)
    ]


def apply_layers(params, x, activation=jnp.tanh):
    for index, layer in enumerate(params):
        x = (activation(x) if index else x) @ layer["w"] + layer["b"][None]
    return x


def build_classifier(x, y, params, weight_decay, activation=jnp.tanh):
    def compute_row_losses(params, x, y):
        logits = apply_layers(params, x, activation)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)

    return build_mean_loss((x, y), compute_row_losses, weight_decay), params


def build_regression(x, y, params, error_fn, weight_decay=0.0, activation=jnp.tanh):
    def compute_row_losses(params, x, y):
        return error_fn(apply_layers(params, x, activation), y.reshape(len(y), -1))

    return build_mean_loss((x, y), compute_row_losses, weight_decay), params


def build_registration(transform, offset, weight_decay):
    """Recovers a known warp of the camera image. A sample is 16 x 16 pixels."""
    moving, start = jnp.asarray(load_image("camera", 8)), transform.identity()
    axis = jnp.arange(4.0, 60.0)
    size = len(axis)

    def warp_image(params, *axes):
        return interpolate(moving, transform(params, axes).reshape(-1, 2))

    fixed = warp_image(jax.tree.map(np.add, start, offset), axis, axis)
    fixed = fixed.reshape(size, size) + 0.02 * draw_normal(size, size)

    def compute_loss(params, key=None):
        rows = columns = jnp.arange(size)
        if key is not None:
            rows, columns = jax.random.randint(key, (2, 16), 0, size)
        warped = warp_image(params, axis[rows], axis[columns])
        error = warped - fixed[rows][:, columns].ravel()
        penalty = weight_decay * optax.tree.norm(params, squared=True)
        return jnp.mean(error**2) + penalty

    return compute_loss, start


def blur_image(image):
    """Applies a 5 x 5 box filter, which removes two pixels from every edge."""
    for _ in range(2):
        image = sum(image[i : len(image) - 4 + i] for i in range(5)).T / 5
    return image


def compute_roughness(image):
    return sum(jnp.sum(jnp.diff(image, axis=axis) ** 2) for axis in range(2))
