"""The rates of a process seen with time running backward."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from invprob._evolve.action import push
from invprob._model.arrays import Array, batch_shape, checked, concrete, namespace, real_array
from invprob._model.errors import ImpossibleError, InputError
from invprob._model.generator import Generator, assemble
from invprob._model.labels import States, label
from invprob._model.matrices import in_batch
from invprob._model.schedule import Schedule, as_process
from invprob._model.spectra import as_spectrum, as_time
from invprob._model.storage import Dense, Storage, from_edges


def reversed_rates(Q: Any, p: Any = None, t: Any = None) -> Generator:
    """The generator of the process in reversed time: from j to i at rate `p[i] Q[i, j] / p[j]`.

    It holds at the moment when the spectrum is `p`, and at every moment if `p` is stationary.
    A state that is empty and not being fed gets no rates. Nothing is lost in reversed time.

    Args:
        Q: A generator, anything that `Generator` takes, or a `Schedule` (which needs `p` and `t`).
        p: The spectrum at time 0. The default is the stationary law.
        t: Give the rates at this later time, to which `p` is first run forward.

    Returns:
        A `Generator`, sparse if `Q` is.

    Raises:
        ImpossibleError: An empty state is being fed, so that the process has no past.
    """
    G = as_process(Q)
    if isinstance(G, Schedule) and (p is None or t is None):
        raise InputError("A schedule's reversed rates change with time; give both p and t.")
    if p is None:
        from invprob._evolve.stationary import stationary

        p = stationary(G)
    law, states = as_spectrum(p, G.states, G.n, missing=0.0 if isinstance(p, Mapping) else None)
    time = as_time(0.0 if t is None else t)
    batch_shape(Q=G.batch, p=law.shape[:-1], t=time.shape)
    if t is not None:
        law = real_array(push(G, law, time), "p")
    if isinstance(G, Generator) and not G.is_sparse:
        flux = G.rates.values.swapaxes(-1, -2)
        rates: Storage = Dense(_shares(flux, law[..., None, :], law[..., None]))
    else:
        sources, targets, values = _edges(G, time)
        shares = _shares(values, law[..., sources], law[..., targets])
        rates = from_edges(G.n, targets, sources, shares)
    return assemble(rates, _no_loss(rates, law, states), states)


def _edges(G: Generator | Schedule, t: Array) -> tuple[np.ndarray, np.ndarray, Array]:
    """The edges, with the rates that held just before `t`."""
    if isinstance(G, Generator):
        return G.rates.edges()
    holding = (G.durations.cumsum()[:-1] < t[..., None]).sum(-1, keepdims=True)
    sources, targets, values = zip(*(piece.rates.edges() for piece in G.generators), strict=True)
    xp, batch = namespace(holding, *values), np.broadcast_shapes(G.batch, t.shape)
    held = [
        xp.broadcast_to(v * (holding == k), (*batch, v.shape[-1])) for k, v in enumerate(values)
    ]
    return np.concatenate(sources), np.concatenate(targets), xp.concatenate(held, axis=-1)


def _shares(rates: Array, source: Array, target: Array) -> Array:
    """rates * source / target, infinite where an empty target is fed."""
    xp = namespace(rates, source, target)
    with np.errstate(over="ignore"):
        # The ratio comes first where it can, as two tiny amounts times a rate may underflow.
        ratio = source / xp.where(target == 0, 1.0, target)
        shares = rates * xp.where((rates == 0) & (ratio == np.inf), 0.0, ratio)
    return xp.where((target == 0) & (source > 0) & (rates > 0), np.inf, shares)


def _no_loss(rates: Storage, law: Array, states: States) -> Array:
    exits = rates.row_sums()
    return checked(
        namespace(exits).zeros_like(exits),
        exits < np.inf,
        lambda at: (
            f"State {label(states, at[-1])!r}{in_batch(at[:-1])} holds "
            f"{np.broadcast_to(concrete(law), exits.shape)[at]:g} but is being fed, so in reversed "
            "time it is left at an infinite rate. Give a later time t, or drop states whose "
            "probability underflows."
        ),
        ImpossibleError,
    )
