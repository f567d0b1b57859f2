"""Independent processes side by side: the generator on the product of their states."""

import itertools
import math
from typing import Any

import numpy as np

from invprob._model.algebra import transitions
from invprob._model.arrays import Array, namespace
from invprob._model.errors import InputError, LimitError
from invprob._model.generator import Generator, as_generator, assemble
from invprob.kernels._error import AxisError, KernelError
from invprob.kernels._grid import check_size

MOST_TRANSITIONS = 100_000_000


def product(*generators: Any) -> Generator:
    """The generator of independent processes, one on each axis: their Kronecker sum.

    States are in C order, so `p.reshape(n1, n2)` has an axis for each generator. Any generators
    will do: a grid with a discrete state, say. If one has labels, the states are tuples of labels.
    """
    factors = [as_generator(G) for G in generators]
    if not factors or any(G.batch for G in factors):
        raise InputError("Give one generator for each axis. For a batch, use jax.vmap.")
    shape = tuple(G.n for G in factors)
    n = math.prod(shape)
    check_size(n)
    moves = [transitions(G) for G in factors]
    count = sum(len(move[0]) * (n // size) for move, size in zip(moves, shape, strict=True))
    if count > MOST_TRANSITIONS:
        raise LimitError(
            f"The product has {count:,} transitions, and the limit is {MOST_TRANSITIONS:,}. Use "
            "fewer cells, or give jumps a reach."
        )
    sources, targets, rates = [], [], []
    errors: list[AxisError] = []
    loss: Array = np.zeros(n)
    for axis, (G, (starts, stops, values)) in enumerate(zip(factors, moves, strict=True)):
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        cells, xp = np.arange(n).reshape(before, G.n, after), namespace(values, G.loss)
        sources.append(cells[:, starts].ravel())
        targets.append(cells[:, stops].ravel())
        rates.append(xp.broadcast_to(values[:, None], (before, len(starts), after)).ravel())
        loss = loss + xp.broadcast_to(G.loss[:, None], cells.shape).ravel()
        if isinstance(G.grid_error, KernelError):
            errors += [part.within(before, after) for part in G.grid_error.parts]
    labelled = any(G.states for G in factors)
    joint = Generator.from_edges(
        np.concatenate(sources),
        np.concatenate(targets),
        namespace(*rates).concatenate(rates),
        states=itertools.product(*(G.states or range(G.n) for G in factors)) if labelled else n,
        loss=loss,
    )
    error = KernelError(tuple(errors)) if errors else None
    return assemble(joint.rates, joint.loss, joint.states, error)
