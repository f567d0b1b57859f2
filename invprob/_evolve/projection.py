"""The exponential of the small matrix that a Krylov space of the resolvent gives.

If H stands for (I - γQ)^-1, then expm(Q t) is F(H) with F(θ) = exp(c (1 - 1/θ)) and c = t / γ.
Fast modes make H nearly singular, so nothing here inverts it.
"""

from math import comb, perm

import numpy as np

# The (7, 8) Padé approximant of exp(z): right to rounding for |z| < 1, and zero at infinity.
_ZEROS = np.roots([comb(7, k) / perm(15, k) for k in range(7, -1, -1)])
_POLES = np.roots([(-1) ** k * comb(8, k) / perm(15, k) for k in range(8, -1, -1)])
_ZEROS, _POLES = (roots[np.argsort(roots.imag)] for roots in (_ZEROS, _POLES))
# Eigenvectors are used while they magnify rounding errors less than this.
_CONDITION = 300.0
_TIMES_AT_ONCE = 64


def coordinates(H: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """F(H) H^-1 e_1 for each c in `spans`: where a vector goes whose solve began the space."""
    values, vectors = np.linalg.eig(H)
    shares = np.linalg.lstsq(vectors, np.eye(len(H))[0], rcond=0)[0]
    if abs(shares).sum() < _CONDITION and np.allclose(vectors[0] @ shares, 1, 1e-13, 0):
        exponents = spans[:, None] * (1 - 1 / values)
        # A mode that would grow is an artefact of a fast one, which is long gone.
        modes = np.where(exponents.real < 1, np.exp(exponents) / values, 0.0)
        return ((modes * shares) @ vectors.T).real
    found = []
    for part in np.array_split(spans, -(-len(spans) // _TIMES_AT_ONCE)):
        squarings = _squarings(values, part[:, None])
        short = _pade_without_h(H, part / 2**squarings)
        u, step = short[..., :1], short @ H
        for _ in range(squarings):
            u, step = step @ u, step @ step
        found.append(u[..., 0])
    return np.concatenate(found)


def divided_difference(H: np.ndarray, K: np.ndarray, span: float) -> np.ndarray:
    """The corner of F([[H, e_1 e_1'], [0, K']]): the derivative of F between two spaces."""
    block = np.zeros((len(H) + len(K),) * 2)
    block[: len(H), : len(H)], block[len(H) :, len(H) :], block[0, len(H)] = H, K.T, 1.0
    squarings = _squarings(np.concatenate([np.linalg.eigvals(H), np.linalg.eigvals(K)]), span)
    step = _pade_without_h(block, np.array([span / 2**squarings]))[0] @ block
    return np.linalg.matrix_power(step, 2**squarings)[: len(H), len(H) :]


def _squarings(values: np.ndarray, span: float | np.ndarray) -> int:
    """Enough to follow every mode that has not died away, however fast it turns."""
    exponents = span * (1 - 1 / values)
    alive = (exponents.real > -40) & (exponents.real < 1)
    return int(np.clip(np.log2(abs(exponents[alive]).max(initial=32)), 5, 20))


def _pade_without_h(H: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """The approximant of F(H) for each span, short of its one factor H."""
    identity = np.eye(len(H))
    scaled = spans[:, None, None] * (H - identity)
    result = np.linalg.inv(H - scaled / _POLES[-1])
    for zero, pole in zip(_ZEROS, _POLES, strict=False):
        result = np.linalg.solve(H - scaled / pole, (H - scaled / zero) @ result)
    return result.real
