"""The action of expm(Q t): unvalidated, batched, traceable and differentiable in every mode."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from invprob._evolve import dense
from invprob._evolve.derivatives import Rule, Wanted, apply
from invprob._model.arrays import Array
from invprob._model.generator import Generator
from invprob._model.schedule import Schedule


def propagator(
    G: Generator | Schedule, t: Array, inverse: bool = False, start: Array = 0.0
) -> Array:
    """expm(Q t), or expm(-Q t), as a dense array. `t` broadcasts against the batch."""
    if isinstance(G, Generator):
        return _propagator(G.rates.to_dense(), G.loss, t, inverse)
    factors = [propagator(piece, span, inverse) for piece, span in G.spans(start, t)]
    total = factors[0]
    for factor in factors[1:]:
        total = factor @ total if inverse else total @ factor
    return total


def push(G: Generator | Schedule, p: Array, t: Array, start: Array = 0.0) -> Array:
    """p @ expm(Q t), states last. A schedule runs from `start` to `start + t`."""
    if isinstance(G, Generator):
        return _act(G.rates.to_dense(), G.loss, p, t, False)
    for piece, span in G.spans(start, t):
        p = push(piece, p, span)
    return p


def pull(G: Generator | Schedule, v: Array, t: Array, start: Array = 0.0) -> Array:
    """expm(Q t) @ v, states last. A schedule runs from `start` to `start + t`."""
    if isinstance(G, Generator):
        return _act(G.rates.to_dense(), G.loss, v, t, True)
    for piece, span in reversed(G.spans(start, t)):
        v = pull(piece, v, span)
    return v


@partial(jax.jit, static_argnums=4)
def _act(rates: Array, loss: Array, x: Array, t: Array, pulls: bool) -> Array:
    matrix = _propagator(rates, loss, t, False)
    return jnp.einsum("...ij,...j->...i" if pulls else "...ij,...i->...j", matrix, x)


@dataclass(frozen=True)
class _Squaring(Rule):
    inverse: bool

    def shape(self, fixed: Any, inputs: Any) -> tuple[int, ...]:
        return inputs[0].shape[-2:]

    def value(self, fixed: Any, inputs: Any, differentiated: bool) -> Array:
        return dense.power(*inputs, self.inverse, settle=not differentiated)

    def pullback(self, fixed: Any, inputs: Any, cotangent: Array, wanted: Wanted) -> Any:
        return dense.power_pullback(*inputs, cotangent, self.inverse)

    def width(self, inputs: Any) -> int:
        return 128 if inputs[0].shape[-1] <= dense.TINY_STATES else 1


@partial(jax.jit, static_argnums=3)
def _propagator(rates: Array, loss: Array, t: Array, inverse: bool) -> Array:
    depth = max(rates.ndim - 2, loss.ndim - 1, jnp.ndim(t))
    inputs = tuple(
        jnp.array(x, float, ndmin=depth + own) for x, own in ((rates, 2), (loss, 1), (t, 0))
    )
    return apply(_Squaring(inverse), (), inputs, depth)
