"""Grids of cells, their ends, and the user's functions on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from invprob._model.arrays import Array, constant, is_traced, real_array
from invprob._model.errors import InputError, InvprobError, LimitError

# The edges along each axis. Cells are numbered in C order: the last axis runs fastest.
Grid: TypeAlias = tuple[np.ndarray, ...]

MOST_CELLS = 20_000_000
BOUNDARIES = ("reflecting", "absorbing", "periodic")


def as_grid(edges: Any) -> Grid:
    """The axes of one list of edges, or of a list of such lists."""
    if is_traced(edges):
        raise InputError(
            "The edges are traced. Build them with NumPy and close over them; only the rates can "
            "depend on traced parameters."
        )
    several = isinstance(edges, list | tuple) and len(edges) > 0 and np.ndim(edges[0]) > 0
    grid = tuple(_as_axis(axis) for axis in (edges if several else [edges]))
    check_size(math.prod(shape_of(grid)))
    return grid


def _as_axis(edges: Any) -> np.ndarray:
    edges = np.array(real_array(edges, "edges"))
    if edges.ndim != 1 or len(edges) < 2:
        raise InputError(
            f"edges has shape {edges.shape}; give the n + 1 edges of n cells, or a list with "
            "such edges for each axis."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        widths = np.diff(edges)
    ok = (widths > 0) & (widths < np.inf)
    if not ok.all():
        i = int(np.argmin(ok))
        raise InputError(
            f"Cell {i} runs from {edges[i]:g} to {edges[i + 1]:g}; edges must be finite and "
            "strictly increasing."
        )
    return edges


def check_size(cells: int) -> None:
    """Refuse a grid that is past the limit."""
    if cells > MOST_CELLS:
        raise LimitError(f"The grid has {cells:,} cells; use at most {MOST_CELLS:,}.")


def shape_of(grid: Grid) -> tuple[int, ...]:
    """The number of cells along each axis."""
    return tuple(len(edges) - 1 for edges in grid)


def midpoints(edges: np.ndarray) -> np.ndarray:
    """The centre of each cell of one axis."""
    return edges[:-1] + np.diff(edges) / 2


def along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """A vector, shaped to broadcast along one axis of a grid."""
    return values.reshape([-1 if k == axis else 1 for k in range(ndim)])


def as_ends(boundary: Any) -> tuple[str, str]:
    """The kinds of the lower and the upper end of one axis."""
    ends = (boundary, boundary) if isinstance(boundary, str) else boundary
    if not (isinstance(ends, Sequence) and len(ends) == 2 and all(e in BOUNDARIES for e in ends)):
        raise InputError(
            f"boundary is {boundary!r}; use 'reflecting', 'absorbing' or 'periodic', or a "
            "(lower, upper) pair of them."
        )
    if ends.count("periodic") == 1:
        raise InputError("Only one end is periodic; make it both or neither.")
    return ends[0], ends[1]


def gauss(points: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of the Gauss rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(points)
    return (nodes + 1) / 2, weights / 2


def call(function: Callable[..., Any], name: str, *points: Array) -> Any:
    """The user's function at arrays of points. Its caller checks the values."""
    try:
        # A `where` evaluates both of its branches, so NumPy's warnings say nothing here.
        with np.errstate(all="ignore"):
            return function(*points)
    except InvprobError:
        raise
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(f"{name} uses NumPy on traced values; write it with jax.numpy.") from error
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} failed on {len(points)} array(s) of points: {error}. It must work entry by "
            "entry: use numpy.where or jax.numpy.where in place of `if`, or numpy.vectorize."
        ) from error


def at_points(values: Any, name: str, shape: tuple[int, ...]) -> Array:
    """What a function returned, provided that it broadcasts to one number for each point."""
    values = real_array(values, name)
    fits = values.ndim == len(shape) and all(
        size in (1, full) for size, full in zip(values.shape, shape, strict=True)
    )
    if values.ndim and not fits:
        raise InputError(
            f"{name} returned shape {values.shape} for points of shape {shape}; return one "
            "number for each point. For a batch of parameters, use jax.vmap."
        )
    return values


def frozen(values: Array) -> Array:
    """`values` without derivatives, and in NumPy if they are known."""
    values = constant(values)
    return values if is_traced(values) else np.asarray(values)
