"""Uniformisation: x expm(Q t) is the sum over k of Poisson(k; λt) x P^k, with P = I + Q / λ.

P has no negative entry, so nothing cancels, and one run through the powers serves every time.
Here `x` is (vectors, n), `t` is (vectors or 1, times), and results are (vectors, times, n).
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from invprob._evolve import checkpoints, jump_counts
from invprob._model.arrays import Array, namespace
from invprob._model.layouts import Full, Layout, padded

# Minus the logarithm of the share of the sum that is left out: of the mass, at most, and
# of a derivative.
_RARITY = 30.0
_DEEPEST_RARITY = 690.0
_DERIVATIVE_RARITY = 22.0
# Derivatives at λt = 0 need as many terms as their order.
_LEAST_STEPS = 8
# The error allowed for stopping at equilibrium, and the first step at which to look for it.
_SETTLED = 2e-11
_FIRST_LOOK = 512
# Up to this many times are summed as the powers come; more go by matrix products, in chunks.
FEW_TIMES = 4
_CHUNK = 128
# A gradient adds the outer products of so many steps at once, written out or as a matrix product.
_GROUP, _DENSE_GROUP = 8, 128


class Chain(NamedTuple):
    """P's diagonal, and the rest as its layout multiplies by it."""

    stay: Array
    parts: Any


class _Sweep(NamedTuple):
    """The latest power, the sums and their weight so far, where each chunk of times is complete,
    and room for a block of powers."""

    x: Array
    sums: Array
    used: Array
    stops: Array
    powers: Array


def uniform_rate(fastest: Array, longest: Array) -> Array:
    """λ, from the largest exit rate and time. Any rate above the first gives the same sum."""
    xp = namespace(fastest, longest)
    # A long run gets some chance of staying in every state, so that the powers converge.
    rate = fastest * xp.where(fastest * longest > 4 * _FIRST_LOOK, 1.01, 1 + 1e-15)
    unit = 1 / xp.clip(xp.where(longest > 0, longest, 1.0), 1e-270, 1e270)
    return xp.where(fastest == 0, unit, xp.maximum(rate, 1e-30 * unit * (longest > 0)))


def step_count(mean: Array, entrywise: bool) -> Array:
    """The most powers that can be needed for λt = `mean`."""
    return (
        jump_counts.most(mean, _DEEPEST_RARITY if entrywise else _RARITY) + _LEAST_STEPS * entrywise
    )


