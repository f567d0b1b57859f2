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
    "stationary": "_evolve.stationary",
    "absorption": "_evolve.absorption",
    "Absorption": "_evolve.absorption",
    "simulate": "_evolve.simulate",
    "Paths": "_evolve.simulate",
    "posterior": "_inverse.posterior",
    "bridge": "_inverse.posterior",
    "smooth": "_inverse.smoothing",
    "most_likely_path": "_inverse.smoothing",
    "reversed_rates": "_inverse.reversal",
    "age": "_inverse.age",
    "Age": "_inverse.ages.result",
    "backward": "_inverse.backward",
    "recover": "_inverse.recover",
    "Recovery": "_inverse.recover",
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
