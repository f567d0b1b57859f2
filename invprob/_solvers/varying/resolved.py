"""A `Varying` over one stretch of time, as arrays that the solvers can take."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array, ArrayLike, concrete, constant, is_traced, namespace
from invprob._model.backend import compiled, padded_size
from invprob._model.errors import AccuracyError, InputError, InvprobError, LimitError
from invprob._model.generator import Generator, as_generator, assemble, transitions
from invprob._model.layouts import Layout
from invprob._model.moving_steps import guarded
from invprob._model.process import Process, Spans, TimeDependent, stacked
from invprob._model.storage import Storage, from_edges
from invprob._model.varying import Varying
from invprob._solvers.varying.panels import MOST_MISSED, Panels, find_panels
from invprob._solvers.varying.program import Program
from invprob._solvers.varying.sources import NODE_COUNT, Table, nodes

# The most panels in one call. A period of a sine takes one or two, and a hidden jump forty.
MOST_PANELS = 8192
# A table may hold this many numbers, which take 2 GB.
_TABLE_ENTRIES = 2.5e8
# Under jit a table is filled whether it is needed or not, so it gets this many numbers and panels.
_TRACED_ENTRIES, _TRACED_PANELS = 4e6, 256
# Past this many stored rates, running the program is quicker than reading a table.
_MOST_TABULATED = 50_000
# Up to this many, sampling costs so little that a finer search for pulses is made.
_CHEAP_SIZE = 2000
# The smoothness of so many rates is judged from this many weighted sums of them.
_SUMS = 64
# Past this many states, a dense table is searched for rates that are always zero.
_MOST_DENSE_STATES = 16


class _Original:
    """The user's process, kept out of the leaves of a pytree."""

    def __init__(self, process: Varying) -> None:
        self.process = process


class Resolved(TimeDependent):
    """Rates that are smooth on each panel between two `edges`, which are on the rates' own clock.

    Attributes:
        generators: The first has the structure of the rates, their labels and their grid.
        fastest: The largest exit rate in each panel.
        original: Where to get the rates at other times, if that is possible.
    """

    generators: tuple[Generator, ...]
    source: Table | Program
    edges: Array
    fastest: Array
    start: Array
    end: Array
    original: _Original | None = eqx.field(static=True, default=None)

    @property
    def structure(self) -> Storage:
        """Storage whose `with_values` takes what the source gives."""
        return self.generators[0].rates

    def _at(self, t: Array) -> Generator:
        xp = namespace(t, *jax.tree.leaves((self.source, self.edges)))
        xp = jnp if isinstance(self.source, Program) else xp
        edges, times = xp.asarray(self.edges), xp.ravel(self.start + t)

        def one(time: Array) -> tuple[Array, Array]:
            k = xp.maximum((edges[:-1] < xp.minimum(time, edges[-1])).sum() - 1, 0)
            return self.source.sample(k, edges[k], edges[k + 1], time[None])

        parts = (
            jax.vmap(one)(times) if xp is jnp else map(np.stack, zip(*map(one, times), strict=True))
        )
        shaped = (part.reshape(*np.shape(t), *part.shape[2:]) for part in parts)
        # A polynomial may dip below zero by rounding.
        values, loss = (part - constant(xp.minimum(part, 0.0)) for part in shaped)
        return assemble(self.structure.with_values(values), loss, self.states)

    def _duration(self) -> Array:
        return self.end - self.start

    def _with_duration(self, t: Array) -> "Resolved":
        return replace(self, end=self.start + t)

    def _last(self, t: ArrayLike) -> Spans:
        if self.original is None:
            return [(self.generators[-1], t)]
        return self.original.process.until(self.end)._last(t)

    def _mapped(self, change: Callable[[Generator], Generator]) -> "Resolved":
        source, like = self.source, self.structure
        if isinstance(source, Table):
            changed = change(source.generators(like))
            return _from_table(changed, self.edges, self.start, self.end)

        def generator(t: Array) -> Generator:
            values, loss = source(t)
            return change(assemble(like.with_values(values), loss))

        program, structure = Program.of(generator)
        template = assemble(structure, np.zeros(structure.n))
        return Resolved((template,), program, self.edges, self.fastest, self.start, self.end)


