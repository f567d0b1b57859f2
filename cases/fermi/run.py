"""Fermi acceleration: exponential gain, switched off at random, gives a power law."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from invprob import kernels, mixtures

HERE = Path(__file__).parent
# dE/dt = GAIN E until a particle escapes, on average after MEAN_TIME. The index is 1 + 1 / 0.6.
GAIN, MEAN_TIME = 0.2, 3.0
PARTICLES = 100_000
# The variable is ln(E / E0), in which the gain is a constant drift. E0 is the first centre.
EDGES = np.linspace(0, 8, 201) - 0.02


def spectrum(edges: np.ndarray, mean_time: float) -> np.ndarray:
    """The escaped particles' masses. The last cell also holds those that passed it."""
    G = kernels.diffusion(edges, GAIN, 0.0)
    return mixtures.emergent(G, kernels.point(edges, 0.0), mixtures.Exponential(mean_time))


def index(edges: np.ndarray) -> float:
    """The power of E with which dN/dE falls."""
    slope = np.polyfit(kernels.centres(edges)[4:-1], np.log(spectrum(edges, MEAN_TIME)[4:-1]), 1)[0]
    return 1 - slope


def escaped() -> np.ndarray:
    """ln(E / E0) of simulated particles, which know nothing of the grid."""
    return np.minimum(GAIN * np.random.default_rng(0).exponential(MEAN_TIME, PARTICLES), EDGES[-1])


def mean_time() -> float:
    """The likeliest mean of an exponential law, by the likelihood's gradient."""
    counts = kernels.histogram(EDGES, escaped())
    seen = counts > 0
    slope = jax.jit(jax.grad(lambda T: counts[seen] @ jnp.log(spectrum(EDGES, T)[seen])))
    return optimize.brentq(slope, 1.0, 10.0)


def any_law() -> mixtures.Mixture:
    """The likeliest law of the time to escape, whatever its form."""
    G, counts = kernels.diffusion(EDGES, GAIN, 0.0), kernels.histogram(EDGES, escaped())
    return mixtures.fit_duration(G, kernels.point(EDGES, 0.0), counts, longest=60)


def draw(law: mixtures.Mixture) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3.5), layout="constrained")
    energies, E = np.exp(EDGES), np.exp(kernels.centres(EDGES))
    seen = kernels.density(energies, kernels.histogram(EDGES, escaped()) / PARTICLES)
    left.loglog(E, seen, "k.", markersize=3, label="simulated particles")
    left.loglog(E[:-1], kernels.density(energies, spectrum(EDGES, MEAN_TIME))[:-1], label="grid")
    left.set(xlabel="E / E₀", ylabel="dN/dE")
    left.legend(frameon=False)
    times = np.linspace(0, 15, 16)
    law.plot(ax=right, points=times)
    right.plot(times, -np.expm1(-times / MEAN_TIME), "k.", label="truth")
    right.legend(frameon=False, loc="lower right")
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "fermi.png", dpi=100)


if __name__ == "__main__":
    check = kernels.refine(index, EDGES)
    print(
        f"index: {check.value:.4f} on the grid, with a grid error of {check.error:.4f}; "
        f"extrapolated {check.extrapolated:.4f}; the truth is {1 + 1 / (GAIN * MEAN_TIME):.4f}"
    )
    print(f"mean time of an exponential law: {mean_time():.3f}; the truth is {MEAN_TIME:g}")
    law = any_law()
    mean = law.bounds(lambda t: t)
    print(f"mean time of any law: {mean.estimate:.3f} ({mean.lower:.3f} to {mean.upper:.3f})")
    draw(law)
