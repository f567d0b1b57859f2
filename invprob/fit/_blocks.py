"""Visits laid out in padded blocks, so that a few compiled programs serve any number of rows.

If every state is observed, the intervals between visits are independent (`IntervalBlock`).
Otherwise each subject's visits form a sequence for the forward algorithm (`SequenceBlock`).
A case is a set of intervals that share their rates.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from invprob._model.arrays import Array
from invprob._model.backend import padded_size
from invprob._model.errors import LimitError
from invprob._solvers.hmm.forward_backward import pack
from invprob.fit._multistate import ObservationModel, TransitionGraph
from invprob.fit._panel_data import Visits
from invprob.fit._propagators import FEW_CASES
from invprob.fit._steps import Steps, position_in_run

# A block's working arrays should stay in the processor's cache.
INTERVALS_PER_BLOCK = 4096
VECTOR_ENTRIES_PER_BLOCK = 1600
MATRIX_ENTRIES_PER_BLOCK = 2**15
# Each visit of a sequence holds a transition matrix, unless all share one.
MOST_ENTRIES_PER_SEQUENCE = 20_000_000
# A longer record is cut into windows of this many overlaps, which wastes one part in as many.
LONG_RECORD = 2048
OVERLAPS_PER_WINDOW = 8
# A block of steps, or of windows, has about this many slots, in lanes enough for vector units.
STEPS_PER_BLOCK, SAMPLES_PER_BLOCK, FEWEST_LANES = 1280, 2**14, 16
# Up to this many distinct intervals, a fit is quicker than its compilation. Such panels share
# blocks of one size, at the price of more padding. A block is large, as much of its cost is fixed.
SMALL_PANEL = 8192
SMALL_PANEL_BLOCK = 1536
# A table of counts among eight states fits in a block of this size.
SMALLEST_BLOCK = 64


class IntervalBlock(NamedTuple):
    """Intervals between known states.

    Attributes:
        design: The covariates of each case: (columns, cases), or (1, 1) if there are none.
        longest: The longest `t` of each case.
        start: The first state of each case.
        t: The time over which the path is unknown.
        held: The time over which the first state is known to have lasted.
        arrives: Whether the interval ends with the jump into `end`.
    """

    design: Array
    longest: Array
    start: Array
    case: Array
    end: Array
    t: Array
    held: Array
    arrives: Array
    weight: Array


class SequenceBlock(NamedTuple):
    """Subjects laid end to end in parallel lanes. Arrays over visits are (visits, lanes).

    Each visit holds the interval that leads to it, as in `IntervalBlock`. If all intervals are
    alike, the arrays from `case` to `stays` have the shape (2, 1).

    Attributes:
        stays: Whether the interval may end without a jump.
        code: The visit's row of `ObservationModel.sets`, plus the number of those rows if the
            record is certain.
        conditioned: Whether a first visit is taken as given, and so has no initial probability.
        value: The continuous outcome, or NaN; `outcome` holds its covariates, on a last axis.
        quadrature: If rates vary within intervals, each visit ends one step and is its own case.
            These are then its `Steps.weights`, and `design` is its `Steps.design`.
    """

    design: Array
    longest: Array
    case: Array
    t: Array
    held: Array
    arrives: Array
    stays: Array
    code: Array
    first: Array
    conditioned: Array
    value: Array
    trials: Array
    outcome: Array
    weight: Array
    quadrature: Array | None


class Sequences(NamedTuple):
    """Blocks of sequences, and which entry of the record lies in each of their slots.

    The record's entries are the visits, and the ends of steps between them.

    Attributes:
        slots: The entry in each slot of all the blocks side by side, or -1: (visits, lanes).
        repeated: The slots that only lead in to a window. Another slot counts their entry.
        visit: For each entry, the visit at which its interval ends.
    """

    blocks: list[SequenceBlock]
    slots: np.ndarray
    repeated: np.ndarray
    visit: np.ndarray

    def by_entry(self, parts: list[Array]) -> np.ndarray:
        """An array over the slots of each block, as one array over the entries."""
        values, counted = np.concatenate(parts, axis=1), (self.slots >= 0) & ~self.repeated
        ordered = np.empty((len(self.visit), *values.shape[2:]), dtype=values.dtype)
        ordered[self.slots[counted]] = values[counted]
        return ordered


Block = IntervalBlock | SequenceBlock


def groups(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each distinct combination of values, and one position of each."""
    group = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        if (column != column[0]).any():
            which, distinct = pd.factorize(column)
            group = pd.factorize(group * len(distinct) + which)[0] if group.any() else which
    example = np.empty(group.max() + 1, dtype=np.intp)
    example[group] = np.arange(len(group))
    return group, example