class Series:
    """The sum for one generator, in one direction."""

    def __init__(self, layout: Layout, values: Array, loss: Array, t: Array, pulls: bool) -> None:
        self.layout, self.values, self.loss, self.pulls = layout, values, loss, pulls
        fastest = (layout.row_sums(values) + loss).max()
        self.rate = uniform_rate(*jax.lax.stop_gradient((fastest, t.max())))
        self.mean = self.rate * t

    def _chain(self, values: Array, loss: Array, pulls: bool) -> Chain:
        exits = self.layout.row_sums(values) + loss
        parts = jax.tree.map(lambda part: part / self.rate, self.layout.arrange(values, pulls))
        return Chain((self.rate - exits) / self.rate, parts)

    def _wrap(self, x: Array) -> Array:
        return padded(x, self.layout.halo, self.layout.halo)

    def _unwrap(self, x: Array) -> Array:
        return x[..., self.layout.halo : self.layout.halo + self.layout.n]

    def _product(self, chain: Chain, x: Array, pulls: bool, source: Array = 0.0) -> Array:
        total = self.layout.multiply(chain.parts, x, chain.stay * self._unwrap(x) + source, pulls)
        return self._wrap(total)

    def _step(self, chain: Chain, x: Array, pulls: bool, source: Array = 0.0) -> Array:
        # Fused with the next step, this one would be worked out again for each neighbour.
        return jax.lax.optimization_barrier(self._product(chain, x, pulls, source))

    def _norm(self, x: Array) -> Array:
        """A norm of each vector that P does not increase."""
        return abs(x).max(-1) if self.pulls else abs(x).sum(-1)

    def total(self, x: Array, entrywise: bool, steps: Array | None = None) -> tuple[Array, Array]:
        """The sum, and the terms that its derivatives need. Given `steps`, it takes so many."""
        chain = self._chain(self.values, self.loss, self.pulls)
        times = self.mean.shape[1]
        few = times <= FEW_TIMES
        width = -(-times // -(-times // _CHUNK))
        chunks, length = -(-times // width), 16 if few else max(16, width + width % 2)
        means = jnp.pad(self.mean, [(0, 0), (0, chunks * width - times)], mode="edge")
        means = means.reshape(len(means), chunks, width).swapaxes(0, 1)
        known = jax.lax.stop_gradient(means)
        starts = jump_counts.fewest(
            known.min((1, 2)), _DEEPEST_RARITY if entrywise else 2 * _RARITY
        )
        stops = jnp.maximum(step_count(known.max((1, 2)), entrywise), _LEAST_STEPS)
        if steps is not None:
            stops = jnp.minimum(stops, steps)
        scale = self._norm(x)

        def weights(k: Array, mean: Array) -> Array:
            return jump_counts.probability(k + 1 + jnp.arange(length), mean[..., None])

        def tightened(sums: Array, mean: Array, stop: Array) -> Array:
            """Where to stop so that what is left out is small beside the smallest entry."""
            if not entrywise or steps is not None:
                return stop
            smallest = jnp.where(scale[:, None] > 0, abs(sums).min(-1) / scale[:, None], 1.0)
            rarity = jnp.clip(_RARITY + 2 - jnp.log(smallest), _RARITY, _DEEPEST_RARITY)
            return jnp.fmin(stop, jump_counts.most(mean, rarity).max() + 2)

        def add_directly(k: Array, sweep: _Sweep) -> _Sweep:
            w = weights(k, means[0])

            # An even number of steps writes back where it began, without a copy. A GPU gains by
            # fusing a few shifts, as it waits for memory and not for arithmetic.
            fuses = self.layout.halo and jax.default_backend() != "cpu"
            step, at_once = (self._product, 4) if fuses else (self._step, 2)

            def run(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                x, sums = state
                for i in range(at_once):
                    x = step(chain, x, self.pulls)
                    sums += w[..., at_once * j + i, None] * self._unwrap(x)[:, None]
                return x, sums

            stops = sweep.stops
            runs = jnp.ceil(jnp.minimum(stops[0] - k, length) / at_once).astype(int)
            x, sums = jax.lax.fori_loop(0, runs, run, (sweep.x, sweep.sums))
            return _Sweep(x, sums, sweep.used + w.sum(-1), tightened(sums, means[0], stops), None)

        def add_by_chunks(k: Array, sweep: _Sweep) -> _Sweep:
            def one(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                x = self._step(chain, state[0], self.pulls)
                return x, jax.lax.dynamic_update_index_in_dim(state[1], self._unwrap(x), j, 1)

            x, powers = jax.lax.fori_loop(0, length, one, (sweep.x, sweep.powers), unroll=2)

            def chunk(c: Array, sweep: _Sweep) -> _Sweep:
                w = weights(k, means[c])
                sums, part = _add(sweep.sums, w @ powers, c * width)
                stops = sweep.stops.at[c].set(tightened(part, means[c], sweep.stops[c]))
                return _Sweep(None, sums, _add(sweep.used, w.sum(-1), c * width)[0], stops, None)

            due = (starts <= k + length) & (k < sweep.stops)
            order = jnp.argsort(~due) if chunks > 1 else jnp.zeros(1, int)
            sweep = sweep._replace(x=None, powers=None)
            sweep = jax.lax.fori_loop(0, due.sum(), lambda i, s: chunk(order[i], s), sweep)
            return sweep._replace(x=x, powers=powers)

        def settled(k: Array, x: Array, used: Array, stop: Array) -> Array:
            """Whether the powers to come differ too little to matter. Their changes never grow."""
            change = abs(self._step(chain, x, self.pulls) - x) * (stop - k)
            if entrywise:
                return (change <= _SETTLED * abs(x)).all() & (used.max() < 1e-16)
            return (self._norm(change) <= _SETTLED * scale).all()

        def block(state: tuple[Array, Array, Array, _Sweep]) -> tuple[Array, Array, Array, _Sweep]:
            k, look, done, sweep = state
            k, sweep = k + length, (add_directly if few else add_by_chunks)(k, sweep)
            if steps is None:
                due = (k >= look) & (k < (stop := sweep.stops.max()))
                done = jax.lax.cond(due, settled, lambda *_: False, k, sweep.x, sweep.used, stop)
                look = jnp.where(due, k + k // 8, look)
            return k, look, done, sweep

        used = jnp.exp(-means.swapaxes(0, 1).reshape(len(self.mean), -1))
        powers = None if few else jnp.zeros((len(x), length, self.layout.n))
        *_, done, (x, sums, used, stops, _) = jax.lax.while_loop(
            lambda state: (state[0] < state[3].stops.max()) & ~state[2],
            block,
            (
                0,
                _FIRST_LOOK,
                False,
                _Sweep(self._wrap(x), used[..., None] * x[:, None], used, stops, powers),
            ),
        )
        if steps is None:
            rest = jnp.where(done, jnp.maximum(1 - used, 0.0), 0.0)
            sums += rest[..., None] * self._unwrap(x)[:, None]
        needed = stops.max() if entrywise else jump_counts.most(known.max(), _DERIVATIVE_RARITY)
        return sums[:, :times], jnp.maximum(needed + 2 * (not entrywise), _LEAST_STEPS)

    def pullback(
        self, x: Array, cotangent: Array, steps: Array, rates: bool, times: bool
    ) -> tuple[Array, Array, Array, Array]:
        """The cotangents of the values, the loss, `x` and `t`; zero for `rates`, `times` not asked.

        With y_k = P y_k+1 + w_k c, the cotangent of x is y_0 and that of P the sum of x_k y_k+1.
        """
        turned = not self.pulls
        chain = self._chain(self.values, self.loss, self.pulls)
        reverse, to_rates = jax.vjp(lambda *a: self._chain(*a, turned), self.values, self.loss)
        if not self.layout.one_way:  # One copy is more likely to stay in the cache.
            chain = reverse
        few, dense = self.mean.shape[1] <= FEW_TIMES, isinstance(self.layout, Full)
        length = _DENSE_GROUP if dense and x.size <= 2**16 else _GROUP

        def advance(x: Array) -> Array:
            return jax.lax.fori_loop(
                0, length, lambda _, x: self._step(chain, x, self.pulls), x, unroll=2
            )

        def walk(
            step: Callable[[Array, Array], Array], x: Array, rows: Array, start: Array, stop: Array
        ) -> tuple[Array, Any]:
            """Where the steps end, and the state before each. Only some rows need be taken."""
            if not dense:
                *before, x = accumulate(rows, step, initial=x)
                return x, before

            def one(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                x, before = state
                return step(x, rows[j]), jax.lax.dynamic_update_index_in_dim(before, x, j, 0)

            return jax.lax.fori_loop(start, stop, one, (x, jnp.zeros((length, *x.shape))))

        def visit(group: Array, x: Array, carry: tuple[Array, Chain, Array]) -> Any:
            y, gathered, mean_bar = carry
            k = group * length + jnp.arange(length)
            w = jnp.moveaxis(jump_counts.probability(k[::-1], self.mean[..., None]), -1, 0)

            def back(y: Array, row: Array) -> Array:
                if few:
                    row = sum(row[:, i, None] * cotangent[:, i] for i in range(row.shape[1]))
                return self._step(reverse, y, turned, row)

            count = jnp.minimum(steps.astype(int) - k[0], length)
            xs = walk(lambda x, _: self._step(chain, x, self.pulls), x, k, 0, count)[1]
            rows = w if few else jnp.einsum("k...t,...tn->k...n", w, cotangent)
            y, ys = walk(back, y, rows, length - count, length)
            if rates:
                pairs = ([xs], [ys[::-1]]) if dense else (xs, ys[::-1])
                gathered = jax.tree.map(jnp.add, gathered, self._outer(reverse, *pairs))
            if times:
                seen = jnp.einsum("btn,kbn->btk", cotangent, self._unwrap(jnp.asarray(xs)))
                mean_bar += (jump_counts.slope(k, self.mean[..., None]) * seen).sum(-1)
            return y, gathered, mean_bar

        x, groups = self._wrap(x), jnp.ceil(steps / length).astype(int)
        carry = jax.tree.map(jnp.zeros_like, (x, reverse, cotangent[..., 0]))
        if rates or times:
            carry = checkpoints.backward(advance, visit, x, groups, carry)
        else:
            carry = jax.lax.fori_loop(0, groups, lambda k, c: visit(groups - 1 - k, x, c), carry)
        y, gathered, mean_bar = carry
        mean_bar = mean_bar if len(self.mean) > 1 else mean_bar.sum(0, keepdims=True)
        return *to_rates(gathered), self._unwrap(y), self.rate * mean_bar

    def _outer(self, reverse: Chain, xs: list[Array], ys: list[Array]) -> Chain:
        """The gradient in `reverse` of the sum of each x against the step from its y."""

        def stepped(chain: Chain) -> list[Array]:
            kept = [chain.stay * self._unwrap(y) for y in ys]
            return [
                self.layout.multiply(chain.parts, y, total, not self.pulls)
                for y, total in zip(ys, kept, strict=True)
            ]

        return jax.vjp(stepped, reverse)[1](list(map(self._unwrap, xs)))[0]


def _add(whole: Array, part: Array, start: Array) -> tuple[Array, Array]:
    """`whole` with `part` added from `start` on its second axis, and that stretch of it."""
    if part.shape[1] == whole.shape[1]:
        return (whole + part,) * 2
    part += jax.lax.dynamic_slice_in_dim(whole, start, part.shape[1], 1)
    return jax.lax.dynamic_update_slice_in_dim(whole, part, start, 1), part
