"""How measurements differ from the spectrum that they measure."""

from typing import Any

import equinox as eqx


class Noise(eqx.Module):
    """A model of measurement error."""


class Gaussian(Noise):
    """Normal errors."""

    sigma: Any = None
    relative: Any = None
    cov: Any = None


class Poisson(Noise):
    """Counts."""
