"""Propagators from many times in the past to today, for rates that vary.

A search tries times that close in on one another. Each propagator is kept, and the next one starts
from the nearest, so that the later tries cross only short stretches. Where tries crowd together,
the propagator is interpolated in time.
"""

from bisect import bisect_right
from collections import Counter
from functools import cached_property
from math import frexp, ldexp

import numpy as np

from invprob._model.errors import InvprobError
from invprob._model.generator import Generator, assemble
from invprob._model.layouts import scatter
from invprob._model.process import mapped
from invprob._model.storage import Dense, from_edges
from invprob._solvers.varying.action import act
from invprob._solvers.varying.resolved import Resolved, resolved
from invprob._solvers.varying.sources import lagrange, nodes
from invprob._solvers.varying.stepping import Mode

# Before the start, the rates are fetched in at most this many stretches, each doubling the reach.
_MOST_STRETCHES = 8
# Rates that grow by more than this factor before the start are a formula outside its range.
_MOST_GROWTH = 1e6
# The memory for kept propagators.
_KEPT_BYTES = 5e8
# Each doubling of the time has this many cells. One that has been tried often gets a polynomial
# through this many propagators, provided that it matches another to this share of each row.
_CELLS, _NODES, _TOLERANCE = 16, 10, 3e-12


class History:
    """The past of a process among the `kept` states, of which only the `visible` hold mass.

    Attributes:
        reach: How long ago the rates are known so far.
    """

    def __init__(
        self, process: Resolved, kept: np.ndarray | None, visible: np.ndarray | None
    ) -> None:
        self._process, self._duration = process, float(process._duration())
        self._kept = np.ones(process.n, bool) if kept is None else kept
        self._visible = np.ones(self._kept.sum(), bool) if visible is None else visible
        # For each stretch, latest first: how long ago it began, and its rates.
        self._stretches = [(self._duration, self._restricted(process))]
        self._may_extend = process.original is not None
        self._tries: Counter[float] = Counter()
        self._tables: dict[float, np.ndarray] = {}

    @cached_property
    def _known(self) -> dict[float, np.ndarray]:
        """The propagators found so far. A large process asks only how far its rates reach."""
        return {0.0: np.eye(self._kept.sum())}

    @property
    def reach(self) -> float:
        return self._stretches[-1][0]

    def covers(self, tau: float) -> bool:
        """Whether the rates are known as long ago as `tau`. They are fetched if they can be."""
        while tau > self.reach and self._may_extend:
            stretch = self._earlier_stretch()
            self._stretches += [stretch] if stretch else []
            self._may_extend = bool(stretch) and len(self._stretches) <= _MOST_STRETCHES
        return tau <= self.reach

    def _earlier_stretch(self) -> tuple[float, Resolved] | None:
        late = self._duration - self.reach
        fastest = float(self._process.fastest.max())
        for share in (1.0, 1 / 4, 1 / 32):
            length = share * (self.reach or 1 / (fastest or 1.0))
            try:
                process = resolved(self._process, late - length, late, table=True)
            except (InvprobError, ArithmeticError, ValueError, LookupError):
                continue
            if process.fastest.max() <= _MOST_GROWTH * fastest:
                return self.reach + length, self._restricted(process)
        return None

    def rows(self, tau: float, which: np.ndarray | None) -> np.ndarray:
        """The rows `which` (all if None) of the propagator from `tau` ago, which it `covers`."""
        width = ldexp(0.5 / _CELLS, frexp(tau)[1])
        cell = tau // width * width
        self._tries[cell] += 1
        if self._tries[cell] == _NODES and 0 < cell <= self.reach - width:
            self._tabulate(cell, width)
        if (table := self._tables.get(cell)) is None:
            return self._computed(tau, which)
        weights = lagrange(np.asarray((tau - cell) / width), _NODES)
        return np.maximum(np.tensordot(weights, table if which is None else table[:, which], 1), 0)

    def _tabulate(self, cell: float, width: float) -> None:
        if (len(self._tables) + 1) * _NODES * self._known[0.0].nbytes > _KEPT_BYTES:
            return
        # The error of the polynomial is greatest at the ends of the cell.
        times = cell + width * np.concatenate([[0.0], nodes(_NODES), [1.0]])
        found = np.array([self._computed(time, None) for time in times])
        ends = np.tensordot(lagrange(np.array([0.0, 1.0]), _NODES), found[1:-1], 1)
        if (abs(ends - found[[0, -1]]).sum(-1) <= _TOLERANCE * ends.sum(-1)).all():
            self._tables[cell] = found[1:-1]

    def _computed(self, tau: float, which: np.ndarray | None) -> np.ndarray:
        times = sorted(self._known)
        nearest = times[bisect_right(times, tau) - 1]
        matrix = self._known[nearest]
        if which is not None and 4 * len(which) < len(matrix):
            points = np.eye(len(matrix))[which]
            return self._carried(points, nearest, tau, Mode()) @ matrix
        if tau > nearest:
            matrix = self._carried(matrix.T, nearest, tau, Mode(pulls=True)).T
            if len(times) * matrix.nbytes > _KEPT_BYTES:
                del self._known[max(times[1:], key=lambda time: abs(time - tau))]
            self._known[tau] = matrix
        return matrix if which is None else matrix[which]

    def _carried(self, x: np.ndarray, recent: float, old: float, mode: Mode) -> np.ndarray:
        """`x` carried between two times ago, across every stretch between them."""
        ends = [0.0, *(began for began, _ in self._stretches)]
        for ended, (began, process) in [*zip(ends, self._stretches)][:: 1 if mode.pulls else -1]:  # noqa: B905
            if (first := min(old, began)) > (last := max(recent, ended)):
                x = np.asarray(act(process, x, first - last, self._duration - first, mode))
        return x

    def _restricted(self, process: Resolved) -> Resolved:
        def among_kept(G: Generator) -> Generator:
            n, (sources, targets, values) = len(self._visible), G.rates.edges()
            place, is_live = self._kept.cumsum() - 1, self._kept.copy()
            is_live[self._kept] = self._visible
            stays, leaves = (
                is_live[sources] & (is_live[targets] == flag) for flag in (True, False)
            )
            rates = from_edges(n, place[sources[stays]], place[targets[stays]], values[..., stays])
            loss = scatter(values[..., leaves], place[sources[leaves]], n) + G.loss[..., self._kept]
            return assemble(rates if G.is_sparse else Dense(rates.to_dense()), loss * self._visible)

        is_whole = self._kept.all() and self._visible.all()
        return mapped(process, (lambda G: G) if is_whole else among_kept)  # type: ignore[return-value]
