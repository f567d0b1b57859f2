"""The range in one material, and its fluctuation, as integrals over the energy."""

from typing import NamedTuple

import numpy as np

from invprob._model.arrays import Array, namespace
from invprob.ranges import _stopping
from invprob.ranges._curves import Curve, running_integral, smooth, through
from invprob.ranges._materials import Material
from invprob.ranges._particles import Particle
from invprob.ranges._stopping import Corrections, Motion

NODES = 1025
# The curves run on past the highest stated energy, so that a posterior near it is not cut off.
HEADROOM = 1.5
# The straggling of the last stretch, which the integrals do not cover, as a share of its length.
FIRST_STRAGGLING = 0.03
# Depth lost to scattering is a weighted sum of squared normal angles, with about this skewness.
DETOUR_SKEWNESS = 1.8


class Slowing(NamedTuple):
    """The range in g/cm² as a function of the energy in MeV, and the other way round."""

    mean: Curve
    energy: Curve
    variance: Curve
    skew: Curve  # minus the third cumulant: a few hard collisions give a tail of short ranges


class Path(NamedTuple):
    """The mean path length and its slope d length / d log energy, at evenly spaced log energy."""

    motion: Motion
    length: Array
    slope: Array

    @property
    def log_energy(self) -> np.ndarray:
        return np.log(self.motion.energy)

    def integral(self, per_length: Array) -> Array:
        """The integral along the path, from the lowest energy up to each."""
        return running_integral(per_length * self.slope, self.log_energy[1] - self.log_energy[0])


def modelled(particle: Particle, material: Material, fit: Corrections, projected: bool) -> Slowing:
    """The slowing-down that the stopping-power model gives."""
    energy = np.geomspace(_stopping.SLOWEST * particle.mass, HEADROOM * particle.highest, NODES)
    motion = Motion(particle, energy)
    radiated = _stopping.radiation(motion, material, fit.radiation)
    slope = energy / (_stopping.ionisation(motion, material, fit) + radiated)
    remaining, detour = np.exp((fit.proton + min(particle.charge - 1, 1) * fit.charge)[-2:])
    path = Path(motion, remaining * slope[0], slope)
    path = path._replace(length=path.length + path.integral(1.0))
    depth = scattered(path, material, detour) if projected else None
    return slowing(path, depth, material.z_over_a, radiated)


def scattered(path: Path, material: Material, first_detour: float) -> Path:
    """The mean depth: the integral of the mean cosine, which decays along the path."""
    xp = namespace(path.slope)
    turning = _stopping.turning(path.motion, material)
    decay = xp.exp(-path.integral(turning))
    depth = decay * (first_detour * path.length[0] + path.integral(1 / decay))
    return Path(path.motion, depth, (1 - turning * depth) * path.slope)


def slowing(path: Path, depth: Path | None, z_over_a: float, radiated: Array) -> Slowing:
    """The curves for the path length, or for the depth if that is given."""
    xp = namespace(path.slope)
    second, third = _stopping.loss_moments(path.motion, z_over_a, radiated)
    # With K(s, E) the cumulant function of the range and S, m2, m3 the moments of the loss,
    # s - S K' + m2 K'² / 2 - m3 K'³ / 6 = 0; the powers of s give each cumulant's slope.
    reach, inverse_loss = (
        (depth or path).slope / path.motion.energy,
        path.slope / path.motion.energy,
    )
    first = FIRST_STRAGGLING * path.length[0]
    variance = first**2 + path.integral(second * reach**2)
    skew = path.integral(xp.maximum(third - 3 * second**2 * inverse_loss, 0.0) * reach**3)
    if depth is not None:
        wander = _detour_variance(path, depth)
        variance, skew = variance + wander, skew + DETOUR_SKEWNESS * wander**1.5
    mean = depth or path
    curve = through(path.log_energy, xp.log(mean.length), mean.slope / mean.length)
    skew = xp.maximum(skew, 0.0) + 1e-6 * variance**1.5
    spreads = (smooth(path.log_energy, cumulant) for cumulant in (variance, skew))
    return Slowing(curve, curve.inverse(), *spreads)


def _detour_variance(path: Path, depth: Path) -> Array:
    # When the direction diffuses at the rate G, the depth's variance for a particle that sets out
    # at the cosine u is V - b (P2(u) - 1), where b' = 2 G depth² / 3 - 3 G b and V' = 3 G b.
    xp = namespace(path.slope)
    turning = (1 - depth.slope / path.slope) / depth.length
    decay = xp.exp(-3 * path.integral(turning))
    b = decay * path.integral(2 / 3 * turning * depth.length**2 / decay)
    first = (path.length[0] - depth.length[0]) ** 2 / 2
    return xp.maximum(first + path.integral(3 * turning * b), 0.0) + (1e-6 * path.length) ** 2
