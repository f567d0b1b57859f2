"""The Taylor search: step backward with Taylor polynomials until an entry turns negative.

With λ the largest exit rate, U = I + Q/λ and s = λτ, the spectrum τ ago is e^s p expm(-U s). So s
counts time in jumps of the fastest state. The root is trusted only if errors of the default
precision, grown by expm(|Q| τ), could hardly move it.

The search is one kernel for NumPy and JAX. Inside it each spectrum is a column, because many small
problems vectorise best with the batch last.
"""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from invprob._core.age.finding import Status
from invprob._model.arrays import Array, ArrayLike, namespace
from invprob._model.backend import fori_loop, kernel, while_loop
from invprob._model.rounding import RELATIVE_PRECISION, RESIDUE
from invprob._model.storage import Dense, Storage

_Operator = Callable[[Array], Array]

# A step of this many jumps leaves out 0.75^16 / 16! = 5e-16 at this degree.
_STEP, _DEGREE = 0.75, 16
# The size of an error is needed to one digit only.
_ERROR_DEGREE = 4
# The search gives up after this many steps. A large problem gets more, as fitting it is costly.
_STEPS, _STEPS_IF_LARGE, _LARGE = 80, 800, 256
# How far, as a share of itself, errors may move a trusted root. Where several states empty at
# once a fit of the origin can do better, so less is allowed.
_LONE_SHIFT, _TIED_SHIFT = 3e-5, 3e-7
# Rounded numbers may move a trusted root by this share of a jump, or of itself if it is sooner.
# A state that only rounding empties moves it by a jump or so.
_ROUNDED_SHIFT = 0.05
# An entry counts as negative below this share of its error, which is about the solver's rounding.
SLACK = 1e-4
# A single state that empties within this many jumps ends the age, even if it holds only residue.
_INSTANT = 1e-6
# A weaker flow into an empty state may come from a tail that underflowed, so it proves nothing.
_CLEAR_INFLOW = 1e-5
# Newton's method needs about five steps. The rest leave room for bisection.
_NEWTON_STEPS = 24
# XLA vectorises rows that are written out one by one, but it compiles many of them slowly.
_FEW_STATES, _UNROLLED_STATES = 8, 24
# The numbers in a chunk of a batch that stays in the cache. NumPy needs longer chunks, which
# spread the fixed cost of each of its operations.
_CHUNK_ENTRIES, _NUMPY_CHUNK_ENTRIES = 6144, 2**17


class Root(NamedTuple):
    """Where the search ended for each spectrum.

    The status is UNDECIDED where a fit of the origin must take over. `tau` is then the root that
    was not trusted, or how far the search got. `shift` is how far the rounding may move it.
    """

    tau: Array
    origin: Array
    state: Array
    status: Array
    shift: Array


def _seconds_saved(rates: Storage, loss: Array, p: Array, rounding: Array) -> float:
    """What NumPy loses on a typical search: a fixed cost, and a cost for each state of each row."""
    rows = prod(np.broadcast_shapes(rates.batch, p.shape[:-1]))
    return 3e-4 + 6e-7 * rows * rates.n


@kernel(_seconds_saved, has_rows=lambda rates, loss, p, rounding: p.ndim > 1)
def taylor_search(rates: Storage, loss: Array, p: Array, rounding: Array) -> Root:
    """The first zero of each spectrum, run backward. The arguments have equally many batch axes.

    `rounding` is the most by which each entry of `p` may be off, beyond the default precision.
    Input that a traced check has turned to NaN comes out UNDECIDED.
    """
    return (_search if namespace(p) is np else _vmappable_search)(rates, loss, p, rounding)


def _search(rates: Storage, loss: Array, p: Array, rounding: Array) -> Root:
    batch, n = np.broadcast_shapes(rates.batch, p.shape[:-1]), p.shape[-1]

    def rows(array: Array) -> Array:
        own = array.shape[len(batch) :]
        return namespace(array).broadcast_to(array, batch + own).reshape(prod(batch), *own)

    def chunk(p: Array, rounding: Array, values: Array, loss: Array) -> Root:
        storage = rates.with_values(values)
        root = _search_columns(storage, *map(_batch_last, (storage.row_sums() + loss, p, rounding)))
        return root._replace(origin=root.origin.T)

    if prod(rates.batch) == 1:
        shared = rates.values[(0,) * len(batch)], loss.reshape(1, n)
        root = _in_chunks(lambda p, rounding: chunk(p, rounding, *shared), rows(p), rows(rounding))
    else:
        root = _in_chunks(chunk, rows(p), rows(rounding), rows(rates.values), rows(loss))
    return Root._make(part.reshape(batch + part.shape[1:]) for part in root)


