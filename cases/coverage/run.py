"""How often the 95% bounds of `age` and `recover` hold: `python cases/coverage/run.py [draws]`."""

import sys
from collections.abc import Iterator

import numpy as np
from scipy.linalg import expm

import invprob as ip

Model = tuple[str, np.ndarray, np.ndarray, float]


def models() -> Iterator[Model]:
    """A name, a matrix of rates, an origin with an empty state, and the time that passed."""
    rng, up, down = np.random.default_rng(0), np.eye(24, k=1), np.eye(24, k=-1)
    point, tilt = np.eye(24), np.exp(-np.diff(np.linspace(-4, 4, 24) ** 2) / 4)
    paper = np.array([[0, 1, 7, 4], [0, 0, 6, 2], [0, 0, 0, 4], [0, 0, 0, 0.0]])
    yield "Two-nuclide clock", np.eye(2, k=1), np.array([1.0, 0]), 1.0
    yield "Four-state example", paper, np.array([0.37, 0.21, 0, 0.42]), 0.11
    yield "Dense, 8 states", rng.random((8, 8)), rng.uniform(0.2, 1, 8) * (np.arange(8) != 3), 0.2
    yield "Birth chain from a point", up, point[0], 3.0
    yield "Diffusion from a point", up + down, point[8], 8.0
    yield "Diffusion from a box", up + down, point[8:16].sum(0), 3.0
    yield (
        "Ornstein–Uhlenbeck from a point",
        np.diag(tilt, 1) + np.diag(1 / tilt, -1),
        point[18],
        4.0,
    )


def coverage(model: Model, counts: bool, draws: int) -> tuple[float, ...]:
    """The median error of tau; how often `upper` holds; how often `recover` does, and at worst."""
    _, rates, origin, t = model
    G, rng = ip.Generator.from_rates(rates), np.random.default_rng(1)
    origin = 1e5 * origin / origin.sum()
    mean = np.maximum(origin @ expm(G.matrix * t), 0)
    shape = (draws, len(mean))
    data = rng.poisson(mean, shape) if counts else mean * rng.normal(1, 0.01, shape)
    noise = ip.Poisson() if counts else ip.Gaussian(relative=0.01)
    found = ip.age(G, data, noise=noise)
    held = np.zeros(shape)
    for k, row in enumerate(data):
        try:
            earlier = ip.recover(G, row, t, noise=noise)
        except ip.ImpossibleError:
            continue
        held[k] = (earlier.lower <= origin) & (origin <= earlier.upper)
    error = np.median(abs(found.tau / t - 1))
    return error, np.mean(found.upper >= t), held.mean(), held.mean(0).min()


if __name__ == "__main__":
    print("| Model | Noise | Median error | `upper` holds | `recover` holds | Its worst state |")
    print("| --- " * 6 + "|")
    for model in models():
        for counts in (False, True):
            shares = coverage(model, counts, int(sys.argv[1]) if sys.argv[1:] else 400)
            cells = [model[0], "1e5 counts" if counts else "1%", f"{shares[0]:.2%}"]
            print("| " + " | ".join(cells + [f"{s:.1%}" for s in shares[1:]]) + " |", flush=True)
