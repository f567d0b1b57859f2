"""The likelihood of evenly sampled measurements, with exact derivatives and no compilation.

All samples share one transition matrix P. The filter is a_t = (a_t-1 P) e_t / c_t, where e_t holds
the densities of the sample and c_t makes a_t sum to 1. Let L_t be the likelihood up to sample t,
and w_t the sample's weight. Then the log-likelihood is

    sum_t w_t log c_t = sum_t (w_t - w_t+1) log L_t.

One backward pass gives its gradient (Baum and Welch). L_t is a product, so its second derivative
has two kinds of terms: one factor taken twice, or two factors once each. The backward pass weighs
the first kind. For the second, one forward pass carries the derivatives of the filter.

Arrays over samples are (samples, states, lanes), so that NumPy's loops run along the lanes.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from invprob._model.generator import assemble
from invprob._model.storage import Dense
from invprob._solvers.expm.action import propagator
from invprob.fit._block_sum import BlockSum
from invprob.fit._blocks import SequenceBlock
from invprob.fit._families import FAMILIES
from invprob.fit._likelihood import stationary_laws
from invprob.fit._propagators import spread

# NumPy takes microseconds for each row of a block. Past this many rows, compiling is quicker.
MOST_ROWS = 4096
# Blocks are joined until a row has this many numbers, which outweigh the cost of a NumPy call.
_ROW_ENTRIES = 3072
# Densities are computed for this many numbers at a time, which stay in the cache.
_CACHED_ENTRIES = 2**14
# If every move has this chance, the sum of a filter cannot underflow.
_LEAST_CHANCE = 1e-100
# A complex step gives a derivative without cancellation, so it can be as short as this.
_COMPLEX_STEP = 1e-30
# Central differences of such derivatives balance truncation against rounding at this step.
_STEP = 1e-5


class _Chain(NamedTuple):
    """The transition matrix and the first state's law; or their derivatives, on leading axes."""

    matrix: np.ndarray
    start: np.ndarray


class _Lanes:
    """Blocks side by side.

    Attributes:
        excluded: Where a state cannot have made the record, or None if that is nowhere.
        ends: w_t - w_t+1, which is not zero where a record or the lead-in to a window ends.
    """

    def __init__(self, blocks: list[SequenceBlock], sets: np.ndarray, measured: np.ndarray) -> None:
        def joined(name: str) -> np.ndarray:
            return np.ascontiguousarray(np.hstack([getattr(block, name) for block in blocks]))

        self.first, self.weight, value = joined("first"), joined("weight"), joined("value")
        self.opens = np.asarray(self.first.any(1))
        self.drawn = self.first & ~joined("conditioned")
        self.is_measured = ~np.isnan(value[:, None])
        self.value = np.where(self.is_measured, value[:, None], 1.0)
        self.trials, self.outcome = joined("trials")[:, None], joined("outcome").swapaxes(1, 2)
        code, ruled_out = joined("code") % len(sets), sets == 0
        self.excluded = None
        if ruled_out[np.bincount(code.ravel(), minlength=len(sets)) > 0].any() or not all(measured):
            self.excluded = ruled_out[code].swapaxes(1, 2) | (self.is_measured & ~measured[:, None])
        self.ends = self.weight.copy()
        self.ends[:-1] -= self.weight[1:] * ~self.first[1:]


