"""Layers of materials, reduced to an equivalent thickness of the first.

A depth is replaced by the range, in the first material, of the particle that just reaches it. The
range's law is smooth in that measure, though in centimetres it breaks at every interface.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from invprob._model.arrays import Array, namespace
from invprob.ranges._curves import smooth
from invprob.ranges._slowing import Slowing


class Layer(NamedTuple):
    """A slab. Its thickness is in the user's unit of length, which is `grams` g/cm² here."""

    slowing: Slowing
    thickness: Array
    grams: Array


class Passage(NamedTuple):
    """The cumulants of the equivalent range, and its slope against the depth where it ends."""

    variance: Array
    skew: Array
    slope: Array


class Absorber(NamedTuple):
    """Layers in the order that the particle meets them. The last runs on without end."""

    layers: tuple[Layer, ...]

    def depth(self, energy: Array) -> Array:
        """The mean depth at which a particle of this energy stops."""
        xp, depth = self.namespace(energy), 0.0
        for layer in self.layers[:-1]:
            reach = layer.slowing.mean(energy) / layer.grams
            depth = depth + xp.minimum(reach, layer.thickness)
            energy = layer.slowing.energy((reach - layer.thickness) * layer.grams)
        last = self.layers[-1].slowing.mean(energy) / self.layers[-1].grams
        return depth + last if len(self.layers) > 1 else last

    def energy(self, depth: Array) -> Array:
        """The energy whose mean depth this is."""
        xp = self.namespace(depth)
        *others, last = self.layers
        start = sum(layer.thickness for layer in others)
        energy = last.slowing.energy((depth - start if others else depth) * last.grams)
        for layer in reversed(others):
            start = start - layer.thickness
            crossed = xp.clip(depth - start, 0.0, layer.thickness) * layer.grams
            energy = layer.slowing.energy(layer.slowing.mean(energy) + crossed)
        return energy

    def passage(self, energy: Array) -> Passage:
        """What the layers add up to for a particle of this energy."""
        xp = self.namespace(energy)
        first = self.layers[0]
        total = Passage(first.slowing.variance(energy), first.slowing.skew(energy), first.grams)
        stretch = 1.0
        for layer, following in zip(self.layers, self.layers[1:], strict=False):
            here, there = layer.slowing, following.slowing
            left = here.mean(energy) - layer.thickness * layer.grams
            energy = here.energy(left)
            # Below their nodes the curves are power laws, whose slopes have no finite ratio.
            moving = xp.maximum(energy, xp.exp(xp.maximum(here.mean.start, there.mean.start)))
            # What is left of the range is now run in the next material, not in this one.
            onward = stretch * here.mean.slope(moving) / there.mean.slope(moving)
            changed = Passage(
                total.variance
                + onward**2 * there.variance(energy)
                - stretch**2 * here.variance(energy),
                total.skew + onward**3 * there.skew(energy) - stretch**3 * here.skew(energy),
                onward * following.grams,
            )
            total = Passage(
                *(xp.where(left > 0, *pair) for pair in zip(changed, total, strict=True))
            )
            stretch = xp.where(left > 0, onward, stretch)
        return total

    def spread(self, energy: Array) -> Array:
        """The depth's standard deviation, as if the layer of the stop went on to both sides."""
        first = self.layers[0]
        if len(self.layers) == 1:
            return first.slowing.variance(energy) ** 0.5 / first.grams
        variance, _, slope = self.passage(energy)
        return variance**0.5 / slope

    def equivalent(self, depth: Array) -> tuple[Array, Array]:
        """The equivalent thickness in g/cm², and its slope against the depth."""
        first = self.layers[0]
        if len(self.layers) == 1:
            return depth * first.grams, first.grams
        xp = self.namespace(depth)
        inside = (depth > 0) & (depth < np.inf)
        energy = self.energy(xp.where(inside, depth, 1.0))
        return (
            xp.where(inside, first.slowing.mean(energy), depth * first.grams),
            xp.where(inside, self.passage(energy).slope, first.grams),
        )

    def law(self) -> Slowing:
        """The curves of the equivalent range."""
        first = self.layers[0].slowing
        if len(self.layers) == 1:
            return first
        xp, nodes = self.namespace(), first.mean.nodes
        variance, skew, _ = self.passage(xp.exp(nodes))
        skew = xp.maximum(skew, 1e-6 * variance**1.5)
        return first._replace(variance=smooth(nodes, variance), skew=smooth(nodes, skew))

    def namespace(self, *values: Array) -> Any:
        """`jax.numpy` if the layers or `values` hold a JAX array, else `numpy`."""
        return namespace(*values, *jax.tree.leaves(self))
