"""What was shot into what, and in which units: checked, then turned into curves."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from invprob._model.arrays import Array, checked, concrete, is_traced, real_array
from invprob._model.errors import InputError, LimitError
from invprob.ranges import _slowing, _stopping
from invprob.ranges._absorber import Absorber, Layer
from invprob.ranges._materials import Material, built_in_name
from invprob.ranges._observations import as_spread
from invprob.ranges._particles import Particle, as_particle
from invprob.ranges._tables import RangeTable, read_table, tabulated
from invprob.ranges._units import BY_LENGTH, BY_MASS, as_unit

MOST_LAYERS = 1000


class Setup(eqx.Module):
    """Distinct materials, and for each layer its thickness and which of them it is made of."""

    materials: tuple[Any, ...]  # a Material, or None where there is a table
    thickness: Array
    tables: tuple[RangeTable | None, ...] = eqx.field(static=True)
    order: tuple[int, ...] = eqx.field(static=True)
    particle: Particle = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    projected: bool = eqx.field(static=True)
    per_nucleon: bool = eqx.field(static=True)

    @property
    def energy_unit(self) -> str:
        return "MeV/u" if self.per_nucleon else "MeV"

    @property
    def mev(self) -> int:
        """The particle's energy in MeV when it is one `energy_unit`."""
        return self.particle.nucleons if self.per_nucleon else 1

    @property
    def limits(self) -> tuple[float, float]:
        spans = [
            (t.energy[0], t.energy[-1]) if t else (self.particle.lowest, self.particle.highest)
            for t in self.tables
        ]
        lowest, highest = zip(*spans, strict=True)
        return float(max(lowest) / self.mev), float(min(highest) / self.mev)

    @property
    def names(self) -> list[str]:
        return [(t or m).name for t, m in zip(self.tables, self.materials, strict=True)]

    @property
    def subject(self) -> str:
        layers = f"{len(self.order)} layers of " if len(self.order) > 1 else ""
        kind = "projected range" if self.projected else "path length"
        return f"{self.particle.name} in {layers}{', '.join(self.names)}; {kind} in {self.unit}"


def as_setup(particle: Any, material: Any, unit: str, projected: bool, per_nucleon: bool) -> Setup:
    """The arguments of `RangeModel`, checked."""
    found, unit = as_particle(particle), as_unit(unit)
    if per_nucleon and not found.nucleons:
        raise InputError(f"A {found.name} has no nucleons; leave per_nucleon out.")
    layers = material if isinstance(material, list | tuple) else [(material, np.inf)]
    if not layers or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in layers):
        raise InputError("Give layers as a list of (material, thickness) pairs.")
    if len(layers) > MOST_LAYERS:
        raise LimitError(f"There are {len(layers)} layers; the limit is {MOST_LAYERS}.")
    places: dict[Any, int] = {}
    media: list[Material | RangeTable] = []
    order = []
    for medium, _ in layers:
        key = (built_in_name(medium) or medium) if isinstance(medium, str) else id(medium)
        order.append(places.setdefault(key, len(places)))
        if len(places) > len(media):
            media.append(_as_medium(medium, found, unit))
    return Setup(
        tuple(m if isinstance(m, Material) else None for m in media),
        _as_thickness([thickness for _, thickness in layers]),
        tuple(m if isinstance(m, RangeTable) else None for m in media),
        tuple(order),
        found,
        unit,
        bool(projected),
        bool(per_nucleon),
    )


def _as_medium(medium: Any, particle: Particle, unit: str) -> Material | RangeTable:
    if isinstance(medium, str) and (built_in_name(medium) or not os.path.isfile(medium)):
        return Material.named(medium)
    if isinstance(medium, str | os.PathLike):
        medium = read_table(os.fspath(medium), particle=particle)
    if isinstance(medium, RangeTable) and medium.particle != particle:
        raise InputError(f"{medium.name} is for {medium.particle.name}s, not {particle.name}s.")
    if isinstance(medium, RangeTable) and medium.density is None and unit in BY_LENGTH:
        raise InputError(f"{medium.name} has no density; give read_table one, or work in g/cm2.")
    if not isinstance(medium, Material | RangeTable):
        raise InputError(
            f"A material is a name, a Material, or a table or its path, not {medium!r}."
        )
    return medium


