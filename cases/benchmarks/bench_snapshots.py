"""The telegraph fit beside SciPy's, and a flow beside diffrax."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize
from threadpoolctl import threadpool_limits

import invprob as ip
from cases.benchmarks.harness import Row, compare, once, timed
from cases.telegraph import run as telegraph


def telegraph_by_scipy() -> np.ndarray:
    """The same likelihood from the same start, by dense exponentials and L-BFGS-B."""
    size, histograms = telegraph.MOST_MRNA + 1, telegraph.measured()
    same, up = np.eye(size), np.eye(size, k=1)
    decays = np.kron(np.eye(2), np.diag(np.arange(1.0, size), -1))

    def cost(logs: np.ndarray) -> float:
        on, off, transcription = np.exp(logs)
        Q = np.kron([[0, on], [off, 0]], same) + np.kron([[0, 0], [0, transcription]], up) + decays
        Q -= np.diag(Q.sum(1))
        laws = (linalg.expm(Q * t)[0].reshape(2, -1).sum(0) for t in telegraph.TIMES)
        pairs = zip(histograms, laws, strict=True)
        return -sum(seen @ np.log(law[: len(seen)].clip(1e-300)) for seen, law in pairs)

    return np.exp(optimize.minimize(cost, np.zeros(3), method="L-BFGS-B").x)


def telegraph_fit() -> Row:
    first, warm = timed(telegraph.result)
    threaded, found = once(telegraph_by_scipy), []
    with threadpool_limits(1):
        alone = once(lambda: found.append(telegraph_by_scipy()))
    np.testing.assert_allclose(found[0], list(telegraph.result().params.values()), rtol=1e-3)
    job, peer = "Telegraph model, 202 states, from names alone", "SciPy's expm, L-BFGS-B"
    note = (
        f"our first call: {threaded / first:.2g} times the peer with its default threads, "
        f"{alone / first:.2g} times the peer with one"
    )
    return Row(job, first, warm, peer, min(threaded, alone), 5, note)


def epidemic() -> Iterator[Row]:
    import diffrax

    def F(t: float, p: np.ndarray) -> list[float]:
        return [-0.5 * p[0] * p[1], 0.5 * p[0] * p[1] - 0.2 * p[1], 0.2 * p[1]]

    @jax.jit
    def theirs(p: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(lambda t, y, _: jnp.array(F(t, y)))
        steps = diffrax.PIDController(1e-13, 1e-18)
        return diffrax.diffeqsolve(
            term, diffrax.Dopri8(), 0, 20, None, p, stepsize_controller=steps
        ).ys

    p, flow = np.array([0.99, 0.01, 0.0]), ip.Flow(F)
    note = f"diffrax's first call takes {once(lambda: theirs(p)):.1f} s"
    jitted = jax.jit(lambda p: ip.forward(flow, p, 20.0))
    yield compare(
        "An epidemic, plain",
        lambda: ip.forward(flow, p, 20.0),
        "diffrax",
        lambda: theirs(p),
        note=note,
    )
    yield compare(
        "An epidemic, under jit", lambda: jitted(p), "diffrax", lambda: theirs(p), target=1
    )


def rows() -> Iterator[Row]:
    yield telegraph_fit()
    yield from epidemic()
