"""A panel model's parameters: their names, constraints and starting values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_list_like

from invprob._model.arguments import as_spectrum
from invprob._model.arrays import Array, namespace
from invprob._model.errors import InputError
from invprob._model.labels import listing
from invprob.fit._covariates import Design
from invprob.fit._families import FAMILIES
from invprob.fit._model import LOG_ZERO, Quantity, apply_link, log_odds
from invprob.fit._multistate import ObservationModel, TransitionGraph, as_mapping
from invprob.fit._panel_data import Visits

# Added to each transition's count, so that one that was never seen starts at a positive rate.
PSEUDOCOUNT = 0.2
# Misclassification starts rare, so that the search keeps the states in their recorded roles.
STARTING_ERROR_ODDS = 0.08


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

    `source` is -1 for a constant. Where `fixed_probabilities` is not zero, it replaces `odds`.
    `tied` has a mask of the entries of `odds` for each group of probabilities that are equal.
    """

    constant: Coefficients
    source: Coefficients
    fixed_probabilities: Array
    tied: Array

    def coefficients(self, theta: Array) -> Coefficients:
        """The coefficients at `theta`, whose leading axes are a batch."""
        xp = namespace(theta, self.fixed_probabilities)
        padded = xp.concatenate([theta, xp.zeros((*theta.shape[:-1], 1))], axis=-1)
        parts = zip(self.constant, self.source, strict=True)
        return Coefficients(*(constant + padded[..., index] for constant, index in parts))

    def probabilities(self, odds: Array) -> Array:
        """The probabilities: each tied group, and then the rest, share what earlier ones leave."""
        xp, settled = namespace(odds, self.tied), self.fixed_probabilities
        for members in self.tied:
            # The group's parameter is the log odds of its share of the most that it could take.
            counts, left = members.sum(-1), 1 - settled.sum(-1)
            room = xp.where(counts > 0, left / xp.maximum(counts, 1), np.inf).min(-1)
            own = (odds * members).sum((-2, -1)) / members.sum()
            # This form of the logistic function cannot overflow, and takes a complex step.
            top = xp.maximum(own, 0.0)
            share = xp.exp(own - top) / (xp.exp(own - top) + xp.exp(-top))
            settled = settled + (room * share)[..., None, None] * members
        odds = xp.where(self.tied.any(0), LOG_ZERO, odds) if len(self.tied) else odds
        weights = xp.exp(odds - odds.max(-1, keepdims=True))
        left = xp.maximum(1 - settled.sum(-1, keepdims=True), 0.0)
        return settled + left * weights / weights.sum(-1, keepdims=True)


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
        initial: The distribution of the first state, or if `reference` is given, its support.
        reference: The first state against which the others' odds are taken.
    """

    def __init__(
        self,
        graph: TransitionGraph,
        observation: ObservationModel,
        covariates: Design,
        periods: list[str],
        outcome: Design,
        initial: np.ndarray,
        reference: int | None,
    ) -> None:
        n, effects = graph.n, [*covariates.names, *(f"from {period}" for period in periods)]
        used = np.pad(covariates.used, [(0, 0), (0, len(periods))], constant_values=True)
        odds = np.where(np.eye(n + 1, n), 0.0, LOG_ZERO)
        odds[n, reference or 0] = 0.0
        location = np.zeros((n, 1 + len(outcome.names)))
        constant = Coefficients(
            np.zeros((len(used), 1 + len(effects))), odds, location, np.zeros(n)
        )
        index = Coefficients(*(np.full(part.shape, -1) for part in constant))
        self.layout = Layout(constant, index, np.zeros((n + 1, n)), np.zeros((0, n + 1, n), bool))
        self.slots = _rate_slots(graph, effects, used) + _observation_slots(
            graph, observation, outcome
        )
        if reference is None:
            self.layout.fixed_probabilities[n] = initial
        else:
            self.slots += [
                Slot(Quantity(f"initial {graph.states[j]}", "probability", "logit"), "odds", (n, j))
                for j in np.flatnonzero(initial)
                if j != reference
            ]
        self._numbers = {slot.quantity.name: k for k, slot in enumerate(self.slots)}
        if len(self._numbers) < len(self.slots):
            raise InputError("Two states print alike; give the states distinct labels.")

    def constrain(self, shared: Any, fixed: Any) -> None:
        """Tie and fix parameters, and number the free ones."""
        # Each group of shared parameters is represented by its first member, its leader.
        leader = np.arange(len(self.slots))
        shared = () if shared is None else shared
        for group in shared if is_list_like(shared) else [shared]:
            if not is_list_like(group):
                raise InputError('shared must be a list of lists, as [["1 -> 2", "2 -> 3"]].')
            members = [self.find(name, "shared") for name in group]
            if len({(self.slots[k].quantity.kind, self.slots[k].part) for k in members}) > 1:
                raise InputError(
                    f"shared ties parameters of different kinds: {listing(list(group))}."
                )
            leader[np.isin(leader, leader[members])] = leader[members].min(initial=len(leader))
        values = {leader[k]: value for k, value in self.read(fixed, "fixed").items()}
        self.free = [k for k in np.unique(leader).tolist() if k not in values]
        position = {k: i for i, k in enumerate(self.free)}
        constant, index, fixed_probabilities, _ = self.layout
        self.quantities = []
        for k, (quantity, part, at) in enumerate(self.slots):
            if leader[k] in position:
                getattr(constant, part)[at], getattr(index, part)[at] = 0.0, position[leader[k]]
                tie = f"shared with {self.slots[leader[k]].quantity.name}" * int(leader[k] != k)
                self.quantities.append(quantity._replace(remark=tie, parameter=position[leader[k]]))
                continue
            if part == "odds":
                fixed_probabilities[at] = values[leader[k]]
            else:
                getattr(constant, part)[at] = apply_link(values[leader[k]], quantity.link)
            self.quantities.append(quantity._replace(remark="fixed"))
        if (fixed_probabilities.sum(-1) > 1 + 1e-9).any():
            raise InputError("The fixed probabilities of one state sum to more than 1.")
        masks = index.odds == np.arange(len(self.free))[:, None, None]
        self.layout = self.layout._replace(tied=masks[masks.sum((1, 2)) > 1])

    def find(self, name: Any, option: str) -> int:
        """The number of the slot called `name`, or (from, to), or (from, to, covariate)."""
        if isinstance(name, tuple | list) and len(name) in (2, 3):
            name = ": ".join([f"{name[0]} -> {name[1]}", *map(str, name[2:])])
        if isinstance(name, str) and name not in self._numbers:
            # A formula's terms are printed in one way, however they were typed.
            name = {_plain(known): known for known in self._numbers}.get(_plain(name), name)
        if not isinstance(name, str) or name not in self._numbers:
            raise InputError(
                f"{option} names {name!r}, which is not a parameter; use one of "
                f"{listing(list(self._numbers), 30)}."
            )
        return self._numbers[name]

    def read(self, values: Any, option: str) -> dict[int, float]:
        """`{name: value}` by slot number."""
        values = as_mapping(values, option, '{"1 -> 2": 0.1}')
        found = {self.find(name, option): value for name, value in values.items()}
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
        values = values._replace(odds=log_odds(self.layout.probabilities(values.odds)))
        return np.stack([getattr(values, part)[..., *at] for _, part, at in self.slots], axis=-1)


def _plain(name: str) -> str:
    return "".join(name.split()).replace("**", "^").replace("`", "")


def _rate_slots(graph: TransitionGraph, effects: list[str], used: np.ndarray) -> list[Slot]:
    names = [f"{source} -> {target}" for source, target in graph.pairs]
    rates = [Slot(Quantity(name, "rate", "log"), "rates", (e, 0)) for e, name in enumerate(names)]
    return rates + [
        Slot(Quantity(f"{names[e]}: {effects[c]}", "hazard ratio", "log"), "rates", (e, c + 1))
        for c, e in np.argwhere(used.T)
    ]


def _observation_slots(
    graph: TransitionGraph, observation: ObservationModel, outcome: Design
) -> list[Slot]:
    states = graph.states
    slots = [
        Slot(Quantity(f"{states[i]} seen as {states[j]}", "probability", "logit"), "odds", (i, j))
        for i, j in np.argwhere(observation.errors)
    ]
    for row, i in enumerate(np.flatnonzero(observation.measured)):
        family = FAMILIES[str(observation.family)]
        name, effect = f"{family.location} {states[i]}", (family.effect, family.effect_link)
        slots.append(Slot(Quantity(name, family.location, family.link), "location", (i, 0)))
        slots += [
            Slot(Quantity(f"{name}: {outcome.names[c]}", *effect), "location", (i, c + 1))
            for c in np.flatnonzero(outcome.used[row])
        ]
        if family.spread:
            spread = Quantity(f"{family.spread} {states[i]}", family.spread, "log")
            slots.append(Slot(spread, "spread", (i,)))
    return slots


class StartingValues:
    """Parameter vectors from which to search. `crude` is the usual one."""

    def __init__(
        self,
        visits: Visits,
        graph: TransitionGraph,
        observation: ObservationModel,
        parameters: Parameters,
    ) -> None:
        self._visits, self._graph, self._observation = visits, graph, observation
        self._parameters, self._layout = parameters, parameters.layout
        self.crude = self._guessed(flip=False)
        if observation.measured.sum() > 1 and not graph.absorbing.any() and self._reversible():
            # Both orders fit equally well, so the outcomes are made to rise with the states.
            locations = self._layout.coefficients(self.crude).location[observation.measured, 0]
            self.crude = self._guessed(flip=True) if locations[0] > locations[-1] else self.crude
        self._rates = np.isin(np.arange(len(self.crude)), self._layout.source.rates[:, 0])

    def given(self, start: Any) -> np.ndarray:
        """`crude`, with the user's `{name: value}` put in."""
        theta = self.crude.copy()
        for k, value in self._parameters.read(start, "start").items():
            name, _, link, _, position = self._parameters.quantities[k]
            if link != "identity" and abs(apply_link(value, link)) == -LOG_ZERO:
                raise InputError(f"start puts {name!r} on its boundary; use fixed for that.")
            if position is not None:
                theta[position] = apply_link(value, link)
        return theta

    def slowed(self) -> np.ndarray:
        """`crude`, slowed until no interval is so long that its probability underflows."""
        jumps = np.exp(self.crude[self._rates]).max(initial=0.0) * self._visits.gap.max()
        return self.crude - self._rates * np.log(max(jumps / 5, 4.0))

    def others(self, doubtful: bool) -> Iterator[np.ndarray]:
        """Further starts: the outcomes reversed, and if `doubtful`, slower and random rates."""
        if self._observation.measured.sum() > 1 and not self._reversible():
            yield self._guessed(flip=True)
        if doubtful:
            yield self.slowed()
            yield self.crude + self._rates * np.random.default_rng(0).normal(size=len(self.crude))

    def scale(self, effects: Design, shifts: Design) -> np.ndarray:
        """For each parameter, a change that is large but not absurd."""
        rates, odds, location, spread = (np.ones(part.shape) for part in self._layout.constant)
        rates[:, 1 : 1 + len(effects.names)] /= effects.spreads
        location[:, 1:] /= shifts.spreads
        location *= _outcome_spread(self._visits, self._observation)
        return self._parameters.pack(Coefficients(rates, odds, location, spread))

    def _guessed(self, flip: bool) -> np.ndarray:
        model = self._graph, self._observation
        states = _guessed_states(self._visits, *model, flip)
        return self._parameters.pack(_crude(self._visits, states, *model, self._layout.constant))

    def _reversible(self) -> bool:
        """Whether reversing the order of the measured states gives the same model."""
        visits, distance, measured = self._visits, self._graph.distance, self._observation.measured
        order = np.arange(len(measured))
        order[measured] = order[measured][::-1]
        first = self._layout.fixed_probabilities[-1]
        constrained = (first != first[order]).any() or len(self.crude) < len(self._parameters.slots)
        anchored = constrained or (visits.certain & ~np.isnan(visits.value)).any()
        return not anchored and np.array_equal(distance[order][:, order], distance)


