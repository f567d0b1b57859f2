"""The likelihood of a panel: subjects seen now and then."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from invprob._model.arrays import Array
from invprob._model.errors import ImpossibleError, InputError
from invprob._model.public import public
from invprob.fit._advancing import advancing_columns
from invprob.fit._block_sum import BlockSum
from invprob.fit._blocks import LONG_RECORD, Sequences, interval_blocks, sequence_blocks
from invprob.fit._course import Course, advanced
from invprob.fit._covariates import Design
from invprob.fit._devices import as_mesh
from invprob.fit._families import FAMILIES
from invprob.fit._hidden import FIRST_OVERLAP, decoded, windows_agree
from invprob.fit._layouts import one_row_per_visit, transition_graph
from invprob.fit._likelihood import (
    StaticOptions,
    Structure,
    sequence_filter,
    stationary_laws,
)
from invprob.fit._model import Model
from invprob.fit._multistate import ObservationModel
from invprob.fit._optimise import ApproximateInformation, Optimum, Progress, maximise
from invprob.fit._panel_data import ChangePoints, Columns, PanelTable, read_visits
from invprob.fit._parameters import Parameters, StartingValues, initial_distribution
from invprob.fit._predictions import PanelFit
from invprob.fit._propagators import plans
from invprob.fit._spikes import refuse_spikes
from invprob.fit._steps import TOLERANCE, Steps, largest_error
from invprob.fit._trace import TraceSum
from invprob.fit._visit_design import design_at_visits

# Far from the maximum of a large panel, one block in this many estimates the Hessian well enough.
THINNING = 6
# This many visits of a long record find the maximum nearly as well as all of them.
PILOT_VISITS = 30_000
# Steps are first made for effects of this size, per standard deviation of a covariate.
EXPECTED_EFFECT = 0.5
# Steps are made again if their error at the maximum is this many times the tolerance.
ERROR_ALLOWED = 10


class PanelModel(Model):
    """A multi-state model of panel data, ready to fit. `fit.panel` takes the same arguments.

    Its parameter vector holds log rates (at the covariates' centres), log hazard ratios, log odds,
    and the outcomes' locations and log spreads, in the order of `names`.

    Args:
        data: A DataFrame with one row for each visit, in any order.
        subject: The column that tells subjects apart. Without it, the visits are one record.
        time: The column of times: numbers, or dates, which count in years.
        state: The column of recorded states, or of outcomes if `outcomes` is given. If a row holds
            several visits, `time` and `state` are lists of columns.
        transitions: The (from, to) pairs between which a direct transition is possible, a square
            matrix whose nonzero entries mark them, or "all".
        covariates: A formula such as "age + sex", or `{(from, to): formula}`. The time, and any
            column that keeps step with it, advances between the visits. For other columns, an
            interval has the values of the row that starts it.
        held: Covariates to freeze at each visit although they keep step with the time, as msm does.
        exact_entry: The absorbing states, such as death, whose time of entry is exact.
        exact_times: True if each state lasted until the next row; or a column that says so of
            the interval that ends at each row.
        states: The states in order. By default numbers are sorted, and other labels come as in
            `transitions`.
        censored: `{label: states}`, for labels that mean "one of these".
        misclassified: The (true, recorded) pairs that can be confused.
        outcomes: For hidden states, `{state: family}` with "normal", "lognormal", "gamma",
            "poisson" or "binomial". A state that is seen directly maps to the value that marks it.
        trials: For "binomial" outcomes, their number or its column; 1 by default.
        outcome_covariates: A formula, or `{state: formula}`, that shifts the outcome's location.
        known: With `misclassified`, a column that is true where the record is certain. With
            `outcomes`, a column that holds the true state where it is known.
        initial: `{state: probability}` at a first visit whose state is hidden, or "stationary".
            By default it is estimated, except that a single long record starts stationary.
        change_points: Times at which every rate may change. With dates as times, these are dates,
            or years since each subject's first visit.
        weights: A column with each subject's weight: the number of subjects that it stands for.
        shared: Lists of the names of parameters that are equal.
        fixed: `{name: value}`, on the scale of the table: a rate, a hazard ratio, a probability.
        start: Starting values in the same form, for a likelihood with several maxima.
        mesh: A `jax.sharding.Mesh`, whose devices then share the likelihood's work.
    """

    def __init__(
        self,
        data: Any,
        *,
        subject: Any = None,
        time: Any,
        state: Any = None,
        transitions: Any,
        covariates: Any = None,
        held: Any = (),
        exact_entry: Any = (),
        exact_times: Any = False,
        states: Any = None,
        censored: Any = None,
        misclassified: Any = None,
        outcomes: Any = None,
        trials: Any = None,
        outcome_covariates: Any = None,
        known: Any = None,
        initial: Any = None,
        change_points: Any = None,
        weights: Any = None,
        shared: Any = None,
        fixed: Any = None,
        start: Any = None,
        mesh: Any = None,
    ) -> None:
        frame, subject, time, state, exact_times = one_row_per_visit(
            data, subject, time, state, exact_times
        )
        records = PanelTable(frame, Columns(subject, time, state))
        self.graph = graph = transition_graph(
            records, transitions, states, exact_entry, censored, outcomes
        )
        self.observation = observation = ObservationModel(graph, censored, misclassified, outcomes)
        if outcome_covariates is not None and outcomes is None:
            raise InputError("outcome_covariates needs outcomes.")
        if initial is not None and not observation.hidden:
            raise InputError(
                "initial needs hidden states; here each first state is taken as given."
            )
        self.change_points, self._mesh = ChangePoints(change_points), as_mesh(mesh)
        measured = [graph.states[i] for i in np.flatnonzero(observation.measured)]
        self.effects = Design(covariates, graph.pairs, "covariates", frame.__contains__)
        self.shifts = Design(outcome_covariates, measured, "outcome_covariates", frame.__contains__)
        variables = self.effects.variables, self.shifts.variables
        columns = Columns(subject, time, state, exact_times, known, weights, *variables, trials)
        self.table = PanelTable(frame, columns)
        self.visits = visits = read_visits(
            self.table, graph, observation, self.change_points, has_initial=initial is not None
        )
        self.unit, self.checksum = min(1.0, float(visits.weight.mean())), visits.checksum
        self.advancing = advancing_columns(self.table, visits, self.effects.variables, held)
        self._read_covariates()

        self._is_long = np.bincount(visits.subject).max() > LONG_RECORD
        self._stationary = self._starts_stationary(initial)
        initial = "stationary" if self._stationary else initial
        first_state = initial_distribution(visits, graph, observation, initial)
        self.parameters = Parameters(
            graph, observation, self.effects, self.change_points.names, self.shifts, *first_state
        )
        self.parameters.constrain(shared, fixed)
        self.quantities = self.parameters.quantities
        self.names = tuple(self.quantities[k].name for k in self.parameters.free)
        self._starts = StartingValues(visits, graph, observation, self.parameters)
        self.start = self._starts.given(start)
        self.scale = self._starts.scale(self.effects, self.shifts)
        family = FAMILIES.get(str(observation.family))
        free_kinds = {self.quantities[k].kind for k in self.parameters.free}
        if self._is_long and family and family.spread in free_kinds:
            refuse_spikes(self.table, visits, family)

        self._has_latent_states = observation.hidden or bool((visits.code >= graph.n).any())
        self._overlap, self._step_error = FIRST_OVERLAP, 0.0
        self.steps = self._resolved_steps() if self.advancing else None
        self._lay_out(self.start)
        # Measurements alone are possible in every state, and a long record is slow to check.
        all_measured = observation.measured.all() and not visits.certain.any()
        if (self._has_latent_states or fixed) and not all_measured:
            self._check_possible()

    @public
    def fit(self, *, level: float = 0.95, progress: Progress | None = None) -> PanelFit:
        """The maximum-likelihood fit; `progress(step, loglik)` is called at each step."""
        return PanelFit._of(self, level, progress)

    @public
    def loglik(self, theta: Any) -> Array:
        """The log-likelihood: a pure JAX function of the parameter vector."""
        return self._uncut_sum.loglik(self.vector(theta))

    def search(self, progress: Progress | None = None) -> Optimum:
        """The maximum, found again until the steps and the windows are accurate there."""
        best = self._search_from_pilot(progress) or super().search(progress)
        while self._refined_for(best.point.x * self.scale):
            best = self._search_from(best.point.x, progress)
        return best

    def reweighted(self, weight: np.ndarray) -> Self:
        """The same model and parameters, with another weight for each visit."""
        model = copy.copy(self)
        model.visits = replace(self.visits, weight=weight)
        model._lay_out(self.start)
        return model

    def course(self, covariates: Any = None, at: Any = None) -> Course:
        """The rates from the time `at` on, for covariates that hold then.

        `covariates` is `{variable: value}`, or a table with a row for each case. An advancing
        variable that it leaves out starts from its mean at the subjects' first visits.
        """
        given, visits, clock = self.effects.cases(covariates), self.visits, self.table.columns.time
        start = np.full(
            len(given), visits.time.min() if at is None else self.change_points.read(at)
        )
        if clock in given:
            if at is not None and clock in self.advancing and (given[clock] != start).any():
                raise InputError(
                    f"at and the covariate {clock!r} differ.", "Give only one of them."
                )
            start = given[clock].to_numpy(float) if at is None else start
        constant = self.effects.for_cases(given, self.advancing)
        if not self.advancing:
            return Course(self, constant, None, start)
        first, entry = np.flatnonzero(visits.first), visits.time[visits.first]
        # Each subject's value is moved from its own first visit to `at`, if that is given.
        shift = 0.0 if at is None else start[0] - entry
        typical = advanced(self._variables, self.advancing, first, shift)
        for name in self.advancing.keys() - set(given):
            mean = np.average(typical[name], weights=visits.weight[first])
            given[name] = start if name == clock else mean
        return Course(self, constant, self.effects.completed(given), start)

    def course_from(self, visits: np.ndarray) -> Course:
        """The rates from each of these positions in `visits` on, with the covariates there."""
        constant = self.design[1 : 1 + len(self.effects.names), visits]
        frame = self._variables.iloc[visits] if self.advancing else None
        return Course(self, constant, frame, self.visits.time[visits])

    def initial_laws(self, theta: np.ndarray) -> np.ndarray:
        """The law of each subject's true first state, before its record is seen: (subjects, n)."""
        layout, first = self.parameters.layout, self.visits.first
        coefficients = layout.coefficients(theta)
        if self._stationary:
            rates = np.exp(coefficients.rates @ self.design[:, first])
            return np.array(stationary_laws(rates, self.graph.edges))
        return np.tile(layout.probabilities(coefficients.odds)[-1], (first.sum(), 1))

    @property
    def is_trace(self) -> bool:
        """Whether the data are long records of a measurement, such as a channel's current."""
        return bool(self._is_long or self.visits.first.sum() == 1) and bool(self.observation.family)

    @property
    def latest_row(self) -> np.ndarray:
        """For each visit, the latest one that is a row of the data and not a change point."""
        return np.maximum.accumulate(self.visits.real * np.arange(len(self.visits)))

    def derivatives(self, theta: np.ndarray, second: bool) -> tuple[float, np.ndarray, Any]:
        return self._sum.derivatives(theta, second)

    def approximate_information(self) -> ApproximateInformation | None:
        # Blocks of steps are costly, and are dealt out so that even one is a fair sample.
        if len(self._sum.blocks) < (4 if self.advancing else 4 * THINNING):
            return None
        return lambda x: self._information(self._sum.derivatives(x * self.scale, True, THINNING)[2])

    def reported(self, theta: np.ndarray) -> np.ndarray:
        return self.parameters.reported(theta)

    def other_starts(self, doubtful: bool) -> Iterator[np.ndarray]:
        return self._starts.others(doubtful)

    def name_of(self, parameter: Any) -> str:
        return self.quantities[self.parameters.find(parameter, "parameters")].name

    def description(self) -> str:
        real, subjects = self.visits.real.sum(), self.visits.first.sum()
        return f"Panel of {real:,} rows from {subjects:,} subjects"

    def remarks(self) -> list[str]:
        notes = self.table.dropped_notes() + self.graph.notes
        seen = self.observation.measured | self.observation.errors.any(1)
        seen[self.visits.code[self.visits.code < self.graph.n]] = True
        notes += [
            f"State {self.graph.states[i]!r} is never visited." for i in np.flatnonzero(~seen)
        ]
        for what, design in (("Rates", self.effects), ("Outcomes", self.shifts)):
            centres = zip(design.names, design.centres, strict=True)
            if listed := ", ".join(f"{name} = {value:.5g}" for name, value in centres):
                notes.append(f"{what} are given at {listed}.")
        if self.change_points.names:
            notes.append("Rates are those before the first change point.")
        if self._stationary:
            notes.append("Each record is taken to start in the stationary distribution.")
        return notes + self._remarks_on_time()

    def hidden_states(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each visit, the posterior of the true state, and the state on the likeliest path."""
        if not self._has_latent_states:
            return np.eye(self.graph.n)[self.visits.code], self.visits.code
        assert self._sequences is not None
        return decoded(self._sum, self._sequences, self.visits, theta)

    def __getstate__(self) -> dict[str, Any]:
        # Devices cannot be pickled, and another process may have others.
        return {k: v for k, v in vars(self).items() if k != "_uncut_sum"} | {"_mesh": None}

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def _lay_out(self, theta: np.ndarray) -> None:
        """Put the visits in blocks, for parameters near `theta`."""
        vars(self).pop("_uncut_sum", None)
        self._sequences: Sequences | None = None
        if self._has_latent_states or self.advancing:
            self._sequences = self._as_sequences(self._overlap)
            self._sum = self._summed(self._sequences.blocks, theta)
        else:
            self._sum = self._summed(interval_blocks(self.visits, self.design, self.graph), theta)

    @functools.cached_property
    def _uncut_sum(self) -> BlockSum:
        """The sum without windows, whose overlap is known to suffice only near the maximum."""
        if self._sequences is None or not self._sequences.repeated.any():
            return self._sum
        return self._summed(self._as_sequences(None).blocks)

    def _as_sequences(self, overlap: int | None) -> Sequences:
        model = self.graph, self.observation
        return sequence_blocks(self.visits, self.design, self.outcome, *model, self.steps, overlap)

    def _summed(self, blocks: list[Any], theta: np.ndarray | None = None) -> BlockSum:
        graph, observation = self.graph, self.observation
        sets, layout = observation.sets.astype(float), self.parameters.layout
        structure = Structure(graph.edges, graph.timed, sets, observation.measured, layout)
        depth = int(graph.distance[np.isfinite(graph.distance)].max())
        options, exact = plans(depth, bool(self.advancing)), bool(self.visits.exact.any())
        static = StaticOptions(options[0], observation.family, exact, self._stationary)
        typical = self.start if theta is None else theta
        is_trace = self._mesh is None and TraceSum.serves(blocks[0], observation.family)
        return (TraceSum if is_trace else BlockSum)(
            blocks, structure, options, static, typical, self._mesh
        )

    def _search_from(self, x: np.ndarray, progress: Progress | None) -> Optimum:
        report = progress and (lambda step, value: progress(step, value * self.unit))
        found = maximise(self.point, self.off_boundary(x), report, self.approximate_information())
        return self._with_exact_zeros(found)

    def _search_from_pilot(self, progress: Progress | None) -> Optimum | None:
        """For long records, the maximum near that of a few blocks, unless it is in doubt."""
        count = -(-PILOT_VISITS // self._sum.blocks[0].weight.size)
        is_cut = self._sequences is not None and self._sequences.repeated.any()
        if not (is_cut and 3 * count <= len(self._sum.blocks)):
            return None
        pilot = copy.copy(self)
        pilot._sum = self._sum.thinned(count)
        x = Model.search(pilot, progress).point.x
        while self._refined_for(x * self.scale):
            pass
        found = self._search_from(x, progress)
        return None if self._is_doubtful(found) else found

    def _resolved_steps(self, *thetas: np.ndarray) -> Steps:
        """Steps for `thetas`, and for effects of time of the usual size in either direction."""
        moving = 1 + np.flatnonzero(self.effects.using(self.advancing))
        varies = np.isin(np.arange(len(self.start)), self.parameters.layout.source.rates[:, moving])
        guesses = self.start + np.outer([-1, 1], EXPECTED_EFFECT * self.scale * varies)
        course = self.course_from(np.flatnonzero(~self.visits.last))
        return course.steps(np.vstack([guesses, *thetas]), 0.0, self.visits.gap[~self.visits.first])

    def _refined_for(self, theta: np.ndarray) -> bool:
        """Shorten the steps or lengthen the overlaps if `theta` needs it; say if it did."""
        if self.steps is not None and self._error_of(self.steps, theta) > ERROR_ALLOWED * TOLERANCE:
            finer = self._resolved_steps(theta)
            # Requiring more steps each time ends the refinement where no steps would do.
            if len(finer.interval) > len(self.steps.interval):
                self.steps = finer
                self._lay_out(theta)
                return True
        self._step_error = 0.0 if self.steps is None else self._error_of(self.steps, theta)
        if self._sequences is None or windows_agree(self._sum, self._sequences, theta):
            return False
        self._overlap *= 4
        self._lay_out(theta)
        return True

    def _error_of(self, steps: Steps, theta: np.ndarray) -> float:
        coefficients = self.parameters.layout.coefficients(theta).rates
        return largest_error(steps, np.asarray(coefficients), np.asarray(self.graph.edges.leave))

    def _starts_stationary(self, initial: Any) -> bool:
        has_one = np.isfinite(self.graph.distance).all() and not self.advancing
        if initial is None:
            alone = self._is_long and self.visits.first.sum() == 1 and not self.visits.certain[0]
            return bool(alone and has_one)
        if (asked := isinstance(initial, str) and initial == "stationary") and not has_one:
            raise InputError(
                "A stationary start needs rates that do not advance with time, and a way from "
                "every state to every other.",
                "Give initial as {state: probability}, or leave it out.",
            )
        return asked

    def _remarks_on_time(self) -> list[str]:
        clock, notes = self.table.columns.time, []
        if self.advancing:
            paces = [
                name if name == clock else f"{name} by {slope:.5g} for each unit of time"
                for name, slope in self.advancing.items()
            ]
            notes.append(f"Advancing between visits and in predictions: {'; '.join(paces)}.")
        if self._changing:
            notes.append(f"Held at each visit's value until the next: {', '.join(self._changing)}.")
        if self.advancing and self.effects.has_b_spline(self.advancing):
            notes.append("Predictions keep a B-spline level beyond the range of the data.")
        if self._step_error > ERROR_ALLOWED * TOLERANCE:
            notes.append(
                "The rates change too fast to be followed closely; an interval's probabilities "
                f"may be wrong by {min(self._step_error, 1.0):.0e}."
            )
        return notes

    def _read_covariates(self) -> None:
        """Set `design` and `outcome`, the columns that act on rates and outcomes at each visit."""
        visits, starts = self.visits, ~self.visits.last
        period = np.searchsorted(self.change_points.points, visits.time, side="right")
        later = period == np.arange(1, len(self.change_points.points) + 1)[:, None]
        columns, self._variables = design_at_visits(
            self.effects, self.table, visits, starts, self.advancing
        )
        self.design = np.vstack([columns, later])
        self._changing = [
            str(name)
            for name, column in self._variables.items()
            if name not in self.advancing and (column.ne(column.shift()) & ~visits.first).any()
        ]
        measured = ~np.isnan(visits.value)
        if self.observation.family and not (measured & starts).any():
            raise InputError(
                "No interval starts at a measured outcome; check the codes in outcomes."
            )
        where = measured if self.observation.family else starts
        self.outcome = design_at_visits(self.shifts, self.table, visits, where, {})[0]

    def _check_possible(self) -> None:
        """Refuse visits that no parameters can explain, though each pair of them is possible."""
        if np.isfinite(self.derivatives(self._starts.crude, False)[0]):
            return
        sequences = self._sequences or self._as_sequences(self._overlap)
        filtered = self._summed(sequences.blocks).each(sequence_filter, self._starts.slowed())
        increments = sequences.by_entry([increment for _, increment in filtered])
        impossible = sequences.visit[increments == -np.inf]
        for at in impossible[self.visits.real[impossible]][:1]:
            row, column = self.visits.row[at], self.table.columns.state
            self.table.refuse(
                row,
                f"{column} is {self.table.cell(column, row)}, which is impossible given the "
                "subject's earlier visits and the model. Correct the row, or allow more "
                "transitions, misclassifications or initial states.",
                ImpossibleError,
            )


@public
def panel(
    data: Any,
    *,
    subject: Any = None,
    time: Any,
    state: Any = None,
    transitions: Any,
    covariates: Any = None,
    held: Any = (),
    exact_entry: Any = (),
    exact_times: Any = False,
    level: float = 0.95,
    progress: Progress | None = None,
    **options: Any,
) -> PanelFit:
    """Fit a multi-state Markov model to panel data by maximum likelihood.

    Args:
        data: A DataFrame with one row for each visit, in any order.
        subject: The column that tells subjects apart. Without it, the visits are one record.
        time: The column of times: numbers, or dates, which count in years.
        state: The column of recorded states. If a row holds several visits, `time` and `state`
            are lists of columns.
        transitions: The (from, to) pairs between which a direct transition is possible, a square
            matrix whose nonzero entries mark them, or "all".
        covariates: A formula such as "age + sex", or `{(from, to): formula}`. The time, and any
            column that keeps step with it, advances between the visits.
        held: Covariates to freeze at each visit instead, as msm does.
        exact_entry: The absorbing states, such as death, whose time of entry is exact.
        exact_times: Whether each state lasted until the next row.
        level: The coverage of the intervals.
        progress: Called with the step's number and the log-likelihood, at each step.
        **options: `states`, `censored`, `misclassified`, `outcomes`, `trials`, `known`,
            `outcome_covariates`, `initial`, `change_points`, `weights`, `shared`, `fixed`, `start`,
            `mesh`: see `PanelModel`.
    """
    model = PanelModel(
        data,
        subject=subject,
        time=time,
        state=state,
        transitions=transitions,
        covariates=covariates,
        held=held,
        exact_entry=exact_entry,
        exact_times=exact_times,
        **options,
    )
    return model.fit(level=level, progress=progress)
