"""The base of the pytrees that plain calls build and read many times."""

from typing import Any, Self

import equinox as eqx


class Tree(eqx.Module):
    """An equinox module whose methods are ordinary ones: wrapping each costs 6 µs an access."""

    __getattribute__ = object.__getattribute__

    @classmethod
    def _unchecked(cls, **fields: Any) -> Self:
        """A module of the given fields, without the checks that cost 5 µs in the constructor."""
        module = object.__new__(cls)
        module._hold(**fields)
        return module

    def _hold(self, **fields: Any) -> None:
        """Set the fields of a new module."""
        self.__dict__.update(fields)
