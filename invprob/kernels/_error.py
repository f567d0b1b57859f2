"""How far a spectrum on a grid is from the continuous one, from the schemes' leading terms."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from invprob._model.arrays import Array, is_traced
from invprob._model.generator import GridError
from invprob.kernels._grid import Grid, midpoints, shape_of

# Errors build up for at most this many of the times in which the spectrum changes shape.
LIFETIMES = 2.0
# The leading terms pass through zero and fail in the tails: every cell gets this share of the most.
FLOOR = 0.25
# A tail that an end cuts off is an error too, up to this share of the peak.
CUT_TAIL = 2e-3


class AxisError(eqx.Module):
    """What one kernel does along one axis. The rates broadcast against `shape`.

    In a time t a density f is off by about t (spread f'' / 2 + h² v f''' / 6 + h² D f'''' / 12).
    """

    edges: Array
    added_variance: Array
    drift: Array
    diffusivity: Array
    variance: Array
    hops: Array
    shape: tuple[int, ...] = eqx.field(static=True)
    axis: int = eqx.field(static=True)
    ends: tuple[str, str] = eqx.field(static=True)

    @classmethod
    def on(cls, grid: Grid, axis: int, ends: tuple[str, str], **rates: Array) -> Self:
        """From rates per unit time: `variance` is all that the generator adds, `hops` its moves."""
        sizes = {k: abs(jax.lax.stop_gradient(v) if is_traced(v) else v) for k, v in rates.items()}
        return cls(grid[axis], **sizes, shape=shape_of(grid), axis=axis, ends=ends)

    def within(self, before: int, after: int) -> Self:
        """The same, on a grid that has this many more cells on an axis before and on one after."""
        names = ("added_variance", "drift", "diffusivity", "variance", "hops")
        rates = {name: getattr(self, name)[None, ..., None] for name in names}
        shape = (before, *self.shape, after)
        return dataclasses.replace(self, **rates, shape=shape, axis=self.axis + 1)

    def rates_for(self, p: np.ndarray) -> tuple[np.ndarray, float, float, float]:
        """Per unit time: each cell's error, the mass reshaped, the hops made. Then the cut tail."""

        def last(values: Array) -> np.ndarray:
            return np.moveaxis(np.asarray(values), self.axis, -1)

        edges, p = np.asarray(self.edges), last(p.reshape(self.shape))
        # Lengths are in units of the mean cell, so that powers of them stay in range.
        unit = (edges[-1] - edges[0]) / (len(edges) - 1)
        h, x = np.diff(edges) / unit, midpoints(edges - edges[0]) / unit
        f, slopes = p / h, []
        for _ in range(4):
            f = np.gradient(f, x, axis=-1) if len(x) > 1 else 0 * f
            slopes.append(abs(f) * h)
        error = (last(self.added_variance) / 2 * slopes[1]) / unit
        error += h**2 * (last(self.drift) / 6 * slopes[2])
        error += h**2 * (last(self.diffusivity) / 12 * slopes[3]) / unit
        reshaped = (last(self.variance) / 2 * slopes[1]).sum() / unit / unit
        # A true wall leaves the spectrum flat; a slope there means that a tail goes on beyond it.
        width = np.sqrt(p.sum() / max(slopes[1].sum(), 1e-30))
        cut = np.minimum(p, slopes[0] * width)[..., [0, -1]].max() * (self.ends[0] != "periodic")
        error = np.moveaxis(error / unit, -1, self.axis).ravel()
        return error, reshaped, (last(self.hops) * p).sum(), cut


class KernelError(GridError):
    """The grid error of a sum or a product of kernels."""

    parts: tuple[AxisError, ...]

    def __add__(self, other: Any) -> "KernelError":
        return KernelError(self.parts + other.parts)

    def of(self, p: np.ndarray, t: float) -> np.ndarray:
        p = np.maximum(np.array(p, dtype=float), 0.0)
        known = ~np.isnan(p)
        if known.any() and not known.all():
            p[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), p[known])
        peak = p.max()
        if not 0 < peak < np.inf:
            return np.zeros_like(p)
        p /= peak
        terms = zip(*(part.rates_for(p) for part in self.parts), strict=True)
        error, reshaped, hops, cut = (np.sum(term, axis=0) for term in terms)
        if hops == 0 or t == 0:
            return np.zeros_like(p)
        # An error is smoothed away as fast as the feature that it sits on, so it stops growing.
        lifetime = p.sum() / max(reshaped, 1e-30 * hops) + p.sum() / hops
        error = error * min(t, LIFETIMES * lifetime)
        return peak * (error + FLOOR * error.max() + min(cut, CUT_TAIL))