def initial_distribution(
    visits: Visits, graph: TransitionGraph, observation: ObservationModel, initial: Any
) -> tuple[np.ndarray, int | None]:
    """The distribution of a hidden first state, and None if that is fixed.

    If it is to be estimated: a mask of the possible first states, and the commonest of them.
    """
    if isinstance(initial, str) and initial == "stationary":
        return np.full(graph.n, 1 / graph.n), None
    if initial is not None:
        distribution = as_spectrum(initial, graph.states, graph.n, "initial", missing=0.0)[0]
        if distribution.shape != (graph.n,) or abs(distribution.sum() - 1) > 1e-6:
            raise InputError("initial must hold one probability for each state, summing to 1.")
        return np.asarray(distribution / distribution.sum()), None
    if visits.certain[visits.first].all():
        return np.full(graph.n, 1 / graph.n), None
    seen = _first_states(visits, _guessed_states(visits, graph, observation, False), graph.n)
    possible = (seen > 0) | (observation.measured if observation.family else ~graph.absorbing)
    return possible, int(np.argmax(seen + possible))


def _guessed_states(
    visits: Visits, graph: TransitionGraph, observation: ObservationModel, flip: bool
) -> np.ndarray:
    """A state for each visit, or -1.

    Outcomes are cut into equal shares for the measured states, in the order of the states if
    outcomes mostly rise over time, and the other way if they fall; `flip` does the opposite.
    """
    states = np.where(visits.code < graph.n, visits.code, -1)
    unknown = ~np.isnan(visits.value) & (states < 0)
    if not unknown.any():
        return states
    measured, values = np.flatnonzero(observation.measured), (visits.value / visits.trials)[unknown]
    cuts = np.quantile(values, np.arange(1, len(measured)) / len(measured))
    share = np.searchsorted(cuts, values)
    known = ~np.isnan(visits.value) & (states >= 0)
    if len(np.unique(states[known])) > 1:
        rising = np.cov(states[known], (visits.value / visits.trials)[known])[0, 1] >= 0
    else:
        rising = np.diff(share)[np.diff(visits.subject[unknown]) == 0].sum() >= 0
    states[unknown] = measured[share] if rising != flip else measured[::-1][share]
    return states


