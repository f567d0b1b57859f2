"""Eq. 22 for a range model, both ways: the grids of energy that a histogram of ranges calls for."""

from itertools import pairwise
from typing import Any

import numpy as np

from invprob._model.arrays import checked
from invprob._model.errors import InputError, LimitError
from invprob.ranges._absorber import Absorber
from invprob.ranges._histogram import (
    MOST_LINES,
    Lines,
    Unfolding,
    as_histogram,
    energy_bins,
    usual_bins,
)
from invprob.ranges._observations import as_edges, as_known, as_spread
from invprob.ranges._readings import as_reading, near_interface
from invprob.ranges._setup import Setup
from invprob.ranges._slowing import HEADROOM
from invprob.ranges._spectra import as_density
from invprob.ranges._unfolded import Unfolded

MOST_BINS = 5000
# Energies this many standard deviations from every bin that holds a count are left out.
_REACH = 4.0
_BLOCK = 2**16


def binned(
    setup: Setup, absorber: Absorber, counts: Any, edges: Any, ranges: Any, resolution: Any
) -> tuple[Any, Any]:
    """The counts and their edges, binning `ranges` if those were given instead."""
    if (counts is None) == (ranges is None):
        raise InputError("Give counts and their edges, or ranges=.")
    if ranges is None and edges is None and len(setup.order) > 1:
        bounds = _layer_edges(setup)
        return counts, bounds[:-1] if np.size(counts) == len(setup.order) else bounds
    if ranges is None:
        if edges is None:
            raise InputError("Give the edges of the bins; or, for the ranges themselves, ranges=.")
        return counts, edges
    depths = as_known(ranges, "ranges").ravel()
    if not depths.size or not (np.abs(depths) < 1e100).all():
        raise InputError("ranges must be one or more finite numbers.")
    if edges is None:
        # Bins of a third of the spread lose 1% of the information.
        energy = np.geomspace(*setup.limits, 4000)
        spread = np.hypot(absorber.spread(energy), as_spread(resolution, "resolution"))
        depth = absorber.depth(energy)
        low, high = depths.min(), depths.max()
        low, high = (
            end + side * 4 * np.interp(end, depth, spread) for end, side in ((low, -1), (high, 1))
        )
        knots = np.concatenate([[low], depth[(depth > low) & (depth < high)], [high]])
        edges = _spaced(knots, np.interp(knots, depth, spread) / 3, 600)
    return np.histogram(depths, as_edges(edges, "edges"))[0], edges


def _layer_edges(setup: Setup) -> np.ndarray:
    bounds = np.append(0.0, np.cumsum(setup.thickness))
    return bounds if bounds[-1] == np.inf else np.append(bounds, np.inf)


def _spaced(knots: np.ndarray, step: np.ndarray, most: int) -> np.ndarray:
    """Points from the first knot to the last, `step` apart or as much more as `most` needs."""
    count = _steps_to(knots, step)
    return np.interp(np.linspace(0, count[-1], int(min(count[-1] + 1, most)) + 1), count, knots)


