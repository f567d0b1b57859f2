"""The base of the pytrees that plain calls build and read many times."""

import equinox as eqx


class Tree(eqx.Module):
    """An equinox module whose methods are ordinary ones: wrapping each costs 6 µs an access."""

    __getattribute__ = object.__getattribute__
