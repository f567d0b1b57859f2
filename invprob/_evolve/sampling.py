"""Walks from state to state, by searching each row's cumulative weights."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array, namespace
from invprob._model.errors import InputError, LimitError
from invprob._model.storage import Dense, Storage

# States that one call may draw in all; each takes about 20 bytes on the way.
MOST_DRAWS = 10**8
# The entries of a row that are compared at once.
_SHIFT = 4
_WINDOW = 2**_SHIFT


class Table(eqx.Module):
    """Cumulative weights of the moves from each state, the rows of a batch end to end."""

    cumulative: Array
    starts: Array | None  # where each row of one matrix begins; None if rows are dense
    targets: Array | None
    n: int = eqx.field(static=True)
    longest: int = eqx.field(static=True)
    stored: int = eqx.field(static=True)

    def drawer(self, single: bool) -> Callable[[Array, Array, Array], Array]:
        """A function from the item of the batch, a state and a uniform to the next state."""
        # Wide rows are searched first in an index of their blocks, which stays in the cache.
        index = jnp.pad(self.cumulative[_WINDOW - 1 :: _WINDOW], (0, _WINDOW))

        def draw(item: Array, state: Array, uniform: Array) -> Array:
            base, span = item * self.stored, self.longest
            if self.starts is None:
                low = first = base + state * self.n
                high = first + self.n - 1
            else:
                low, high = (base + _take(self.starts, state + i) - i for i in (0, 1))
            if span > 4 * _WINDOW:
                blocks = low >> _SHIFT, high >> _SHIFT, span // _WINDOW + 2
                at = _search(index, *blocks, uniform, single) << _SHIFT
                low, high, span = jnp.maximum(low, at), jnp.minimum(high, at + _WINDOW - 1), _WINDOW
            at = _search(self.cumulative, low, high, span, uniform, single)
            return at - first if self.targets is None else _take(self.targets, at - base)

        return draw


def _search(values: Array, low: Array, high: Array, span: int, u: Array, single: bool) -> Array:
    """The first place from `low` whose value is above `u`, else `high`; `span` bounds the range.

    One path waits for each round of loads, so it takes few wide rounds; many paths take few loads.
    """
    window, most = (min(span, _WINDOW), 10) if single else (1, 4)
    rounds = math.ceil(math.log(span / window, most) - 1e-9)
    radix = math.ceil((span / window) ** (1 / max(rounds, 1)))
    for stride in (window * radix**k for k in reversed(range(rounds))):
        probes = [low + (j * stride - 1) for j in range(1, radix)]
        passed = [(_take(values, jnp.minimum(i, high)) <= u) & (i < high) for i in probes]
        low += stride * sum(flag.astype(low.dtype) for flag in passed)
    if window == 1:
        return low
    near = jax.lax.dynamic_slice(values, [low], [window], allow_negative_indices=False)
    return low + ((near <= u) & (np.arange(window, dtype=low.dtype) < high - low)).sum(
        dtype=low.dtype
    )


def _take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def table_of(rates: Storage, stay: Array) -> Table:
    """The table for moves in proportion to `rates`, with the weight `stay` on the diagonal."""
    xp, n = namespace(rates.values, stay), rates.n
    if isinstance(rates, Dense):
        return Table(_dense_shares(rates.values, stay), None, None, n, n, n * n)
    sources, targets, values = rates.edges()
    sources, targets = (np.concatenate([ends, np.arange(n)]) for ends in (sources, targets))
    order, lengths = np.argsort(sources, kind="stable"), np.bincount(sources)
    sums, sources = xp.concatenate([values, stay], axis=-1)[..., order], sources[order]
    starts = np.concatenate([[0], lengths.cumsum()])
    # Each row is summed by itself, so that the rows before it cost it no digits.
    rank = np.arange(len(order)) - starts[sources]
    for shift in 2 ** np.arange(math.ceil(math.log2(lengths.max()))):
        sums = sums + xp.where(rank >= shift, xp.roll(sums, shift, -1), 0.0)
    cumulative = xp.pad((sums / sums[..., starts[1:][sources] - 1]).ravel(), (0, _WINDOW))
    ends = starts.astype(np.int32), targets[order].astype(np.int32)
    return Table(cumulative, *ends, n, int(lengths.max()), len(order))


def _dense_shares(rates: Array, stay: Array) -> Array:
    """The cumulative shares in one line, with room after them for the last row's window."""
    if namespace(rates, stay) is jnp:
        sums = (rates + stay[..., None] * np.eye(stay.shape[-1], dtype=bool)).cumsum(-1)
        return jnp.pad((sums / sums[..., -1:]).ravel(), (0, _WINDOW))
    # JAX uses a buffer that is aligned to 64 bytes in place, and copies any other.
    room = np.zeros(rates.size + _WINDOW + 8)
    flat = room[-room.ctypes.data % 64 // 8 :][: rates.size + _WINDOW]
    sums = flat[: rates.size].reshape(rates.shape)
    sums[...] = rates
    np.einsum("...ii->...i", sums)[...] = stay
    sums.cumsum(-1, out=sums)
    sums /= sums[..., -1:].copy()
    return flat


def walk(table: Table, items: Array, start: Array, uniforms: Array) -> Array:
    """The states after each step. Steps come first, then lanes; `items` may lack the steps."""
    single = start.shape == (1,)
    draw, kind = table.drawer(single), np.int32 if table.cumulative.size < 2**30 else np.int64
    items, start = items.astype(kind), start.astype(kind)
    if single:
        items, start, uniforms = items[..., 0], start[0], uniforms[:, 0]
    varying = items.ndim == uniforms.ndim

    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = draw(inputs[0] if varying else items, state, inputs[1]).astype(kind)
        return state, state

    states = jax.lax.scan(step, start, (items if varying else None, uniforms))[1]
    return states[:, None] if single else states


def first_states(key: Array, law: Array, lanes: tuple[int, ...]) -> Array:
    """A draw from `law` (states last) for each lane, flattened."""
    sums = law.cumsum(-1)
    search = jnp.vectorize(
        lambda a, v: jnp.searchsorted(a, v, side="right"), signature="(n),()->()"
    )
    found = search(sums / sums[..., -1:], jax.random.uniform(key, lanes))
    return jnp.minimum(found, law.shape[-1] - 1).astype(int).ravel()


def as_count(value: Any, name: str, least: int = 0) -> int:
    """`value` as a Python integer; it decides a shape, so it cannot be traced."""
    try:
        if value == int(value) and value >= least and not isinstance(value, bool):
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be a plain whole number, at least {least}, not {value!r}.")


def lanes_of(paths: Any, batch: tuple[int, ...], length: int) -> tuple[int, ...]:
    """The shape of a set of paths: their number, if given, and then the batch."""
    lanes = batch if paths is None else (as_count(paths, "paths", 1), *batch)
    if math.prod(lanes) * length > MOST_DRAWS:
        raise LimitError(
            f"{math.prod(lanes):,} path(s) of {length:,} states or more are over the limit of "
            f"{MOST_DRAWS:,} states in one call. Simulate in pieces, each with its own seed."
        )
    return lanes
