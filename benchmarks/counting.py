"""Counts a solver's work from inside its loss, so that no probe or check escapes."""

import jax
import jax.numpy as jnp


def record_evaluations(loss, records: list[float]):
    """Wraps `loss` to append to `records` once per unit of work, under `jit` too.

    An evaluation, with or without its gradient, appends the loss. A Hessian-vector
    product appends infinity. Batched calls append once per element. The product must be
    taken in reverse mode, as in this package; forward mode raises an error.
    """

    @jax.custom_vjp
    def compute_one(value):
        return jnp.ones_like(value)

    def record_second_derivative(_, cotangent):
        # Passing the cotangent makes `vmap` call back once for each direction.
        jax.debug.callback(lambda _: records.append(float("inf")), cotangent)
        return (jnp.zeros_like(cotangent),)

    compute_one.defvjp(lambda x: (jnp.ones_like(x), None), record_second_derivative)

    @jax.custom_jvp
    def mark_derivatives(value):
        return value

    @mark_derivatives.defjvp
    def differentiate(primals, tangents):
        # `compute_one` is differentiated only when this derivative is.
        return primals[0], compute_one(primals[0]) * tangents[0]

    def compute_loss(params):
        value = loss(params)
        jax.debug.callback(lambda value: records.append(float(value)), value)
        return mark_derivatives(value)

    return compute_loss
