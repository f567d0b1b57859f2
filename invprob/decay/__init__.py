"""Radioactive decay and dating, in a laboratory's units. It needs the `units` extra."""

from invprob.decay._ages import Chronometer, ModelAge
from invprob.decay._chain import Chain
from invprob.decay._dating import age
from invprob.decay._evolution import backward, forward
from invprob.decay._inventory import Inventory
from invprob.decay._lab import read_samples
from invprob.decay._nuclides import nuclide

__all__ = [
    "Chain",
    "Chronometer",
    "Inventory",
    "ModelAge",
    "age",
    "backward",
    "forward",
    "nuclide",
    "read_samples",
]
