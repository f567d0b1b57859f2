"""The particles whose slowing-down is modelled."""

import re
from dataclasses import dataclass
from typing import Any

from invprob._model.errors import InputError

ELECTRON_MASS = 0.51099895
PROTON_MASS = 938.272088
ATOMIC_MASS_UNIT = 931.494102
HEAVIEST_ION = 10


@dataclass(frozen=True)
class Particle:
    """A positive particle. Its mass and the limits of its kinetic energy are in MeV."""

    name: str
    mass: float
    charge: int
    nucleons: int
    lowest: float
    highest: float


PROTON = Particle("proton", PROTON_MASS, 1, 1, 0.5, 1e4)
ALPHA = Particle("alpha", 3727.37941, 2, 4, 1.5, 4e4)
MUON = Particle("muon", 105.658376, 1, 0, 0.5, 1e6)
PION = Particle("pion", 139.57039, 1, 0, 0.5, 1e4)

_NAMED = {particle.name: particle for particle in (PROTON, ALPHA, MUON, PION)}
_NAMED |= {"p": PROTON, "h-1": PROTON, "he-4": ALPHA, "helium": ALPHA, "mu": MUON, "pi": PION}
_ISOTOPES = {
    "deuteron": "h-2",
    "triton": "h-3",
    "helion": "he-3",
    "lithium": "li-7",
    "beryllium": "be-9",
    "boron": "b-11",
    "carbon": "c-12",
    "nitrogen": "n-14",
    "oxygen": "o-16",
    "fluorine": "f-19",
    "neon": "ne-20",
}
_ISOTOPE = re.compile(r"(?P<symbol>[a-z]{1,2})-?(?P<number>[0-9]{1,3})")


def as_particle(particle: Any) -> Particle:
    """The particle with this name, such as "proton", "carbon", "C-12" or "12C"."""
    if isinstance(particle, Particle):
        return particle
    name = str(particle).strip().lower().removesuffix("+")
    if name.removesuffix("s") in _NAMED | _ISOTOPES:
        name = name.removesuffix("s")
    name = _ISOTOPES.get(name, re.sub(r"^([0-9]+)-?([a-z]+)$", r"\2-\1", name))
    if match := _ISOTOPE.fullmatch(name):
        symbol, nucleons = match["symbol"], int(match["number"])
        found = _NAMED.get(f"{symbol}-{nucleons}") or _ion(symbol.capitalize(), nucleons)
    else:
        found = _NAMED.get(name)
    if found is None:
        raise InputError(
            f"The particle {particle!r} is not modelled. Use 'proton', 'alpha', 'muon', 'pion' "
            "(all positive), or an isotope up to neon, such as 'deuteron', 'He-3' or 'C-12'."
        )
    return found


def _ion(symbol: str, nucleons: int) -> Particle | None:
    from molmass import ELEMENTS

    element = next((e for e in ELEMENTS if e.symbol == symbol and e.number <= HEAVIEST_ION), None)
    if element is None or not 1.4 * element.number <= nucleons <= 3 * element.number:
        return None
    charge = element.number
    # Unstable light nuclei exceed their mass number by about 0.016 u: good to 0.2% of the mass.
    stable = element.isotopes.get(nucleons)
    atom = stable.mass if stable else nucleons + 0.016
    mass = atom * ATOMIC_MASS_UNIT - charge * ELECTRON_MASS
    lowest = 0.5 if charge <= 2 else 5.0
    return Particle(
        f"{symbol}-{nucleons}", mass, charge, nucleons, lowest * nucleons, 1e4 * nucleons
    )