def _as_thickness(values: list[Any]) -> Array:
    thickness = real_array(values, "thickness")
    if thickness.ndim != 1:
        raise InputError("Each layer's thickness must be one number.")
    last = np.arange(len(values)) == len(values) - 1
    return checked(
        thickness,
        (thickness >= 0) & ((thickness < 1e30) | last),
        lambda at: (
            f"Layer {at[0]} is {concrete(thickness)[at]:g} thick; a thickness is not negative, "
            "and only the last may be infinite."
        ),
    )


def build(setup: Setup) -> Absorber:
    """The layers with their curves, in the units of the setup."""
    media = []
    for material, table in zip(setup.materials, setup.tables, strict=True):
        medium: Any = table or material
        if table:
            curves = tabulated(table, setup.projected)
        else:
            modelled = _traced if is_traced(material) else _modelled
            curves = modelled(setup.particle, medium, setup.projected)
        if setup.per_nucleon:
            mean, variance, skew = (
                curve.scaled(x=setup.mev) for curve in (curves.mean, curves.variance, curves.skew)
            )
            curves = _slowing.Slowing(mean, curves.energy.scaled(y=setup.mev), variance, skew)
        media.append((curves, BY_MASS.get(setup.unit) or BY_LENGTH[setup.unit] * medium.density))
    layers = zip(setup.order, setup.thickness, strict=True)
    return Absorber(tuple(Layer(media[k][0], thickness, media[k][1]) for k, thickness in layers))


def _modelled(particle: Particle, material: Material, projected: bool) -> _slowing.Slowing:
    fit = _stopping.corrections(material, _stopping.fitted())
    return _slowing.modelled(particle, material, fit, projected)


_traced = jax.jit(_modelled, static_argnums=(0, 2))


def shared_variance(
    setup: Setup, absorber: Absorber, excitation: Any, scale: float, offset: float
) -> np.ndarray:
    """The variance of the equivalent range, at each node, from errors that all particles share."""
    energy = np.exp(absorber.layers[0].slowing.mean.nodes)
    variance = np.zeros_like(energy)
    sigmas = _by_material(setup, excitation)
    if not (scale or offset or any(sigmas)):
        return variance
    depth, step = absorber.depth(energy), 1e-4
    here, slope = absorber.equivalent(depth)
    variance += (offset * slope) ** 2
    if scale:
        denser = [layer._replace(grams=layer.grams * (1 + step)) for layer in absorber.layers]
        variance += (scale * (Absorber(tuple(denser)).equivalent(depth)[0] - here) / step) ** 2
    for k in np.flatnonzero(sigmas).tolist():
        value = _excitation(k, setup)
        moved = eqx.tree_at(partial(_excitation, k), setup, value + step * value)
        shift = absorber.law().mean(build(moved).energy(depth)) - here
        variance += (sigmas[k] * shift / (step * value)) ** 2
    return variance


def _excitation(k: int, setup: Setup) -> Array:
    return setup.materials[k].excitation_ev


def _by_material(setup: Setup, excitation: Any) -> list[float]:
    if isinstance(excitation, Mapping):
        given = {built_in_name(name) or name: sigma for name, sigma in excitation.items()}
    else:
        given = dict.fromkeys(setup.names, excitation)
    for name, sigma in given.items():
        if name not in setup.names:
            raise InputError(f"excitation_sigma names {name!r}; use one of {setup.names}.")
        if as_spread(sigma, "excitation_sigma") and setup.tables[setup.names.index(name)]:
            raise InputError(f"The table {name} has its I built in; use scale_sigma for its error.")
    return [float(given.get(name, 0.0)) for name in setup.names]