def interval_blocks(
    visits: Visits, design: np.ndarray, graph: TransitionGraph
) -> list[IntervalBlock]:
    """The intervals in blocks, with equal ones merged. `design` is (columns, visits)."""
    after = np.flatnonzero(~visits.first)
    before, gap = after - 1, visits.gap[after]
    start, end, exact = visits.code[before], visits.code[after], visits.exact[after]
    case, case_example = groups(start, *design[1:, before])
    kind, example = groups(case, 2 * end + exact, gap)
    weight = np.bincount(kind, visits.weight[after])
    order = np.argsort(case[example], kind="stable")
    rows = _intervals_per_block(len(order), len(case_example), graph.n)
    parts = np.array_split(order, -(-len(order) // rows))
    needed = max(int(np.ptp(case[example[part]])) + 1 for part in parts)
    # Without covariates there is a case for each state. Four times as many serve two indicators.
    cases = graph.n * (1 if len(design) == 1 else 4)
    if needed > cases and len(order) <= SMALL_PANEL:
        cases = padded_size(
            needed, min(rows // 4, padded_size(VECTOR_ENTRIES_PER_BLOCK // graph.n))
        )
    else:
        cases = _rounded_size(needed, cases)
    blocks = []
    for part in parts:
        at = example[part]
        own = case_example[case[at[0]] : case[at[-1]] + 1]
        own = np.pad(own, (0, cases - len(own)), "edge")
        local, t = case[at] - case[at[0]], np.where(exact[at], 0.0, gap[at])
        arrives = (start[at] != end[at]) & (exact[at] | graph.timed[end[at]])
        covariates = design[:, before[own]] if len(design) > 1 else np.ones((1, 1))
        # Padding stays in the first case's state for no time, which has probability 1.
        blocks.append(
            IntervalBlock(
                covariates,
                _longest(local, t, covariates.shape[1]),
                start[own],
                _padded(local, rows, 0),
                _padded(end[at], rows, start[own[0]]),
                _padded(t, rows, 0.0),
                _padded(gap[at] - t, rows, 0.0),
                _padded(arrives, rows, False),
                _padded(weight[part], rows, 0.0),
            )
        )
    return blocks


def sequence_blocks(
    visits: Visits,
    design: np.ndarray,
    outcome: np.ndarray,
    graph: TransitionGraph,
    observation: ObservationModel,
    steps: Steps | None,
    overlap: int | None,
) -> Sequences:
    """The visits in blocks. `steps` divide the intervals that start at each visit but the last.

    A long record is cut into windows, each led in by the `overlap` entries before it, unless that
    is None. The filter forgets its start over those, so the windows' likelihoods add up.
    """
    visit, gap = np.arange(len(visits)), visits.gap
    if steps is not None:
        visits, visit, step = _with_steps(visits, steps, observation.anything)
        steps = steps.taken(step)
        gap = np.where(visits.first, 0.0, steps.end - steps.begin)
    first = visits.first
    case, case_example = groups(*design[:, visit])
    # An interval has the rates of the visit that starts it.
    case = np.where(first, case, np.roll(case, 1))
    timed = np.isin(visits.code, np.flatnonzero(graph.timed))
    t = np.where(visits.exact, 0.0, gap)
    intervals = {
        "t": (t, 0.0),
        "held": (gap - t, 0.0),
        "arrives": (timed | (visits.exact & visits.real), False),
        "stays": (~timed, True),
    }
    columns = {
        "code": (visits.code + len(observation.sets) * visits.certain, observation.anything),
        "value": (visits.value, np.nan),
        "trials": (visits.trials, 1.0),
        "weight": (visits.weight, 0.0),
    }
    entry, opens, repeated = _windows(first, overlap)
    lengths = np.diff(np.flatnonzero(opens), append=len(entry))
    is_long = np.diff(np.flatnonzero(first), append=len(first)).max() > LONG_RECORD
    may_share = is_long or observation.family is not None
    alike = may_share and len(design) == 1 and _evenly_spaced(visits) and not timed.any()
    if not alike and lengths.max() * graph.n**2 > MOST_ENTRIES_PER_SEQUENCE:
        raise LimitError(
            f"A subject has {lengths.max():,} visits that must be filtered in one piece; the limit "
            f"is {MOST_ENTRIES_PER_SEQUENCE // graph.n**2:,}. Split it in parts."
        )
    slots, _ = pack(lengths, max(1, len(entry) // max(32, int(lengths.max()))))
    if is_long:
        height = len(slots)
        lanes = min(max(SAMPLES_PER_BLOCK // height, FEWEST_LANES), slots.shape[1])
    elif steps is not None:
        height = _rounded_size(len(slots), 16)
        lanes = max(STEPS_PER_BLOCK // height, min(FEWEST_LANES, padded_size(slots.shape[1])))
        # Steps are costly, so the lanes are filled nearly to the top if the subjects allow it.
        tighter = pack(lengths, lanes * -(-len(entry) // (lanes * (height - 1))))[0]
        slots = tighter if len(tighter) <= height else slots
    else:
        height = _rounded_size(len(slots), 48)
        # With many cases, each visit looks up its own matrix powers, which needs more memory.
        entries = MATRIX_ENTRIES_PER_BLOCK // (1 if len(case_example) <= FEW_CASES else 4)
        lanes = max(1, entries // (height * graph.n**2))
    slots = np.pad(
        slots, [(0, height - len(slots)), (0, -slots.shape[1] % lanes)], constant_values=-1
    )
    # Lanes are dealt out in turn, so that each block is a fair sample of the data.
    count = slots.shape[1] // lanes
    slots = slots.reshape(height, lanes, count).swapaxes(1, 2).reshape(height, -1)
    empty = slots < 0
    opens, repeated = opens[slots] | empty, repeated[slots] & ~empty
    slots = np.where(empty, -1, entry[slots])
    parts = np.split(np.arange(slots.shape[1]), count)
    if steps is None and not alike:
        found = [np.unique(case[slots[:, part]], return_inverse=True) for part in parts]
        needed = max(len(own) for own, _ in found)
        is_small = len(visits) <= SMALL_PANEL and needed > FEW_CASES
        cases = padded_size(needed, 2 * lanes) if is_small else _rounded_size(needed)
    blocks = []
    for k, part in enumerate(parts):
        own = slots[:, part]
        wanted = columns if alike else columns | intervals
        taken = {name: np.where(own < 0, fill, row[own]) for name, (row, fill) in wanted.items()}
        taken["weight"] *= ~repeated[:, part]
        taken["first"], taken["outcome"] = opens[:, part], outcome.T[visit[own]]
        taken["conditioned"] = (own < 0) | visits.certain[own] | repeated[:, part]
        local: np.ndarray = np.zeros((2, 1), dtype=int)
        covariates, quadrature = np.ones((1, 1)), None
        if steps is not None:
            covariates = steps.design[..., own.ravel()]
            quadrature = steps.weights[..., own.ravel()] * ~taken["first"].ravel()
        elif alike:
            taken |= {name: np.full((2, 1), fill) for name, (_, fill) in intervals.items()}
            taken["t"][1] = gap.sum() / np.count_nonzero(~first)
        else:
            distinct, local = found[k][0], found[k][1].reshape(own.shape)
            if len(design) > 1:
                padded = np.pad(distinct, (0, cases - len(distinct)), "edge")
                covariates = design[:, case_example[padded]]
        longest = np.zeros(1)
        if steps is None:
            longest = _longest(local.ravel(), taken["t"].ravel(), covariates.shape[1])
        blocks.append(SequenceBlock(covariates, longest, local, quadrature=quadrature, **taken))
    return Sequences(blocks, slots, repeated, visit)


def _with_steps(
    visits: Visits, steps: Steps, anything: int
) -> tuple[Visits, np.ndarray, np.ndarray]:
    """`visits` with an unobserved one between steps; and each entry's next visit, and its step."""
    counts = np.ones(len(visits), dtype=int)
    counts[~visits.first] = np.bincount(steps.interval)
    visit = np.repeat(np.arange(len(visits)), counts)
    seen, split = np.diff(visit, append=-1) != 0, visits[visit]
    split = replace(
        split,
        code=np.where(seen, split.code, anything),
        value=np.where(seen, split.value, np.nan),
        real=split.real & seen,
    )
    return split, visit, np.maximum(np.cumsum(~split.first) - 1, 0)


def _windows(first: np.ndarray, overlap: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries of all windows end to end, where each window opens, and which entries lead in."""
    begin = np.flatnonzero(first)
    lengths = np.diff(begin, append=len(first))
    if overlap is None or lengths.max() <= LONG_RECORD:
        return np.arange(len(first)), first, np.zeros(len(first), dtype=bool)
    stride = (OVERLAPS_PER_WINDOW - 1) * overlap
    subject = np.repeat(np.arange(len(begin)), np.maximum(-(-(lengths - overlap) // stride), 1))
    sizes, planned = (
        np.minimum(stride + overlap, lengths[subject]),
        position_in_run(subject) * stride,
    )
    # A record's last window slides back, so that all its windows have one size and fill a lane.
    offset = np.minimum(planned, lengths[subject] - sizes)
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    repeated = within < np.repeat((planned > 0) * (overlap + planned - offset), sizes)
    return np.repeat(begin[subject] + offset, sizes) + within, within == 0, repeated


def _evenly_spaced(visits: Visits) -> bool:
    """Whether all visits are snapshots whose gaps differ only by the rounding of their times."""
    spread = np.ptp(visits.gap[~visits.first])
    return bool(spread <= 1e-15 * abs(visits.time).max() * 4) and not visits.exact.any()


def _intervals_per_block(intervals: int, cases: int, n: int) -> int:
    """The length of a block, which is shorter if its cases would not fit in the cache."""
    if intervals <= SMALLEST_BLOCK and cases <= n:
        return SMALLEST_BLOCK
    that_fit = VECTOR_ENTRIES_PER_BLOCK * intervals // (n * cases)
    if intervals <= SMALL_PANEL:
        return min(padded_size(that_fit, 128), SMALL_PANEL_BLOCK)
    return min(_rounded_size(that_fit, 128), INTERVALS_PER_BLOCK)


def _rounded_size(size: int, least: int = 1) -> int:
    """`size` rounded up to 2 or 3 times a power of two, which wastes at most a third of it."""
    if size <= least:
        return least
    power = padded_size(int(size))
    return 3 * power // 4 if 3 * power // 4 >= size else power


def _padded(values: np.ndarray, size: int, fill: float) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), fill, dtype=values.dtype)])


def _longest(case: np.ndarray, t: np.ndarray, cases: int) -> np.ndarray:
    longest = np.zeros(cases)
    np.maximum.at(longest, np.minimum(case, cases - 1), t)
    return longest