def resolved(
    process: Process, first: ArrayLike, last: ArrayLike, table: bool = False, thorough: bool = True
) -> Any:
    """`process`, ready for all the times from the least of `first` to the greatest of `last`.

    The times count from its start. Only a `Varying` needs this. With `table`, the result can be
    read on NumPy. Unless `thorough`, fewer times are searched for pulses.
    """
    if not isinstance(process, Varying | Resolved):
        return process
    start, first, last = constant((process.start, first, last))
    xp = namespace(start, first, last)
    first, last = (xp.where(xp.isfinite(t), t, 0.0) for t in (first, last))
    low, high = start + xp.min(first, initial=np.inf), start + xp.max(last, initial=-np.inf)
    low = xp.where(low < np.inf, low, start)
    # Even a stretch of no length needs the rates, for its derivative.
    high = xp.where(high > low, high, low + 1e-6 * (1e-3 + abs(low)))
    if isinstance(process, Varying):
        return _resolved(process, low, high, table, thorough)
    edges = process.edges
    if process.original is None or is_traced(low, high) or edges[0] <= low <= high <= edges[-1]:
        return process
    return replace(_resolved(process.original.process, low, high, table), end=process.end)


def _resolved(
    process: Varying, low: Array, high: Array, table: bool, thorough: bool = True
) -> Resolved:
    """Choose between calling the function on NumPy, running its program, and tracing the search."""
    G, known = process.generators[0], constant((process.breaks, process._landmarks))
    xp = namespace(*known)
    marks = xp.concatenate([xp.stack([known[0], 0 * known[0]], -1), known[1]])
    size = G.rates.values.size + G.n
    fine = thorough and size <= _CHEAP_SIZE
    is_dynamic = is_traced(low, high, marks, constant(G))
    wants_program = is_dynamic or is_traced(G) or _uses_jax(process, low, high)
    program, structure = program_of(process) if wants_program else (None, G.rates)
    if program is None:
        return _by_calls(process, low, high, marks, fine)
    edges: Array
    is_direct = size > _MOST_TABULATED and not table
    layout, fixed = structure.layout(), constant(program)
    if is_traced(low, high, marks, fixed) or is_traced(jnp.zeros(())):
        room = int(np.clip(_TRACED_ENTRIES / (NODE_COUNT * size), 16, _TRACED_PANELS))
        room = room if table else MOST_PANELS // 8
        panels = _traced_panels(fixed, layout, is_direct, fine, (low, high), marks, room)
        ok = (panels.edges[-1] == high) & (panels.missed <= MOST_MISSED)
        edges, fastest, is_direct = jnp.where(ok, panels.edges, np.nan), panels.fastest, not table
    else:

        def sample(times: Array) -> tuple[Array, Any]:
            return jax.tree.map(np.asarray, _features(fixed, layout, is_direct, times))

        window = np.asarray(low), np.asarray(high)
        room = MOST_PANELS if is_direct else _room(size)
        panels = find_panels(sample, fine, window, np.asarray(marks), room)
        edges, fastest = _checked(process, panels, high)
    if is_traced(process.breaks):
        edges = _following(edges, process.breaks)
    elif is_traced(program):
        # The search has put an edge at every jump, so those are the times to probe.
        sampled = partial(_at_edges, program, layout, constant(edges))
        edges = guarded(edges, sampled, "the rates", "Give the time of that step in breaks=.")
    end = process.start + 0.0 if process.end is None else process.end
    template = assemble(structure, np.zeros(G.n), G.states, G.grid_error, G.grid)
    if is_direct:
        return Resolved((template,), program, edges, fastest, process.start, end)
    values, loss = _at_nodes(program, edges)
    if not is_traced(values, loss):
        values, loss = np.asarray(values), np.asarray(loss)
    generators = assemble(structure.with_values(values), loss)
    return _from_table(generators, edges, process.start, end, process)


