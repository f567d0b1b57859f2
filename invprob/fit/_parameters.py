"""A panel model's parameters: their names, which are shared or fixed, and where each one acts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from invprob._model.arrays import Array, namespace
from invprob._model.errors import InputError
from invprob._model.labels import listing
from invprob.fit._covariates import Design
from invprob.fit._families import FAMILIES
from invprob.fit._links import NEVER, linked, log_odds
from invprob.fit._model import Quantity
from invprob.fit._scheme import Scheme, Sighting


class Coefficients(NamedTuple):
    """Every number of a panel model. A first column is the value at the covariates' centres.

    Attributes:
        rates: Log rates and log hazard ratios: (transitions, columns).
        odds: Row i holds the log odds of each record for true state i; the last row holds those
            of each first state.
        location: Of the continuous outcome: (states, columns).
        spread: Its logarithm, for each state.
    """

    rates: Array
    odds: Array
    location: Array
    spread: Array


class Layout(NamedTuple):
    """The coefficients as a function of the free parameters: `constant + theta[source]`.

    `source` is -1 for a constant. `held` holds probabilities that are fixed, in place of `odds`.
    """

    constant: Coefficients
    source: Coefficients
    held: Array

    def coefficients(self, theta: Array) -> Coefficients:
        """The coefficients at `theta`, whose leading axes are a batch."""
        xp = namespace(theta, self.held)
        padded = xp.concatenate([theta, xp.zeros((*theta.shape[:-1], 1))], axis=-1)
        parts = zip(self.constant, self.source, strict=True)
        return Coefficients(*(constant + padded[..., index] for constant, index in parts))

    def chances(self, odds: Array) -> Array:
        """The probabilities: the free ones share what the held ones leave."""
        weights = namespace(odds).exp(odds - odds.max(-1, keepdims=True))
        left = 1 - self.held.sum(-1, keepdims=True)
        return self.held + left * weights / weights.sum(-1, keepdims=True)


class Slot(NamedTuple):
    """A named coefficient: `Coefficients[part][at]`."""

    quantity: Quantity
    part: str
    at: tuple[Any, ...]


class Parameters:
    """The named parameters, and the free vector behind them.

    Args:
        covariates: Those of the rates.
        periods: The names of the change points.
        outcome: The covariates of the continuous outcome.
        initial: The law of the first state, or if `reference` is given, which states it may hold.
        reference: The first state against which the others' odds are taken.
    """

    def __init__(
        self,
        scheme: Scheme,
        sighting: Sighting,
        covariates: Design,
        periods: list[str],
        outcome: Design,
        initial: np.ndarray,
        reference: int | None,
    ) -> None:
        n, effects = scheme.n, [*covariates.names, *(f"from {period}" for period in periods)]
        used = np.pad(covariates.used, [(0, 0), (0, len(periods))], constant_values=True)
        odds = np.where(np.eye(n + 1, n), 0.0, NEVER)
        odds[n, reference or 0] = 0.0
        location = np.zeros((n, 1 + len(outcome.names)))
        constant = Coefficients(
            np.zeros((len(used), 1 + len(effects))), odds, location, np.zeros(n)
        )
        index = Coefficients(*(np.full(part.shape, -1) for part in constant))
        self.layout = Layout(constant, index, np.zeros((n + 1, n)))
        self.slots = _rate_slots(scheme, effects, used) + _sighting_slots(scheme, sighting, outcome)
        if reference is None:
            self.layout.held[n] = initial
        else:
            self.slots += [
                Slot(
                    Quantity(f"initial {scheme.states[j]}", "probability", "logit"), "odds", (n, j)
                )
                for j in np.flatnonzero(initial)
                if j != reference
            ]
        self._numbers = {slot.quantity.name: k for k, slot in enumerate(self.slots)}
        if len(self._numbers) < len(self.slots):
            raise InputError("Two states print alike; give the states distinct labels.")

    def constrain(self, shared: Any, fixed: Any) -> None:
        """Tie and fix parameters, and number the free ones."""
        leader = np.arange(len(self.slots))
        for group in shared or ():
            if isinstance(group, str):
                raise InputError('shared must be a list of lists, as [["1 -> 2", "2 -> 3"]].')
            members = [self.find(name, "shared") for name in group]
            if len({self.slots[k].quantity.kind for k in members}) > 1:
                raise InputError(f"shared ties parameters of different kinds: {listing(group)}.")
            leader[np.isin(leader, leader[members])] = leader[members].min(initial=len(leader))
        values = {leader[k]: value for k, value in self.read(fixed, "fixed").items()}
        self.free = [k for k in np.unique(leader).tolist() if k not in values]
        position = {k: i for i, k in enumerate(self.free)}
        constant, index, held = self.layout
        self.quantities = []
        for k, (quantity, part, at) in enumerate(self.slots):
            if leader[k] in position:
                getattr(constant, part)[at], getattr(index, part)[at] = 0.0, position[leader[k]]
                tie = f"shared with {self.slots[leader[k]].quantity.name}" * int(leader[k] != k)
                self.quantities.append(quantity._replace(remark=tie, parameter=position[leader[k]]))
                continue
            if part == "odds":
                held[at] = values[leader[k]]
            else:
                getattr(constant, part)[at] = linked(values[leader[k]], quantity.link)
            self.quantities.append(quantity._replace(remark="fixed"))
        if (held.sum(-1) > 1 + 1e-9).any():
            raise InputError("The fixed probabilities of one state sum to more than 1.")

    def find(self, name: Any, option: str) -> int:
        """The number of the slot called `name`, or (from, to), or (from, to, covariate)."""
        if isinstance(name, tuple | list) and len(name) in (2, 3):
            name = ": ".join([f"{name[0]} -> {name[1]}", *map(str, name[2:])])
        if not isinstance(name, str) or name not in self._numbers:
            raise InputError(
                f"{option} names {name!r}, which is not a parameter; use one of "
                f"{listing(list(self._numbers), 30)}."
            )
        return self._numbers[name]

    def read(self, values: Any, option: str) -> dict[int, float]:
        """`{name: value}` by slot number."""
        if not (values is None or isinstance(values, Mapping)):
            raise InputError(f'{option} must be a mapping, such as {{"1 -> 2": 0.1}}.')
        found = {self.find(name, option): value for name, value in (values or {}).items()}
        return {k: self.slots[k].quantity.checked(value, option) for k, value in found.items()}

    def pack(self, coefficients: Coefficients) -> np.ndarray:
        """The free parameters nearest to `coefficients`: the mean over each one's slots."""
        index, values = (
            np.concatenate(parts, axis=None) for parts in (self.layout.source, coefficients)
        )
        return np.bincount(index + 1, values)[1:] / np.bincount(index + 1)[1:]

    def reported(self, theta: np.ndarray) -> np.ndarray:
        """Each named parameter on the scale of its link; `theta`'s leading axes are a batch."""
        values = self.layout.coefficients(theta)
        values = values._replace(odds=log_odds(self.layout.chances(values.odds)))
        return np.stack([getattr(values, part)[..., *at] for _, part, at in self.slots], axis=-1)


