"""Electrons that lose energy by radiation, against Bethe and Heitler's closed form."""

from pathlib import Path

import numpy as np
from scipy import stats

import invprob as ip
from invprob import kernels

HERE = Path(__file__).parent
DEPTHS = np.array([0.2, 0.5, 1.0, 2.0])


def rate(y: np.ndarray, y0: np.ndarray) -> np.ndarray:
    """Jumps in y = -ln(E / E0) for each radiation length: infinitely many, nearly all tiny."""
    return np.where(y > y0, np.exp(y0 - y) / ((y - y0) * np.log(2)), 0.0)


def model(cells: int) -> tuple[np.ndarray, ip.Generator]:
    """The cells are finest at y = 0, where the density after a thin foil is infinite."""
    edges = 18 * np.linspace(0, 1, cells + 1) ** 5
    return edges, kernels.jumps(edges, rate)


def spectra(G: ip.Generator) -> np.ndarray:
    """The spectrum at each of DEPTHS, for electrons that come in with the energy E0."""
    return np.asarray(ip.forward(G, np.eye(G.n)[0], DEPTHS))


def errors(cells: int) -> np.ndarray:
    """The greatest error in the distribution function, at each of DEPTHS."""
    edges, G = model(cells)
    exact = stats.gamma.cdf(edges[1:], DEPTHS[:, None] / np.log(2))
    return abs(spectra(G).cumsum(1) - exact).max(1)


def thickness(depth: float) -> float:
    """The age of the exact spectrum at `depth`: the thickness that the electrons crossed."""
    edges, G = model(200)
    return float(ip.age(G, kernels.masses(edges, stats.gamma(depth / np.log(2)))).tau)


def draw() -> None:
    import matplotlib.pyplot as plt

    edges, G = model(400)
    figure, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    shares = np.linspace(0.03, 0.97, 20)
    for depth, p in zip(DEPTHS, spectra(G), strict=True):
        ax.plot(np.exp(-edges[1:]), 1 - p.cumsum(), label=f"{depth:g}")
        ax.plot(shares, stats.gamma.sf(-np.log(shares), depth / np.log(2)), "k.", markersize=3)
    ax.set(xlabel="E / E₀", ylabel="share below this energy", title="Grid (lines) and exact (dots)")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(title="radiation\nlengths", frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(HERE / "bethe_heitler.png", dpi=110)


if __name__ == "__main__":
    print("Greatest error in the distribution function\ncells", *(f"{t:8g}" for t in DEPTHS))
    for cells in (200, 400, 800):
        print(f"{cells:5}", *(f"{error:8.1e}" for error in errors(cells)))
    print(f"The spectrum after 1 radiation length has the age {thickness(1.0):.4f}.")
    draw()
