"""The likelihood of spectra measured at one or more times, and its derivatives.

Compiling a gradient takes longer than most whole fits. So a model of few parameters and states is
differentiated by differences of plain solves, and only a larger or much-used one by JAX.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from invprob._core.flow.problem import field_of
from invprob._model.arguments import align_rows
from invprob._model.arrays import Array, checked, is_traced, real_array
from invprob._model.backend import compiled
from invprob._model.errors import InputError, InvprobError, LimitError
from invprob._model.flow import Flow
from invprob._model.labels import label
from invprob._model.noise import Poisson, as_noise
from invprob._model.public import public
from invprob.fit._differences import Differences
from invprob.fit._experiment import Experiment, Measured, Parts, padded
from invprob.fit._guess import MagnitudeSearch, UserParameters
from invprob.fit._histograms import by_species, histograms_of
from invprob.fit._inference import value_and_jacobian
from invprob.fit._model import Model, Quantity
from invprob.fit._optimise import ApproximateInformation, Optimum, Progress
from invprob.fit._snapshot_checks import Check, check_of, notes_on

# Each unknown amount is a parameter, and the Hessian costs two gradients for each.
MOST_UNKNOWN_AMOUNTS = 300
# Differences cost some solves for each parameter, which beyond these sizes outweighs compiling.
_MOST_DIFFERENCED_PARAMETERS, _MOST_DIFFERENCED_STATES = 8, 512
# This many plain solves take about as long as compiling, so later fits of that model compile.
_SOLVES_WORTH_COMPILING = 4000
# A fit that misses its data may be a local maximum, so this many random starts are tried too.
_RANDOM_STARTS = 2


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
        noise: Any = None,
        species: Any = None,
        cells: Any = None,
        positive: Any = None,
    ) -> None:
        if not callable(generator):
            raise InputError("generator must be a function from the parameters to a generator.")
        parameters, values = UserParameters.of(guess)
        # Nothing changes from a steady state, so the time since it is no parameter.
        times = 0.0 if times is None and isinstance(initial, str) else times
        states = getattr(generator(parameters.unpack(values)), "states", None)
        named = by_species(data, species, states)
        tables = {"data": data} if named is None else {f"data[{k!r}]": v for k, v in named.items()}
        _, (*aligned, initial, times, cells) = align_rows(
            {**tables, "initial": initial}, {"times": times, "cells": cells}
        )
        trial = Experiment(generator, parameters, initial, 1.0 if times is None else times)
        parts = trial.parts(values)
        if is_traced(parts.process, parts.initial, parts.times):
            raise InputError(
                "Only the data, cells and noise of a snapshot model can be traced.",
                "Build the model outside jit and vmap, and trace its loglik.",
            )
        parameters = parameters.with_positive(values, positive, lambda x: trial.jumps(x) >= 0)
        data = aligned[0] if named is None else dict(zip(named, aligned, strict=True))
        cells, bins = self._read(data, named is not None, noise, cells, parts)
        self._require_rows(parts, cells, times is None)
        origin, moments = (
            x if x is None or callable(x) or isinstance(x, str) else np.array(y)
            for x, y in ((initial, parts.initial), (times, parts.times))
        )
        self.experiment = Experiment(generator, parameters, origin, moments, cells, bins)
        n = parts.initial.shape[-1]
        self._padded = padded(self.experiment, self.measured, n)
        self.has_traced_data = is_traced(self.measured, cells)
        quantities, start = parameters.quantities(), parameters.pack(values)
        if times is None:
            quantities.append(Quantity("elapsed time", "time", "log"))
            start = np.append(start, 0.0)
        scannable = len(start)
        if initial is None:
            quantities += [
                Quantity(f"initial {label(parts.states, i)}", "amount", "log") for i in range(n)
            ]
            start = np.append(start, np.log(self._first_amounts(n, parts.times)))
        self.quantities = [q._replace(parameter=k) for k, q in enumerate(quantities)]
        self.names = tuple(q.name for q in quantities)
        logged = np.array([q.link == "log" for q in quantities], dtype=bool)
        self._guess = self.start = start
        # The likelihood is divided by this when the data scatter more than their noise allows.
        self.dispersion, self._is_missed = 1.0, False
        if not self.has_traced_data:
            self.checksum = (np.isfinite(self.measured.data).sum(), np.nansum(self.measured.data))
            self._choose_derivatives(parts)
            scan = MagnitudeSearch(self._value, self.experiment.jumps, start, logged)
            self.start = scan.run(scannable)
        self.scale = np.where(logged | (self.start == 0), 1.0, abs(self.start))
        self.scale = self.scale if self.has_traced_data else self._widened_scale(logged)

    def _read(self, data: Any, are_histograms: bool, noise: Any, cells: Any, parts: Parts) -> Any:
        """Set `measured` and `channels`, and return the experiment's `cells` and `bins`."""
        n, bins = parts.initial.shape[-1], None
        if cells is not None:
            cells = real_array(cells, "cells").reshape(-1, 1) * 1.0
            cells = checked(
                cells, (cells > 0) & (cells < np.inf), lambda _: "cells must be above 0."
            )
        if not are_histograms:
            noise, data, self.channels = as_noise(noise).bind(data, parts.states, n, "data")
        elif noise is not None:
            raise InputError("The noise of a histogram is that of counting.", "Leave out noise=.")
        else:
            data, cells, bins, self.channels = histograms_of(data, cells, parts.states)  # type: ignore[arg-type]
            noise = Poisson().bind(np.ones(data.shape[-1]), None, data.shape[-1])[0]
        measured = Measured(noise, data.reshape(-1, data.shape[-1]) if data.ndim < 2 else data)
        self.measured = jax.tree.map(lambda x: x if is_traced(x) else np.array(x), measured)
        return cells, bins

    def _require_rows(self, parts: Parts, cells: Any, has_unknown_time: bool) -> None:
        (noise, data), first, moments = self.measured, parts.initial, parts.times
        counts = {len(moments), len(first) if first.ndim > 1 else 1} - {1, len(data)}
        if data.ndim > 2 or first.ndim > 2 or counts or (has_unknown_time and len(data) > 1):
            raise InputError(
                f"data has shape {data.shape}, but there are {len(moments)} times and initial has "
                f"shape {first.shape}; give one row of data for each time."
                + " For several data sets, use jax.vmap."
                * (data.ndim > 2)
            )
        batches = {f"The noise's {name}": batch for name, batch in noise.batches().items()}
        for name, batch in (batches | {"cells": np.shape(cells)[:1]}).items():
            if batch not in ((), (1,), (len(data),)):
                raise InputError(
                    f"{name} has {batch} rows, for {len(data)} snapshots.",
                    "Give one row for each snapshot, or one for all.",
                )

    def _choose_derivatives(self, parts: Parts) -> None:
        experiment = self._padded[0]
        self._velocity: Any = None
        self._solves = _solves_so_far(id(experiment.generator), experiment.parameters)
        is_small = (
            len(self.names) <= _MOST_DIFFERENCED_PARAMETERS
            and parts.initial.shape[-1] <= _MOST_DIFFERENCED_STATES
            and self._solves[0] < _SOLVES_WORTH_COMPILING
        )
        # Differences also see a parameter that moves a jump in a flow's F, which JAX does not.
        is_flow = isinstance(flow := parts.process, Flow)
        self._uses_differences = is_small or is_flow or not self._can_trace(experiment.parts)
        self._latest: Differences | None = None

        def velocity(theta: Array, t: Array, p: Array) -> Array:
            return jnp.asarray(experiment.parts(theta).process.F(t, p), float)

        if is_flow and field_of(flow, flow.start, parts.initial).uses_jax:
            # Otherwise F would be compiled again for each value of the parameters.
            p = np.ones(parts.initial.shape[-1])
            can_trace = self._can_trace(
                lambda theta: velocity(theta, 0.0 * theta[0], jnp.asarray(p))
            )
            self._velocity = jax.jit(velocity) if can_trace else None

    def _can_trace(self, function: Callable[[Any], Any]) -> bool:
        try:
            jax.eval_shape(lambda theta: (function(theta), None)[1], self.start)
        except (TypeError, ValueError):
            return False
        return True

    @public
    def fit(self, *, level: float = 0.95, progress: Progress | None = None) -> Any:
        """The maximum-likelihood fit; `progress(step, loglik)` is called at each step."""
        from invprob.fit._snapshots import SnapshotFit, traced_fit

        if self.has_traced_data:
            return traced_fit(self.start, self.scale, *self._padded)
        return SnapshotFit._of(self, level, progress)

    @public
    def loglik(self, theta: Any) -> Array:
        """The log-likelihood: a pure JAX function of the parameter vector."""
        return _compiled_loglik(self.vector(theta), *self._padded)[0]

    def derivatives(self, theta: np.ndarray, second: bool) -> tuple[float, np.ndarray, Any]:
        method = self._by_differences if self._uses_differences else self._by_jax
        value, slope, hessian = method(theta, second)
        hessian = hessian / self.dispersion if second else None
        return float(value) / self.dispersion, np.asarray(slope) / self.dispersion, hessian

    def _by_jax(self, theta: np.ndarray, second: bool) -> Any:
        def gradient(thetas: np.ndarray) -> np.ndarray:
            return np.array([_value_and_gradient(x, *self._padded, np.True_)[1] for x in thetas])

        value, slope, _ = _value_and_gradient(theta, *self._padded, np.True_)
        if not second:
            return value, slope, None
        # Differences of the exact gradient keep ten digits, and compile in a third of the time
        # that exact second derivatives would.
        return (
            value,
            slope,
            value_and_jacobian(gradient, theta / self.scale, self.scale)[1] / self.scale,
        )

    def approximate_information(self) -> ApproximateInformation | None:
        def gauss_newton(x: np.ndarray) -> np.ndarray:
            signal = self._differences_at(x * self.scale)
            curvature = self._chained(signal.value, signal.rough_jacobian)[3]
            return self._information(curvature / self.dispersion)

        return gauss_newton if self._uses_differences else None

    def _by_differences(self, theta: np.ndarray, second: bool) -> Any:
        signal = self._differences_at(theta)
        jacobian = signal.jacobian if second else signal.rough_jacobian
        value, scores, slope, curvature = self._chained(signal.value, jacobian)
        return value, slope, curvature + signal.hessian_of(scores) if second else None

    def _differences_at(self, theta: np.ndarray) -> Differences:
        if self._latest is None or not np.array_equal(self._latest.x, theta):
            self._latest = Differences(self.signal, theta.copy(), self.scale)
        return self._latest

    def _chained(self, signal: np.ndarray, jacobian: np.ndarray) -> Any:
        return chain_rule(signal, jacobian, *self._padded[1:])

    def _value(self, theta: np.ndarray) -> float:
        if not self._uses_differences:
            return float(_value_and_gradient(theta, *self._padded, np.False_)[0])
        signal = self.signal(theta)
        return float(self._chained(signal, np.zeros((len(theta), *signal.shape)))[0])

    def signal(self, theta: np.ndarray) -> np.ndarray:
        """The signal in each channel of each snapshot, padding included; NaN if there is none."""
        experiment, (noise, data), _ = self._padded
        if not self._uses_differences:
            return _value_and_gradient(theta, *self._padded, np.False_)[2]
        self._solves[0] += 1
        try:
            with np.errstate(all="ignore"):
                parts = experiment.parts(theta)
                if self._velocity is not None:
                    F = partial(self._compiled_velocity, theta, parts.process.F)
                    parts = parts._replace(process=dataclasses.replace(parts.process, F=F))
                amounts = np.asarray(experiment.amounts(parts))
                return np.broadcast_to(noise.expected(amounts), data.shape)
        except InvprobError:
            return np.full(data.shape, np.nan)

    def _compiled_velocity(self, theta: np.ndarray, F: Any, t: Any, p: np.ndarray) -> np.ndarray:
        # Any other kind of time is a probe of how F uses it, and must reach F itself.
        return np.asarray(self._velocity(theta, t, p) if type(t) is np.float64 else F(t, p))

    def fitted(self, theta: np.ndarray) -> np.ndarray:
        """The signal that each snapshot is expected to show, background aside."""
        rows, channels = self.measured.data.shape
        return np.array(self.signal(theta)[:rows, :channels])

    def check(self, found: Optimum) -> Check:
        """How well the model fits at an optimum."""
        signal = self.fitted(found.point.x * self.scale)
        return check_of(self.measured, signal, self.experiment.bins, found.point.information)

    def notes(self, theta: np.ndarray) -> list[str]:
        """What the fit at `theta` assumes of its histograms and its reactions' limits."""
        return notes_on(self.experiment, self.measured, self.channels, theta)

    def reported(self, theta: np.ndarray) -> np.ndarray:
        return theta

    def _is_doubtful(self, found: Optimum) -> bool:
        self._is_missed = found.point.finite and self.check(found).is_hopeless
        return self._is_missed or super()._is_doubtful(found)

    def other_starts(self, doubtful: bool) -> Iterator[np.ndarray]:
        if not np.array_equal(self.start, self._guess) and doubtful:
            yield self._guess
        rng = np.random.default_rng(0)
        for _ in range(_RANDOM_STARTS * self._is_missed):
            yield self.start + self.scale * rng.normal(size=len(self.start))

    def description(self) -> str:
        data = self.measured.data
        if self.experiment.bins is not None:
            return f"Histograms of {np.nansum(data):,.0f} cells at {len(data)} time(s)"
        return f"{len(data)} snapshot(s) with {np.isfinite(data).sum():,} readings"

    def _first_amounts(self, n: int, times: Array) -> np.ndarray:
        """The earliest snapshot, flattened a little so that no amount starts at zero."""
        if n > MOST_UNKNOWN_AMOUNTS:
            raise LimitError(
                f"An unknown initial spectrum may have {MOST_UNKNOWN_AMOUNTS} states, not {n}; "
                "give initial as a function of a few parameters."
            )
        if self.experiment.cells is not None or self.has_traced_data:
            raise InputError(
                "initial=None does not go with cells, histograms or traced data.",
                "Give initial as a function of a few parameters.",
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
        known, self._latest = ~logged & (error > 0) & (error < 1e6 * self.scale), None
        return np.where(known, np.maximum(abs(self.start), 10 * error), self.scale)


@lru_cache(64)
def _solves_so_far(*model: Any) -> list[int]:
    """A running total for each recent model."""
    return [0]


def signal_loglik(signal: Array, measured: Measured, real: Array) -> Array:
    """The log-likelihood of the `real` snapshots, given the signal in each of their channels."""
    noise, data = measured
    return jnp.where(real, noise.replaced({"response": None}).loglik(signal, data), 0.0).sum()


@compiled
def chain_rule(signal: Array, jacobian: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
    """The log-likelihood, its slopes in the signal and in theta, and Gauss-Newton's Hessian."""
    (value, scores), bend = jax.linearize(
        jax.value_and_grad(lambda x: signal_loglik(x, *data)), signal
    )
    slope, bent = jax.vmap(bend)(jacobian)
    return value, scores, slope, jnp.einsum("itc,jtc->ij", jacobian, bent)


def signal_at(theta: Array, experiment: Experiment, measured: Measured) -> Array:
    """The signal in each channel of each snapshot, for JAX to trace."""
    amounts = experiment.amounts(experiment.parts(theta))
    return jnp.broadcast_to(measured.noise.expected(amounts), measured.data.shape)


def _loglik(theta: Array, experiment: Experiment, measured: Measured, real: Array) -> Any:
    signal = signal_at(theta, experiment, measured)
    return signal_loglik(signal, measured, real), signal


_compiled_loglik = compiled(_loglik)


@compiled
def _value_and_gradient(
    theta: Array, experiment: Experiment, measured: Measured, real: Array, wanted: np.bool_
) -> Any:
    """The log-likelihood, its gradient if `wanted`, and the signal, all from one program."""
    value, pullback, signal = jax.vjp(
        lambda theta: _loglik(theta, experiment, measured, real), theta, has_aux=True
    )
    return value, jax.lax.cond(wanted, lambda: pullback(1.0)[0], lambda: 0 * theta), signal
