"""Rates between cells: the rate density, summed over the target and averaged over the source.

Averaging over the source keeps the mean jump exact on an even grid, and makes every rate finite
if the mean jump is. No shape depends on the values, so all of this can be traced.
"""

import functools

import jax
import numpy as np

from invprob._model.arrays import Array, is_traced, namespace
from invprob.kernels._grid import frozen, gauss
from invprob.kernels._rate import Rate

NODES, _ = gauss(2)
# From each source, this many steps in the rate (the ends of a uniform jump, say) are located.
STEPS = 4
HALVINGS = 24
# Toward the edge between neighbours, panels shrink by this factor, this many times.
SHRINK = 4.0
PANELS = 9


def to_cells(rate: Rate, line: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> Array:
    """The rates from each of the cells `sources` of `line` to its row of `targets`.

    Those to the source itself and to its neighbours are rough: see `to_neighbour`.
    """
    widths = np.diff(line)
    nodes = line[:-1, None] + widths[:, None] * NODES
    x0, x = nodes[sources, :, None], nodes[targets].reshape(len(sources), 1, -1)
    values = rate(x, x0)
    rates = (values[..., ::2] + values[..., 1::2]) * (widths[targets] / 2)[:, None]
    near = np.repeat(abs(targets - sources[:, None]) <= 1, 2, axis=1)[:, None]
    found, gap = _steps(frozen(values), x, near[..., 1:] & near[..., :-1])
    if is_traced(found) or found.any():
        xp = namespace(gap)
        low, high = (xp.take_along_axis(x, gap + k, -1) for k in (0, 1))
        step = _located(rate, low, high, x0)
        bounds = np.append(line[targets], line[targets[:, -1:] + 1], axis=1)[:, None]
        cell = gap // 2 + (step > xp.take_along_axis(bounds, gap // 2 + 1, -1))
        low, high = (xp.take_along_axis(bounds, cell + k, -1) for k in (0, 1))
        starts, spans = xp.stack([low, step], -1), xp.stack([step - low, high - step], -1)
        halves = rate(starts[..., None] + spans[..., None] * NODES, x0[..., None, None])
        mended, cell = (halves.mean(-1) * spans).sum(-1), xp.where(found, cell, -1)
        for k in range(gap.shape[-1]):
            here = cell[..., k, None] == np.arange(targets.shape[1])
            rates = namespace(rates, here).where(here, mended[..., k, None], rates)
    return (rates[:, 0] + rates[:, 1]) / 2


def _steps(values: Array, x: np.ndarray, skipped: np.ndarray) -> tuple[Array, Array]:
    """Whether the rate steps in the gaps between nodes that are most out of line, and which."""
    xp = namespace(values)
    change = abs(xp.diff(values))
    excess = change[..., 1:-1] - change[..., 2:] - change[..., :-2] - 1e-9 * values[..., 1:-2]
    score = excess * np.where(skipped, 0.0, np.diff(x))[..., 1:-1]
    if not is_traced(score) and not (score > 0).any():
        return np.False_, None
    gap = xp.argpartition(-score, STEPS - 1, axis=-1)[..., :STEPS]
    return xp.take_along_axis(score, gap, -1) > 0, gap + 1


def _located(rate: Rate, low: Array, high: Array, x0: np.ndarray) -> Array:
    """Where the rate steps between `low` and `high`, by bisection."""

    def halved(_: int, bracket: tuple[Array, ...]) -> tuple[Array, ...]:
        low, at_low, high, at_high = bracket
        middle = (low + high) / 2
        value = rate.probe(middle, x0)
        left = abs(value - at_low) > abs(value - at_high)
        pairs = (low, middle), (at_low, value), (middle, high), (value, at_high)
        return tuple(namespace(value).where(left, *pair) for pair in pairs)

    bracket: tuple[Array, ...] = (low, rate.probe(low, x0), high, rate.probe(high, x0))
    if is_traced(bracket):
        bracket = jax.lax.fori_loop(0, HALVINGS, halved, bracket)
    else:
        bracket = functools.reduce(lambda last, k: halved(k, last), range(HALVINGS), bracket)
    return (bracket[0] + bracket[2]) / 2


def to_neighbour(rate: Rate, line: np.ndarray, sources: np.ndarray) -> tuple[Array, Array]:
    """The rates to the cell below and the cell above, and the mean jump's share of that distance.

    The square of source and target is cut along the diagonal through their common edge, and each
    half is swept by rays from there (Duffy's transformation), so only one variable is singular.
    """
    (radii, by_radius), (slant, by_slant) = gauss(5), gauss(3)
    outer = SHRINK ** -np.arange(PANELS)[:, None, None]
    radius = outer * (1 + (SHRINK - 1) * radii[:, None]) / SHRINK
    weights = radius * outer * (1 - 1 / SHRINK) * by_radius[:, None] * np.tile(by_slant, 2)
    back, ahead = radius * np.append(slant**0, slant), radius * np.append(slant, slant**0)
    side, widths = np.array([-1, 1]), np.diff(line)
    edge, own = line[sources[:, None] + [0, 1]], widths[sources, None]
    other = widths[sources[:, None] + side]
    edge, toward, onward = (a[..., None, None, None] for a in (edge, side * own, side * other))
    values = rate(edge + onward * ahead, edge - toward * back) * weights
    panels = values.sum((-2, -1))
    total = panels.sum(-1) + remainder(panels[..., -2], panels[..., -1])
    xp = namespace(total)
    moment = (frozen(values) * (back + ahead)).sum((-3, -2, -1))
    return total * other, moment / xp.where(frozen(total) > 0, frozen(total), 1.0)


def by_brute_force(rate: Rate, line: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> Array:
    """What `to_cells` gives, from many more points and with no derivative: a check on it."""
    widths = np.diff(line)
    x0 = line[sources, None] + widths[sources, None] * (np.arange(5) + 0.5) / 5
    x = line[targets, None] + widths[targets, None] * (np.arange(48) + 0.5) / 48
    return rate.probe(x[:, None], x0[..., None, None]).mean((1, 3)) * widths[targets]


def remainder(before: Array, last: Array) -> Array:
    """What follows two terms of a geometric series: infinite if they do not fall off."""
    xp = namespace(before, last)
    # Terms this small are rounding, and their quotient's derivative would overflow.
    ended = last < 1e-150
    falls = ~ended & (last < 0.999 * before)
    rest = last * (last / xp.where(falls, before - last, 1.0))
    return xp.where(falls, rest, xp.where(ended, 0.0, np.inf))
