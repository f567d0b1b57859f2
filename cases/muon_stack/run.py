"""Muons in a stack of iron and scintillator: one muon's energy, and the spectrum of them all."""

from pathlib import Path

import numpy as np
from scipy import stats

from invprob.ranges import Posterior, RangeModel, Unfolded

HERE = Path(__file__).parent
LAYERS = [("iron", 2.0), ("polystyrene", 1.0)] * 12
STACK = RangeModel("muon", LAYERS, unit="cm", projected=True)
COUNTS = np.loadtxt(HERE / "stops.csv", delimiter=",", skiprows=1)[:, 1]
EDGES = np.arange(80.0, 321.0, 20.0)
PLATES = [4, 5, 12, 20, 24]


def truth(edges: np.ndarray) -> np.ndarray:
    """The expected number of simulated muons in each bin."""
    return np.diff(
        12_000 * stats.norm(215, 25).cdf(edges) + 8_000 * stats.uniform(50, 400).cdf(edges)
    )


def single_muons() -> Posterior:
    return STACK.posterior(stopped_in=PLATES, prior=(50, 450))


def spectrum() -> Unfolded:
    return STACK.unfold(COUNTS, energies=EDGES)


def draw() -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
    single_muons().plot(ax=panels[0])
    spectrum().plot(ax=panels[1:])
    panels[2].plot(EDGES[:-1] + 10, truth(EDGES) / 20, "k.", label="truth")
    panels[2].legend(frameon=False, loc="upper left")
    titles = "Layers 4, 5, 12 and 20, and through", "20,000 muons", "Their spectrum"
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "muon_stack.png", dpi=100)


if __name__ == "__main__":
    print(single_muons().to_frame().set_axis(PLATES).rename_axis("layer").round(1), "\n")
    table = spectrum().to_frame().drop(columns="mean energy").assign(truth=truth(EDGES))
    print(table.round().astype(int).to_string(index=False))
    draw()
