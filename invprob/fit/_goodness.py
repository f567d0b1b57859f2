"""Goodness of fit of a panel: observed against expected transitions, with a simulated p-value.

Each record is predicted from the subject's earlier ones, so the residuals of a subject are
uncorrelated. An exactly timed event ends its interval, whose planned length is then unknown. So
its expected number is the hazard summed over the time at risk, and a visit is predicted given that
no such event came first.

The null distribution of Pearson's statistic is simulated without refitting. Each cell gets Poisson
noise, which keeps rare cells as skewed as they are. That noise is given the covariance of the
residuals, less the part that fitting the parameters absorbs.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from invprob._model.errors import InputError
from invprob._model.results import Result, Table
from invprob.fit._blocks import groups
from invprob.fit._families import FAMILIES
from invprob.fit._forecast import as_matrices
from invprob.fit._model import apply_link

# Intervals fall into this many groups, and outcomes into this many ranges. More would thin the
# cells of a study of usual size.
GROUPS = 3
# In a row of fewer intervals, one early event leaves so little time at risk that its residual has
# a heavier tail than a Poisson count's.
FEWEST_IN_ROW = 15
# With this many simulated tables, a p-value near 0.05 is right to 0.005.
DRAWS = 1999
# Arrays over parameters, intervals and states, or over draws and cells, are kept to this size.
ENTRIES_AT_ONCE = 3_000_000
# By default the test takes at most this many intervals, so that a summary stays within a second.
USUAL_INTERVALS, FEWEST_INTERVALS = 5000, 500
# Competing exact events share their hazard as they share the probability of a part of the
# interval. With this many parts, the error of that is far below the noise of the counts.
PARTS_FOR_COMPETING_EVENTS = 4
# Slopes come from steps of this size, which balances truncation against rounding.
STEP = 1e-6
# With more rates than this, keeping a table's simulated rates above zero would take too long.
MOST_BOUNDED_RATES = 200


class GoodnessOfFit(Result):
    """Observed against expected transitions. Its plot shows the residuals.

    Attributes:
        statistic: Pearson's sum of squared residuals.
        expected_statistic: Its mean if the model is right; it stands for the degrees of freedom.
        p_value: The share of simulated tables that fit worse. NaN if there is nothing to test.
        table: For each cell, the observed and expected counts, Pearson's residual, and the range
            in which that lies 95% of the time if the model is right.
        scope: Which intervals were used, or why there is no test.
    """

    statistic: float
    expected_statistic: float
    p_value: float
    table: pd.DataFrame
    scope: str

    def headline(self) -> str:
        if np.isnan(self.p_value):
            return f"Goodness of fit: no test, because {self.scope}."
        doubt = " The model fits badly; goodness_of_fit() shows where." * int(self.p_value < 0.01)
        return (
            f"Goodness of fit of {self.scope}: Pearson {self.statistic:.1f} against "
            f"{self.expected_statistic:.1f} expected, simulated p = {self.p_value:.2g}.{doubt}"
        )

    def to_frame(self) -> pd.DataFrame:
        """The table of cells."""
        return self.table.copy()

    def _table(self) -> Table:
        return Table(dict(self.table.items()), {None: self.table.index})


class Predicted(NamedTuple):
    """For each interval and record: (..., intervals, records).

    Attributes:
        at_visit: The probability of the record, if the interval ends in a visit.
        hazard: The expected number of exactly timed moves into it.
        observed: 1 for the record that was made. A censored one is shared among its states.
    """

    at_visit: np.ndarray
    hazard: np.ndarray
    observed: np.ndarray


class Intervals:
    """The intervals between a model's visits, or of sampled subjects if there are over `most`.

    Attributes:
        visits: Their visits, of which those at the positions `after` end an interval.
        record: For each visit, its position in `labels`, or the number of labels if it has none.
    """

    def __init__(self, model: Any, estimate: np.ndarray, most: int, rng: Any) -> None:
        self._model, self._graph, observation = model, model.graph, model.observation
        real = np.flatnonzero(model.visits.real)
        first = model.visits.first[real]
        subject = first.cumsum() - 1
        nth = np.arange(len(real)) - np.flatnonzero(first)[subject]
        order = rng.permutation(subject[-1] + 1)
        lengths = (np.bincount(subject) - 1)[order]
        chosen = np.zeros(len(order), dtype=bool)
        chosen[order] = lengths.cumsum() - lengths < most
        kept = chosen[subject] & (nth <= most)
        self.is_sample, self._at, self._nth = not kept.all(), real[kept], nth[kept]
        self._subject = subject[kept]
        self.visits = visits = model.visits[self._at]
        self.after = after = np.flatnonzero(~visits.first)
        self._is_latent = observation.hidden or bool((visits.code >= self._graph.n).any())
        self._read_records()

        # Intervals with the same rates and length share their matrices.
        before, gap = self._at[after - 1], visits.gap[after]
        clock = model.visits.time[before] * bool(len(model.change_points.points))
        own = before if model.advancing else clock
        self._kind, example = groups(own, gap, *model.design[1:, before])
        self._course, self._gap = model.course_from(before[example]), gap[example]
        parts = PARTS_FOR_COMPETING_EVENTS if self._graph.timed.sum() > 1 else 1
        self._parts = [
            self._course.pieces(estimate, self._gap * k / parts, self._gap * (k + 1) / parts)
            for k in range(parts)
        ]

    def predicted(self, theta: np.ndarray) -> Predicted:
        """What each interval's end should be, for `theta` (batch, parameters)."""
        graph, visits, after = self._graph, self.visits, self.after
        exact, code = visits.exact[after, None], visits.code[after]
        steps = [pieces.transition(theta) for pieces in self._parts]
        jumps: Any = sum((p.rates(theta) * p.durations[..., None]).sum(-2) for p in self._parts)
        jumps, (records, likelihood, initial) = as_matrices(graph, jumps), self._emissions(theta)
        start = self._filtered(theta, steps, jumps, likelihood, initial)

        def moved(mass: np.ndarray | None, matrices: np.ndarray) -> np.ndarray:
            if mass is None:
                return matrices[:, self._kind, visits.code[after - 1]]
            return (mass[..., None, :] @ matrices[:, self._kind])[..., 0, :]

        mass, hazard = start, np.zeros(())
        for step in steps:
            mass = moved(mass, step)
            ended, mass = mass * graph.timed, mass * ~graph.timed
            risk = np.log1p(_total(ended) / np.maximum(_total(mass), 1e-300))
            hazard, mass = hazard + risk * _shares(ended), _shares(mass)
        assert mass is not None
        hazard = np.where(exact, moved(start, jumps), hazard)
        is_event = np.isin(code, np.flatnonzero(graph.timed))[:, None]
        is_visit = ~exact & ~is_event & self._allowed[after].any(-1, keepdims=True)
        at_visit = (mass[..., None, :] @ records)[..., 0, :] * is_visit
        hazard = (hazard[..., None, :] @ records)[..., 0, :]
        has_moved = (self.record[after] != self.record[after - 1]) & (code < graph.n)
        events = self._allowed[after] * has_moved[:, None]
        observed = np.where(is_visit, _shares(at_visit * self._allowed[after]), events)
        # An exact time says nothing checkable if the state that it starts from is not known.
        is_known = (visits.code[after - 1] < graph.n)[:, None] & (
            not self._model.observation.hidden
        )
        counted = np.where(exact, is_known, True)
        return Predicted(at_visit, hazard * counted, observed * counted)

    def _read_records(self) -> None:
        """Set `labels`, `record`, and for each visit the mask of records that it may stand for."""
        graph, observation, visits = self._graph, self._model.observation, self.visits
        sets = observation.sets.copy()
        sets[observation.anything] = False
        self.labels, self._allowed = list(graph.states), sets[visits.code]
        if observation.family is not None:
            is_measured, marked = ~np.isnan(visits.value), ~observation.measured
            self._cuts, ranges, names = _ranges(visits.value[is_measured], "outcome")
            self.labels = [*names, *(graph.states[i] for i in np.flatnonzero(marked))]
            outcomes = np.zeros((len(visits), len(names)), dtype=bool)
            outcomes[is_measured, ranges] = True
            # A label for measured states says that the outcome was in one of the ranges.
            labelled = self._allowed[:, ~marked].any(1) & (visits.code >= graph.n)
            outcomes[labelled] = True
            self._allowed = np.hstack([outcomes, self._allowed[:, marked]])
        is_single = self._allowed.sum(1) == 1
        self.record = np.where(is_single, self._allowed.argmax(1), len(self.labels))

    def _emissions(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By true state: each record's chance, each visit's likelihood, and the initial law."""
        model, visits, n = self._model, self.visits, self._graph.n
        observation, layout = model.observation, model.parameters.layout
        coefficients = layout.coefficients(theta)
        probabilities = layout.probabilities(coefficients.odds)
        errors, sets = probabilities[:, None, :n], observation.sets[visits.code].astype(float)
        if not observation.hidden:
            return np.eye(n), sets, np.ones((len(theta), 1, n))
        laws = np.array([model.initial_laws(row)[self._subject] for row in theta])
        initial = np.where(visits.certain[:, None], 1.0, laws)
        if observation.family is None:
            records = np.where(visits.certain[:, None, None], np.eye(n), errors)
            return records[:, self.after], (records @ sets[..., None])[..., 0], initial
        from scipy import special

        family, measured = FAMILIES[observation.family], observation.measured
        location = model.outcome.T[self._at] @ coefficients.location.mT
        shape = location, coefficients.spread[:, None], visits.trials[:, None]
        below = [family.cdf(special, cut, *shape) for cut in self._cuts]
        ranges = np.diff(np.stack([0 * location, *below, 1 + 0 * location], -1)) * measured[:, None]
        marks = np.broadcast_to(np.eye(n)[:, ~measured], (*location.shape, (~measured).sum()))
        is_measured = ~np.isnan(visits.value)[:, None]
        value = np.where(is_measured, visits.value[:, None], 1.0)
        logs = np.where(measured & (sets > 0), family.log_density(value, *shape), -1e300)
        logs = np.where(is_measured, logs, 0.0)
        likelihood = sets * np.exp(logs - logs.max(-1, keepdims=True))
        return np.concatenate([ranges, marks], -1)[:, self.after], likelihood, initial

    def _filtered(
        self,
        theta: np.ndarray,
        steps: list[np.ndarray],
        jumps: np.ndarray,
        likelihood: np.ndarray,
        initial: np.ndarray,
    ) -> np.ndarray | None:
        """The law of the true state at each interval's start, or None if that state is known."""
        if not self._is_latent:
            return None
        visits, after, n = self.visits, self.after, self._graph.n
        whole = np.eye(n)
        for step in steps:
            whole = whole @ step
        whole = whole[:, self._kind]
        if (exact := visits.exact[after]).any():
            final = np.exp(self._course.log_rates(theta, self._gap))
            held = np.exp(-jumps.sum(-1))[..., None] * (np.eye(n) + as_matrices(self._graph, final))
            whole = np.where(exact[:, None, None], held[:, self._kind], whole)
        law, nth = _shares(initial * likelihood), self._nth[after]
        order = np.argsort(nth, kind="stable")
        for now in np.split(order, np.flatnonzero(np.diff(nth[order])) + 1):
            ahead = (law[:, after[now] - 1, None] @ whole[:, now])[..., 0, :]
            law[:, after[now]] = _shares(ahead * likelihood[..., after[now], :])
        return law[:, after - 1]


def usual_intervals(model: Any) -> int:
    """How many intervals the test can take in about a second."""
    affordable = ENTRIES_AT_ONCE // ((len(model.names) + 1) * model.graph.n**2)
    return int(np.clip(affordable, FEWEST_INTERVALS, USUAL_INTERVALS))


def goodness_of_fit(
    model: Any,
    theta: np.ndarray,
    root: np.ndarray,
    by: Any,
    most: int,
    rng: np.random.Generator,
    is_table: bool,
) -> GoodnessOfFit:
    """The test at the estimate `theta`, whose covariance is `root @ root.T`.

    `is_table` says that the data are tables of counts, and that the parameters are log rates.
    """
    intervals = Intervals(model, theta, most, rng)
    visits, after, labels = intervals.visits, intervals.after, intervals.labels
    title, group, names = _grouping(model, intervals, by, is_table)
    rows, row = np.unique(intervals.record[after - 1] * len(names) + group, return_inverse=True)
    weight = visits.weight[after, None]

    def summed(values: np.ndarray) -> np.ndarray:
        """The weighted sums of (intervals, records) over each row of the table."""
        cells = row[:, None] * len(labels) + np.arange(len(labels))
        return np.bincount(cells.ravel(), (weight * values).ravel()).reshape(len(rows), -1)

    at_visit, hazard, seen = (part[0] for part in intervals.predicted(theta[None]))
    observed, expected = summed(seen), summed(at_visit + hazard)
    is_possible = expected > 1e-12 * expected.sum()
    inverse_sd = is_possible / np.sqrt(np.where(is_possible, expected, 1.0))
    residuals = (observed - expected) * inverse_sd
    # Sharing a censored record among its states takes away the variance within them.
    covariance = np.stack(
        [summed(seen * seen[:, [j]] - at_visit * at_visit[:, [j]]) for j in range(len(labels))], -1
    )
    covariance += (expected - observed)[..., None] * np.eye(len(labels))
    covariance *= inverse_sd[:, None] * inverse_sd[..., None]

    rates = np.exp(theta) if is_table and 0 < len(theta) <= MOST_BOUNDED_RATES else None
    if rates is None:
        steps = STEP / np.linalg.norm(root / model.scale[:, None], axis=0)
        nudged = theta + (root * steps).T
    else:
        steps = STEP * np.maximum(rates, 0.01 / visits.gap.max())
        nudged = apply_link(rates + np.diag(steps), "log")
    slopes = np.zeros((len(steps), *expected.shape))
    width = max(1, ENTRIES_AT_ONCE // (len(after) * model.graph.n * len(labels)))
    for k in range(0, len(steps), width):
        parts = intervals.predicted(nudged[k : k + width])
        slopes[k : k + width] = list(map(summed, parts.observed - parts.at_visit - parts.hazard))
    slopes = (slopes * inverse_sd - residuals) / steps[:, None, None]
    null = _null_residuals(expected * is_possible, covariance, slopes, rates, rng)[:, is_possible]

    lower, upper = np.quantile(null, [0.025, 0.975], axis=0)
    source, part = np.divmod(rows, len(names))
    i, j = np.nonzero(is_possible)
    unknown = "unknown" if "unknown" not in labels else "(unknown)"
    known = pd.Index([*labels, unknown], tupleize_cols=False)
    levels, codes = [known, known, names], [source[i], j, part[i]]
    index = pd.MultiIndex(levels, codes, names=["from", "to", title])
    columns = {"observed": observed, "expected": expected, "residual": residuals}
    table = pd.DataFrame({name: cells[is_possible] for name, cells in columns.items()}, index)
    table = table.assign(lower=lower, upper=upper).iloc[np.lexsort((part[i], j, source[i]))]
    statistic, simulated = float((residuals**2).sum()), (null**2).sum(1)
    p_value = (1 + (simulated >= statistic).sum()) / (1 + len(simulated))
    scope = f"a sample of {len(after):,} intervals" if intervals.is_sample else "the transitions"
    if not len(table):
        p_value, scope = np.nan, "no exactly timed interval starts from a known state"
    elif simulated.mean() < 1e-3 and statistic < 1e-3:
        p_value, scope = np.nan, "the model has a parameter for every count"
    return GoodnessOfFit(statistic, float(simulated.mean()), float(p_value), table, scope)


def _null_residuals(
    expected: np.ndarray,
    covariance: np.ndarray,
    slopes: np.ndarray,
    rates: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Pearson's residuals as they would be after a fit to new data: (draws, rows, records).

    `covariance` is theirs within each row at the true parameters. `slopes` is their change for one
    standard error along each principal axis of the estimate; or, if the `rates` of a table of
    counts are given, their derivative in each of those.
    """
    variances, axes = np.linalg.eigh(covariance)
    # A row's total is fixed by the number of its visits, which leaves only rounding on one axis.
    varies = variances > 1e-8
    sd = np.sqrt(np.where(varies, variances, 1.0))
    colour, whiten = ((axes * (varies * s)[:, None]) @ axes.mT for s in (sd, 1 / sd))
    white_slopes = (slopes[..., None, :] @ whiten).reshape(len(slopes), expected.size)
    draws = int(np.clip(ENTRIES_AT_ONCE // expected.size, DRAWS // 10, DRAWS))
    # Beyond this mean a Poisson count is as good as normal, and NumPy could not draw it.
    means = np.minimum(expected, 1e12).ravel()
    noise = (rng.poisson(means, (draws, len(means))) - means) / np.sqrt(np.maximum(means, 1e-300))
    if rates is None:
        _, absorbed, directions = np.linalg.svd(white_slopes, full_matrices=False)
        shrinkage = 1 - np.sqrt(np.maximum(1 - absorbed**2, 0.0))
        noise -= (noise @ directions.T * shrinkage) @ directions
    else:
        from scipy.optimize import nnls

        # A table's rates are often near zero, where a refit can move them one way only.
        sizes = np.linalg.norm(white_slopes, axis=1, keepdims=True)
        effects = -(white_slopes / np.maximum(sizes, 1e-300)).T
        targets = noise[: max(DRAWS // 10, DRAWS * 50**2 // len(rates) ** 2)] - rates @ white_slopes
        noise = np.array([y - effects @ nnls(effects, y, maxiter=10_000)[0] for y in targets])
    return (noise.reshape(-1, *expected.shape).swapaxes(0, 1) @ colour).swapaxes(0, 1)


def _grouping(
    model: Any, intervals: Intervals, by: Any, is_table: bool
) -> tuple[Any, np.ndarray, list[str]]:
    """What the intervals are grouped by, the group of each, and the groups' names."""
    visits, after = intervals.visits, intervals.after
    if is_table:
        if by is not None:
            raise InputError("Counts are grouped by their interval.", "Leave out by.")
        lengths, group = np.unique(visits.gap[after], return_inverse=True)
        return "interval", group, [str(length) for length in lengths.tolist()]
    if by is None:
        values, by = visits.time[after - 1], "start"
        # An exact event decides its interval's length, so lengths would sort the outcomes.
        if not (np.ptp(values) or visits.exact.any() or model.graph.timed.any()):
            values, by = visits.gap[after], "interval"
        return by, *_pooled(values, intervals.record[after - 1])
    column = model.table.column(by).iloc[visits.row[after - 1]]
    if column.dtype.kind in "iuf" and np.isfinite(column.to_numpy(float, na_value=np.nan)).all():
        return by, *_ranges(column.to_numpy(float))[1:]
    group, names = pd.factorize(column.astype(str), use_na_sentinel=False)
    if len(names) > 10 * GROUPS:
        raise InputError(
            f"by is {by!r}, which has {len(names)} values.",
            f"Name a column of at most {10 * GROUPS} labels, or of numbers with none missing.",
        )
    return by, group, list(map(str, names))


def _ranges(values: np.ndarray, name: str = "") -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Ranges with about equal shares of the values: their tops, each value's, and their names."""
    cuts = np.unique(values)
    if len(cuts) > GROUPS:
        cuts = np.unique(np.quantile(values, np.arange(1, GROUPS + 1) / GROUPS, method="lower"))
    which = np.searchsorted(cuts[:-1], values)
    ends = [(values[which == k].min(), top) for k, top in enumerate(cuts)]
    return cuts[:-1], which, [f"{name} {text}".strip() for text in _range_names(ends)]


def _pooled(values: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each value's range and the ranges' names. For each source, a thin range joins a neighbour."""
    which = _ranges(values)[1]
    first, last = which.copy(), which.copy()
    for own in (source == record for record in np.unique(source)):
        while len((rows := np.unique_counts(first[own])).values) > 1:
            if rows.counts[thinnest := rows.counts.argmin()] >= FEWEST_IN_ROW:
                break
            joined = own & np.isin(first, rows.values[max(thinnest - 1, 0) :][:2])
            first[joined], last[joined] = first[joined].min(), last[joined].max()
    spans, group = np.unique(np.column_stack([first, last]), axis=0, return_inverse=True)
    ends = [(values[which == low].min(), values[which == high].max()) for low, high in spans]
    return group, _range_names(ends)


def _range_names(ends: list[tuple[float, float]]) -> list[str]:
    """The ends of each range, with enough digits to tell the ranges apart."""
    for digits in (4, 8, 17):
        names = [" to ".join(dict.fromkeys(f"{end:.{digits}g}" for end in pair)) for pair in ends]
        if len(set(names)) == len(names):
            break
    return names


def _total(mass: np.ndarray) -> np.ndarray:
    return mass @ np.ones((mass.shape[-1], 1))


def _shares(mass: np.ndarray) -> np.ndarray:
    return mass / np.maximum(_total(mass), 1e-300)
