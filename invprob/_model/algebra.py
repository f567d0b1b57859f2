"""Sums of generators: several mechanisms that act on the same states at once."""

from typing import Any

import numpy as np

from invprob._model.arrays import Array, batch_shape, is_traced, namespace
from invprob._model.errors import InputError
from invprob._model.generator import Generator, as_generator, assemble
from invprob._model.labels import positions
from invprob._model.storage import Dense, Sparse, Storage, from_edges


def add(first: Any, second: Any) -> Generator:
    """The generator whose rates, losses and grid errors are the sums of those of two others.

    Labelled states are matched by label and keep the first's order. The sum is sparse if both are.
    """
    first, second = as_generator(first), as_generator(second)
    n = first.n
    if second.n != n:
        raise InputError(
            f"Generators of {n} and {second.n} states do not add; use the same states."
        )
    batch = batch_shape(first=first.batch, second=second.batch)
    place = np.arange(n)
    if first.states and second.states:
        place = positions(second.states, first.states, n, "The second generator")
    order = np.empty_like(place)
    order[place] = np.arange(n)
    rates: Storage
    if first.states == second.states and _alike(first.rates, second.rates):
        rates = first.rates.with_values(first.rates.values + second.rates.values)
    elif first.is_sparse and second.is_sparse:
        (i, j, ours), (k, m, theirs) = transitions(first), transitions(second)
        xp = namespace(ours, theirs)
        values = xp.concatenate(
            [xp.broadcast_to(v, (*batch, v.shape[-1])) for v in (ours, theirs)], -1
        )
        rates = from_edges(n, np.append(i, place[k]), np.append(j, place[m]), values)
    else:
        rates = Dense(first.rates.to_dense() + second.rates.to_dense()[..., order, :][..., order])
    errors: list[Any] = [G.grid_error for G in (first, second) if G.grid_error is not None]
    error = sum(errors[1:], errors[0]) if errors else None
    return assemble(
        rates, first.loss + second.loss[..., order], first.states or second.states, error
    )


def _alike(first: Storage, second: Storage) -> bool:
    return (
        isinstance(first, Sparse) and isinstance(second, Sparse) and first.pattern == second.pattern
    )


def transitions(G: Generator) -> tuple[np.ndarray, np.ndarray, Array]:
    """The sources, targets and rates of `G`, less those that are known to be zero."""
    sources, targets, rates = G.rates.edges()
    if is_traced(rates):
        return sources, targets, rates
    used = np.asarray(rates != 0).any(tuple(range(rates.ndim - 1)))
    return sources[used], targets[used], rates[..., used]