def _uses_jax(process: Varying, low: Array, high: Array) -> bool:
    """Whether calls of the function run JAX operations, which are slow one at a time."""
    with np.errstate(all="ignore"):
        try:
            returned = process.rates(np.float64(low + (high - low) / np.e))
        except InvprobError:
            return False
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(returned))


def program_of(process: Varying) -> tuple[Program | None, Storage]:
    """The program of the rates if they take a traced time, and their structure."""
    try:
        return Program.of(process._generator)
    except Exception:
        # NumPy, SciPy and Python's `if` each reject a traced time in a way of their own.
        return None, process.generators[0].rates


def _room(size: int) -> int:
    return int(min(MOST_PANELS, _TABLE_ENTRIES / (NODE_COUNT * size) + 1))


def _by_calls(process: Varying, low: Array, high: Array, marks: Array, fine: bool) -> Resolved:
    """A table from calls of a function that takes only known times."""
    G, end = process.generators[0], process.end
    if is_traced(low, high) and end is not None:
        low, high = constant((process.start, end))
    with jax.ensure_compile_time_eval():
        if is_traced(low, high, marks) or is_traced(constant(process._generator((low + high) / 2))):
            raise InputError(
                "The rates or the times are traced, but rates(t) does not take a traced t.",
                "Write it with jax.numpy, and with jnp.where in place of `if`. If only the times "
                "are traced, it is enough to give an end= that none of them passes.",
            )
        latest: list[Generator] = []
        kept: list[Generator] = []

        def sample(times: Array) -> tuple[Array, Any]:
            latest[:] = [_generators_at(process, times)]
            known = jax.tree.map(concrete, latest[0]) if is_traced(latest) else latest[0]
            values, loss = np.asarray(known.rates.values), np.asarray(known.loss)
            rates = np.concatenate([values.reshape(len(times), -1), loss], -1)
            return rates[:, rates.any(0) | (np.arange(rates.shape[1]) == 0)], known.exit_rates.max()

        def keep() -> None:
            kept.append(jax.tree.map(lambda leaf: leaf[:NODE_COUNT].copy(), latest[0]))

        size, window = G.rates.values.size + G.n, (np.asarray(low), np.asarray(high))
        panels = find_panels(sample, fine, window, np.asarray(marks), _room(size), keep)
        edges, _ = _checked(process, panels, high)
        if is_traced(process.breaks):
            raise InputError(
                "The breaks are traced, but rates(t) does not take a traced t.",
                "Write it with jax.numpy, and with jnp.where in place of `if`.",
            )
        table = stacked(kept + kept[-1:] * (len(edges) - 1 - len(kept)))
        table = table if is_traced(table) else jax.tree.map(np.asarray, table)
    return _from_table(table, edges, process.start, process.start if end is None else end, process)


def _generators_at(process: Varying, times: Array) -> Generator:
    """The generators at known `times`, as a batch."""
    if not process.generators[0].is_sparse and process.states is None:
        # Bare matrices are checked much faster all at once.
        try:
            with np.errstate(all="ignore"):
                if isinstance(first := process.rates(times[0]), np.ndarray | list):
                    return as_generator([first, *map(process.rates, times[1:])])
        except InvprobError:
            pass
    return stacked([process._generator(t) for t in times])


def _checked(process: Varying, panels: Panels, high: Array) -> tuple[Array, Array]:
    """The edges and the fastest rates of a plain search, padded to a usual length; or a refusal."""
    if not np.isnan(panels.invalid):
        process._generator(np.float64(panels.invalid))
        raise InputError(f"The rates are not finite at t = {panels.invalid:.9g}.")
    reached = panels.edges[-1]
    if reached < high:
        raise LimitError(
            f"The rates change too often or too abruptly: {panels.count:,} smooth stretches reach "
            f"only t = {reached:.9g}.",
            "Give the times of jumps in breaks=, compute the rates in float64, or go in shorter "
            "stretches with start=.",
        )
    if panels.missed > MOST_MISSED:
        raise AccuracyError(
            f"The rates are singular at t = {panels.edges[0]:.9g}, where t has too few digits to "
            "follow them.",
            "Count t from that moment, so that start=0.",
        )
    count, size = int(panels.count), process.generators[0].rates.values.size
    count = min(padded_size(count, 16), len(panels.fastest)) if size < 1000 else count
    return panels.edges[: count + 1], panels.fastest[:count]


