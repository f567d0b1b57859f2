"""Rates as the traced program of the user's function.

It is a pytree of arrays with no closure, so it can be differentiated, and compiled once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from invprob._model.arrays import Array, constant, is_traced, nan_unless
from invprob._model.generator import Generator
from invprob._model.storage import Storage
from invprob._solvers.varying.sources import margin

# An array of at most this many numbers belongs to the drive, and so is computed once for a time.
_MOST_DRIVERS = 64
# The name under which a traced check of the rates appears in a jaxpr.
_CHECK = nan_unless.__name__  # type: ignore[attr-defined]

Rates = tuple[Array, Array]


class _Code:
    """A jaxpr that compares by content, so that tracing a function again compiles nothing new.

    Its inputs are the constants and then the time, so it holds no values of its own.
    """

    def __init__(self, jaxpr: Any) -> None:
        numbers: dict[Any, int] = {}

        def atoms(variables: Any) -> Hashable:
            return tuple(
                (np.asarray(v.val).tobytes(), v.aval)
                if isinstance(v, core.Literal)
                else (numbers.setdefault(v, len(numbers)), v.aval)
                for v in variables
            )

        inputs = atoms(jaxpr.invars)
        steps = tuple(
            (step.primitive, tuple(step.params.items()), atoms(step.invars), atoms(step.outvars))
            for step in jaxpr.eqns
        )
        self.jaxpr, self._key = jaxpr, (inputs, steps, atoms(jaxpr.outvars))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self._key == other._key

    @cached_property
    def halves(self) -> tuple[Any, Any]:
        """A jaxpr from the time to the drive, and one from the drive to the rates.

        The drive is the few numbers, such as sin(t), through which the time reaches long arrays.
        """
        whole, constants = self.jaxpr, self.jaxpr.invars[:-1]
        early, late = [], []
        made_late: set[Any] = set()
        for step in whole.eqns:
            is_small = all(np.prod(v.aval.shape) <= _MOST_DRIVERS for v in step.outvars)
            if is_small and made_late.isdisjoint(_variables(step.invars)):
                early.append(step)
            else:
                late.append(step)
                made_late.update(step.outvars)
        read = _variables([*(v for step in late for v in step.invars), *whole.outvars])
        given = made_late | set(constants)
        drive = [v for v in dict.fromkeys(read) if v not in given]
        first = whole.replace(eqns=early, outvars=drive)
        return first, whole.replace(eqns=late, invars=[*constants, *drive])


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _hoisted(jaxpr: Any) -> tuple[Any, list[np.ndarray]]:
    """`jaxpr` with its float literals as first inputs, so that other values share its program."""
    numbers: dict[Any, np.ndarray] = {}

    def operand(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or atom.aval.dtype != np.float64:  # type: ignore[attr-defined]
            return atom
        numbers[variable := core.Var(atom.aval)] = np.asarray(atom.val)
        return variable

    steps = [step.replace(invars=[*map(operand, step.invars)]) for step in jaxpr.eqns]
    return jaxpr.replace(invars=[*numbers, *jaxpr.invars], eqns=steps), [*numbers.values()]


def _without_checks(jaxpr: Any) -> Any:
    """`jaxpr` in which whatever `checked` guards passes as it is."""
    passed: dict[Any, Any] = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [
            atom if isinstance(atom, core.Literal) else passed.get(atom, atom) for atom in atoms
        ]

    steps = []
    for step in jaxpr.eqns:
        inputs, is_check = read(step.invars), step.params.get("name") == _CHECK
        if is_check and inputs[0].aval == step.outvars[0].aval:
            passed[step.outvars[0]] = inputs[0]
        else:
            steps.append(step.replace(invars=inputs))
    return jaxpr.replace(eqns=steps, outvars=read(jaxpr.outvars))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Program:
    """A function from a time to the stored rates and the loss, with all that it closed over."""

    constants: tuple[Array, ...]
    code: _Code = field(metadata={"static": True})

    @staticmethod
    def of(function: Callable[[Array], Generator]) -> tuple["Program", Storage]:
        """The program of a function that gives a generator, and the structure of its rates."""
        structure = []

        def parts(t: Array) -> Rates:
            G = function(t)
            structure.append(G.rates.with_values(np.broadcast_to(0.0, G.rates.values.shape)))
            return G.rates.values, G.loss

        closed = jax.make_jaxpr(parts)(jax.ShapeDtypeStruct((), np.float64))
        jaxpr = closed.jaxpr
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        jaxpr, numbers = (jaxpr, []) if is_traced(closed.consts) else _hoisted(jaxpr)
        constants = (x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts)
        return Program((*numbers, *constants), _Code(jaxpr)), structure[0]

    def __call__(self, t: Array) -> Rates:
        values, loss = self._run(self.code.jaxpr, t)
        return values, loss

    def reader(self, times: Array, checks: bool) -> Callable[[Any], Rates]:
        """A function from a position in `times` to the rates then.

        Without `checks`, invalid rates are not made NaN, which saves more than half of the work.
        """
        first, second = self.code.halves
        second = second if checks else _without_checks(second)
        compute = jax.vmap(lambda t: self._run(first, t))

        def undefined(times: Array) -> list[Array]:
            return [jnp.zeros((len(times), *v.aval.shape), v.aval.dtype) for v in first.outvars]

        # XLA would compute a sine again for each rate that it drives, unless a branch parts them.
        drive = jax.lax.cond(jnp.isnan(times).all(), undefined, compute, times)

        def read(j: Any) -> Rates:
            values, loss = self._run(second, *(part[j] for part in drive))
            return values, loss

        return read

    def sampler(self, k: Any, low: Array, high: Array, times: Array) -> Callable[[Any], Rates]:
        """As `Table.sampler`. The search for panels has checked the rates."""
        low, high, known = constant((low, high, times))
        inside = jnp.clip(known, low + margin(low, high), high - margin(low, high))
        return self.reader(inside + (times - known), False)

    def sample(self, k: Any, low: Array, high: Array, times: Array) -> Rates:
        """As `Table.sample`."""
        return jax.vmap(self.sampler(k, low, high, times))(np.arange(len(times)))

    def _run(self, jaxpr: Any, *inputs: Array) -> list[Array]:
        run = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))
        return [*map(jnp.asarray, run(*self.constants, *inputs))]
