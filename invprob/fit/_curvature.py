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
    width: int = 1,
) -> tuple[Array, Array, Array]:
    """The value, the gradient and, if `second`, the gradient's change along each row of `x`.

    `second` only sets the length of a loop, which also keeps the memory to `width` directions.
    `sweep` turns a unit vector into a change of `x`, and `condense` shortens the gradient's change.
    """
    (value, gradient), change = jax.linearize(jax.value_and_grad(function), x)

    def row(k: Array) -> Array:
        return condense(change(sweep((np.arange(len(x)) == k).astype(float)))[1])

    def add_rows(k: Array, rows: Array) -> Array:
        return rows.at[k].set(jax.vmap(row)(k * width + np.arange(width)) if width > 1 else row(k))

    rounds, shape = max(1, -(-len(x) // width)), jax.eval_shape(condense, gradient).shape
    rows = jax.lax.fori_loop(0, second * rounds, add_rows, jnp.zeros((rounds, width, *shape)))
    return value, gradient, rows.reshape(rounds * width, *shape)[: len(x)]
