"""A Monte Carlo of particles slowing down. It shares no code with invprob.

In each short step, hard collisions with electrons are drawn one by one, and the many soft ones
are added as a normal loss. The mean loss is Bethe's, with the density effect.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

ELECTRON, PROTON, MUON = 0.511, 938.272, 105.658
STEP = 0.03


class Medium(NamedTuple):
    """`stopping(energy)`, if given, replaces Bethe's mean loss in MeV cm²/g."""

    z_over_a: float
    excitation_ev: float
    density: float
    radiation_length: float
    sternheimer: tuple[float, float, float, float, float]  # a, k, x0, x1, C
    stopping: Callable[[np.ndarray], np.ndarray] | None = None


WATER = Medium(0.55509, 75.0, 1.0, 36.08, (0.0912, 3.4773, 0.24, 2.8004, 3.5017))
IRON = Medium(0.46557, 286.0, 7.874, 13.84, (0.1468, 2.9632, -0.0012, 3.1531, 4.2911))
POLYSTYRENE = Medium(0.53768, 68.7, 1.06, 43.79, (0.1645, 3.2224, 0.1647, 2.5031, 3.2999))


def collisions(medium: Medium, mass: float, energy: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean loss per g/cm², the strength xi of the collisions, their limit, and beta²."""
    gamma = 1 + energy / mass
    beta2 = 1 - 1 / gamma**2
    recoil = 1 + 2 * gamma * ELECTRON / mass + (ELECTRON / mass) ** 2
    limit, xi = 2 * ELECTRON * (gamma**2 - 1) / recoil, 0.153537 * medium.z_over_a / beta2
    if medium.stopping:
        return medium.stopping(energy), xi, limit, beta2
    a, k, x0, x1, constant = medium.sternheimer
    x = np.log10(gamma**2 - 1) / 2
    delta = np.where(x > x0, np.log(100) * x - constant + a * np.maximum(x1 - x, 0) ** k, 0)
    logarithm = np.log(2 * ELECTRON * (gamma**2 - 1) * limit / (1e-6 * medium.excitation_ev) ** 2)
    return xi * (logarithm - 2 * beta2 - delta), xi, limit, beta2


def step_loss(
    medium: Medium, mass: float, energy: np.ndarray, grams: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The energy lost in `grams` g/cm²."""
    midway = energy - grams * collisions(medium, mass, energy)[0] / 2
    mean, xi, limit, beta2 = collisions(medium, mass, midway)
    xi = xi * grams
    cut = np.minimum(xi / 3, limit)
    # Draw from xi / T² between the cut and the limit, and keep the share 1 - beta² T / limit.
    owner = np.repeat(np.arange(len(energy)), rng.poisson(xi * (1 / cut - 1 / limit)))
    transfer = 1 / rng.uniform(1 / limit[owner], 1 / cut[owner])
    kept = rng.random(len(owner)) > (beta2 / limit)[owner] * transfer
    hard = np.bincount(owner, transfer * kept, len(energy))
    soft = mean * grams - xi * (np.log(limit / cut) - beta2 * (1 - cut / limit))
    return hard + rng.normal(soft, np.sqrt(xi * cut * (1 - beta2 * cut / (2 * limit))))


def depths(
    mass: float,
    energy: np.ndarray,
    layers: Sequence[tuple[Medium, float]],
    rng: np.random.Generator,
    scatter: bool = False,
) -> np.ndarray:
    """The depth in cm at which each particle of unit charge stops; the last layer has no end.

    With `scatter` the direction diffuses, by (21.2 MeV / p beta)² in each radiation length.
    """
    energy, depth = np.array(energy, dtype=float), np.zeros(len(energy))
    cosine, stopped = np.ones(len(energy)), np.zeros(len(energy), dtype=bool)
    ends = np.append(np.cumsum([thickness for _, thickness in layers[:-1]]), np.inf)
    media = list(dict.fromkeys(medium for medium, _ in layers))
    kinds = np.array([media.index(medium) for medium, _ in layers])
    while not stopped.all():
        layer = np.searchsorted(ends, depth, side="right")
        for kind, medium in enumerate(media):
            at = np.flatnonzero(~stopped & (kinds[layer] == kind))
            mean, _, _, beta2 = collisions(medium, mass, energy[at])
            # Below a proton's 2 MeV, the range goes as the energy to the power 1.65.
            last = energy[at] < 0.002 * mass
            grams = energy[at] / mean * np.where(last, 1 / 1.65, STEP)
            to_end = (ends[layer[at]] - depth[at] + 1e-9) / np.maximum(cosine[at], 1e-9)
            stopped[at] = last & (grams < to_end * medium.density)
            grams = np.minimum(grams, to_end * medium.density)
            depth[at] += cosine[at] * grams / medium.density
            if scatter:
                p_beta = beta2 * (energy[at] + mass)
                turn = rng.rayleigh(21.2 / p_beta * np.sqrt(grams / medium.radiation_length / 2))
                across = np.sqrt(1 - cosine[at] ** 2) * np.cos(rng.uniform(0, np.pi, len(at)))
                cosine[at] = np.clip(cosine[at] * np.cos(turn) + across * np.sin(turn), -1, 1)
            energy[at[last]] = np.maximum(energy[at[last]] - (grams * mean)[last], 4e-4 * mass)
            at, grams = at[~last], grams[~last]
            loss = step_loss(medium, mass, energy[at], grams, rng)
            energy[at] = np.maximum(energy[at] - loss, 4e-4 * mass)
    return depth
