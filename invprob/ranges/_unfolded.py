"""A spectrum from counts and a response: the fit, its intervals, and the result."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from invprob._inverse.unmix import unmix
from invprob._model.errors import ImpossibleError, InputError, LimitError
from invprob._model.noise import Poisson
from invprob._model.results import Result
from invprob.ranges._observations import as_edges, as_level, as_spread

MOST_ENERGY_BINS = 1000


class Count(NamedTuple):
    """A number of particles, and its confidence interval."""

    estimate: float
    lower: float
    upper: float


class Unfolded(Result):
    """The number of particles in each bin of initial energy.

    Attributes:
        edges: The edges of the bins, in `unit`.
        estimate: The maximum-likelihood count in each bin.
        lower: With `upper`, each count's confidence interval at `level`.
        energy: The mean energy of the particles in each bin; NaN where there are none.
        range_edges: The edges of the histogram of ranges, whose `counts` the fit gives as `fitted`.
        consistent: Whether any spectrum explains the histogram.
    """

    edges: np.ndarray
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    energy: np.ndarray
    range_edges: np.ndarray
    counts: np.ndarray
    fitted: np.ndarray
    consistent: bool = eqx.field(static=True)
    level: float = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    range_unit: str = eqx.field(static=True)
    subject: str = eqx.field(static=True)
    _between: Callable[[float, float], Count] = eqx.field(static=True)

    @property
    def centres(self) -> np.ndarray:
        """The middle of each bin."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    def between(self, lowest: float, highest: float) -> Count:
        """The number of particles between two energies, with its interval.

        Neighbouring bins trade counts, so this is far narrower than the sum of their intervals.
        """
        if not lowest < highest:
            raise InputError(f"The energies {lowest!r} and {highest!r} must rise.")
        return self._between(lowest, highest)

    def as_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """`(edges, estimate)`."""
        return self.edges, self.estimate

    def headline(self) -> str:
        span = f"{self.edges[0]:.6g} to {self.edges[-1]:.6g} {self.unit}".rstrip()
        return (
            f"{self.subject}\n{self.estimate.sum():,.0f} particles from {span}, "
            f"with {100 * self.level:g}% intervals" + f"\n{_MISFIT}" * (not self.consistent)
        )

    def to_frame(self) -> Any:
        import pandas as pd

        columns = {"from": self.edges[:-1], "to": self.edges[1:], "count": self.estimate}
        bounds = {"lower": self.lower, "upper": self.upper, "mean energy": self.energy}
        return pd.DataFrame(columns | bounds)


_MISFIT = (
    "No spectrum explains these counts, so the intervals do not hold. Check the unit, the "
    "resolution and the background."
)


def energy_bins(energies: Any, start: float, end: float) -> np.ndarray:
    """The edges `energies`, or that many even bins from `start` to `end`."""
    counted = isinstance(energies, int | np.integer) and energies > 0
    if (energies if counted else np.size(energies) - 1) > MOST_ENERGY_BINS:
        raise LimitError(f"The limit is {MOST_ENERGY_BINS:,} bins of energy; ask for fewer.")
    return np.linspace(start, end, energies + 1) if counted else as_edges(energies, "energies")


def unfolded(
    response: np.ndarray,
    nodes: np.ndarray,
    edges: np.ndarray,
    range_edges: np.ndarray,
    counts: np.ndarray,
    background: Any,
    level: float,
    *labels: str,
) -> Unfolded:
    """The fit of `counts` by a line at each of `nodes`, summed between `edges`.

    `response` is (nodes, range bins), and `labels` are the result's unit, range unit and subject.
    """
    level = as_level(level)
    background = np.broadcast_to(as_spread(background, "background", counts.shape), counts.shape)
    if (stray := (counts > 0) & (response.max(0) + background < 1e-30)).any():
        at = stray.argmax()
        raise ImpossibleError(
            f"No energy of the model stops between {range_edges[at]:g} and {range_edges[at + 1]:g}, "
            f"yet {counts[at]:g} particles did. Check the unit, leave the bin out, or give a "
            "background."
        )

    def fit(edges: np.ndarray) -> tuple[Any, np.ndarray]:
        # A line on an edge may be just to either side of it, so it comes twice, once for each.
        sides = np.stack([np.searchsorted(edges, nodes, side) for side in ("left", "right")])
        twice = np.flatnonzero(sides[0] != sides[1])
        lines, bins = np.append(np.arange(len(nodes)), twice), np.append(sides[0], sides[1, twice])
        sums = 1.0 * (bins == np.arange(1, len(edges))[:, None])
        noise = Poisson(background=background)
        found = unmix(response[lines], counts, noise, level=level, sums=sums, intervals=False)
        weights = np.bincount(lines, found.estimate)
        return found, sums * (weights / np.bincount(lines))[lines], lines

    def between(lowest: float, highest: float) -> Count:
        found, parts, _ = fit(np.array([lowest, highest], dtype=float))
        return Count(float(parts.sum()), float(found.sum_lower[0]), float(found.sum_upper[0]))

    found, parts, lines = fit(edges)
    if not found.consistent:
        warnings.warn(_MISFIT, stacklevel=4)
    estimate = parts.sum(1)
    energy = parts @ nodes[lines] / np.where(estimate > 0, estimate, np.nan)
    bounds = np.minimum(found.sum_lower, estimate), np.maximum(found.sum_upper, estimate)
    fitted = found.estimate @ response[lines] + background
    histogram = range_edges, counts, fitted, bool(found.consistent)
    return Unfolded(edges, estimate, *bounds, energy, *histogram, level, *labels, between)