class _Passes:
    """The passes over some `lanes`, at one value of the parameters."""

    def __init__(self, lanes: _Lanes, chain: _Chain, family: str, coefficients: Any) -> None:
        self.lanes, self.chain, self.family = lanes, chain, FAMILIES[family]
        self.location, self.spread = coefficients.location, coefficients.spread[:, None]
        height, width = lanes.weight.shape
        self.shape, rows = (height, len(chain.start), width), _CACHED_ENTRIES // width
        rows = max(1, rows // len(chain.start))
        self.chunks = [slice(k, min(k + rows, height)) for k in range(0, height, rows)]

    def forward(self) -> float:
        """The log-likelihood. It keeps a_t as `filtered`, and e_t / c_t as `gains`."""
        lanes, step, total = self.lanes, self.chain.matrix.T.copy(), 0.0
        self.filtered, self.gains = np.empty((2, *self.shape))
        law, ones = np.ones(self.shape[1:]), np.ones(self.shape[1])
        has_zeros = step.min() < _LEAST_CHANCE
        for rows in self.chunks:
            logs = np.asarray(self.family.log_density(*self._arguments(rows)))
            if not lanes.is_measured[rows].all():
                logs *= lanes.is_measured[rows]
            if lanes.excluded is not None:
                logs[lanes.excluded[rows]] = -np.inf
            shift = logs.max(1)
            densities = np.exp(logs - shift[:, None])
            sums = np.empty(shift.shape)
            for k, t in enumerate(range(rows.start, rows.stop)):
                law = np.dot(step, law, out=self.filtered[t])
                if lanes.opens[t]:
                    law[:, lanes.first[t]] = 1.0
                    law[:, lanes.drawn[t]] = self.chain.start[:, None]
                if (lanes.opens[t] or has_zeros) and not law.all():
                    # A state that cannot be occupied must not set the scale, however well it fits.
                    possible = np.where(law > 0, logs[k], -np.inf)
                    densities[k] = np.exp(possible - np.max(possible, 0, out=shift[k]))
                law *= densities[k]
                law /= np.dot(ones, law, out=sums[k])
            np.divide(densities, sums[:, None], out=self.gains[rows])
            total += np.vdot(lanes.weight[rows], np.log(sums) + shift)
        return total

    def backward(self) -> _Chain:
        """The derivative in each entry of the chain. It keeps that in a_t as `later`."""
        lanes, later, start = self.lanes, np.empty(self.shape), np.zeros(self.shape[1])
        carried, matrix = np.zeros(self.shape[1:]), np.zeros_like(self.chain.matrix)
        self.later, has_end = later, np.asarray(lanes.ends.any(1))
        for t in reversed(range(len(later))):
            now = np.dot(self.chain.matrix, carried, out=later[t])
            matrix += np.dot(self.filtered[t], carried.T)
            if has_end[t]:
                now += lanes.ends[t]
            np.multiply(now, self.gains[t], out=carried)
            if lanes.opens[t]:
                start += carried @ lanes.drawn[t]
                carried[:, lanes.first[t]] = 0.0
        return _Chain(matrix, start)

    def outcome_gradient(self) -> np.ndarray:
        """The derivative in each state's coefficients: those of its location, then its spread."""
        total = np.zeros((self.shape[1], self.location.shape[1] + 1))
        for rows in self.chunks:
            weights = self._posterior(rows)
            by_location, by_spread = self.family.scores(*self._arguments(rows))
            outcome = self.lanes.outcome[rows]
            total[:, :-1] += ((weights * by_location) @ outcome.mT).sum(0)
            total[:, -1] += np.vecdot(weights, by_spread).sum(0)
        return total

    def hessian(self, slopes: _Chain, sources: np.ndarray) -> np.ndarray:
        """The Hessian, but for the second derivatives of the chain itself.

        `sources` (states, parameters, coefficients) marks the parameter behind each coefficient.
        """
        lanes, (_, n, width), (_, count, own) = self.lanes, self.shape, sources.shape
        step, moved = self.chain.matrix.T.copy(), slopes.matrix.transpose(2, 0, 1).reshape(-1, n)
        tangent, law = np.zeros((n, count, width)), np.zeros((n, width))
        with_matrix, with_outcome = np.zeros((n * count, n)), np.zeros((n, count, own))
        twice, squares = np.zeros((n, own, own)), np.zeros((count, count))
        for rows in self.chunks:
            scores, curvature = self._outcome_derivatives(rows)
            twice += curvature
            ahead = self.later[rows] * self.gains[rows]
            added, weighed = (scores * part[:, :, None] for part in (self.filtered[rows], ahead))
            ahead *= ~lanes.first[rows, None]
            for k, t in enumerate(range(rows.start, rows.stop)):
                with_matrix += np.dot(tangent.reshape(-1, width), ahead[k].T)
                tangent = np.dot(step, tangent.reshape(n, -1)).reshape(tangent.shape)
                tangent += np.dot(moved, law).reshape(tangent.shape)
                if lanes.opens[t]:
                    tangent[..., lanes.first[t]] = 0.0
                    tangent[..., lanes.drawn[t]] = slopes.start.T[..., None]
                with_outcome += tangent @ weighed[k].mT
                tangent *= self.gains[t, :, None]
                tangent += sources @ added[k]
                if lanes.ends[t].any():
                    gradients = tangent.sum(0)
                    squares += gradients * lanes.ends[t] @ gradients.T
                law = self.filtered[t]
        pairs = np.einsum("ikj,lij->kl", with_matrix.reshape(n, count, n), slopes.matrix)
        pairs += (with_outcome @ sources.mT).sum(0)
        return pairs + pairs.T + (sources @ twice @ sources.mT).sum(0) - squares

    def _arguments(self, rows: slice) -> tuple[np.ndarray, ...]:
        """What the family's functions take."""
        lanes, location = self.lanes, self.location
        location = location @ lanes.outcome[rows] if location.shape[1] > 1 else location
        return lanes.value[rows], location, self.spread, lanes.trials[rows]

    def _posterior(self, rows: slice) -> np.ndarray:
        """The derivative of the log-likelihood in the logarithm of each density."""
        weights, is_measured = self.filtered[rows] * self.later[rows], self.lanes.is_measured[rows]
        return weights if is_measured.all() else weights * is_measured

    def _outcome_derivatives(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """log e_t's derivatives in each state's coefficients, and the terms that take e_t twice."""
        arguments, weights = self._arguments(rows), self._posterior(rows)[:, :, None]
        outcome, is_measured = self.lanes.outcome[rows, None], self.lanes.is_measured[rows, None]
        by_location, by_spread, twice_location, mixed, twice_spread = (
            np.broadcast_to(part, weights[:, :, 0].shape)[:, :, None]
            for part in (*self.family.scores(*arguments), *self.family.curvatures(*arguments))
        )
        scores = np.concatenate([by_location * outcome, by_spread], axis=2) * is_measured
        total = (weights * scores @ scores.mT).sum(0)
        total[:, :-1, :-1] += (weights * twice_location * outcome @ outcome.mT).sum(0)
        across = (weights * mixed @ outcome.mT).sum((0, 2))
        total[:, -1, :-1] += across
        total[:, :-1, -1] += across
        total[:, -1, -1] += np.vecdot(weights, twice_spread).sum((0, 2))
        return scores, total


class TraceSum(BlockSum):
    """A `BlockSum` for blocks of continuous outcomes whose intervals are all alike."""

    @staticmethod
    def serves(block: Any, family: str | None) -> bool:
        """Whether blocks like this one can be summed here, and sooner than by compiling."""
        is_alike = isinstance(block, SequenceBlock) and block.t.shape != block.code.shape
        return is_alike and family is not None and len(block.code) <= MOST_ROWS

    def derivatives(
        self, theta: np.ndarray, second: bool, every: int = 1
    ) -> tuple[float, np.ndarray, Any]:
        source, count = self.model.layout.source, len(theta)
        sources = np.column_stack([source.location, source.spread])[:, None]
        sources = 1.0 * (sources == np.arange(count)[:, None])
        value, gradient, hessian = 0.0, np.zeros(count), np.zeros((count, count))
        with np.errstate(all="ignore"):
            slopes = self._slopes(theta)
            weights = _Chain(*(np.zeros(part.shape[1:]) for part in slopes))
            for passes in self._passes(theta, every):
                value += passes.forward()
                weights = _Chain(*map(np.add, weights, passes.backward()))
                gradient += np.einsum("jkc,jc->k", sources, passes.outcome_gradient())
                hessian += passes.hessian(slopes, sources) if second else 0.0
            gradient += _weighed(slopes, weights)
            if second:
                steps = _STEP * np.eye(count)
                ahead, behind = (
                    _weighed(self._slopes(theta + s), weights) for s in (steps, -steps)
                )
                hessian += (ahead - behind) / (2 * _STEP)
        factor = len(self.blocks) / len(self.blocks[::every])
        return float(factor * value), factor * gradient, factor * hessian

    def _filtered_parts(self, theta: np.ndarray) -> Iterator[np.ndarray]:
        for passes in self._passes(theta, 1):
            with np.errstate(all="ignore"):
                passes.forward()
            yield passes.filtered.swapaxes(1, 2)

    def _passes(self, theta: np.ndarray, every: int) -> Iterator[_Passes]:
        if every not in self._lanes:
            blocks, sets = self.blocks[::every], np.asarray(self.model.sets)
            size = max(1, _ROW_ENTRIES // (blocks[0].code.shape[1] * sets.shape[1]))
            self._lanes[every] = [
                _Lanes(blocks[k : k + size], sets, np.asarray(self.model.measured))
                for k in range(0, len(blocks), size)
            ]
        jumps, start = self._rates_and_start(theta)
        matrix = propagator(assemble(Dense(jumps), np.zeros(len(start))), self.blocks[0].t[1, 0])
        chain, family = _Chain(np.asarray(matrix), start), str(self.static_options.family)
        for lanes in self._lanes[every]:
            yield _Passes(lanes, chain, family, self.model.layout.coefficients(theta))

    @cached_property
    def _lanes(self) -> dict[int, list[_Lanes]]:
        """The joined blocks for each value of `every` that has been asked for."""
        return {}

    def _rates_and_start(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The matrix of rates and the first state's law. Leading axes of `theta` are a batch."""
        layout, batch, n = self.model.layout, theta.shape[:-1], len(self.model.timed)
        coefficients = layout.coefficients(theta)
        rates = np.exp(coefficients.rates[..., 0]).reshape(-1, len(self.model.edges.leave)).T
        start = layout.probabilities(coefficients.odds)[..., -1, :]
        if self.static_options.stationary:
            start = stationary_laws(rates, self.model.edges).reshape(start.shape)
        return np.reshape(spread(rates, self.model.edges), (*batch, n, n)), np.asarray(start)

    def _slopes(self, theta: np.ndarray) -> _Chain:
        """The chain's derivative in each parameter, on an axis after the batch of `theta`."""
        from scipy.linalg import expm

        nudged = theta[..., None, :] + 1j * _COMPLEX_STEP * np.eye(theta.shape[-1])
        jumps, start = self._rates_and_start(nudged)
        Q = jumps - jumps.sum(-1, keepdims=True) * np.eye(start.shape[-1])
        parts = expm(Q * self.blocks[0].t[1, 0]), start
        return _Chain(*(part.imag / _COMPLEX_STEP for part in parts))


def _weighed(slopes: _Chain, weights: _Chain) -> np.ndarray:
    return np.tensordot(slopes.matrix, weights.matrix, 2) + slopes.start @ weights.start