def _crude(
    visits: Visits,
    states: np.ndarray,
    graph: TransitionGraph,
    observation: ObservationModel,
    like: Coefficients,
) -> Coefficients:
    """Coefficients, shaped as `like`, as if `states` were true and changed by the shortest way."""
    n = graph.n
    rates, odds, location, spread = (np.zeros(part.shape) for part in like)
    rates[:, 0] = np.log(_crude_rates(visits, states, graph))
    odds[:n] = np.log(STARTING_ERROR_ODDS)
    firsts = _first_states(visits, states, n) + 1
    odds[n] = np.log(firsts / firsts.max())
    if observation.family is not None:
        family, seen = FAMILIES[observation.family], ~np.isnan(visits.value)
        values = family.linear(visits.value[seen], visits.trials[seen])
        for state in np.flatnonzero(observation.measured):
            own = values[states[seen] == state]
            own = own if len(own) else values if len(values) else np.zeros(1)
            location[state, 0] = own.mean()
            spread[state] = np.log(max(own.std(), 0.2 * _outcome_spread(visits, observation)))
    return Coefficients(rates, odds, location, spread)


def _first_states(visits: Visits, states: np.ndarray, n: int) -> np.ndarray:
    """How many subjects whose first state is in doubt seem to begin in each state."""
    return np.bincount(states[visits.first & ~visits.certain & (states >= 0)], minlength=n)


