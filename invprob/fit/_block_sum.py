"""A panel's log-likelihood as a sum over blocks, shared among threads or devices."""

import copy
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from invprob._model.arrays import Array
from invprob._model.backend import compiled
from invprob._solvers.hmm.logspace import anywhere
from invprob.fit._blocks import Block, IntervalBlock
from invprob.fit._devices import sharded, sum_over_devices
from invprob.fit._likelihood import (
    StaticOptions,
    Structure,
    block_loglik,
    interval_derivatives,
    largest_jump_count,
    sequence_derivatives,
    sequence_filter,
)
from invprob.fit._propagators import STIFF, Plan

# Rates usually end above their crude values, and a change of plan costs a compilation. So the
# first plan is chosen for rates that are this much higher.
HEADROOM = 1.6
# Spare threads keep the cores busy while others wait for the interpreter.
_THREADS = min((os.cpu_count() or 1) + 2, 8)
# Starting the threads takes about as long as evaluating a few blocks.
_FEWEST_BLOCKS_FOR_THREADS = 4


class BlockSum:
    """A panel's log-likelihood as a sum over its blocks, each by the cheapest accurate plan.

    `theta` is a typical parameter vector, which decides the plan that most blocks use. With a
    `mesh`, its devices share the blocks.
    """

    def __init__(
        self,
        blocks: list[Any],
        model: Structure,
        plans: tuple[Plan, ...],
        static: StaticOptions,
        theta: Array,
        mesh: Mesh | None,
    ) -> None:
        self._mesh = mesh
        self.blocks, self.model, self.static_options, self._plans = blocks, model, static, plans
        rates = model.layout.coefficients(theta).rates
        jump_counts = sorted(self._jump_count(rates, block) for block in blocks)
        # Among many blocks, a few with very long intervals should not slow down the rest.
        usual = HEADROOM * jump_counts[-1 - len(jump_counts) // 20]
        self._plans = plans[min(sum(plan.reach < usual for plan in plans), len(plans) - 2) :]

    def static(self, rates: Array, block: Block) -> StaticOptions:
        """The program for `block` at these values of `Coefficients.rates`."""
        needed = self._jump_count(rates, block)
        return replace(
            self.static_options, plan=next((p for p in self._plans if needed <= p.reach), STIFF)
        )

    def each(self, function: Callable[..., Any], theta: np.ndarray) -> list[Any]:
        """`function(theta, block, model, static)` for each block."""
        rates = self.model.layout.coefficients(theta).rates
        return [function(theta, b, self.model, self.static(rates, b)) for b in self.blocks]

    def filtered(self, theta: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The law of the state after each of the `wanted` slots (visits, lanes), lane by lane."""
        found = []
        for laws in self._filtered_parts(theta):
            own, wanted = np.hsplit(wanted, [laws.shape[1]])
            found.append(laws.swapaxes(0, 1)[own.T])
        return np.concatenate(found)

    def _filtered_parts(self, theta: np.ndarray) -> Iterable[np.ndarray]:
        return [law for law, _ in self.each(sequence_filter, theta)]

    def derivatives(
        self, theta: np.ndarray, second: bool, every: int = 1
    ) -> tuple[float, np.ndarray, Any]:
        """The value, the gradient and, if `second`, the Hessian.

        With `every` above 1, they are estimated from one block in that many.
        """
        rates = self.model.layout.coefficients(theta).rates
        independent = isinstance(self.blocks[0], IntervalBlock)
        program: Callable[..., Any] = interval_derivatives if independent else sequence_derivatives
        x = rates if independent else theta
        chosen = range(0, len(self.blocks), every if self._mesh is None else 1)

        def work(k: int) -> list[np.ndarray]:
            model, blocks = self._on_device
            parts = program(
                x, np.array(second), blocks[k], model, self.static(rates, self.blocks[k])
            )
            return [np.asarray(part) for part in parts]

        with np.errstate(invalid="ignore", over="ignore"):
            if self._mesh is None:
                parts = _total(work, chosen)
            else:
                # All devices run one program, so it must serve the fastest block.
                static = max((self.static(rates, b) for b in self.blocks), key=lambda s: s.plan)
                arguments = x, np.array(second), self._stacked, self.model, static
                parts = _derivatives_on_mesh(program, self._mesh, *arguments)
            value, gradient, hessian = (
                len(self.blocks) / len(chosen) * np.asarray(part) for part in parts
            )
            if independent:
                # The chain rule takes the derivatives from the coefficients to the free parameters.
                design = self.model.layout.source.rates.reshape(-1, 1) == np.arange(len(theta))
                gradient = gradient.ravel() @ design
                hessian = design.T @ hessian.reshape(len(design), -1) @ design if second else None
        return float(value), gradient, hessian

    def loglik(self, theta: Array) -> Array:
        """The log-likelihood, as a function that JAX can trace."""
        static = replace(self.static_options, plan=self._plans[0])
        return _loglik(theta, self._stacked, self.model, static, self._mesh)

    @functools.cached_property
    def _on_device(self) -> tuple[Structure, list[Any]]:
        return jax.device_put((self.model, self.blocks))

    @functools.cached_property
    def _stacked(self) -> Any:
        # Copies without weight give every device as many blocks.
        spare = -len(self.blocks) % (1 if self._mesh is None else self._mesh.size)
        idle = self.blocks[0]._replace(weight=np.zeros_like(self.blocks[0].weight))
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *self.blocks, *[idle] * spare)
        return stacked if self._mesh is None else sharded(stacked, self._mesh)

    def thinned(self, count: int) -> "BlockSum":
        """The sum over the first `count` blocks alone."""
        sample = copy.copy(self)
        sample.blocks, sample._mesh = self.blocks[:count], None
        return sample

    def __getstate__(self) -> dict[str, Any]:
        # Devices cannot be pickled, and another process may have others.
        kept = {k: v for k, v in vars(self).items() if not _is_cached(type(self), k)}
        return kept | {"_mesh": None}

    def _jump_count(self, rates: Array, block: Block) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            return float(largest_jump_count(rates, block, self.model.edges))


def _is_cached(owner: type, name: str) -> bool:
    return isinstance(getattr(owner, name, None), functools.cached_property)


def _total(work: Callable[[int], list[np.ndarray]], chosen: range) -> list[np.ndarray]:
    """The sum of `work(k)` over the blocks, in order.

    One block is too small for XLA to share among the cores, so threads share out the blocks.
    """

    def add(parts: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
        return functools.reduce(lambda a, b: [x + y for x, y in zip(a, b, strict=True)], parts)

    if len(chosen) < _FEWEST_BLOCKS_FOR_THREADS:
        return add(map(work, chosen))
    with ThreadPoolExecutor(_THREADS) as pool:
        return add(pool.map(work, chosen))


@compiled
def _derivatives_on_mesh(
    program: Callable[..., Any],
    mesh: Mesh,
    x: Array,
    second: Array,
    blocks: Any,
    model: Structure,
    static: StaticOptions,
) -> Any:
    return sum_over_devices(
        lambda block, x, second, model: program(x, second, block, model, static),
        mesh,
        blocks,
        x,
        second,
        model,
    )


@compiled
def _loglik(
    theta: Array, blocks: Any, model: Structure, static: StaticOptions, mesh: Mesh | None
) -> Array:
    """The sum over stacked blocks. A block whose rates outrun the plan takes the stiff one."""
    usual = functools.partial(block_loglik, static=static)
    stiff = functools.partial(block_loglik, static=replace(static, plan=STIFF))

    def one(block: Any, theta: Array, model: Structure) -> Array:
        rates = jax.lax.stop_gradient(model.layout.coefficients(theta).rates)
        beyond = anywhere(largest_jump_count(rates, block, model.edges) > static.plan.reach)
        return jax.lax.cond(beyond, jax.checkpoint(stiff), usual, theta, block, model)

    # Recomputing each block keeps the memory of a gradient to that of one block.
    each = jax.checkpoint(one) if len(blocks.t) > 1 else one
    return sum_over_devices(each, mesh, blocks, theta, model)