_vmappable_search = jax.custom_batching.custom_vmap(_search)


@_vmappable_search.def_vmap
def _search_with_one_more_axis(size: int, batched: Any, *arguments: Any) -> Any:
    """Under `vmap` the new axis joins the batch, so that it too is laid last and cut in chunks."""
    rates, loss, *numbers = jax.tree.map(
        lambda x, has: x if has else x[None], arguments, tuple(batched)
    )
    if rates.batch != loss.shape[:-1]:
        rates, loss = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), (rates, loss)
        )
    root = _vmappable_search(rates, loss, *numbers)
    return root, jax.tree.map(lambda _: True, root)


def _in_chunks(function: Callable[..., Root], *arrays: Array) -> Root:
    """`function` of all rows, taken on a CPU in chunks that stay in the cache."""
    size, entries = len(arrays[0]), max(prod(array.shape[1:]) for array in arrays)
    if namespace(*arrays) is np:
        width = max(1, _NUMPY_CHUNK_ENTRIES // entries)
        if size <= width:
            return function(*arrays)
        chunks = [function(*(x[k : k + width] for x in arrays)) for k in range(0, size, width)]
        return Root._make(map(np.concatenate, zip(*chunks, strict=True)))
    # A multiple of eight fills the processor's vector registers.
    width = min(256, max(1, _CHUNK_ENTRIES // entries // 8 * 8))
    if size <= width or jax.default_backend() != "cpu":
        return function(*arrays)

    # `lax.map(batch_size=)` would compile the search a second time for the rows that are left
    # over. Here the last chunk slides back to fit.
    def part(k: Array) -> Root:
        return function(*(jax.lax.dynamic_slice_in_dim(x, k * width, width) for x in arrays))

    def joined(parts: Array) -> Array:
        whole = parts[:-1].reshape(-1, *parts.shape[2:])
        return jnp.concatenate([whole, parts[-1, len(whole) + width - size :]])

    return jax.tree.map(joined, jax.lax.map(part, jnp.arange(-(-size // width))))


def _batch_last(array: Array) -> Array:
    """Move the first axis to the end, in memory too."""
    moved = array.transpose(*range(1, array.ndim), 0)
    return np.ascontiguousarray(moved) if namespace(array) is np else moved


def _operator(storage: Storage, scale: Array, diagonal: Array) -> _Operator:
    """The map x -> x @ (R scale + diag(diagonal)), for the columns of x."""
    xp, n, dense = namespace(scale), storage.n, isinstance(storage, Dense)
    if dense and n <= (_UNROLLED_STATES if storage.batch else _FEW_STATES):
        matrix = _batch_last(storage.values.reshape(-1, n, n)) * scale
        matrix = xp.where(np.eye(n, dtype=bool)[..., None], diagonal, matrix)
        if xp is np:
            return lambda x: np.einsum("ijb,ib->jb", matrix, x)
        return lambda x: reduce(jnp.add, (matrix[i] * x[i] for i in range(n)))
    if dense and not storage.batch:
        return lambda x: (storage.values.T @ x) * scale + diagonal * x
    return lambda x: storage.left(x.T).T * scale + diagonal * x


def _least(x: Array) -> Array:
    """The minimum over the states. XLA vectorises a few written-out rows, but not a reduction."""
    written_out = namespace(x) is jnp and len(x) <= _FEW_STATES < x.shape[1]
    return reduce(jnp.minimum, x) if written_out else x.min(0)


def _greatest(x: Array) -> Array:
    return -_least(-x)


def _search_columns(storage: Storage, exits: Array, p: Array, rounding: Array) -> Root:
    xp, n = namespace(p), len(p)
    # NaN in any rate must spoil the spectrum, even if it belongs to an empty state.
    p = xp.maximum(p, 0.0) + _least(0 * exits)
    occupied, size = p > 0, _greatest(p)
    p, rounding = p / size, rounding / size
    is_rounded = _greatest(rounding) > 0
    fastest = _greatest(xp.where(occupied, exits, 0.0))
    jump_time = 1 / xp.where(fastest > 0, fastest, 1.0)
    exits = xp.where(occupied, exits * jump_time, 0.0)
    jump = _operator(storage, jump_time, 1 - exits)

    # An empty state that is being fed makes the age zero. If nothing moves, it is infinite.
    inflows = xp.where(occupied, 0.0, jump(p))
    inflow, still = _greatest(inflows), fastest == 0
    valid = xp.isfinite(size + fastest + inflow) & (size > 0)
    zero, unbounded = valid & (inflow > _CLEAR_INFLOW) & ~is_rounded, valid & still

    steps, powers, crossed = _step_until_negative(jump, p, ~valid | still | (inflow > 0))
    s, converged = _first_zero(powers, steps, crossed)
    value, slope = xp.exp(s) * _polynomial(powers, s)
    jumps = steps * _STEP + s
    distance = distances_to_zero(value, slope)
    emptied = distance == _least(distance)

    error = starting_error(p, rounding, occupied)
    error_steps = xp.where(crossed, steps + 1, 0)
    error = _grown(lambda x: jump(x) + (2 * exits - 1) * x, error, jumps, error_steps)
    shift = _least(xp.where(emptied, error / xp.abs(slope), np.inf))
    trusted = converged & is_well_posed(
        value, slope, error, jumps, shift, emptied, occupied, is_rounded
    )

    status = xp.where(trusted, int(Status.FINITE), int(Status.UNDECIDED))
    status = xp.where(zero, int(Status.ZERO), xp.where(unbounded, int(Status.UNBOUNDED), status))
    tau = xp.where(inflow > 0, 0.0, xp.where(still, np.inf, jumps * jump_time))
    origin = xp.where(zero, p, xp.where(emptied, 0.0, xp.maximum(value, 0.0))) * size
    limiting = xp.where(zero, inflows == inflow, emptied)
    state = _least(xp.where(limiting, xp.arange(n)[:, None], n))
    return Root(
        xp.where(valid, tau, np.nan),
        xp.where(zero | trusted, origin, np.nan),
        xp.where(zero | trusted, state, -1),
        status.astype(int),
        xp.where(trusted & is_rounded, shift * jump_time, 0.0),
    )


def distances_to_zero(value: Array, slope: Array) -> Array:
    """The time in which each entry would fall to zero along its tangent."""
    with np.errstate(all="ignore"):
        return namespace(value, slope).where(slope < 0, -value / slope, np.inf)


def starting_error(p: Array, rounding: Array, occupied: Array) -> Array:
    """The errors to allow for in a spectrum whose largest entry is 1, with the states first."""
    # min(n, 100) stands for the mass, to which residue is relative.
    return RELATIVE_PRECISION * p + (RESIDUE / 10 * min(len(p), 100) + rounding) * occupied


def is_well_posed(
    value: Array,
    slope: Array,
    error: Array,
    jumps: Array,
    shift: Array,
    emptied: Array,
    occupied: Array,
    is_rounded: Array,
) -> Array:
    """Whether the `error` in the spectrum at the root is too small to `shift` it much."""
    xp = namespace(value)
    # Another state ties with the emptied one if it is within ten errors of zero.
    tied = _least(xp.where(occupied & ~emptied, value - 10 * (error - slope * shift), 1.0)) < 0
    allowed = xp.where(tied, _TIED_SHIFT * jumps, xp.maximum(_LONE_SHIFT * jumps, _INSTANT))
    allowed = xp.where(is_rounded & ~tied, _ROUNDED_SHIFT * xp.minimum(jumps, 1.0), allowed)
    # Rounding is far smaller than the assumed error, so a deeper negative entry is a missed root.
    return (shift <= allowed) & (_least(value + SLACK * error) >= 0)


def _step_until_negative(jump: _Operator, p: Array, idle: Array) -> tuple[Array, Array, Array]:
    """Take whole steps while the spectrum stays nonnegative, except in the `idle` columns.

    The valid times form an interval, so a state that dips below zero inside a step leaves some
    state negative at its end.

    Returns:
        The number of steps, the `_powers` for the next one, and whether that one ends negative.
    """
    xp, most = namespace(p), _STEPS if len(p) < _LARGE else _STEPS_IF_LARGE

    def step(state: Any) -> Any:
        steps, x, _, going, _ = state
        powers = _powers(jump, x)
        end = _series(powers, _STEP) * np.exp(_STEP)
        crossed = _least(end) < 0
        going = going & ~crossed & (steps < most)
        return steps + going, xp.where(going, end, x), powers, going, crossed

    start = xp.zeros(idle.shape, int), p, xp.zeros((_DEGREE + 1, *p.shape)), ~idle, idle
    steps, _, powers, _, crossed = while_loop(lambda state: state[3].any(), step, start)
    return steps, powers, crossed & ~idle


def _powers(jump: _Operator, x: Array) -> Array:
    """x U^k for k from 0 to the degree."""
    if namespace(x) is jnp:
        return jax.lax.scan(lambda x, _: (jump(x), x), x, length=_DEGREE + 1)[1]
    return np.array([x] + [x := jump(x) for _ in range(_DEGREE)])


def _series(powers: Array, s: ArrayLike) -> Array:
    """The sum of (-s)^k / k! times `powers[k]`, for k below the degree."""
    if namespace(powers) is np:
        weights = np.cumprod(-s / np.arange(1, _DEGREE)[:, None], 0)
        return powers[0] + np.einsum("kb,kib->ib", weights, powers[1:_DEGREE])
    # XLA fuses Horner's rule into one pass, where NumPy would make thirty.
    total = powers[_DEGREE - 1]
    for k in range(_DEGREE - 1, 0, -1):
        total = powers[k - 1] + total * (s * (-1 / k))
    return total


def _polynomial(powers: Array, s: Array) -> Array:
    """The spectrum and its slope `s` jumps into the step, both divided by e^s."""
    value, following = _series(powers, s), _series(powers[1:], s)
    return namespace(powers).array([value, value - following])


def _first_zero(powers: Array, steps: Array, crossed: Array) -> tuple[Array, Array]:
    """The first zero of any state within the step, and whether it was found.

    Each iteration takes the shortest of the states' Newton steps, or bisects if that would leave
    the bracket.
    """
    xp = namespace(powers)

    def step(state: Any) -> Any:
        count, low, high, s, going = state
        both = _polynomial(powers, s)
        # Without the barrier XLA would evaluate the polynomial again for each of its uses.
        value, slope = both if xp is np else jax.lax.optimization_barrier(both)
        negative = _least(value) < 0
        low, high = xp.where(negative, low, s), xp.where(negative, s, high)
        # A state that is negative and rising has its root somewhere behind.
        move = _least(xp.where(slope < 0, -value / slope, xp.where(value < 0, -np.inf, np.inf)))
        inside = (s + move >= low) & (s + move <= high)
        following = xp.where(going, xp.where(inside, s + move, (low + high) / 2), s)
        # Convergence is quadratic, so a step of 1e-8 leaves only rounding.
        converged = inside & (abs(move) <= 1e-8 * xp.minimum(steps + following, 1.0))
        return count + 1, low, high, following, going & ~converged

    zero = xp.zeros(steps.shape)
    *_, s, going = while_loop(
        lambda state: state[4].any() & (state[0] < _NEWTON_STEPS),
        step,
        (0, zero, zero + _STEP, zero, crossed),
    )
    return s, crossed & ~going


def _grown(absolute: _Operator, error: Array, jumps: Array, steps: Array) -> Array:
    """Roughly `error` @ expm(|Q| τ), in equal `steps`. `absolute` multiplies by |Q| / λ."""
    xp = namespace(error)
    length = jumps / xp.maximum(steps, 1)

    def step(done: Array, x: Array) -> Array:
        share = xp.where(done < steps, length, 0.0)
        return fori_loop(
            0,
            _ERROR_DEGREE,
            lambda k, total: x + absolute(total) * (share / (_ERROR_DEGREE - k)),
            x,
        )

    return fori_loop(0, steps.max(initial=0), step, error)
