"""Any parameters of a generator, fitted to spectra measured at one or more times."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import pandas as pd

from invprob._model.arrays import Array
from invprob._model.errors import InputError, LimitError
from invprob._model.labels import label
from invprob._model.noise import Noise, as_noise
from invprob.fit._experiment import Experiment
from invprob.fit._guesses import Scan, Unknowns
from invprob.fit._model import Model, Quantity
from invprob.fit._optimise import Progress
from invprob.fit._result import Fit
from invprob.fit._uncertainty import differentiated

MOST_UNKNOWN_AMOUNTS = 300


class Measured(NamedTuple):
    """The data, aligned with their noise."""

    noise: Noise
    data: Array


class SnapshotFit(Fit):
    """Parameters fitted to spectra. Its plot shows the data and the fitted spectra."""

    @property
    def params(self) -> Any:
        """The fitted parameters, in the form of the guess."""
        return self.model.experiment.parts(self.theta)[0]

    @property
    def generator(self) -> Any:
        """The generator at the fitted parameters."""
        return self.model.experiment.parts(self.theta)[1]

    @property
    def initial(self) -> np.ndarray:
        """The spectrum at time 0."""
        return np.asarray(self.model.experiment.parts(self.theta)[2])

    @property
    def times(self) -> np.ndarray:
        """The time of each snapshot."""
        return np.asarray(self.model.experiment.parts(self.theta)[3])

    def expected(self) -> pd.DataFrame:
        """The signal that the fit expects, background aside, in each snapshot and channel."""
        model = self.model
        signal = model.measured.noise.expected(_spectra(self.theta, model.experiment))
        index = pd.Index(np.broadcast_to(self.times, len(signal)), name="time")
        return pd.DataFrame(np.asarray(signal), index, model.channels and list(model.channels))

    @property
    def misfit(self) -> float:
        """Chi-square, or the deviance of counts: near the readings less the parameters if good."""
        noise, data = self.model.measured
        return float(noise.misfit(self.expected().to_numpy(), data).sum())


class SnapshotModel(Model):
    """The likelihood of measured spectra. It takes the arguments of `fit.snapshots`.

    Its parameter vector holds the logarithm of each positive parameter, and the others as they are.
    """

    def __init__(
        self,
        generator: Callable[[Any], Any],
        guess: Any,
        data: Any,
        times: Any,
        *,
        initial: Any,
        noise: Any,
        positive: Any = None,
    ) -> None:
        if not callable(generator):
            raise InputError("generator must be a function from the parameters to a generator.")
        unknowns, values = Unknowns.of(guess)
        trial = Experiment(generator, unknowns, initial, 1.0 if times is None else times)
        _, G, first, moments = trial.parts(values)
        unknowns = unknowns.with_positive(values, positive, lambda x: trial.jumps(x) >= 0)
        noise, data, self.channels = as_noise(noise).bind(data, G.states, G.n, "data")
        data = data.reshape(-1, data.shape[-1]) if data.ndim < 2 else data
        counts = {len(moments), len(first) if first.ndim > 1 else 1} - {1, len(data)}
        if (
            data.ndim > 2
            or first.ndim > 2
            or counts
            or (len(moments) < len(data) and times is None)
        ):
            raise InputError(
                f"data has shape {data.shape}, but there are {len(moments)} times and initial has "
                f"shape {first.shape}; give one row of data for each time."
            )
        self.measured = Measured(noise, data)
        fixed = (
            x if x is None or callable(x) else y for x, y in ((initial, first), (times, moments))
        )
        self.experiment = Experiment(generator, unknowns, *fixed)
        quantities, start = unknowns.quantities(), unknowns.pack(values)
        if times is None:
            quantities.append(Quantity("elapsed time", "time", "log"))
            start = np.append(start, 0.0)
        scannable = len(start)
        if initial is None:
            quantities += [
                Quantity(f"initial {label(G.states, i)}", "amount", "log") for i in range(G.n)
            ]
            start = np.append(start, np.log(self._first_amounts(G.n, moments)))
        self.quantities = [q._replace(parameter=k) for k, q in enumerate(quantities)]
        self.names = tuple(q.name for q in quantities)
        self.fingerprint = (np.isfinite(data).sum(), np.nansum(data))
        logged = np.array([q.link == "log" for q in quantities], dtype=bool)
        self._guess = start
        scan = Scan(
            lambda x: float(self._evaluated(x, False)[0]), self.experiment.jumps, start, logged
        )
        self.start = scan.run(scannable)
        self.scale = np.where(logged | (self.start == 0), 1.0, abs(self.start))
        self.scale = self._widened_scale(logged)

    def fit(self, *, level: float = 0.95, progress: Progress | None = None) -> SnapshotFit:
        """The maximum-likelihood fit; `progress(step, loglik)` is called at each step."""
        return SnapshotFit._of(self, level, progress)

    def loglik(self, theta: Array) -> Array:
        """The log-likelihood: a pure JAX function of the parameter vector."""
        return _compiled_loglik(self.vector(theta), self.experiment, self.measured)

    def derivatives(self, theta: np.ndarray, second: bool) -> tuple[float, np.ndarray, Any]:
        def gradient(thetas: np.ndarray) -> np.ndarray:
            return np.array([self._evaluated(one, True)[1] for one in thetas])

        value, slope = self._evaluated(theta, True)
        # Differences of the exact gradient keep ten digits, at a third of the compilation.
        hessian = (
            differentiated(gradient, theta / self.scale, self.scale)[1] / self.scale
            if second
            else None
        )
        return float(value), np.asarray(slope), hessian

    def reported(self, theta: np.ndarray) -> np.ndarray:
        return theta

    def other_starts(self, troubled: bool) -> Iterator[np.ndarray]:
        if not np.array_equal(self.start, self._guess) and troubled:
            yield self._guess

    def description(self) -> str:
        data = self.measured.data
        return f"{len(data)} snapshot(s) with {np.isfinite(data).sum():,} readings"

    def _evaluated(self, theta: np.ndarray, gradient: bool) -> Any:
        return _slope(theta, self.experiment, self.measured, np.bool_(gradient))

    def _first_amounts(self, n: int, times: Array) -> np.ndarray:
        """The earliest snapshot, flattened a little so that no amount starts at zero."""
        if n > MOST_UNKNOWN_AMOUNTS:
            raise LimitError(
                f"An unknown initial spectrum may have {MOST_UNKNOWN_AMOUNTS} states, not {n}; "
                "give initial as a function of a few parameters."
            )
        noise, data = self.measured
        seen = np.maximum(np.asarray(data)[np.argmin(times)], 0.0)
        even = np.nansum(seen) / np.sum(np.asarray(noise.expected(np.ones(n)))[~np.isnan(seen)])
        even = even if 0 < even < np.inf else 1.0
        own = np.where(np.isnan(seen), even, seen) if noise.response is None else np.full(n, even)
        return 0.9 * own + 0.1 * even

    def _widened_scale(self, logged: np.ndarray) -> np.ndarray:
        """A signed parameter that starts near zero takes its scale from the data's precision."""
        if logged.all():
            return self.scale
        with np.errstate(divide="ignore", invalid="ignore"):
            error = abs(np.diag(self.derivatives(self.start, True)[2])) ** -0.5
        known = ~logged & (error > 0) & (error < 1e6 * self.scale)
        return np.where(known, np.maximum(abs(self.start), 10 * error), self.scale)


