"""The integral of a user's function over each cell, by adaptive bisection.

A box's error is the change when it is cut in halves along every axis. Beside a singularity such as
x^-0.8 those changes shrink only slowly, but by a constant factor, so their sum is extrapolated.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from invprob._model.arrays import Array, checked, concrete, constant, is_traced, namespace
from invprob._model.errors import AccuracyError
from invprob._model.grid import Axes, shape_of
from invprob._model.layouts import scatter

# The errors add up to at most this share of the total, on one, two, and more axes. A step along a
# curve or a surface takes very many boxes.
_TOLERANCES = 1e-7, 1e-4, 1e-3
# The cells are first cut into at least this many boxes in all, so that a narrow peak is noticed.
_FIRST_BOXES = 4096
# After so many halvings a box is nearly as narrow as the spacing of floats.
_MOST_HALVINGS = 44
# One round of bisection may take this many points, and one call of the function this many.
_MOST_POINTS, _BLOCK = 3e7, 1_000_000
# The outer nodes lie this share of a box inside it. They notice a step that Gauss's nodes would
# miss, and stay off a singularity or a step at the box's edge.
_INSET = 1e-4


def cell_integrals(function: Callable[..., Array], grid: Axes) -> Array:
    """The integrals of `function`, which takes an array of coordinates for each axis."""
    axes, cells = len(grid), math.prod(shape_of(grid))
    parts = math.ceil((_FIRST_BOXES / cells) ** (1 / axes))
    fine = [np.interp(np.arange((len(e) - 1) * parts + 1) / parts, range(len(e)), e) for e in grid]
    low, size = (_mesh([part(e) for e in fine]) for part in (lambda e: e[:-1], np.diff))
    owner = np.ravel_multi_index(
        _mesh([np.arange(len(e) - 1) // parts for e in fine]).T, shape_of(grid)
    )
    corners, tolerance = _mesh([np.arange(2)] * axes), _TOLERANCES[min(axes, 3) - 1]
    coarse, done, done_error = _rule(function, low, size), np.zeros(cells), 0.0
    last_change = last_ratio = np.full(len(low), np.nan)
    for _ in range(_MOST_HALVINGS):
        size = np.repeat(size / 2, len(corners), axis=0)
        low = np.repeat(low, len(corners), axis=0) + size * np.tile(corners, (len(low), 1))
        halves = _rule(function, low, size).reshape(-1, len(corners), 2)
        sums = halves.sum(1)
        change = sums - coarse
        if is_traced(constant(change)):
            # Under jit the boxes cannot depend on the values, so the first must be enough.
            result, error = scatter(sums[:, 0], owner, cells), abs(change[:, 0]).sum()
            return checked(result, error <= tolerance * namespace(result).abs(result).sum(), str)
        with np.errstate(all="ignore"):
            ratio = concrete(change[:, 1]) / last_change
            drift = abs(ratio - last_ratio) / (1 - ratio) ** 2
            # A step's changes shrink by half, and a singularity's more slowly. Only on one axis is
            # the open rule accurate enough to extrapolate.
            is_geometric = (ratio > 0.55) & (ratio < 0.999) & (drift < 0.1) & (axes == 1)
            rest = np.where(is_geometric, ratio / (1 - ratio), 0.0)
            closed, opened = abs(concrete(change)).T
            error = np.where(is_geometric, drift * opened, closed)
        values = namespace(sums).where(is_geometric, sums[:, 1] + rest * change[:, 1], sums[:, 0])
        total = abs(concrete(done)).sum() + abs(concrete(values)).sum()
        if done_error + error.sum() <= tolerance * total:
            return done + scatter(values, owner, cells)
        is_open = error > (tolerance * total - done_error) / (4 * len(error))
        done, done_error = (
            done + scatter(values * ~is_open, owner, cells),
            done_error + error[~is_open].sum(),
        )
        worst = low[len(corners) * error.argmax()]
        kept = np.repeat(is_open, len(corners))
        low, size, coarse = low[kept], size[kept], halves[is_open].reshape(-1, 2)
        owner, last_change, last_ratio = (
            np.repeat(x[is_open], len(corners)) for x in (owner, concrete(change[:, 1]), ratio)
        )
        if not 0 < len(low) * len(corners) * len(_nodes(axes)[1]) <= _MOST_POINTS:
            break
    raise AccuracyError(
        f"The density cannot be integrated to {tolerance:g} of its total near "
        f"{', '.join(f'{x:.6g}' for x in worst)}: it is too rough there, or its integral diverges.",
        "Put an edge of the grid at a singularity, or give a SciPy distribution or each cell's "
        "mean density.",
    )


def _mesh(lines: list[np.ndarray]) -> np.ndarray:
    """Every combination of the values on each axis, in C order, with the axes last."""
    return np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, len(lines))


@functools.cache
def _nodes(axes: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes on the unit box, and the weights of a closed rule and of an open one.

    The closed rule is nearly Lobatto's on one axis, and Simpson's on more. The open one leaves out
    the outer nodes, whose distance from a singularity is soon lost in rounding.
    """
    inner = np.polynomial.Legendre.basis(10).deriv().roots().real if axes == 1 else [0.0]
    line = 0.5 + (0.5 - _INSET) * np.array([-1.0, *inner, 1.0])

    def weights(nodes: np.ndarray) -> np.ndarray:
        polynomials = np.polynomial.legendre.legvander(2 * nodes - 1, len(nodes) - 1)
        return np.linalg.inv(polynomials)[0]

    rules = weights(line), np.pad(weights(line[1:-1]), 1)
    return _mesh([line] * axes), np.column_stack([_mesh([rule] * axes).prod(1) for rule in rules])


def _rule(function: Callable[..., Any], low: np.ndarray, size: np.ndarray) -> Array:
    """Both rules' values for each box, given its lowest corner and its size."""
    nodes, weights = _nodes(low.shape[1])
    step = _BLOCK // len(weights) + 1
    means = [
        function(*np.moveaxis(low[k : k + step, None] + size[k : k + step, None] * nodes, -1, 0))
        @ weights
        for k in range(0, len(low), step)
    ]
    return namespace(*means).concatenate(means) * size.prod(1, keepdims=True)
