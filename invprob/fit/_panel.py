"""The likelihood of a panel: subjects seen now and then."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from invprob._evolve.intervals import plans
from invprob._model.arrays import Array
from invprob._model.errors import ImpossibleError, InputError
from invprob._model.spectra import as_spectrum
from invprob.fit import _starts
from invprob.fit._blocks import chain_blocks, pair_blocks
from invprob.fit._clock import Clock
from invprob.fit._covariates import Design
from invprob.fit._likelihood import Form, Structure, chain_increments, chain_states
from invprob.fit._links import NEVER, linked
from invprob.fit._model import Model
from invprob.fit._optimise import Progress, Sketch
from invprob.fit._panel_fit import PanelFit
from invprob.fit._parameters import Coefficients, Parameters
from invprob.fit._scheme import Scheme, Sighting
from invprob.fit._sums import BlockSum
from invprob.fit._visits import Columns, as_table, read_visits

# Far from the maximum of a large panel, one block in this many shows the curvature well enough.
THINNING = 6


class PanelModel(Model):
    """A multi-state model of panel data, ready to fit. `fit.panel` takes the same arguments.

    Its parameter vector holds log rates (at the covariates' centres), log hazard ratios, log odds,
    and the outcomes' locations and log spreads, in the order of `names`.

    Args:
        data: A DataFrame with one row for each visit, in any order.
        subject: The column that tells subjects apart.
        time: The column of times: numbers, or dates, which count in years.
        state: The column of recorded states, or of outcomes if `outcomes` is given.
        transitions: The (from, to) pairs between which a direct move is possible.
        covariates: A formula such as "age + sex", or `{(from, to): formula}`. An interval has the
            values of the row that starts it.
        exact_entry: The absorbing states, such as death, whose time of entry is exact.
        exact_times: True if each state lasted until the next row; or a column that says so of
            the interval that ends at each row.
        states: The states in order. By default numbers are sorted, and other labels come as in
            `transitions`.
        censored: `{label: states}`, for labels that mean "one of these".
        misclassified: The (true, recorded) pairs that can be confused.
        outcomes: For hidden states, `{state: family}` with "normal", "lognormal", "gamma" or
            "poisson". A state that is seen directly maps to the value that marks it.
        outcome_covariates: A formula, or `{state: formula}`, that shifts the outcome's location.
        known: With `misclassified`, a column that is true where the record is certain. With
            `outcomes`, a column that holds the true state where it is known.
        initial: `{state: probability}` at a first visit whose state is hidden. By default this is
            estimated.
        change_points: Times at which every rate may change. With dates as times, these are dates,
            or years since each subject's first visit.
        weights: A column with each subject's weight: the number of subjects that it stands for.
        shared: Lists of the names of parameters that are equal.
        fixed: `{name: value}`, on the scale of the table: a rate, a hazard ratio, a probability.
        start: Starting values in the same form, for a likelihood with several maxima.
    """

    def __init__(
        self,
        data: Any,
        *,
        subject: Any,
        time: Any,
        state: Any,
        transitions: Any,
        covariates: Any = None,
        exact_entry: Any = (),
        exact_times: Any = False,
        states: Any = None,
        censored: Any = None,
        misclassified: Any = None,
        outcomes: Any = None,
        outcome_covariates: Any = None,
        known: Any = None,
        initial: Any = None,
        change_points: Any = None,
        weights: Any = None,
        shared: Any = None,
        fixed: Any = None,
        start: Any = None,
    ) -> None:
        self.scheme = scheme = Scheme(transitions, states, exact_entry)
        self.sighting = sighting = Sighting(scheme, censored, misclassified, outcomes)
        if outcome_covariates is not None and outcomes is None:
            raise InputError("outcome_covariates needs outcomes.")
        if initial is not None and not sighting.hidden:
            raise InputError(
                "initial needs hidden states; here each first state is taken as given."
            )
        measured = [scheme.states[i] for i in np.flatnonzero(sighting.measured)]
        self.effects = Design(covariates, scheme.pairs, "covariates")
        self.shifts = Design(outcome_covariates, measured, "outcome_covariates")
        variables = self.effects.variables, self.shifts.variables
        columns = Columns(subject, time, state, exact_times, known, weights, *variables)
        self.table = as_table(data, columns)
        self.clock = Clock(change_points)
        visits, periods = read_visits(self.table, scheme, sighting, self.clock), self.clock.names
        self.visits, self.unit = visits, min(1.0, float(visits.weight.mean()))
        real = visits.real
        self.fingerprint = (real.sum(), visits.weight @ real, *np.bincount(visits.code[real]))
        self._read_covariates()
        self._guess = _starts.guessed_states(visits, scheme, sighting, flip=False)
        used = np.pad(self.effects.used, [(0, 0), (0, len(periods))], constant_values=True)
        effects = [*self.effects.names, *(f"from {period}" for period in periods)]
        self.parameters = Parameters(
            scheme, sighting, effects, used, self.shifts, *self._law(initial)
        )
        self.parameters.constrain(shared, fixed)
        self.quantities = self.parameters.quantities
        self.names = tuple(self.quantities[k].name for k in self.parameters.free)
        self._crude, self.scale = self._start_from(self._guess), self._scale()
        self.start = self._with_values(self._crude, start)
        self._sum = (
            self._chains[0]
            if self._chained
            else self._summed(pair_blocks(visits, self.design, scheme))
        )
        if self._chained or fixed:
            self._check_possible()

    def fit(self, *, level: float = 0.95, progress: Progress | None = None) -> PanelFit:
        """The maximum-likelihood fit; `progress(step, loglik)` is called at each step."""
        return PanelFit(self, level, progress)

    def loglik(self, theta: Array) -> Array:
        """The log-likelihood: a pure JAX function of the parameter vector."""
        return self._sum.loglik(self.vector(theta))

    def derivatives(self, theta: np.ndarray, second: bool) -> tuple[float, np.ndarray, Any]:
        return self._sum.derivatives(theta, second)

    def sketch(self) -> Sketch | None:
        if len(self._sum.blocks) < 4 * THINNING:
            return None
        return lambda x: self._information(self._sum.derivatives(x * self.scale, True, THINNING)[2])

    def reported(self, theta: np.ndarray) -> np.ndarray:
        return self.parameters.reported(theta)

    def other_starts(self, troubled: bool) -> Iterator[np.ndarray]:
        if self.sighting.measured.sum() > 1 and not self._reversible:
            flipped = _starts.guessed_states(self.visits, self.scheme, self.sighting, flip=True)
            yield self._start_from(flipped)
        if troubled:
            rates = np.isin(np.arange(len(self.names)), self.parameters.layout.index.rates[:, 0])
            yield self._gentle_start()
            yield self._crude + rates * np.random.default_rng(0).normal(size=len(rates))

    def name_of(self, parameter: Any) -> str:
        return self.quantities[self.parameters.find(parameter, "parameters")].name

    def description(self) -> str:
        real, subjects = self.visits.real.sum(), self.visits.first.sum()
        return f"Panel of {real:,} rows from {subjects:,} subjects"

    def remarks(self) -> list[str]:
        notes = self.table.losses()
        seen = self.sighting.measured | self.sighting.errors.any(1)
        seen[self.visits.code[self.visits.code < self.scheme.n]] = True
        notes += [
            f"State {self.scheme.states[i]!r} is never visited." for i in np.flatnonzero(~seen)
        ]
        for design in (self.effects, self.shifts):
            means = [
                f"{name} = {x:.5g}" for name, x in zip(design.names, design.centres, strict=True)
            ]
            what = "Rates" if design is self.effects else "Outcomes"
            notes += [f"{what} are given at {', '.join(means)}."] * bool(means)
        return notes + ["Rates are those before the first change point."] * bool(
            len(self.clock.points)
        )

    def hidden_states(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each visit, the law of the true state, and the state on the likeliest path."""
        if not self._chained:
            return np.eye(self.scheme.n)[self.visits.code], self.visits.code
        laws, paths = zip(*self._sum.each(chain_states, theta), strict=True)
        return self._by_visit(laws), self._by_visit(paths)

    @property
    def _chained(self) -> bool:
        return self.sighting.hidden or bool((self.visits.code >= self.scheme.n).any())

    @property
    def _reversible(self) -> bool:
        """Whether reversing the order of the measured states gives the same model."""
        order, measured = np.arange(self.scheme.n), self.sighting.measured
        order[measured] = order[measured][::-1]
        distance, held = self.scheme.distance, self.parameters.layout.held
        anchored = held.any() or len(self.names) < len(self.quantities)
        anchored = anchored or (self.visits.sure & ~np.isnan(self.visits.value)).any()
        return not anchored and np.array_equal(distance[order][:, order], distance)

    @functools.cached_property
    def _chains(self) -> tuple[BlockSum, list[np.ndarray]]:
        blocks, slots = chain_blocks(
            self.visits, self.design, self.outcome, self.scheme, self.sighting
        )
        return self._summed(blocks), slots

    def _by_visit(self, parts: Any) -> np.ndarray:
        slots, values = np.concatenate(self._chains[1], axis=1), np.concatenate(parts, axis=1)
        ordered = np.empty((len(self.visits), *values.shape[2:]), dtype=values.dtype)
        ordered[slots[slots >= 0]] = values[slots >= 0]
        return ordered

    def _summed(self, blocks: list[Any]) -> BlockSum:
        scheme, sighting = self.scheme, self.sighting
        sets, layout = sighting.sets.astype(float), self.parameters.layout
        structure = Structure(scheme.edges, scheme.timed, sets, sighting.measured, layout)
        options = plans(int(scheme.distance[np.isfinite(scheme.distance)].max()))
        form = Form(options[0], sighting.family, bool(self.visits.exact.any()))
        return BlockSum(blocks, structure, options, form, self.start)

    def _read_covariates(self) -> None:
        """Set `design` and `outcome`, the columns that act on rates and outcomes at each visit."""
        visits, starts = self.visits, ~self.visits.last
        counted = visits.weight * (visits.real & starts)

        def columns(design: Design, where: np.ndarray) -> np.ndarray:
            own = where & visits.real
            values = design.learn(self.table, visits.row[own], counted[own])
            latest = np.maximum(np.cumsum(own) - 1, 0)
            return np.vstack([np.ones(len(visits)), values[:, latest]])

        period = np.searchsorted(self.clock.points, visits.time, side="right")
        later = period == np.arange(1, len(self.clock.points) + 1)[:, None]
        self.design = np.vstack([columns(self.effects, starts), later])
        measured = ~np.isnan(visits.value)
        if self.sighting.family and not (measured & starts).any():
            raise InputError(
                "No interval starts at a measured outcome; check the codes in outcomes."
            )
        self.outcome = columns(self.shifts, measured if self.sighting.family else starts)

    def _law(self, initial: Any) -> tuple[np.ndarray, int | None]:
        """The law of a hidden first state, or the states that it may hold and the commonest."""
        scheme, visits = self.scheme, self.visits
        if initial is not None:
            law = as_spectrum(initial, scheme.states, scheme.n, "initial", missing=0.0)[0]
            if law.shape != (scheme.n,) or abs(law.sum() - 1) > 1e-6:
                raise InputError("initial must hold one probability for each state, summing to 1.")
            return law / law.sum(), None
        if visits.sure[visits.first].all():
            return np.full(scheme.n, 1 / scheme.n), None
        seen = _starts.first_states(visits, self._guess, scheme.n)
        possible = (seen > 0) | (
            self.sighting.measured if self.sighting.family else ~scheme.absorbing
        )
        return possible, int(np.argmax(seen + possible))

    def _start_from(self, states: np.ndarray) -> np.ndarray:
        like = self.parameters.layout.constant
        return self.parameters.pack(
            _starts.crude(self.visits, states, self.scheme, self.sighting, like)
        )

    def _scale(self) -> np.ndarray:
        rates, odds, location, spread = (np.ones(c.shape) for c in self.parameters.layout.constant)
        rates[:, 1 : 1 + len(self.effects.names)] /= self.effects.spreads
        location[:, 1:] /= self.shifts.spreads
        location *= _starts.outcome_spread(self.visits, self.sighting)
        return self.parameters.pack(Coefficients(rates, odds, location, spread))

    def _with_values(self, theta: np.ndarray, start: Any) -> np.ndarray:
        theta = theta.copy()
        for k, value in self.parameters.read(start, "start").items():
            quantity = self.quantities[k]
            position = linked(value, quantity.link)
            if quantity.link != "identity" and abs(position) == -NEVER:
                raise InputError(
                    f"start puts {quantity.name!r} on its boundary; use fixed for that."
                )
            if quantity.parameter is not None:
                theta[quantity.parameter] = position
        return theta

    def _gentle_start(self) -> np.ndarray:
        """The crude values, slowed until no interval is so long that its probability underflows."""
        rates = np.isin(np.arange(len(self.names)), self.parameters.layout.index.rates[:, 0])
        fastest = np.exp(self._crude[rates]).max(initial=0.0) * self.visits.gap.max()
        return self._crude - rates * np.log(max(fastest / 5, 4.0))

    def _check_possible(self) -> None:
        """Refuse visits that no parameters can explain, though each pair of them is possible."""
        if np.isfinite(self.derivatives(self._crude, False)[0]):
            return
        chances = self._by_visit(self._chains[0].each(chain_increments, self._gentle_start()))
        for at in np.flatnonzero((chances == -np.inf) & self.visits.real)[:1]:
            row, column = self.visits.row[at], self.table.columns.state
            self.table.refuse(
                row,
                f"{column} is {self.table.cell(column, row)}, which is impossible given the "
                "subject's earlier visits and the model. Correct the row, or allow more "
                "transitions, misclassifications or initial states.",
                ImpossibleError,
            )


def panel(
    data: Any,
    *,
    subject: Any,
    time: Any,
    state: Any,
    transitions: Any,
    covariates: Any = None,
    exact_entry: Any = (),
    exact_times: Any = False,
    level: float = 0.95,
    progress: Progress | None = None,
    **options: Any,
) -> PanelFit:
    """Fit a multi-state Markov model to panel data by maximum likelihood.

    Args:
        data: A DataFrame with one row for each visit, in any order.
        subject: The column that tells subjects apart.
        time: The column of times: numbers, or dates, which count in years.
        state: The column of recorded states.
        transitions: The (from, to) pairs between which a direct move is possible.
        covariates: A formula such as "age + sex", or `{(from, to): formula}`.
        exact_entry: The absorbing states, such as death, whose time of entry is exact.
        exact_times: Whether each state lasted until the next row.
        level: The coverage of the intervals.
        progress: Called with the step's number and the log-likelihood, at each step.
        **options: `states`, `censored`, `misclassified`, `outcomes`, `outcome_covariates`, `known`,
            `initial`, `change_points`, `weights`, `shared`, `fixed`, `start`: see `PanelModel`.
    """
    model = PanelModel(
        data,
        subject=subject,
        time=time,
        state=state,
        transitions=transitions,
        covariates=covariates,
        exact_entry=exact_entry,
        exact_times=exact_times,
        **options,
    )
    return model.fit(level=level, progress=progress)
