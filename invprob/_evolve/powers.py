"""One small generator, asked about one time after another: the quickest way for a plain call.

Handing work to JAX takes longer than such a problem does. So the powers of P = I + Q / λ are
tabled once, and each expm(Q t) is then their sum with the weights (λt)^k / k!, squared and
normalised as in `dense`. The tables are found again by the rates' bytes, which cannot go stale.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from invprob._evolve import dense
from invprob._model.arrays import is_plain, real_array
from invprob._model.generator import Generator, as_generator
from invprob._model.schedule import Schedule

_TERMS = 64
# With this many jumps in a step, the terms left out are 14^64 / 64! = 2e-16 of each entry.
_JUMPS_PER_STEP = 14.0
_MOST_JUMPS = 1e25
# Going back, rounding grows by up to exp(2λt): this keeps it below 1e-10 of a row's largest entry.
_MOST_JUMPS_BACK = 3.5
_ORDERS = np.arange(float(_TERMS))
# Counting jumps in sixteens keeps both factors of a term clear of underflow.
_UNIT = 16
_WEIGHTS = np.array([[_UNIT**k / math.factorial(k)] for k in range(_TERMS)])
# A table of the largest size takes 0.6 MB.
_MOST_STATES, _KEPT = 32, 16


class Powers:
    """The weighted powers of one generator's P, with a last state for lost mass."""

    def __init__(self, rates: np.ndarray, loss: np.ndarray) -> None:
        self.n, size = len(loss), len(loss) + 1
        table = np.zeros((_TERMS * size, size))
        chain = table[size : 2 * size]
        chain[:-1, :-1], chain[:-1, -1] = rates, loss
        exits = chain.sum(1)
        self.rate = max(exits.tolist()) or 1.0
        table.ravel()[: size**2 : size + 1] = 1.0
        chain.ravel()[:: size + 1] = self.rate - exits
        chain /= self.rate
        # The powers up to the k-th, times the k-th, give those up to the 2k-th.
        for k in (1, 2, 4, 8, 16, 32):
            new = table[(k + 1) * size : (2 * k + 1) * size]
            table[size : size + len(new)].dot(table[k * size : (k + 1) * size], new)
        self.table = table.reshape(_TERMS, -1) * _WEIGHTS

    def at(self, t: float) -> np.ndarray | None:
        """expm(Q t), unless t is not finite, is huge, or is so far back that rounding matters."""
        jumps = self.rate * float(t)
        if not -_MOST_JUMPS_BACK < jumps < _MOST_JUMPS:
            return None
        steps = (jumps + self.n) / _JUMPS_PER_STEP if jumps >= 0 else -jumps
        count, size = math.frexp(steps)[1] if steps > 1 else 0, self.n + 1
        weights = np.power(abs(jumps) / (_UNIT << count), _ORDERS)
        if jumps < 0:
            weights[1::2] *= -1
        matrix = dense.normalised(weights.dot(self.table).reshape(size, size))
        for left in reversed(range(count)):
            matrix = matrix.dot(matrix)
            matrix = matrix if left % dense.RAW_SQUARINGS else dense.normalised(matrix)
        return matrix[:-1, :-1]


def tabled(Q: Any, t: Any, inverse: bool = False) -> np.ndarray | None:
    """expm(Q t) or expm(-Q t), if `Q` is one small process on the host and `t` one valid number.

    None leaves the question, and any complaint about `t`, to the general way.
    """
    if not (isinstance(t, float) or type(t) is int) or not 0 <= t < 1e300:
        return None
    if type(Q) is list and len(Q) <= _MOST_STATES:
        Q = real_array(Q, "Q")
    if type(Q) is Generator:
        rates, loss = Q.rates.values, Q.loss
        if is_plain(rates, 2) and is_plain(loss, 1) and len(loss) <= _MOST_STATES:
            return _of_rates(rates.tobytes(), loss.tobytes()).at(-t if inverse else t)
    elif is_plain(Q, 2) and Q.size <= _MOST_STATES**2:
        return _of_matrix(Q.tobytes(), Q.shape).at(-t if inverse else t)
    elif type(Q) is Schedule and not inverse and is_plain(Q.durations, 1):
        total = None
        for piece, span in Q.spans(0.0, float(t)):
            if (factor := tabled(piece, span)) is None:
                return None
            total = factor if total is None else total.dot(factor)
        return total
    return None


@lru_cache(_KEPT)
def _of_rates(rates: bytes, loss: bytes) -> Powers:
    leaks = np.frombuffer(loss)
    return Powers(np.frombuffer(rates).reshape(len(leaks), -1), leaks)


@lru_cache(_KEPT)
def _of_matrix(entries: bytes, shape: tuple[int, int]) -> Powers:
    G = as_generator(np.frombuffer(entries).reshape(shape))
    return Powers(G.rates.values, G.loss)
