"""A spectrum of initial energies in any of the forms that users give, as cumulative mass."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from invprob._model.arrays import is_pandas, real_array
from invprob._model.errors import InputError

_CELLS = 2**14
# A line is a bin of this relative half-width.
_LINE = 1e-11
_FORMS = (
    "an energy, (lowest, highest), {energy: weight}, (energies, weights), (edges, counts), "
    "a function that gives the density, a SciPy distribution or an unfolded spectrum"
)


class Density(NamedTuple):
    """Mass spread evenly between neighbouring knots.

    `cumulative` holds the mass below each knot as its real part and that above as its imaginary
    part, so that one look-up gives both and neither tail is lost to rounding.
    """

    knots: np.ndarray
    cumulative: np.ndarray

    def masses(self, edges: np.ndarray) -> np.ndarray:
        """The mass between neighbouring edges, along the last axis."""
        at = np.interp(edges, self.knots, self.cumulative)
        below, above = at.real, at.imag
        masses = np.where(below[..., 1:] < above[..., 1:], np.diff(below), -np.diff(above))
        return np.maximum(masses, 0.0)

    def at(self, energy: np.ndarray) -> np.ndarray:
        """The mass per unit of energy."""
        heights = np.pad(self.masses(self.knots) / np.diff(self.knots), 1)
        cell = np.searchsorted(self.knots, energy, side="right") - (energy == self.knots[-1])
        return heights[cell]


def as_density(spectrum: Any, lowest: float, highest: float, name: str) -> Density:
    """`spectrum` as a `Density`. None is flat; that and a function are cut at the two limits."""
    if spectrum is None:
        return _binned(np.array([lowest, highest]), np.array([1.0]), name)
    if hasattr(spectrum, "as_prior"):
        spectrum = spectrum.as_prior()
    if hasattr(spectrum, "pdf"):
        start, end = _ends(spectrum)
        return _sampled(spectrum.pdf, np.fmax(lowest, start), np.fmin(highest, end), name)
    if callable(spectrum):
        return _sampled(spectrum, lowest, highest, name)
    if isinstance(spectrum, Mapping) or (is_pandas(spectrum) and spectrum.ndim == 1):
        spectrum = list(spectrum.keys()), [weight for _, weight in spectrum.items()]
    if isinstance(spectrum, int | float | np.number) or getattr(spectrum, "shape", None) == ():
        spectrum = [spectrum], [1.0]
    if not isinstance(spectrum, tuple | list | np.ndarray) or len(spectrum) != 2:
        raise InputError(f"{name} must be {_FORMS}.")
    first, second = (real_array(part, name) for part in spectrum)
    if first.ndim == second.ndim == 0:
        if not 0 <= first < second:
            raise InputError(f"{name} is ({first:g}, {second:g}); give (lowest, highest) energies.")
        ends = np.array([first, min(second, max(highest, 2 * first))])
        return _binned(ends, np.array([1.0]), name)
    if not first.ndim == second.ndim == 1 or len(first) - len(second) not in (0, 1):
        raise InputError(f"{name} must be {_FORMS}; there is one more edge than there are counts.")
    if not ((first >= 0) & (first < np.inf)).all():
        raise InputError(f"The energies of {name} must be finite and not negative.")
    return (
        _lines(first, second, name) if len(first) == len(second) else _binned(first, second, name)
    )


def _lines(energies: np.ndarray, weights: np.ndarray, name: str) -> Density:
    _check_masses(weights, name)
    # Lines closer than their width are one line.
    grain = np.rint(np.log(np.maximum(energies, 1e-300)) / (8 * _LINE))
    _, first, index = np.unique(grain, return_index=True, return_inverse=True)
    centres = np.maximum(energies[first], 1e-300)
    half = _LINE * centres
    half[1:] = np.minimum(half[1:], np.diff(centres) / 3)
    half[:-1] = np.minimum(half[:-1], np.diff(centres) / 3)
    knots = np.stack([centres - half, centres + half], axis=1).ravel()
    masses = np.stack([np.bincount(index, weights), 0 * centres], axis=1).ravel()[:-1]
    return _binned(knots, masses, name)


def _ends(distribution: Any) -> tuple[float, float]:
    """Where a SciPy distribution, of the old kind or the new, has all but 1e-100 of its mass."""
    for names in (("ppf", "isf"), ("icdf", "iccdf")):
        if all(hasattr(distribution, name) for name in names):
            start, end = (float(getattr(distribution, name)(1e-100)) for name in names)
            return start, end
    return 0.0, np.inf


def _sampled(density: Callable[..., Any], low: float, high: float, name: str) -> Density:
    """A function on even cells of log energy, split again and again where it changes fast."""
    if not low < high:
        raise InputError(f"{name} lies outside the energies of the model.")
    knots = np.geomspace(low, high, _CELLS + 1)
    for _ in range(5):
        heights = _heights(density, (knots[1:] + knots[:-1]) / 2, name)
        masses = _check_masses(heights * np.diff(knots), name)
        sampled, padded = knots, np.pad(heights, 1, mode="edge")
        change = np.maximum(np.abs(padded[2:] - heights), np.abs(padded[:-2] - heights))
        error = np.where(change > 0.01 * heights, change * np.diff(knots), 0.0) / masses.sum()
        rough = np.flatnonzero(error > 1e-12)
        if not 0 < len(rough) <= _CELLS:
            break
        parts = knots[rough] + np.diff(knots)[rough] * np.arange(1, 8)[:, None] / 8
        knots = np.union1d(knots, parts)
    return _binned(sampled, masses, name)


def _heights(density: Callable[..., Any], energies: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        try:
            heights = density(energies)
        except (TypeError, ValueError):
            heights = [density(energy) for energy in energies.tolist()]  # written for one number
    heights = real_array(heights, name)
    if heights.shape not in ((), energies.shape):
        raise InputError(f"{name} must return one density for each energy.")
    _check_masses(heights, name)
    return np.broadcast_to(heights, energies.shape)


def _check_masses(masses: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        if not ((masses >= 0).all() and 0 < masses.sum() < np.inf):
            raise InputError(
                f"The weights of {name} must be finite, not negative, and not all zero within "
                "the energies of the model. Give a very narrow line as {energy: weight}."
            )
    return masses


def _binned(knots: np.ndarray, masses: np.ndarray, name: str) -> Density:
    if not (np.diff(knots) > 0).all():
        raise InputError(f"The edges of {name} must rise.")
    held = np.flatnonzero(_check_masses(masses, name))
    knots, masses = knots[held[0] : held[-1] + 2], masses[held[0] : held[-1] + 1]
    below, above = np.append(0.0, masses.cumsum()), np.append(masses[::-1].cumsum()[::-1], 0.0)
    return Density(knots, below + 1j * above)
