"""Inverse probability for Markov processes. Importing this package turns on JAX's float64."""

from importlib import import_module
from typing import Any

import jax

jax.config.update("jax_enable_x64", True)

# One line for each public name: where it lives.
_HOMES = {
    "AccuracyError": "_model.errors",
    "ImpossibleError": "_model.errors",
    "InputError": "_model.errors",
    "InvprobError": "_model.errors",
    "LimitError": "_model.errors",
    "Generator": "_model.generator",
    "Gaussian": "_model.noise",
    "Poisson": "_model.noise",
    "Schedule": "_model.schedule",
    "forward": "_evolve.forward",
    "transition": "_evolve.forward",
    # end of names
}
_FIELDS = ("chains", "decay", "fit", "kernels", "mixtures", "plots", "ranges")


def __getattr__(name: str) -> Any:
    if name in _FIELDS:
        return import_module(f"invprob.{name}")
    if name in _HOMES:
        value = globals()[name] = getattr(import_module(f"invprob.{_HOMES[name]}"), name)
        return value
    raise AttributeError(f"module 'invprob' has no attribute {name!r}")