def _outcome_spread(visits: Visits, observation: ObservationModel) -> float:
    """The standard deviation of all outcomes on the scale of their location, or 1."""
    seen = ~np.isnan(visits.value)
    if observation.family is None or not seen.any():
        return 1.0
    values = FAMILIES[observation.family].linear(visits.value[seen], visits.trials[seen])
    return float(values.std()) or 1.0


def _crude_rates(visits: Visits, states: np.ndarray, graph: TransitionGraph) -> np.ndarray:
    """Events over time at risk for each transition, as if `states` were true."""
    n, distance = graph.n, graph.distance
    seen = np.flatnonzero(states >= 0)
    same = visits.subject[seen[1:]] == visits.subject[seen[:-1]]
    before, after = seen[:-1][same], seen[1:][same]
    weight = visits.weight[after] / min(1.0, visits.weight.mean())
    pair = states[before] * n + states[after]
    counts = np.bincount(pair, weight, n * n).reshape(n, n)
    time = np.bincount(pair, weight * (visits.time[after] - visits.time[before]), n * n)
    # An observed change counts as an event for each transition on its shortest paths. Its time
    # is shared among the states on those paths.
    i, j, reachable = graph.sources, graph.targets, np.isfinite(distance)
    on_path = reachable & (distance.T[i, :, None] + 1 + distance[j, None, :] == distance)
    paths = on_path.sum(0) / np.maximum(distance, 1)
    events = (on_path * (counts / np.where(paths > 0, paths, 1.0))).sum((1, 2))
    passed = (distance.T[:, :, None] + distance[:, None, :] == distance) & reachable
    passed &= ~graph.absorbing[:, None, None]
    exposure = (passed * (time.reshape(n, n) / np.maximum(passed.sum(0), 1))).sum((1, 2))
    typical = visits.gap.sum() / max(1, np.count_nonzero(visits.gap)) or 1.0
    return (events + PSEUDOCOUNT) / (exposure[i] + typical)
