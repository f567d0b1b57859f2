"""P(E0; t): the law of the range, as a reflected lognormal with three given cumulants.

It is the normal law when the skewness is small, as for protons, and it has the tail of short
ranges that hard collisions give to fast muons.
"""

from typing import NamedTuple

import numpy as np

from invprob._model.arrays import Array, namespace
from invprob.ranges._curves import smooth
from invprob.ranges._slowing import Slowing

# Short of the lognormal's hard end, at 1, a normal tail takes over, so that nothing is impossible.
_SOFT_END = 0.95


class Law(NamedTuple):
    """range = mean + sd (1 - exp(-s z - s²/2)) / w for a standard normal z; w² = exp(s²) - 1."""

    mean: Array
    sd: Array
    w: Array
    s: Array

    def score(self, ranges: Array) -> tuple[Array, Array]:
        """z at these ranges, and its slope."""
        xp = namespace(ranges, self.mean)
        scale = self.w / self.sd
        reach = (ranges - self.mean) * scale
        inside = xp.minimum(reach, _SOFT_END)
        log = xp.log1p(-inside) - xp.maximum(reach - _SOFT_END, 0.0) / (1 - _SOFT_END)
        return -log / self.s - self.s / 2, scale / (self.s * (1 - inside))

    def log_density(self, ranges: Array) -> Array:
        z, slope = self.score(ranges)
        return namespace(z).log(slope / np.sqrt(2 * np.pi)) - z * z / 2

    def offset(self, z: float) -> np.ndarray:
        """How far from the mean the range with this score lies."""
        log = -self.s * (z + self.s / 2)
        inside = np.maximum(log, np.log1p(-_SOFT_END))
        return self.sd / self.w * ((inside - log) * (1 - _SOFT_END) - np.expm1(inside))


def law_at(curves: Slowing, log_energy: Array, blur: Array = 0.0) -> Law:
    """The law at these energies, with the variance `blur` added by the detector."""
    xp = namespace(log_energy, blur, curves.mean.pieces)
    mean, variance, skew = (
        xp.exp(curve.at_log(log_energy)) for curve in (curves.mean, curves.variance, curves.skew)
    )
    variance = variance + blur
    sd = xp.sqrt(variance)
    # The skewness is w³ + 3 w.
    w = 2 * xp.sinh(xp.arcsinh(skew / (2 * variance * sd)) / 3) + 1e-12
    return Law(mean, sd, w, xp.sqrt(xp.log1p(w * w)))


def reweighted(curves: Slowing, second: float, third: float, added: Array) -> Slowing:
    """`curves` with the cumulants scaled, and with the variance `added` at each node."""
    nodes = curves.mean.nodes
    variance, skew = (np.exp(curve.at_log(nodes)) for curve in (curves.variance, curves.skew))
    return curves._replace(
        variance=smooth(nodes, second * variance + added), skew=smooth(nodes, third * skew)
    )


def log_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The log probability that a standard normal lies between two scores, far out in a tail too."""
    from scipy.special import log_ndtr

    flipped = low > 0
    near, far = log_ndtr(np.where(flipped, -low, high)), log_ndtr(np.where(flipped, -high, low))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.fmax(near + np.log(-np.expm1(far - near)), -np.inf)