def snapshots(
    generator: Callable[[Any], Any],
    guess: Any,
    data: Any,
    times: Any,
    *,
    initial: Any,
    noise: Any,
    positive: Any = None,
    level: float = 0.95,
    progress: Progress | None = None,
) -> SnapshotFit:
    """Fit the parameters of a generator to spectra measured at one or more times.

    Args:
        generator: A JAX function from the parameters to a generator, a matrix or a `Schedule`.
        guess: The parameters' names; or rough values, as `{name: number or array}` or an array.
            The search tries other powers of ten and the other sign.
        data: One measured spectrum for each time, states last; NaN where nothing was measured.
        times: The times since `initial`; or a function of the parameters that gives them; or None
            for one snapshot whose time is unknown.
        initial: The spectrum at time 0, or one for each snapshot; or a function of the parameters
            that gives it; or None if every amount is unknown.
        noise: `invprob.Gaussian(...)` or `invprob.Poisson()`.
        positive: The names of the parameters that cannot be negative. By default, those whose
            negative value would make the generator, the times or the initial spectrum invalid.
        level: The coverage of the intervals.
        progress: Called with the step's number and the log-likelihood, at each step.
    """
    model = SnapshotModel(
        generator, guess, data, times, initial=initial, noise=noise, positive=positive
    )
    return model.fit(level=level, progress=progress)


def _loglik(theta: Array, experiment: Experiment, measured: Measured) -> Array:
    return measured.noise.loglik(experiment.spectra(theta), measured.data).sum()


_compiled_loglik = eqx.filter_jit(_loglik)


@eqx.filter_jit
def _slope(theta: Array, experiment: Experiment, measured: Measured, wanted: Array) -> Any:
    """The log-likelihood, and its gradient if `wanted`: one program, to be compiled once."""
    value, pullback = jax.vjp(lambda theta: _loglik(theta, experiment, measured), theta)
    return value, jax.lax.cond(wanted, lambda: pullback(1.0)[0], lambda: 0 * theta)


@eqx.filter_jit
def _spectra(theta: Array, experiment: Experiment) -> Array:
    return experiment.spectra(theta)
