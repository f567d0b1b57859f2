"""Where a process starts: in one state, or spread over them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array, checked, is_traced
from invprob._model.errors import InputError
from invprob._model.labels import States, positions
from invprob._model.matrices import in_batch
from invprob._model.spectra import as_spectrum


def as_start(start: Any, states: States, n: int, name: str = "start") -> tuple[Array, States]:
    """The amounts in each state, from a state's label or a spectrum, and their labels."""
    if is_traced(start) and getattr(start, "ndim", None) == 0:
        code = traced_positions(start, states, n, name)
        return jnp.where(code >= 0, np.arange(n) == code, np.nan), states
    is_tuple_label = isinstance(start, tuple) and states is not None and start in states
    if is_tuple_label or (not isinstance(start, list | tuple | Mapping) and np.ndim(start) == 0):
        return 1.0 * (np.arange(n) == positions([start], states, n, name)[0]), states
    return as_spectrum(start, states, n, name, missing=0.0)


def as_law(start: Any, states: States, n: int, name: str = "start") -> tuple[Array, States]:
    """`as_start` for a job that needs probabilities: the amounts are read as relative weights."""
    p, states = as_start(start, states, n, name)
    mass = p.sum(-1, keepdims=True)
    mass = checked(
        mass, mass > 0, lambda at: f"{name} is empty{in_batch(at[:-1])}; give some state a weight."
    )
    return p / mass, states


def traced_positions(labels: Array, states: States, n: int, name: str) -> Array:
    """The positions of traced labels, which must be numbers; -1 for one that is no state."""
    if not all(isinstance(state, int | float) for state in states or ()):
        raise InputError(f"{name} is traced, but the states have names; leave the names out.")
    known = np.arange(n) if states is None else np.array(states)
    order = np.argsort(known)
    found = jnp.asarray(order)[jnp.minimum(jnp.searchsorted(known[order], labels), n - 1)]
    return jnp.where(jnp.asarray(known)[found] == labels, found, -1)
