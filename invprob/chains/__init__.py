"""Markov chains in discrete time: forward, backward and in the long run, dense or sparse."""

from invprob.chains._age import StepAge
from invprob.chains._autoregression import Autoregression
from invprob.chains._builders import jump_chain, random_walk, skeleton
from invprob.chains._chain import Chain
from invprob.chains._fitting import ChainFit, fit
from invprob.chains._metropolis import metropolis, metropolis_sample
from invprob.chains._summary import Summary
from invprob.chains._two_state import TwoState
from invprob.chains._varying import VaryingChain

__all__ = [
    "Autoregression",
    "Chain",
    "ChainFit",
    "StepAge",
    "Summary",
    "TwoState",
    "VaryingChain",
    "fit",
    "jump_chain",
    "metropolis",
    "metropolis_sample",
    "random_walk",
    "skeleton",
]