def _rate_slots(scheme: Scheme, effects: list[str], used: np.ndarray) -> list[Slot]:
    names = [f"{source} -> {target}" for source, target in scheme.pairs]
    rates = [Slot(Quantity(name, "rate", "log"), "rates", (e, 0)) for e, name in enumerate(names)]
    return rates + [
        Slot(Quantity(f"{names[e]}: {effects[c]}", "hazard ratio", "log"), "rates", (e, c + 1))
        for c, e in np.argwhere(used.T)
    ]


def _sighting_slots(scheme: Scheme, sighting: Sighting, outcome: Design) -> list[Slot]:
    states = scheme.states
    slots = [
        Slot(Quantity(f"{states[i]} seen as {states[j]}", "probability", "logit"), "odds", (i, j))
        for i, j in np.argwhere(sighting.errors)
    ]
    for row, i in enumerate(np.flatnonzero(sighting.measured)):
        family = FAMILIES[str(sighting.family)]
        name, effect = (
            f"{family.location} {states[i]}",
            "ratio" if family.link == "log" else "shift",
        )
        slots.append(Slot(Quantity(name, family.location, family.link), "location", (i, 0)))
        slots += [
            Slot(
                Quantity(f"{name}: {outcome.names[c]}", effect, family.link), "location", (i, c + 1)
            )
            for c in np.flatnonzero(outcome.used[row])
        ]
        if family.spread:
            spread = Quantity(f"{family.spread} {states[i]}", family.spread, "log")
            slots.append(Slot(spread, "spread", (i,)))
    return slots