class Stopping:
    """The bins of a detector, and how particles of each energy fall into them."""

    def __init__(self, setup: Setup, absorber: Absorber, edges: Any, resolution: Any) -> None:
        if edges is None and len(setup.order) == 1 and setup.thickness[0] == np.inf:
            raise InputError("Give the edges of the bins of range.")
        self.setup, self.curves = setup, absorber.law()
        self.edges = as_edges(_layer_edges(setup) if edges is None else edges, "edges")
        if len(self.edges) > MOST_BINS + 1:
            raise LimitError(f"The limit is {MOST_BINS:,} bins of range; join neighbouring ones.")
        # The front face catches whatever the law's tail would put before it.
        depths = np.append(self.edges[0] or -np.inf, self.edges[1:])
        resolution = as_spread(resolution, "resolution")
        split = near_interface(absorber, resolution, depths)
        self.reading = as_reading(absorber, depths, resolution, split)
        (self.bounds,), (self.blur,), _ = as_reading(absorber, depths, resolution, False)

    def response(self, energy: np.ndarray) -> np.ndarray:
        """The probability of each bin (columns) at each energy (rows)."""
        parts = np.array_split(energy, 1 + energy.size * self.reading.place.size // _BLOCK)
        return np.concatenate([self._shares(part) for part in parts])

    def _shares(self, energy: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        z = self.reading.at(None).scores(self.curves, np.log(energy)[:, None])
        # Differences of the nearer tail keep their digits.
        beyond, tail = z > 0, ndtr(-np.abs(z))
        shares = np.diff(np.where(beyond, -tail, tail)) + np.diff(1.0 * beyond)
        return np.maximum(np.tensordot(self.reading.weights, shares, 1), 0.0)

    def fold(self, spectrum: Any) -> np.ndarray:
        """The expected count in each bin."""
        if spectrum is None:
            raise InputError("Give a spectrum, or one energy.")
        lowest, highest = self.setup.limits
        density = as_density(spectrum, lowest, highest, "spectrum")
        ends = density.knots[[0, -1]]
        checked(
            ends,
            (ends >= lowest * (1 - 1e-7)) & (ends <= highest * (1 + 1e-7)),
            lambda at: (
                f"The spectrum reaches {ends[at]:g} {self.setup.energy_unit}; keep it within the "
                f"model's {lowest:g} to {highest:g}."
            ),
        )
        knots = np.geomspace(ends[0], ends[1], 200)
        cells = _spaced(knots, self._spread(knots, 0.0) / self.curves.mean.slope(knots) / 8, 10**5)
        if len(density.knots) < len(cells) + MOST_LINES:
            cells = np.union1d(cells, density.knots)  # keeps a few lines exactly where they are
        masses = density.masses(cells)
        held = np.flatnonzero(masses)
        parts = np.array_split(held, 1 + held.size * self.reading.place.size // _BLOCK)
        return np.sum([masses[p] @ self._shares((cells[p] + cells[p + 1]) / 2) for p in parts], 0)

    def unfold(
        self, counts: Any, background: Any, energies: Any, smooth: bool, level: float
    ) -> Unfolded:
        """The spectrum behind `counts`."""
        data = as_histogram(counts, self.edges, background)
        knots = self._span(data.counts)
        shown = self._shown(knots)
        edges = shown if energies is None else energy_bins(energies, *shown)
        marks = np.union1d(knots[[0, -1]], edges[(edges > knots[0]) & (edges < knots[-1])])
        close = _nodes(marks, knots, self._steps(knots, data.counts))
        below, above = self._far(edges, close)
        nodes, grid = (
            np.concatenate([below, close, above]),
            slice(len(below), len(below) + len(close)),
        )
        response = self.response(nodes)
        if energies is None:
            inside = (nodes >= shown[0]) & (nodes <= shown[1])
            edges = nodes[inside][usual_bins(response[inside])]
        unfolding = Unfolding(Lines(nodes, response, grid), data, smooth, level)
        return unfolding.result(edges, self.setup.energy_unit, self.setup.unit, self.setup.subject)

    def _far(self, edges: np.ndarray, close: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A few energies below `close` and above it: the edges, and one in each factor of two."""
        lowest, highest = self.setup.limits
        sparse = np.geomspace(lowest, 1e3 * highest, int(np.log2(1e3 * highest / lowest)))
        far = np.union1d(sparse, edges[(edges > 0) & (edges < sparse[-1])])
        return far[far < close[0]], far[far > close[-1]]

    def _spread(self, energy: np.ndarray, blur: Any = None) -> np.ndarray:
        if blur is None:
            finite = np.clip(self.bounds, -1e300, 1e300)
            blur = np.interp(self.curves.mean(energy), finite, self.blur)
        return np.sqrt(self.curves.variance(energy) + blur)

    def _span(self, counts: np.ndarray) -> np.ndarray:
        """Energies, closely spaced, that cover all that could have given a count."""
        lowest, highest = self.setup.limits
        held = np.flatnonzero(counts)
        low, high = self.bounds[held[0]], self.bounds[held[-1] + 1]
        finite = self.bounds[np.isfinite(self.bounds)]
        high = max(finite.max(initial=0.0), low) if high == np.inf else high
        energy = np.geomspace(lowest, HEADROOM * highest, 8000)
        mean, spread = self.curves.mean(energy), self._spread(energy)
        # Past the ends of the histogram, a few energies stand for all that leak into it.
        near = np.flatnonzero((mean > low - _REACH * spread) & (mean < high + _REACH * spread))
        if len(near) < 2 or mean[near[0]] > self.curves.mean(np.array(highest)):
            raise InputError(
                f"The counts lie outside the model's {lowest:g} to {highest:g} "
                f"{self.setup.energy_unit}; check the unit of the edges."
            )
        return np.geomspace(energy[near[0]], energy[near[-1]], 2000)

    def _steps(self, knots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """How far apart the lines of the fit may be."""
        mean, spread = self.curves.mean(knots), self._spread(knots)
        bounds = np.clip(self.bounds, min(0.0, mean[0]), 2 * mean[-1])
        # A peak as narrow as a line shows as a second difference of the counts at that scale.
        windows = mean + np.arange(-7, 8, 2)[:, None] * spread
        peak = np.abs(
            np.diff(np.interp(windows, bounds, np.append(0.0, counts.cumsum())), 3, axis=0)
        )
        # A line between nodes d apart gains the variance d² / 4, which its counts must not show.
        share = np.clip((32 / np.maximum(peak.max(0), 1.0)) ** 0.25, 0.02, 0.5)
        return share * spread / self.curves.mean.slope(knots)

    def _shown(self, knots: np.ndarray) -> np.ndarray:
        """The ends of the energies that stop within the histogram, and not past its end."""
        lowest, highest = self.setup.limits
        finite = self.bounds[:-1] if self.bounds[-1] == np.inf else self.bounds
        seen = self.curves.energy(np.clip(finite[[0, -1]], 0.0, None))
        start, end = max(seen[0], knots[0], lowest), min(seen[1], knots[-1], highest)
        if not start < end:
            raise InputError("No count is within the model's energies; check the unit and edges.")
        return np.array([start, end])


def _nodes(marks: np.ndarray, knots: np.ndarray, step: np.ndarray) -> np.ndarray:
    """`marks`, and points between them that are `step` apart, unless those would be too many."""
    count = _steps_to(knots, step)
    count *= min(1.0, MOST_LINES / count[-1])
    places = pairwise(np.interp(marks, knots, count))
    between = [np.linspace(a, b, int(b - a) + 2)[1:-1] for a, b in places]
    return np.union1d(marks, np.interp(np.concatenate(between), count, knots))


def _steps_to(knots: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.append(0.0, np.cumsum(2 * np.diff(knots) / (step[1:] + step[:-1])))
