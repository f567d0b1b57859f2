"""The arguments of a noise model, checked and put in the order of its channels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from invprob._model.arrays import (
    Array,
    checked,
    concrete,
    is_pandas,
    is_scipy_sparse,
    namespace,
    real_array,
)
from invprob._model.errors import InputError
from invprob._model.labels import States, as_states, square_frame
from invprob._model.spectra import aligned


def kept(value: Any, name: str) -> Any:
    """Labelled input as it is, to be aligned once the states are known; else an array."""
    if value is None or is_pandas(value) or isinstance(value, Mapping):
        return value
    return real_array(value.toarray() if is_scipy_sparse(value) else value, name)


def error_size(value: Any, name: str) -> Any:
    """`kept`, provided that no entry is negative or infinite."""
    value = kept(value, name)
    if value is None:
        return None
    numbers = real_array(list(value.values()) if isinstance(value, Mapping) else value, name)
    result = checked(
        numbers,
        ~(numbers < 0) & ~(numbers == np.inf),
        lambda at: f"{name} is {concrete(numbers)[at]:g}; it must be finite and not negative.",
    )
    return value if is_pandas(value) or isinstance(value, Mapping) else result


def per_channel(
    value: Any, channels: States, width: int, name: str, missing: float = np.nan
) -> Array:
    """One number, or labelled ones, as an array with an entry for each channel."""
    if value is None:
        return None
    if not (is_pandas(value) or isinstance(value, Mapping)) and value.shape[-1:] in ((), (1,)):
        return value * np.ones(width)
    return aligned(value, channels, width, name, missing=missing)[0]


def checked_covariance(cov: Any, channels: States, width: int) -> Array:
    """A covariance matrix in the channels' order."""
    if is_pandas(cov) and cov.ndim == 2:
        cov = square_frame(cov, "cov")[0]
        rows = aligned(cov.set_axis(cov.index, axis=1), channels, width, "cov", missing=0.0)[0]
        cov = aligned(type(cov)(rows.T, columns=cov.index), channels, width, "cov", missing=0.0)[0]
    cov = real_array(cov, "cov")
    if cov.shape[-2:] != (width, width):
        raise InputError(f"cov has shape {cov.shape}; give a {width} by {width} matrix.")
    xp = namespace(cov)
    known = xp.where(xp.isfinite(cov), cov, 0.0)
    spread = xp.sqrt(abs(known.diagonal(0, -2, -1)))
    spread = xp.where(spread > 0, spread, 1.0)
    correlation = known / spread[..., None] / spread[..., None, :]
    symmetric = (abs(correlation - correlation.swapaxes(-1, -2)) < 1e-8) & xp.isfinite(cov)
    ok = symmetric.all((-2, -1)) & (xp.linalg.eigvalsh(correlation)[..., 0] > -1e-8)
    return checked(
        cov,
        ok[..., None, None],
        lambda _: "cov must be finite, symmetric and positive semidefinite; check its entries.",
    )


def checked_response(response: Any, states: States, n: int) -> tuple[Array, States]:
    """A response with its rows in the states' order, and the labels of its channels."""
    if response is None:
        return None, states
    channels = None
    if is_pandas(response) and response.ndim == 2:
        channels = as_states(response.columns)
        response = aligned(response.T, states, n, "response", missing=0.0)[0].T
    response = real_array(response, "response")
    if response.ndim != 2 or response.shape[0] != n or response.shape[1] == 0:
        raise InputError(
            f"response has shape {response.shape}; give a row for each of the {n} states and a "
            "column for each channel."
        )
    finite = namespace(response).isfinite(response)
    return checked(response, finite, lambda _: "response must be finite."), channels
