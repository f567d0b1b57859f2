"""Positive functions of a positive number, tabulated so that a look-up needs no search."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from invprob._model.arrays import Array, namespace

# What stands for zero: small enough to vanish, and large enough for finite derivatives.
_ZERO = 1e-100


class Curve(NamedTuple):
    """A cubic spline of log y over evenly spaced log x, which goes on as a power law."""

    start: Array
    step: Array
    pieces: Array  # (4, nodes + 1): the coefficients of 1, t, t² and t³

    def __call__(self, x: Array) -> Array:
        xp = namespace(x, self.pieces)
        return xp.exp(self.at_log(xp.log(xp.maximum(x, _ZERO))))

    def at_log(self, log_x: Array) -> Array:
        """log y at log x."""
        t, (a, b, c, d) = self._piece(log_x)
        return a + t * (b + t * (c + t * d))

    def power(self, log_x: Array) -> Array:
        """d log y / d log x at log x."""
        t, (_, b, c, d) = self._piece(log_x)
        return (b + t * (2 * c + 3 * t * d)) / self.step

    def slope(self, x: Array) -> Array:
        """dy / dx."""
        xp = namespace(x, self.pieces)
        log_x = xp.log(x)
        return xp.exp(self.at_log(log_x) - log_x) * self.power(log_x)

    def _piece(self, log_x: Array) -> tuple[Array, list[Array]]:
        xp = namespace(log_x, self.pieces)
        place = (log_x - self.start) / self.step + 1
        index = xp.fmin(xp.fmax(place, 0.0), self.pieces.shape[-1] - 1).astype(int)
        return place - index, [xp.take(row, index, mode="clip") for row in self.pieces]

    @property
    def nodes(self) -> Array:
        """log x at the nodes."""
        return self.start + self.step * np.arange(self.pieces.shape[-1] - 1)

    def scaled(self, x: Array = 1.0, y: Array = 1.0) -> "Curve":
        """The curve with its argument measured in units of `x`, and its value in units of `y`."""
        xp = namespace(self.pieces, x, y)
        shift = xp.log(y) * np.eye(4, 1)
        return Curve(self.start - xp.log(x), self.step, self.pieces - shift)

    def for_floats(self) -> Callable[[float], float]:
        """The curve for one positive float within its nodes, at a 30th of the cost of NumPy."""
        pieces, log2, floor, exp = self.pieces.T.tolist(), math.log2, math.floor, math.exp
        scale, shift = math.log(2) / float(self.step), 1 - float(self.start / self.step)

        def value(x: float) -> float:
            place = log2(x) * scale + shift
            a, b, c, d = pieces[index := floor(place)]
            t = place - index
            return exp(a + t * (b + t * (c + t * d)))

        return value

    def inverse(self) -> "Curve":
        """The inverse of a rising curve."""
        values = self.pieces[0, 1:]
        xp = namespace(values)
        log_y = xp.linspace(values[0], values[-1], len(values))
        log_x = xp.interp(log_y, values, self.nodes)
        for _ in range(2):
            log_x = log_x - (self.at_log(log_x) - log_y) / self.power(log_x)
        return through(log_y, log_x, 1 / self.power(log_x))


def smooth(log_x: Array, y: Array) -> Curve:
    """The curve through these nodes, with slopes from their differences."""
    xp = namespace(y)
    log_y = xp.log(y)
    return through(log_x, log_y, xp.gradient(log_y) / (log_x[1] - log_x[0]))


def through(log_x: Array, log_y: Array, power: Array) -> Curve:
    """The curve through these nodes, with the slopes `power`."""
    xp = namespace(log_x, log_y, power)
    step, rise = (log_x[-1] - log_x[0]) / (len(log_x) - 1), xp.diff(log_y)
    left, right = step * power[:-1], step * power[1:]
    inner = xp.stack([log_y[:-1], left, 3 * rise - 2 * left - right, left + right - 2 * rise])
    zero = 0 * step
    below = xp.stack([log_y[0] - left[0], left[0], zero, zero])
    above = xp.stack([log_y[-1], right[-1], zero, zero])
    return Curve(log_x[0], step, xp.concatenate([below[:, None], inner, above[:, None]], axis=1))


def running_integral(values: Array, step: float) -> Array:
    """The integral of evenly spaced `values` from the first node to each, to fourth order."""
    xp = namespace(values)
    slope = xp.gradient(values)
    return step * (xp.cumsum(values) - (values + values[0]) / 2 - (slope - slope[0]) / 12)
