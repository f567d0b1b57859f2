"""Refusing a derivative with respect to where a function steps.

In `where(x < a, 1, 0)` automatic differentiation sees no dependence on a, although every integral
across the step has one. It would silently give 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal

from invprob._model.arrays import Array, checked, constant
from invprob._model.errors import InputError, Refusal

# A function is probed at this many points along an axis.
SAMPLES = 4096
# Each parameter is moved by this share of itself, which carries a step across several points.
_SHIFT = 0.01
# A difference over this share of each input confirms a derivative to the second figure.
_NUDGE, _AGREEMENT = 1e-5, 1e-5
_JUMPING = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}
_ROUND_IT_OFF = (
    "Round the step off over about a cell: write jax.nn.sigmoid((a - x) / width) for x < a."
)


def guarded(
    result: Array, sampled: Callable[[], Array], name: str, remedy: str = _ROUND_IT_OFF
) -> Array:
    """`result`, whose derivative is refused in any parameter that moves a step of a function.

    Args:
        sampled: Gives the function's values at closely spaced points.
        name: The argument that the function was given as.
    """
    # A comparison hides a traced parameter, so `result` itself may well be untraced.
    if not _is_transformed():
        return result
    try:
        function, parameters = jax.closure_convert(sampled)
    except (jax.errors.ConcretizationTypeError, InputError):
        # The function branches in Python, which a plain grad allows. It cannot be probed.
        return result
    if not parameters:
        return result
    cause = f"A parameter moves a step in {name}, which automatic differentiation cannot see."

    @jax.custom_jvp
    def watched(result: Array, *parameters: Array) -> Array:
        return result

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        tangent = tangents[0]
        tangent = jnp.zeros(tangent.shape) if isinstance(tangent, SymbolicZero) else tangent
        for k, change in enumerate(tangents[1:]):
            if not isinstance(change, SymbolicZero) and jnp.issubdtype(change.dtype, jnp.floating):
                is_smooth = ~_moves_a_step(function, constant(list(primals[1:])), k)
                tangent += change.sum() * checked(
                    jnp.zeros(()), is_smooth, lambda _: (cause, remedy)
                )
        return watched(*primals), tangent

    watched.defjvp(derivative, symbolic_zeros=True)
    return watched(jnp.asarray(result), *parameters)


def has_threshold(jaxpr: Any, argument: int) -> bool:
    """Whether a jaxpr compares or rounds anything that depends on one of its arguments."""
    dependent = {jaxpr.invars[argument]}
    for step in jaxpr.eqns:
        if any(not isinstance(v, Literal) and v in dependent for v in step.invars):
            if _can_jump(step):
                return True
            dependent.update(step.outvars)
    return False


def _can_jump(step: Any) -> bool:
    inner = [
        getattr(part, "jaxpr", part)
        for value in step.params.values()
        for part in (value if isinstance(value, tuple) else [value])
    ]
    steps = [own for part in inner for own in getattr(part, "eqns", ())]
    return step.primitive.name in _JUMPING or any(map(_can_jump, steps))


def confirmed(
    result: Array, function: Callable[[list[Array]], Array], inputs: list[Array], refusal: Refusal
) -> Array:
    """`result`, which is `function(inputs)`. Its derivative is refused unless differences agree.

    `function` must have a forward derivative, and about twelve right digits.
    """

    @jax.custom_jvp
    def watched(result: Array, inputs: list[Array]) -> Array:
        return result

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        known, rng = constant(primals[1]), np.random.default_rng(0)
        shifts = {
            k: _NUDGE * rng.uniform(0.5, 1.0, x.shape) * jnp.where(x.any(), x, 1.0)
            for k, (x, change) in enumerate(zip(known, tangents[1], strict=True))
            if not isinstance(change, SymbolicZero)
        }

        def along(distance: Array) -> Array:
            return function(
                [x + distance * shifts[k] if k in shifts else x for k, x in enumerate(known)]
            )

        values, slopes = jax.lax.map(lambda d: jax.jvp(along, (d,), (1.0,)), np.array([-1.0, 1.0]))
        allowed = _AGREEMENT * abs(slopes).max() + 1e-11 * abs(values).max()
        agrees = ~(abs(values[1] - values[0] - slopes.sum(0)) > allowed).any()
        factor = checked(jnp.ones(()), agrees, lambda _: refusal)
        tangent = jnp.zeros(result.shape) if isinstance(tangents[0], SymbolicZero) else tangents[0]
        # An input that only moves a threshold has no path to the result but this one.
        tangent += sum(0 * factor * tangents[1][k].sum() for k in shifts)
        return watched(*primals), tangent * factor

    watched.defjvp(derivative, symbolic_zeros=True)
    return watched(result, inputs)


def _is_transformed() -> bool:
    """Whether this call runs inside any JAX transformation."""
    from jax.extend.core import get_opaque_trace_state

    with jax.core.eval_context():
        outside = get_opaque_trace_state()
    return get_opaque_trace_state() != outside


def _moves_a_step(function: Callable[..., Array], parameters: list[Array], k: int) -> Array:
    """Whether moving parameter `k` changes some value far more than any derivative explains."""

    def at(value: Array) -> Array:
        return function(*parameters[:k], value, *parameters[k + 1 :])

    value = jnp.asarray(parameters[k])
    # Unequal shares keep the shifts of several entries from cancelling.
    shares = np.random.default_rng(0).uniform(0.5, 1.0, value.shape)
    shift = _SHIFT * shares * jnp.where(value == 0, 1.0, value)
    centre, slope = jax.jvp(at, (value,), (shift,))
    ahead, behind = at(value + shift), at(value - shift)
    is_finite = jnp.isfinite(ahead + behind + slope)
    unexplained, explained, curved, size = (
        jnp.where(is_finite, abs(x), 0.0).max()
        for x in (ahead - behind - 2 * slope, slope, ahead + behind - 2 * centre, centre)
    )
    # A parameter of 0 that enters by a higher power has no slope either, but it changes little.
    return (unexplained > 3 * explained + 1e-4 * size) & (curved > unexplained / 2)
