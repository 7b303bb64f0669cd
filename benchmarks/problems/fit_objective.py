"""A family's loss in a user's coordinates, on pytrees and on flat NumPy vectors."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.problems.fit_families.family import Family, Params


class Coordinates(NamedTuple):
    """The user's parameters are `origins + units * natural`; the loss is scaled too."""

    units: Any
    origins: Any
    loss_unit: Any


def flatten_params(params: Params) -> np.ndarray:
    return np.concatenate(
        [np.ravel(params[name]) for name in sorted(params)], dtype=float
    )


class Objective:
    """The functions of one family. Each compiles once per precision.

    `arguments` is always `(data, coordinates)`, with flat units and origins.
    """

    def __init__(self, family: Family, template: Params):
        self.family = family
        self.shapes = {name: np.shape(template[name]) for name in sorted(template)}

        def on_vector(function):
            return lambda x, *arguments: function(self.unflatten(x), *arguments)

        loss, residuals = map(on_vector, (self.compute_loss, self.compute_residuals))
        # Forward mode is faster, but an adaptive ODE solver has only reverse mode.
        differentiate = jax.jacrev if "odeint" in family.name else jax.jacfwd
        self.value_and_grad = jax.jit(jax.value_and_grad(loss))
        self.hessian = jax.jit(jax.hessian(loss))
        self.residuals = jax.jit(residuals)
        self.jacobian = jax.jit(differentiate(residuals))

    def unflatten(self, vector: Any) -> Params:
        params, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + int(np.prod(shape))
            params[name], start = vector[start:stop].reshape(shape), stop
        return params

    def broadcast_leaves(self, values: Params, default: float) -> np.ndarray:
        """Returns a flat vector from one value per leaf, for some of the leaves."""
        leaves = self.shapes.items()
        return flatten_params(
            {k: np.full(s, values.get(k, default)) for k, s in leaves}
        )

    def convert_to_natural(self, params: Params, coordinates: Coordinates) -> Params:
        units, origins = map(self.unflatten, (coordinates.units, coordinates.origins))
        return {name: (params[name] - origins[name]) / units[name] for name in units}

    def compute_loss(self, params: Params, data: tuple, coordinates: Coordinates):
        natural = self.convert_to_natural(params, coordinates)
        return coordinates.loss_unit * self.family.compute_loss(natural, *data)

    def compute_residuals(self, params: Params, data: tuple, coordinates: Coordinates):
        natural = self.convert_to_natural(params, coordinates)
        return jnp.sqrt(coordinates.loss_unit) * self.family.residuals(natural, *data)

    def evaluate(self, x: np.ndarray, arguments: tuple) -> tuple[float, np.ndarray]:
        """Returns the loss and gradient as NumPy values, in JAX's current precision."""
        value, gradient = self.value_and_grad(x, *arguments)
        return float(value), np.asarray(gradient, float)

    def compute_curvature(self, x: np.ndarray, arguments: tuple) -> np.ndarray:
        """Returns the Hessian, or its Gauss-Newton form if there are residuals."""
        if self.family.residuals is None:
            return np.asarray(self.hessian(x, *arguments))
        jacobian = np.asarray(self.jacobian(x, *arguments))
        return 2 * jacobian.T @ jacobian


@functools.cache
def get_objective(family: Family) -> Objective:
    return Objective(family, family.draw_sample(np.random.default_rng(0)).initial)
