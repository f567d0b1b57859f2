"""expm(Q t) for a dense generator, right in each entry, on NumPy and on JAX arrays.

With λ the largest exit rate, (Q + λI) h has no negative entry, so neither its Taylor polynomial
nor the squarings that take h to t subtract anything. Lost mass goes to one more state, so every
row should sum to 1. Dividing by the row sums supplies the factor exp(-λh), and stops rounding
errors from doubling with each squaring.

Below `exponential`, a matrix's own axes come first and its batch last, where tiny ones vectorise.
"""

from collections.abc import Callable
from math import factorial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import EPS, Array, namespace

# Up to this size a product written out entry by entry beats a call to a matrix kernel.
TINY_STATES = 12
# An entry's paths need up to n jumps more than the λt that chance gives. With this many jumps in
# a step, the polynomial of degree 16 leaves out 0.8^17 / 17! = 6e-17 of each entry.
_JUMPS_PER_STEP = 0.8
DEGREE = 16
_COEFFICIENTS = np.array([1 / factorial(k) for k in range(DEGREE + 1)])
# Beyond this many squarings it pays to look for equilibrium.
_MANY_SQUARINGS = 12


def exponential(rates: Array, loss: Array, t: Array, inverse: bool = False) -> Array:
    """expm(Q t), or expm(-Q t), from off-diagonal `rates`, `loss` and `t`, whose batches broadcast.

    NumPy arguments never touch JAX. For derivatives use `action.propagator`. The inverse is right
    only relative to the size of its rows, and is not finite where it overflows.
    """
    xp = namespace(rates, loss, t)
    t = xp.asarray(t, dtype=float)
    if batched := rates.ndim > 2 or loss.ndim > 1 or t.ndim > 0:
        n, batch = rates.shape[-1], np.broadcast_shapes(rates.shape[:-2], loss.shape[:-1], t.shape)
        rates = xp.moveaxis(xp.broadcast_to(rates, (*batch, n, n)), (-2, -1), (0, 1))
        loss = xp.moveaxis(xp.broadcast_to(loss, (*batch, n)), -1, 0)
    with np.errstate(all="ignore"):
        result = power(rates, loss, t, inverse, settle=True)
    return xp.moveaxis(result, (0, 1), (-2, -1)) if batched else result


def power(rates: Array, loss: Array, t: Array, inverse: bool, settle: bool) -> Array:
    """`exponential` with the batch last. To `settle` early at equilibrium spoils derivatives."""
    return with_lost_mass(rates, loss, t, inverse, settle)[:-1, :-1]


def with_lost_mass(rates: Array, loss: Array, t: Array, inverse: bool, settle: bool) -> Array:
    """`power` with its last state for lost mass, ready for `square`."""
    xp = namespace(rates, loss, t)
    count = squarings(rates, loss, t, inverse)
    matrix = first_step(rates, loss, t, count, inverse)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, count, matrix = state
        squared = square(matrix, done < count, inverse)
        if settle and (xp is jnp or count.max() > done + _MANY_SQUARINGS):
            moving = (abs(squared - matrix) > 4 * EPS * abs(matrix)).any((0, 1))
            count = xp.where(moving, count, 0.0)
        return done + 1, count, squared

    return _while(xp, lambda state: (state[0] < state[1]).any(), step, (0, count, matrix))[2]


