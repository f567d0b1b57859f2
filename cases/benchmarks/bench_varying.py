"""`forward` under rates that vary, beside diffrax and SciPy at equal accuracy.

Errors are summed over the states, against the first peer at its tightest tolerance. Each peer is
timed at its loosest tolerance that matches our error, and at the one that meets our promise.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import invprob as ip
from cases.benchmarks.harness import Row, once, timed

PROMISED_ERROR = 1e-9
TOLERANCES = (1e-8, 1e-9, 1e-10, 1e-11, 1e-12, 1e-13, 2.3e-14)
# A peer is a function from a tolerance to a solve.
Peer = Callable[[float], Callable[[], Any]]


def by_diffrax(slope: Callable[..., Any], p: Any, t: float, method: Any, tolerance: float) -> Any:
    """A compiled solve, whose absolute tolerance is shared among the states."""
    controller = diffrax.PIDController(rtol=tolerance, atol=tolerance / p.size)
    term = diffrax.ODETerm(lambda t, p, _: slope(t, p))
    solve = jax.jit(
        lambda p: diffrax.diffeqsolve(
            term, method, 0.0, t, None, p, stepsize_controller=controller, max_steps=None
        ).ys[0]
    )
    return lambda: solve(p)


def against(job: str, ours: Any, peers: dict[str, Peer], target: float | None) -> Row:
    """Our time beside that of the fastest peer."""
    times, peers = timed(ours), {name: cache(peer) for name, peer in peers.items()}
    truth = np.ravel(next(iter(peers.values()))(TOLERANCES[-1])())

    @cache
    def error(solve: Any) -> float:
        return float(abs(np.ravel(solve()) - truth).sum())

    def fastest(allowed: float) -> tuple[str, float]:
        seconds = {}
        for name, peer in peers.items():
            if solve := next((s for s in map(peer, TOLERANCES) if error(s) <= allowed), None):
                seconds[name] = timed(solve, 0.2)[1]
        return min(seconds.items(), key=lambda item: item[1])

    ratio = fastest(PROMISED_ERROR)[1] / times[1]
    note = f"our error is {error(ours):.0e}; the ratio is {ratio:.2g} if the peer only meets 1e-9"
    return Row(job, *times, *fastest(error(ours)), target, note)


def small() -> Iterator[Row]:
    def rates(t: Any, scale: Any = 1.0, xp: Any = jnp) -> Any:
        a, b, c = scale * (1 + 3 * xp.sin(2 * t) ** 2), 2 * xp.exp(-t), 0.5 + t
        return xp.array([[-a, a, 0], [0, -b, b], [c, 0, -c]])

    p = np.array([0.7, 0, 0.3])
    peer = partial(by_diffrax, lambda t, p: p @ rates(t), p, 2.0, diffrax.Dopri8())
    solve = jax.jit(lambda scale: ip.forward(ip.Varying(lambda t: rates(t, scale)), p, 2.0))
    first_of_peer = once(peer(1e-10))
    yield against("3 states, under jit", lambda: solve(1.0), {"diffrax Dopri8": peer}, 1.0)
    first, warm = timed(lambda: ip.forward(ip.Varying(lambda t: rates(t, xp=np)), p, 2.0))
    yield Row("the same on NumPy", first, warm, "diffrax's first call", first_of_peer)


def trap(cells: int = 2000) -> Iterator[Row]:
    """dX = (2 sin 3t - X) dt + sqrt(0.5) dW from x = 1, by central differences."""
    width, inner = 8 / cells, np.linspace(-4, 4, cells + 1)[1:-1]
    p, k = 1.0 * (np.arange(cells) == 5 * cells // 8), np.arange(cells - 1)

    def up_and_down(t: Any, xp: Any = np) -> tuple[Any, Any]:
        drift = (2 * xp.sin(3 * t) - inner) / (2 * width)
        return 0.25 / width**2 + drift, 0.25 / width**2 - drift

    def rates(t: Any) -> ip.Generator:
        values = jnp.concatenate(up_and_down(t, jnp))
        return ip.Generator.from_edges(np.r_[k, k + 1], np.r_[k + 1, k], values, states=cells)

    def slope(t: Any, p: Any, xp: Any = np) -> Any:
        up, down = up_and_down(t, xp)
        flux, edge = up * p[:-1] - down * p[1:], xp.zeros(1)
        return xp.concatenate([edge, flux]) - xp.concatenate([flux, edge])

    def bands(t: float, _: Any) -> np.ndarray:
        up, down = up_and_down(t)
        above, below = np.append(0.0, down), np.append(up, 0.0)
        return np.array([above, -above - below, below])

    def by_lsoda(tolerance: float) -> Any:
        options = {"lband": 1, "uband": 1, "jac": bands, "rtol": tolerance, "atol": tolerance / 1e3}
        return lambda: solve_ivp(slope, (0, 1.5), p, "LSODA", [1.5], **options).y

    explicit = partial(by_diffrax, lambda t, p: slope(t, p, jnp), p, 1.5, diffrax.Tsit5())
    peers = {"SciPy LSODA, banded": by_lsoda, "diffrax Tsit5": explicit}
    job = f"driven Fokker-Planck, {cells:,} cells"
    yield against(job, lambda: ip.forward(ip.Varying(rates), p, 1.5), peers, 5.0)


def lattice(side: int = 500, t: float = 10.0) -> Iterator[Row]:
    """A walk on a square, whose drift turns. The fastest state makes 40 jumps."""
    index = np.arange(side**2).reshape(side, side)
    pairs = [(index[:-1], index[1:]), (index[:, :-1], index[:, 1:])]
    ends = [
        np.concatenate([pair[j ^ turn].ravel() for pair in pairs for turn in (0, 1)])
        for j in (0, 1)
    ]
    p = np.random.default_rng(0).dirichlet(np.ones(side**2))

    def four_rates(t: Any) -> Any:
        return 1 + 0.5 * jnp.array([jnp.sin(t), -jnp.sin(t), jnp.cos(t), -jnp.cos(t)])

    def edge_rates(t: Any) -> Any:
        return jnp.repeat(four_rates(t), side**2 - side)

    def ours() -> Any:
        walk = ip.Varying(lambda t: ip.Generator.from_edges(*ends, edge_rates(t), states=side**2))
        return ip.forward(walk, p, t)

    def by_edges(t: Any, p: Any) -> Any:
        flows = edge_rates(t) * p[ends[0]]
        return jnp.zeros_like(p).at[ends[1]].add(flows).at[ends[0]].add(-flows)

    def by_stencil(t: Any, p: Any) -> Any:
        r = four_rates(t)
        down, right = r[0] * p[:-1] - r[1] * p[1:], r[2] * p[:, :-1] - r[3] * p[:, 1:]
        down, right = jnp.pad(down, ((1, 1), (0, 0))), jnp.pad(right, ((0, 0), (1, 1)))
        return -jnp.diff(down, axis=0) - jnp.diff(right, axis=1)

    for how, slope, start in (
        ("a stencil written by hand", by_stencil, p.reshape(side, side)),
        ("the same list of edges", by_edges, p),
    ):
        peer = partial(by_diffrax, slope, start, t, diffrax.Dopri8())
        job = f"driven lattice, {side**2:,} states"
        yield against(job, ours, {f"diffrax Dopri8, {how}": peer}, 2.0)


def schedule() -> Iterator[Row]:
    """The first call of a gradient is its compilation, which should not grow with the pieces."""
    edges, p = np.linspace(-3, 3, 201), 1.0 * (np.arange(200) == 100)
    for count in (4, 40):
        S = ip.Schedule([(ip.kernels.diffusion(edges, np.sin(k), 0.1), 0.1) for k in range(count)])
        gradient = jax.jit(jax.grad(lambda S: ip.forward(S, p, 0.4)[100]))
        yield Row(f"gradient through {count} pieces", *timed(lambda S=S, f=gradient: f(S)))


def rows() -> Iterator[Row]:
    for job in (small, trap, lattice, schedule):
        yield from job()
