"""The propagator of rates that vary, acting on a batch of vectors at a batch of times."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array, ArrayLike, constant, is_traced, namespace
from invprob._model.backend import compiled, kernel, while_loop
from invprob._model.errors import LimitError
from invprob._solvers.expm.autodiff import apply
from invprob._solvers.varying.program import Program
from invprob._solvers.varying.resolved import Resolved, resolved
from invprob._solvers.varying.stepping import Crossing, Mode, Stretch, costs

# Up to this many states, following each small entry costs little. It is followed to 10**-depth.
_ENTRYWISE_STATES, _DEPTH = 48, 20
# For rare events the depth is the first figure, or past that many states the second.
_RARE_DEPTHS, _RARE_STATES = (250, 40), 100
# The error of a whole stretch is below this share of the mass, or of the least entry followed.
_ERROR = 1e-11
# Up to this many states, a table of rates is always crossed on NumPy.
_NUMPY_STATES = 2000


def mode_for(process: Any, pulls: bool, inverse: bool, entrywise: bool) -> Mode:
    """The mode that the arguments of `push` and `pull` stand for."""
    return Mode(pulls, inverse, _DEPTH if entrywise and process.n <= _ENTRYWISE_STATES else None)


def error_bound(process: Any) -> float:
    """The absolute error of an `entrywise` action on a unit vector."""
    return _ERROR * 10.0 ** -(mode_for(process, False, False, True).depth or 0)


def act(process: Any, x: Array, t: ArrayLike, start: ArrayLike, mode: Mode) -> Array:
    """`x` carried between the times `start` and `start + t`; the batch axes broadcast."""
    x, t, start = (a if isinstance(a, jax.Array) else np.asarray(a, float) for a in (x, t, start))
    process = resolved(process, start, start + t)
    n, times = process.n, np.broadcast_shapes(t.shape, start.shape)
    batch = np.broadcast_shapes(x.shape[:-1], times)
    if not math.prod(batch):
        return np.zeros((*batch, n))
    arguments = process.source, process.edges, process.fastest, process.start, x, t, start
    is_plain = not is_traced(arguments)
    layout = process.structure.layout(*[mode.pulls] if is_plain else [False, True])
    if is_plain and not isinstance(process.source, Program):
        mode = _with_method(process, x, mode) if n > _NUMPY_STATES else mode
        result = _act_on_table(layout, *jax.tree.map(np.asarray, arguments), mode)
    else:
        result = _compiled_act(layout, *arguments, _with_method(process, x, mode))
    if is_traced(result):
        return result
    result = np.asarray(result)
    if not mode.inverse and np.isnan(result).any() and np.isfinite(x).all():
        raise LimitError(
            f"Rates of up to {process.fastest.max():.3g} on {n:,} states take too many steps.",
            "Use a shorter time or fewer states, or merge states that swap quickly.",
        )
    return result


def _with_method(process: Resolved, x: Array, mode: Mode) -> Mode:
    """`mode` with explicit steps only, if those are known to be cheaper. Less is then compiled."""
    edges, fastest = constant((process.edges, process.fastest))
    if is_traced(edges, fastest):
        return mode
    jumps = np.asarray(fastest) * np.diff(edges)
    explicit, implicit = costs(process.structure.layout(), x.size // process.n, jumps, False)
    return mode._replace(stiff=False) if (explicit < implicit).all() else mode


def _act(
    layout: Any, source: Any, edges: Array, fastest: Array, origin: Array, *rest: Any
) -> Array:
    x, t, start, mode = rest
    xp, n, times = namespace(edges, x, t), layout.n, np.broadcast_shapes(t.shape, start.shape)
    batch = np.broadcast_shapes(x.shape[:-1], times)

    def cross(x: Array, early: Array, late: Array) -> Array:
        rule, fixed, inputs = Crossing.of(
            Stretch(layout, source, edges, fastest, early, late), mode
        )
        return apply(rule, fixed, (x, *inputs), 0)

    # Pushes from one start share their way, and so do stretches that are undone from one end.
    early, late = (xp.broadcast_to(origin + a, times).ravel() for a in (start, start + t))
    which_time = np.broadcast_to(np.arange(len(early)).reshape(times), batch)
    vectors = x.reshape(-1, n)
    which_vector = np.broadcast_to(np.arange(len(vectors)).reshape(x.shape[:-1]), batch)
    # More vectors than states, or vectors that each need their own time, go by the matrix.
    by_matrix = len(vectors) > n and not mode.inverse
    carried = xp.eye(n) if by_matrix else vectors
    if len(early) == 1:
        found = cross(carried, early[0], late[0])[None]
    elif start.size == 1 and not (mode.pulls or mode.inverse):
        order = xp.argsort(constant(late))
        stops = late[order]
        spans = xp.concatenate([early[:1], stops[:-1]]), stops
        found = _scanned(lambda x, span: (cross(x, *span),) * 2, carried, spans)[xp.argsort(order)]
    elif len(early) == math.prod(batch) and not by_matrix:
        own = xp.broadcast_to(x, (*batch, n)).reshape(-1, 1, n)
        found = _scanned(lambda _, item: (None, cross(*item)), None, (own, early, late))
        which_vector = 0 * which_vector
    else:
        found = _scanned(lambda _, span: (None, cross(carried, *span)), None, (early, late))
    if by_matrix:
        matrices = found.reshape(*times, n, n)
        result = x @ matrices if not times else xp.einsum("...i,...ij->...j", x, matrices)
    else:
        result = found[which_time, which_vector]
    if mode.inverse:
        return result
    # Subtracting a constant removes the negative residue and leaves its derivative.
    is_signed = (constant(x) < 0).any(-1, keepdims=True)
    return result - xp.where(is_signed, 0.0, xp.minimum(constant(result), 0.0))


def _seconds_saved(layout: Any, source: Any, edges: Array, fastest: Array, *rest: Any) -> float:
    """Compiled explicit steps take half the time of NumPy's. Implicit ones run on SciPy anyway."""
    _, x, t, _, mode = rest
    if mode.stiff is not False:
        return 0.0
    nanoseconds = costs(layout, x.size // layout.n, fastest * np.diff(edges), True)[0].sum()
    return 2e-10 * nanoseconds * t.max() / (edges[-1] - edges[0])


_compiled_act, _act_on_table = compiled(_act), kernel(_seconds_saved)(_act)


def _scanned(step: Any, carry: Any, items: tuple[Array, ...]) -> Array:
    """The outputs of `jax.lax.scan`, or of a Python loop on NumPy."""
    if namespace(*items) is jnp:
        return jax.lax.scan(step, carry, items)[1]
    outputs = []
    for item in zip(*items, strict=True):
        carry, output = step(carry, item)
        outputs.append(output)
    return np.stack(outputs)


def log_act(
    process: Resolved, logs: Array, t: Array, start: Array, pulls: bool, unknown: float
) -> Array:
    """The logarithm of `act` on exp(logs). An entry too small to follow becomes `unknown`."""
    depth, top = _RARE_DEPTHS[process.n > _RARE_STATES], constant(logs).max(-1, keepdims=True)
    top = namespace(top).where(top > -np.inf, top, 0.0)
    found = act(process, namespace(logs).exp(logs - top), t, start, Mode(pulls, depth=depth))
    xp = namespace(found, logs, process.structure.values)
    # An entry is impossible only if no path leads to it. A program does not show its paths.
    links = process.structure
    links = links.with_values(1.0 * ((links.values > 0) | isinstance(process.source, Program)))

    def spread(reached: Array) -> Array:
        return reached | ((links.right if pulls else links.left)(1.0 * reached) > 0)

    possible = while_loop(lambda x: (spread(x) != x).any(), spread, xp.asarray(logs > -np.inf))
    is_known = ~(found <= 10.0**-depth)
    known = xp.log(xp.where(is_known, found, 1.0)) + top
    return xp.where(possible, xp.where(is_known, known, unknown), -np.inf)


def matrices(process: Any, t: ArrayLike, start: ArrayLike, mode: Mode) -> Array:
    """The propagators from `start` to `start + t`, or their inverses."""
    t, start = (namespace(a).asarray(a, float)[..., None] for a in (t, start))
    return act(process, np.eye(process.n), t, start, mode)
