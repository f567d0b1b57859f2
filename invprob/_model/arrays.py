"""Checks written once for NumPy and JAX: plain values raise, traced values turn to NaN."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.errors import InputError, InvprobError, Refusal

# A tracer counts as a JAX array.
Array: TypeAlias = np.ndarray | jax.Array
ArrayLike: TypeAlias = Array | float
_Tree = TypeVar("_Tree")

EPS = float(np.finfo(np.float64).eps)
TINY = float(np.finfo(np.float64).tiny)
# A batch of more items than this is worth laying last in memory.
_LONG_BATCH = 200


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is under a JAX transformation."""
    for leaf in jax.tree.leaves(trees):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.core.Tracer):
            return True
    return False


def namespace(*arrays: Any) -> ModuleType:
    """`jax.numpy` if any argument is a JAX array or tracer, else `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. For a batch that lies last in memory, NumPy's own would take one item at a time."""
    if type(a) is type(b) is np.ndarray and (_is_batch_last(a) or _is_batch_last(b)):
        return np.einsum("...ij,...jk->...ik", a, b, order="F")
    return a @ b


def batch_last(array: Array, own: int) -> Array:
    """`array`, laid out so that NumPy's loops run along a long batch of short `own` last axes."""
    many = type(array) is np.ndarray and array.ndim == own + 1 and len(array) > _LONG_BATCH
    return np.asfortranarray(array) if many and array.shape[-1] <= 8 else array


def _is_batch_last(array: np.ndarray) -> bool:
    return array.ndim == 3 and len(array) > _LONG_BATCH and array.strides[0] == array.itemsize


def is_pandas(value: Any) -> bool:
    """Whether `value` is a Series or a DataFrame, found without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def is_scipy_sparse(value: Any) -> bool:
    """Whether `value` is a SciPy sparse matrix, found without importing SciPy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def constant(tree: _Tree) -> _Tree:
    """`tree` without its derivatives. Untraced values stay as they are, so NumPy stays NumPy."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def concrete(value: ArrayLike) -> np.ndarray:
    """The numbers in `value`, also under a plain `grad`; not available under `jit` or `vmap`."""
    return np.asarray(constant(value))


def real_array(value: Any, name: str) -> Array:
    """`value` as float64: NumPy where it lives on the host, so that checks compile nothing."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    if isinstance(value, jax.Array) and not is_on_host(value):
        if jnp.iscomplexobj(value):
            raise InputError(f"{name} is complex; give real numbers.")
        return value.astype(jnp.float64)
    try:
        if is_pandas(value):
            value = value.to_numpy(na_value=np.nan) if value.isna().to_numpy().any() else value
            value = np.array(value)
        elif isinstance(value, np.ma.MaskedArray):
            value = np.ma.filled(value.astype(np.float64), np.nan)
        elif hasattr(value, "units") and hasattr(value, "magnitude"):
            raise TypeError("it has units, which would be dropped")
        array = np.asarray(value)
        if value is None or array.dtype.kind in "cmM":
            raise TypeError("it is None" if value is None else f"its type is {array.dtype}")
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}.") from None


def is_on_host(array: jax.Array) -> bool:
    """Whether NumPy can read a JAX array in place: it is not traced, and on one CPU device."""
    if isinstance(array, jax.core.Tracer):
        return False
    devices = array.devices()
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


def checked(
    value: Array,
    ok: Any,
    explain: Callable[[tuple[int, ...]], Refusal],
    error: type[InvprobError] = InputError,
) -> Array:
    """`value`, provided that `ok` holds everywhere.

    Where `ok` is known, the first failing index goes to `explain` and the message is raised.
    Where it is traced, `value` and its derivatives are NaN wherever `ok` (broadcast) is false.
    """
    if isinstance(ok, jax.core.Tracer):
        return nan_unless(value, ok)
    if not (ok if isinstance(ok, jax.Array) else np.asarray(ok)).all():
        first = np.unravel_index(np.argmin(np.asarray(ok)), np.shape(ok))
        refusal = explain(tuple(int(i) for i in first))
        raise error(refusal) if isinstance(refusal, str) else error(*refusal)
    return value


@jax.jit
def nan_unless(value: Array, ok: Array) -> Array:
    """`value`, or NaN where `ok` is false. As one named call, it can be found in a jaxpr."""
    # The product spoils derivatives; the sum is for masks, whose products XLA makes selections.
    return value * jnp.where(ok, 1.0, jnp.nan) + jnp.where(ok, 0.0, jnp.nan)


def batch_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of the named batch shapes, or an error that lists them."""
    if len(distinct := set(shapes.values()) - {()}) < 2:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise InputError(
            f"The batch shapes do not broadcast: {listed}. Make them equal, or add an axis "
            "(such as t[:, None]) to get every combination."
        ) from None


def as_key(seed: Any) -> jax.Array:
    """A typed JAX key from an integer, a typed key or a raw key."""
    dtype, shape = getattr(seed, "dtype", None), getattr(seed, "shape", ())
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return seed
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(seed)
    if isinstance(seed, int) and abs(seed) < 2**63:
        return jax.random.key(seed)
    if dtype is not None and shape == () and np.issubdtype(dtype, np.integer):
        return jax.random.key(seed)
    raise InputError(f"seed must be a 64-bit integer or a JAX key, not {seed!r}.")
