"""One compiled program for a function's value, its gradient and, on request, its Hessian."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array


def _same(value: Array) -> Array:
    return value


def value_and_curvature(
    function: Callable[[Array], Array],
    x: Array,
    second: Array,
    sweep: Callable[[Array], Array] = _same,
    condense: Callable[[Array], Array] = _same,
) -> tuple[Array, Array, Array]:
    """The value, the gradient and, if `second`, the gradient's change along each row of `x`.

    `second` only sets the length of a loop, which also keeps the memory to that of one direction.
    `sweep` turns a unit vector into a change of `x`, and `condense` shortens the gradient's change.
    """
    (value, gradient), change = jax.linearize(jax.value_and_grad(function), x)

    def add_row(k: Array, rows: Array) -> Array:
        direction = (np.arange(len(x)) == k).astype(float)
        return rows.at[k].set(condense(change(sweep(direction))[1]))

    rows = jnp.zeros((len(x), *jax.eval_shape(condense, gradient).shape))
    return value, gradient, jax.lax.fori_loop(0, second * len(x), add_row, rows) if len(x) else rows
