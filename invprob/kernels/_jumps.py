"""Jumps of any rate density, as a generator on a grid."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from invprob._model.arrays import Array, checked, is_traced, namespace, real_array
from invprob._model.errors import AccuracyError, InputError, LimitError
from invprob._model.generator import Generator, assemble
from invprob.kernels._error import AxisError, KernelError, Scheme
from invprob.kernels._grid import as_ends, as_grid, frozen, midpoints
from invprob.kernels._quadrature import by_brute_force, remainder, to_cells, to_neighbour
from invprob.kernels._rate import Rate

MOST_PAIRS = 40_000_000
# Pairs of cells that are integrated at a time.
BLOCK = 400_000
# Beyond each end, cells grow by this factor out to this many times the grid's length.
GROWTH = 1.2
HORIZON = 1e5
# On a ring, jumps are followed for this many turns; longer ones land evenly.
TURNS = 2
# A grid is too coarse for the rate if its nodes miss this share of the jumps.
UNRESOLVED = 0.1
# Rates that fill less than this share of the matrix are stored sparse.
SPARSE_SHARE = 0.1


def jumps(
    edges: Any, rate: Callable[..., Any], *, boundary: Any = "reflecting", reach: Any = None
) -> Generator:
    """The generator of a process that jumps from x0 into dx at the rate `rate(x, x0) dx`.

    The error is of second order in the cell width. The rate may have steps, and may be singular
    at x = x0 if the mean jump is finite: |x - x0|^-(1 + a), 0 < a < 1, converges at order 2 - a.

    Args:
        edges: The n + 1 increasing edges of the cells.
        rate: R(x | x0), a function of two arrays. It is also asked about x beyond the grid;
            there, NaN or a negative value means that no jump lands, and so does a formula that
            never falls off below zero, if the grid is not negative.
        boundary: What becomes of a jump past an end, or a (lower, upper) pair. With "reflecting"
            it stops in the end cell, with "absorbing" it is the generator's `loss`, and with
            "periodic" it comes round from the other end.
        reach: The longest jump. Giving it makes time and memory proportional to the number of
            cells times the number within reach.

    Returns:
        A generator on the cells that knows its grid error. Gradients reach any parameter of
        `rate`, but for the place of a step, which automatic differentiation cannot see.
    """
    grid, ends = as_grid(edges), as_ends(boundary)
    if len(grid) > 1:
        raise InputError("jumps takes one axis; join axes with kernels.product.")
    if not callable(rate):
        raise InputError("rate must be a function of (x_to, x_from).")
    edges, reach = grid[0], _as_reach(reach)
    n, periodic = len(edges) - 1, ends[0] == "periodic"
    line, offset, outer = _extended(edges, periodic, reach)
    sources = offset + np.arange(n)
    first = np.maximum(np.searchsorted(line, edges[:-1] - reach) - 3, 0)
    band = min(int((np.searchsorted(line, edges[1:] + reach) + 2 - first).max()), len(line) - 1)
    _check_pairs(n * band)
    targets = np.minimum(first, len(line) - 1 - band)[:, None] + np.arange(band)
    density = Rate(rate, edges, reach)
    rates, added = _integrated(density, line, sources, targets)
    rates = _resolved(rates, density, line, sources, targets)
    if reach == np.inf:
        G = _from_rows(rates, line, outer, ends)
    else:
        G = _from_band(rates, targets - offset, ends)
    # Jumps past the far end of the grid are no wider, for the spectrum, than the grid.
    lengths = abs(midpoints(line)[targets] - midpoints(edges)[:, None])
    variance = (frozen(rates) * np.minimum(lengths, edges[-1] - edges[0]) ** 2).sum(-1)
    scheme = Scheme(variance, frozen(rates).sum(-1), rounding=added * np.diff(edges) ** 2)
    error = AxisError(edges, scheme, (n,), 0, periodic)
    return assemble(G.rates, G.loss, None, KernelError((error,)))


def _as_reach(reach: Any) -> float:
    value = np.float64(np.inf) if reach is None else real_array(reach, "reach")
    if is_traced(value) or value.ndim or not value > 0:
        raise InputError(f"reach is {reach}; give one fixed positive length, or None.")
    return float(value)


def _check_pairs(pairs: float) -> None:
    if pairs > MOST_PAIRS:
        raise LimitError(
            f"There are {pairs:.3g} pairs of cells to integrate, and the limit is {MOST_PAIRS:,}. "
            "Use fewer cells, or give the longest jump as reach=."
        )


def _extended(edges: np.ndarray, periodic: bool, reach: float) -> tuple[np.ndarray, int, int]:
    """The edges continued both ways, where the grid starts, and the outer cells at each end."""
    span, n = edges[-1] - edges[0], len(edges) - 1
    turns = np.ceil(reach / span if reach < np.inf else TURNS) if periodic else 0
    _check_pairs(n * turns)
    shifts = span * np.arange(-turns, turns + 1)
    line = np.append((shifts[:, None] + edges[:-1]).ravel(), shifts[-1] + edges[-1])
    widths = np.diff(edges[[0, 1, -2, -1]])[::2]
    with np.errstate(over="ignore"):
        far = HORIZON * span if reach == np.inf else reach
        cells = (np.log(far) - np.log(widths.min()) + np.log(GROWTH - 1)) / np.log(GROWTH)
        outer = 12 + math.ceil(np.clip(cells, 0, 4000))
        steps = np.cumsum(GROWTH ** np.arange(outer))
        line = np.concatenate(
            [line[0] - widths[0] * steps[::-1], line, line[-1] + widths[1] * steps]
        )
    if not abs(line).max() < 1e150:
        raise InputError("The grid or the reach spans too many orders of magnitude; rescale x.")
    if edges[0] > 0 > line[0] and not periodic:
        # A positive variable's rate changes its form at zero, so an edge goes there.
        line[np.argmin(abs(line[:outer]))] = 0.0
    return line, outer + int(turns) * n, outer


def _integrated(
    rate: Rate, line: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> tuple[Array, Array]:
    """The rates to `targets`, and the variance in cells that rounding adds in unit time."""
    n, band = targets.shape
    # Blocks are of one size, the last padded, so that a function in jax.numpy compiles once.
    blocks = math.ceil(n * (band + 150) / BLOCK)
    rows = np.minimum(np.arange(blocks * math.ceil(n / blocks)), n - 1).reshape(blocks, -1)
    parts = [
        (to_cells(rate, line, sources[r], targets[r]), *to_neighbour(rate, line, sources[r]))
        for r in rows
    ]
    xp = namespace(*parts[0])
    rates, beside, share = (xp.concatenate(part)[:n] for part in zip(*parts, strict=True))
    beside = checked(
        beside,
        beside != np.inf,
        lambda at: (
            f"Near x = {line[sources[at[0]] + at[1]]:g} the mean jump is infinite: the rate grows "
            "as fast as 1 / (x - x0)² or faster. Leave out the jumps below some length, and add "
            "their variance with kernels.diffusion."
        ),
    )
    apart = targets - sources[:, None]
    for k, value in ((-1, beside[:, :1]), (0, 0.0), (1, beside[:, 1:])):
        rates = xp.where(apart == k, value, rates)
    # Rounding adds 1/6 to each jump's variance, and up to 1 where tiny jumps act as a drift.
    added = frozen(rates).sum(-1) / 6 + (frozen(beside) * xp.maximum(5 / 6 - share, 0.0)).sum(-1)
    return rates, added


def _resolved(
    rates: Array, rate: Rate, line: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> Array:
    """`rates`, provided that in a few rows the nodes have neither missed a peak nor hit one."""
    rows = len(sources) * np.arange(1, 4) // 4
    ours, far = frozen(rates[rows]), abs(targets[rows] - sources[rows, None]) > 1
    missed = ((by_brute_force(rate, line, sources[rows], targets[rows]) - ours) * far).sum()
    return checked(
        rates,
        ~(abs(missed) > UNRESOLVED * ours.sum() + 1e-12 * frozen(rates).max()),
        lambda _: "The rate has a peak that is much narrower than the cells; use finer cells.",
        AccuracyError,
    )


def _from_rows(rates: Array, line: np.ndarray, outer: int, ends: tuple[str, str]) -> Generator:
    """From the rates to every cell of the extended line."""
    n, xp = len(rates), namespace(rates)
    matrix, loss = rates[:, outer:-outer].reshape(n, -1, n).sum(1), 0.0
    sides = (rates[:, outer - 1 :: -1], 0, "below"), (rates[:, -outer:], n - 1, "above")
    for (beyond, cell, side), end in zip(sides, ends, strict=True):
        past = beyond.sum(-1) + remainder(beyond[:, -2], beyond[:, -1])
        if side == "below" and line[outer] >= 0 and end != "periodic":
            # A formula that never falls off below zero was meant for a positive variable.
            positive = (rates[:, :outer] * (line[:outer] >= 0)).sum(-1)
            past = xp.where((past == np.inf).any(), positive, past)
        past = checked(
            past,
            past != np.inf,
            lambda _, side=side: (  # type: ignore[misc]
                f"The rate does not fall off far {side} the grid, so the total rate is infinite. "
                "Use `where` to make it zero where no jump lands, or give the longest jump as "
                "reach= (half the period, for a periodic function)."
            ),
        )
        if end == "absorbing":
            loss = loss + past
        else:
            landing = np.arange(n) == cell if end == "reflecting" else np.full(n, 1 / n)
            matrix = matrix + past[:, None] * landing
    matrix = xp.where(np.eye(n, dtype=bool), 0.0, matrix)
    if is_traced(matrix) or np.count_nonzero(matrix) > SPARSE_SHARE * n * n:
        return Generator.from_rates(matrix, loss=loss)
    sources, targets = np.nonzero(matrix)
    return Generator.from_edges(sources, targets, matrix[sources, targets], states=n, loss=loss)


def _from_band(rates: Array, targets: np.ndarray, ends: tuple[str, str]) -> Generator:
    """From the rates to some cells, numbered as on the grid and on past its ends."""
    n = len(rates)
    lost = (targets < 0) & (ends[0] == "absorbing") | (targets >= n) & (ends[1] == "absorbing")
    targets = targets % n if ends[0] == "periodic" else np.clip(targets, 0, n - 1)
    moves = ~lost & (targets != np.arange(n)[:, None])
    if not is_traced(rates):
        moves &= np.asarray(rates) > 0
    return Generator.from_edges(
        np.nonzero(moves)[0], targets[moves], rates[moves], states=n, loss=(rates * lost).sum(-1)
    )
