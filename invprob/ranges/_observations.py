"""The ways of saying where particles stopped, as intervals of depth."""

from typing import Any

import numpy as np

from invprob._model.arrays import checked, is_traced, real_array
from invprob._model.errors import InputError


def as_known(values: Any, name: str) -> np.ndarray:
    """Numbers that are neither traced nor NaN."""
    numbers = real_array(values, name)
    if is_traced(numbers):
        raise InputError(
            f"{name} is traced, but this runs on the host; use log_likelihood instead."
        )
    numbers = np.asarray(numbers)
    return checked(
        numbers, ~np.isnan(numbers), lambda at: f"{name}{list(at) or ''} is NaN; leave it out."
    )


def as_intervals(
    ranges: Any, between: Any, stopped_in: Any, went_through: Any, thickness: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest depth of each stop; they are equal where it was measured."""
    bounds = np.concatenate([[0.0], np.cumsum(thickness), [np.inf]])
    passed = np.asarray(went_through)
    if passed.dtype != bool:
        raise InputError("went_through is True, False, or one of those for each particle.")
    given = [value is not None for value in (ranges, between, stopped_in)]
    if not any(given) and passed.all():
        stopped_in = np.full(passed.shape, len(thickness))
    elif sum(given) != 1:
        raise InputError("Give one of ranges, between=, stopped_in= or went_through=True.")
    if stopped_in is not None:
        low, high = _in_layers(stopped_in, passed, bounds)
    elif ranges is not None:
        low = as_known(ranges, "ranges")
        high = _passing(passed, np.inf, low)
    else:
        low, high = _between(between)
        high = _passing(passed, np.inf, high)
    if not low.size:
        raise InputError("There are no ranges; give at least one.")
    checked(low, np.abs(low) < 1e100, lambda at: f"A range is {low[at]:g}; give a finite one.")
    return low, high


def _passing(passed: np.ndarray, value: float, otherwise: np.ndarray) -> np.ndarray:
    if passed.shape not in ((), otherwise.shape):
        raise InputError(f"went_through has shape {passed.shape}; give one for each particle.")
    return np.where(passed, value, otherwise)


def _between(between: Any) -> list[np.ndarray]:
    try:
        low, high = np.broadcast_arrays(*(as_known(end, "between") for end in between))
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError("between is (least depths, greatest depths), of one length.") from None
    checked(low, low < high, lambda at: f"between is ({low[at]:g}, {high[at]:g}); it must rise.")
    return [low, high]


def _in_layers(stopped_in: Any, passed: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    count = len(bounds) - 2
    layer = _passing(passed, count, real_array(stopped_in, "stopped_in"))
    known = checked(
        layer,
        np.isin(layer, np.arange(count + 1)),
        lambda at: (
            f"stopped_in is {layer[at]:g}; the layers count from 0 to {count - 1}, and {count} "
            "means that the particle went through."
        ),
    ).astype(int)
    low, high = bounds[known], bounds[known + 1]
    checked(
        low,
        (low < high) & (low + (high < np.inf) > 0),
        lambda _: "Give the model layers of finite thickness, or give the depths as between=.",
    )
    return [np.asarray(low), np.asarray(high)]


def as_counts(counts: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Numbers of particles: finite, not negative and not all zero."""
    found = real_array(counts, "counts")
    if found.shape != shape:
        raise InputError(f"counts has shape {found.shape}, but there are {shape} places to stop.")
    checked(
        found,
        (found >= 0) & (found < 1e100),
        lambda at: f"counts{list(at)} is {found[at]:g}; give a count from 0 to 1e100.",
    )
    if not found.any():
        raise InputError("Every count is zero; there is nothing to infer from.")
    return found


def as_edges(edges: Any, name: str) -> np.ndarray:
    """The edges of bins: two or more, rising."""
    found = as_known(edges, name)
    if found.ndim != 1 or len(found) < 2 or not (found[1:] > found[:-1]).all():
        raise InputError(f"{name} must be two or more edges of bins, in rising order.")
    return found


def as_spread(value: Any, name: str, shape: tuple[int, ...] = ()) -> Any:
    """A standard deviation, or as many as `shape` holds."""
    spread = real_array(value, name)
    if spread.shape not in ((), shape) or not ((spread >= 0) & (spread < 1e30)).all():
        each = f", or an array of shape {shape}" if shape else ""
        raise InputError(f"{name} must be one finite number that is not negative{each}.")
    return spread[()]