def _following(edges: Array, breaks: Array) -> Array:
    """`edges`, of which those at a break have its derivative."""
    if not breaks.size:
        return edges
    is_same = jnp.asarray(edges)[:, None] == constant(breaks)
    is_inner = (edges > edges[0]) & (edges < edges[-1])
    moved = (breaks - constant(breaks))[is_same.argmax(-1)]
    return edges + jnp.where(is_same.any(-1) & is_inner, moved, 0.0)


@compiled
def _features(program: Program, layout: Layout, summed: bool, times: Array) -> tuple[Array, Array]:
    """The numbers that must be smooth, at each of the `times`; and the fastest exit rate."""

    read, positions = program.reader(times, True), np.arange(len(times))

    def at(j: Array) -> tuple[Array, Array]:
        values, loss = read(j)
        parts = [values.ravel(), loss]
        if summed:
            parts = [_weighted_sums(part) for part in parts]
        return jnp.concatenate(parts), (layout.row_sums(values) + loss).max()

    rates, fastest = jax.lax.map(at, positions) if summed else jax.vmap(at)(positions)
    return rates, fastest.max()


def _at_edges(program: Program, layout: Layout, edges: Array) -> Array:
    return _features(program, layout, True, edges)[0]


def _weighted_sums(values: Array) -> Array:
    """Means over blocks. The weights differ, so that one rate's rise hides no other's fall."""
    rows = jnp.pad(values, (0, -len(values) % _SUMS)).reshape(_SUMS, -1)
    return rows @ ((1 + np.sqrt(np.arange(rows.shape[1])) % 1) / rows.shape[1])


@compiled
def _traced_panels(program: Program, layout: Layout, summed: bool, *search: Any) -> Panels:
    return find_panels(lambda times: _features(program, layout, summed, times), *search)


@compiled
def _at_nodes(program: Program, edges: Array) -> tuple[Array, Array]:
    """The stored rates and the loss at the nodes of every panel."""

    def panel(low: Array, high: Array) -> tuple[Array, Array]:
        return program.sample(None, low, high, low + nodes() * (high - low))

    return jax.vmap(panel)(edges[:-1], edges[1:])


def _from_table(
    table: Generator, edges: Array, start: Array, end: Array, process: Varying | None = None
) -> Resolved:
    """The process whose generators at the nodes are the batch `table`."""
    if not (is_traced(table) or table.is_sparse) and table.n > _MOST_DENSE_STATES:
        sources, targets, values = transitions(table)
        if len(sources) < table.n**2 / 8:
            table = assemble(from_edges(table.n, sources, targets, values), table.loss)
    source, fixed = Table(table.rates.values, table.loss), constant(table)
    like = table if process is None else process.generators[0]
    # The mean over the nodes has every transition that occurs at any time.
    rates = fixed.rates.with_values(fixed.rates.values.mean((0, 1)))
    mean = assemble(rates, fixed.loss.mean((0, 1)), like.states, like.grid_error, like.grid)
    result = Resolved((mean,), source, edges, fixed.exit_rates.max((1, 2)), start, end)
    if process is None or is_traced(result, process):
        return result
    return replace(result, original=_Original(process))


def seen_from_end(process: Process, traced: bool) -> Process:
    """`process` as the questions that look back take it, on the host or behind a callback."""
    if not isinstance(process, Varying):
        return process
    duration = process._duration()
    table = resolved(process, 0.0, duration, table=True)
    G, latest = table.generators[0], constant(table)._at(constant(duration))
    latest = assemble(latest.rates, latest.loss, G.states, G.grid_error, G.grid)
    return replace(table, generators=(G, latest), original=None if traced else table.original)
