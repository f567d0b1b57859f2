"""The muon from a pion that decays at rest: its track in emulsion, and the pion's mass."""

from pathlib import Path

import numpy as np

from invprob.ranges import Posterior, RangeModel

HERE = Path(__file__).parent
PION, MUON = 139.570, 105.658
EMULSION = RangeModel("muon", "emulsion", unit="um")
# Two bodies, one of them a massless neutrino: the muon always has this kinetic energy.
ENERGY = (PION - MUON) ** 2 / (2 * PION)


def pion_mass(energy: np.ndarray) -> np.ndarray:
    """The mass of the parent of a muon with this kinetic energy."""
    return MUON + energy + np.sqrt(energy * (energy + 2 * MUON))


def from_track(length: float) -> Posterior:
    """One track's energy; the emulsion's density, which follows the humidity, is known to 1%."""
    return EMULSION.posterior(length, scale_sigma=0.01)


def draw() -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(8.6, 3.4), layout="constrained")
    edges = np.arange(500.0, 701.0, 5.0)
    left.stairs(EMULSION.distribution(ENERGY, edges) / 5, edges, fill=True, alpha=0.6)
    left.set(xlabel="track length (µm)", ylabel="probability per µm", title="Muons of 4.12 MeV")
    from_track(600.0).plot(ax=right).set_title("One track of 600 µm")
    right.axvline(ENERGY, color="k", linewidth=0.8)
    for panel in (left, right):
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "pion_decay.png", dpi=100)


if __name__ == "__main__":
    length, spread = EMULSION.range(ENERGY), EMULSION.straggling(ENERGY)
    print(f"A muon of {ENERGY:.3f} MeV runs {length:.0f} ± {spread:.0f} µm.")
    found = from_track(600.0)
    print(found.headline())
    masses = pion_mass(np.array([found.median, found.lower, found.upper]))
    print("Pion mass {:.1f} MeV; 95% interval {:.1f} to {:.1f}".format(*masses))
    draw()
