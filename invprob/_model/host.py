"""Host code behind traced calls, run only for the rows that need it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array


def repair_rows(solve: Callable[..., Any], needed: Array, values: Any, *arguments: Any) -> Any:
    """`values`, with `solve(*row of arguments)` in place of each row where `needed` is true.

    Every leaf of `values` and `arguments` starts with the axes of `needed`. `solve` gets NumPy
    leaves, must not call JAX, and returns a tree like one row of `values`. Nothing here is
    differentiable. A callback turns off JAX's persistent cache, so plain calls should use
    `solve_rows` instead.
    """

    def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
        pending, values = state
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), values)
        solved = jax.pure_callback(
            lambda *inputs: solve_rows(solve, *inputs),
            shapes,
            pending,
            values,
            *arguments,
            vmap_method="broadcast_all",
        )
        return jnp.zeros_like(pending), solved

    # Under vmap a while_loop is skipped when no row needs it; a cond is not.
    return jax.lax.while_loop(lambda state: state[0].any(), step, (needed, values))[1]


def solve_rows(solve: Callable[..., Any], needed: Array, values: Any, *arguments: Any) -> Any:
    """`repair_rows` for values that are known."""
    values, arguments = jax.tree.map(np.array, values), jax.tree.map(np.asarray, arguments)
    for index in map(tuple, np.argwhere(np.asarray(needed))):
        row = solve(*jax.tree.map(lambda leaf, index=index: leaf[index], arguments))
        for whole, part in zip(jax.tree.leaves(values), jax.tree.leaves(row), strict=True):
            whole[index] = part
    return values