def power_pullback(
    rates: Array, loss: Array, t: Array, cotangent: Array, inverse: bool
) -> tuple[Array, Array, Array]:
    """The cotangents of `power`'s arguments. Squares are kept a few at a time, and made again."""
    count = squarings(rates, loss, t, inverse)
    first, to_arguments = jax.vjp(lambda *a: first_step(*a, count, inverse), rates, loss, t)
    slots = 32 if first.size < 4096 else 8

    def block(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stop, cotangent = state
        start = jnp.maximum(stop - slots, 0)

        def up(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            matrix, kept = state
            return square(matrix, k < count, inverse), kept.at[k % slots].set(matrix)

        def down(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            level = stop - 1 - k
            squared, cotangent = state
            matrix, before = kept[level % slots], cotangent
            if not inverse:
                before = before - _row_sums(before * squared)
            turned = matrix.swapaxes(0, 1)
            before = product(turned, before) + product(before, turned)
            return matrix, jnp.where(level < count, before, cotangent)

        last, kept = jax.lax.fori_loop(0, stop, up, (first, jnp.zeros((slots, *first.shape))))
        return start, jax.lax.fori_loop(0, stop - start, down, (last, cotangent))[1]

    padded = jnp.pad(cotangent, [(0, 1), (0, 1)] + [(0, 0)] * t.ndim)
    top = count.max().astype(int)
    return to_arguments(jax.lax.while_loop(lambda state: state[0] > 0, block, (top, padded))[1])


def squarings(rates: Array, loss: Array, t: Array, inverse: bool = False) -> Array:
    """How often to halve `t`. It is worked out in logarithms, as λt may overflow."""
    xp = namespace(rates, loss, t)
    fastest = _constant((rates.sum(1) + loss).max(0))
    jumps = xp.logaddexp2(xp.log2(fastest) + xp.log2(_constant(t)), np.log2(len(loss)))
    count = xp.ceil(jumps - np.log2(_JUMPS_PER_STEP)) + inverse
    return xp.where(count < np.inf, count, 0.0)


def first_step(rates: Array, loss: Array, t: Array, count: Array, inverse: bool) -> Array:
    """The propagator over t / 2^count, with a last state for lost mass."""
    xp = namespace(rates, loss, t)
    jumps = jump_matrix(rates, loss, t, count, inverse)
    identity = _identity(jumps)
    second = product(jumps, jumps)
    third, fourth = product(second, jumps), product(second, second)

    def cubic(k: int) -> Array:
        c = _COEFFICIENTS[k:]
        return c[0] * identity + c[1] * jumps + c[2] * second + c[3] * third

    total = cubic(12) + _COEFFICIENTS[16] * fourth
    for k in (8, 4, 0):
        total = cubic(k) + product(total, fourth)
    return total if inverse else total * xp.reciprocal(_row_sums(total))


def jump_matrix(rates: Array, loss: Array, t: Array, count: Array, inverse: bool) -> Array:
    """(Q + λI) h, or -Q h, for h = t / 2^count, with a last state for lost mass."""
    xp = namespace(rates, loss, t)
    leaving = xp.concatenate([rates, loss[:, None]], axis=1)
    leaving = xp.concatenate([leaving, xp.zeros_like(leaving[:1])])
    # Neither h nor 2^-count need be a normal number, so the scaling comes in parts.
    third = count // 3
    part = 0.5**third
    early = xp.where(t < 1e-100, part, 1.0)
    leaving = (leaving * early) * (t * (part / early) * part * 0.5 ** (count - 2 * third))
    exits = _row_sums(leaving)
    if inverse:
        return exits * _identity(leaving) - leaving
    return leaving + (_constant(exits.max(0)) - exits) * _identity(leaving)


def square(matrix: Array, wanted: Array, inverse: bool) -> Array:
    """The propagator over twice the time, for the items of the batch where it is `wanted`."""
    xp = namespace(matrix)
    squared = product(matrix, matrix)
    if not inverse:
        squared = squared * xp.reciprocal(_row_sums(squared))
    return squared if matrix.ndim == 2 else xp.where(wanted, squared, matrix)


def product(a: Array, b: Array) -> Array:
    """The matrix product over the first two axes."""
    xp = namespace(a, b)
    if a.ndim == 2:
        return a @ b
    if xp is jnp and len(a) <= TINY_STATES + 1:
        return sum(a[:, k, None] * b[k] for k in range(len(a)))
    a, b = (xp.moveaxis(matrix, (0, 1), (-2, -1)) for matrix in (a, b))
    return xp.moveaxis(a @ b, (-2, -1), (0, 1))


def _row_sums(matrix: Array) -> Array:
    return matrix.sum(1, keepdims=True)


def _identity(like: Array) -> Array:
    n = len(like)
    return namespace(like).eye(n).reshape(n, n, *[1] * (like.ndim - 2))


def _constant(value: Array) -> Array:
    return jax.lax.stop_gradient(value) if isinstance(value, jax.Array) else value


def _while(xp: Any, going: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    if xp is jnp:
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state
