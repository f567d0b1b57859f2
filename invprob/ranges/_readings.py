"""Measured depths as equivalent ranges, with the detector's error carried along.

Within one layer a normal error of depth stays normal. Across an interface it does not, so there it
is split into narrow normal parts, each of which is mapped by itself.
"""

from typing import NamedTuple

import numpy as np

from invprob._model.arrays import Array, is_traced, namespace
from invprob.ranges._absorber import Absorber
from invprob.ranges._law import law_at, log_between
from invprob.ranges._slowing import Slowing

# In standard deviations of the error: the parts' width, and the edges of their cells.
_WIDTH, _STEP = 1 / 8, 1 / 6
_CUTS = _STEP * (np.arange(-36, 38) - 0.5)
_WEIGHTS = np.exp(-((_CUTS[1:] - _STEP / 2) ** 2) / (2 * (1 - _WIDTH**2)))
_WEIGHTS /= _WEIGHTS.sum()


class Reading(NamedTuple):
    """Parts on the first axis: their mean and variance in g/cm², and d mean / d depth."""

    place: Array
    blur: Array
    slope: Array

    @property
    def weights(self) -> np.ndarray:
        return _WEIGHTS if len(self.place) > 1 else np.ones(1)

    @property
    def centre(self) -> Array:
        return self.place[len(self.place) // 2]

    def at(self, *index: Array) -> "Reading":
        return Reading(*(values[:, *index] for values in self))

    def log_density(self, curves: Slowing, log_energy: Array) -> Array:
        """The log density of the measured depth at these energies."""
        xp = namespace(log_energy, self.place, self.blur, curves.mean.pieces)
        if len(self.place) == 1:
            law = law_at(curves, log_energy, self.blur[0])
            return law.log_density(self.place[0]) + xp.log(self.slope[0])
        weights = self.weights.reshape(-1, *[1] * (self.place.ndim - 1))
        logs = law_at(curves, log_energy, self.blur).log_density(self.place)
        return _log_sum(logs + xp.log(weights * self.slope))

    def scores(self, curves: Slowing, log_energy: Array) -> np.ndarray:
        """The normal score of each part."""
        return law_at(curves, log_energy, self.blur).score(self.place)[0]

    def log_mean(self, logs: np.ndarray) -> np.ndarray:
        """The log of the parts' weighted mean, from their logs."""
        return logs[0] if len(logs) == 1 else _log_sum((logs.T + np.log(self.weights)).T)


def _log_sum(logs: Array) -> Array:
    xp = namespace(logs)
    logs = xp.maximum(logs, -1e300)
    peak = logs.max(0)
    return peak + xp.log(xp.exp(logs - peak).sum(0))


def near_interface(absorber: Absorber, resolution: Array, *depths: Array) -> bool:
    """Whether the error of any depth may reach into another layer."""
    if len(absorber.layers) == 1 or not (is_traced(resolution) or np.any(resolution)):
        return False
    if is_traced(absorber, resolution, depths):
        return True
    faces, reach = np.cumsum([layer.thickness for layer in absorber.layers[:-1]]), 6 * resolution
    return any(
        (np.searchsorted(faces, depth - reach) != np.searchsorted(faces, depth + reach)).any()
        for depth in depths
    )


def as_reading(absorber: Absorber, depth: Array, resolution: Array, split: bool) -> Reading:
    """`depth` with its error, in one part or, if `split`, in many."""
    xp = absorber.namespace(depth, resolution)
    depth, resolution = xp.broadcast_arrays(depth, resolution)
    if not split:
        place, slope = absorber.equivalent(depth)
        parts = xp.broadcast_arrays(place, (resolution * slope) ** 2, slope)
        return Reading(*(part[None] for part in parts))
    finite = xp.isfinite(depth)
    known = xp.where(finite, depth, 1.0)
    error = xp.maximum(resolution, 1e-6 * abs(known) + 1e-30)
    cuts = absorber.equivalent(known + _CUTS.reshape(-1, *[1] * depth.ndim) * error)[0]
    slope = xp.maximum(xp.diff(cuts, axis=0) / (_STEP * error), 1e-300)
    place = xp.where(finite, (cuts[1:] + cuts[:-1]) / 2, depth)
    return Reading(place, (_WIDTH * error * slope) ** 2, slope)


class Stops(NamedTuple):
    """Where each particle stopped: between `low` and `high` or, where `exact`, at both."""

    low: Reading
    high: Reading
    exact: np.ndarray

    def at(self, index: Array) -> "Stops":
        return Stops(self.low.at(index), self.high.at(index), self.exact[index])

    def loglik(self, curves: Slowing, rows: np.ndarray, log_energy: np.ndarray) -> np.ndarray:
        """The log likelihood of each of `rows` at its own row of energies, or at a shared one."""
        low, exact = self.low.at(rows, None), self.exact[rows, None]
        if exact.all():
            return low.log_density(curves, log_energy)
        scores = (end.scores(curves, log_energy) for end in (low, self.high.at(rows, None)))
        between = low.log_mean(log_between(*scores))
        if not exact.any():
            return between
        low = low._replace(place=np.where(exact, low.place, 0.0))
        return np.where(exact, low.log_density(curves, log_energy), between)

    def window(self, curves: Slowing, rows: np.ndarray, z: float) -> np.ndarray:
        """The log energies outside which each row is more than `z` from what is expected."""
        ends = []
        for side, part, score in ((self.low, 0, z), (self.high, -1, -z)):
            mean = place = side.place[part, rows]
            for _ in range(4):
                log_energy = curves.energy.at_log(np.log(np.clip(mean, 1e-30, 1e30)))
                end = np.clip(log_energy, curves.mean.start - 15, curves.mean.nodes[-1] + 1)
                mean = place - law_at(curves, end, side.blur[part, rows]).offset(score)
            ends.append(end)
        return np.array(ends)

    def distance(self, curves: Slowing, energy: Array) -> np.ndarray:
        """How many standard deviations lie between the mean range and each observation."""
        from scipy.special import log_ndtr, ndtri_exp

        def beyond(end: Reading, sign: int) -> np.ndarray:
            z = sign * end.scores(curves, np.log(energy))
            z = z[0] if len(z) == 1 else -ndtri_exp(np.minimum(end.log_mean(log_ndtr(-z)), 0.0))
            return np.maximum(z, 0.0)

        return beyond(self.low, 1) + beyond(self.high, -1)


def plain_stops(low: Array, high: Array, blur: Array = 0.0) -> Stops:
    """One stop that is already in equivalent g/cm²."""
    near, far = (Reading(*np.array([place, blur, 1.0]).reshape(3, 1, 1)) for place in (low, high))
    return Stops(near, far, np.array([low == high]))
