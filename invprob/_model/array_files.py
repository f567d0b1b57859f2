"""A square matrix from a file that a program wrote: Matrix Market, NumPy or SciPy."""

import codecs
import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from invprob._model.arrays import real_array
from invprob._model.errors import InputError, InvprobError, LimitError
from invprob._model.labels import listing
from invprob._model.sheets import MAX_CELLS, read_bytes

SUFFIXES = (".mtx", ".mm", ".npz", ".npy")
MAX_STATES = 20_000_000


def read_array(path: str | Path) -> tuple[Any, tuple[str, ...] | None]:
    """The square matrix in a file, dense or as a COO array, and its labels if it has any."""
    file = io.BytesIO(read_bytes(path))
    market = str(path).lower().endswith((".mtx", ".mm"))
    try:
        with warnings.catch_warnings(action="ignore"):
            values, states = _market(file) if market else _numpy(file)
    except InvprobError as error:
        raise type(error)(f"{path}: {error}") from None
    except Exception as error:  # each format's reader has errors of its own
        kind = "Matrix Market" if market else "NumPy"
        raise InputError(f"{path} is no readable {kind} file: {error}") from None
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not values.shape[0]:
        raise InputError(f"{path} holds an array of shape {values.shape}; give a square matrix.")
    if values.shape[0] > MAX_STATES:
        raise LimitError(f"{path} has {values.shape[0]:,} states; the limit is {MAX_STATES:,}.")
    if isinstance(values, np.ndarray):
        return real_array(values, str(path)), states
    values.data = real_array(values.data, str(path))
    return values, states


def _market(file: io.BytesIO) -> tuple[Any, None]:
    from scipy import io as scipy_io

    content = file.getvalue().removeprefix(codecs.BOM_UTF8) + b"\n"
    entries = scipy_io.mminfo(io.BytesIO(content))[2]
    if entries > 2 * MAX_CELLS:
        raise LimitError(f"it has {entries:,} entries; the limit is {2 * MAX_CELLS:,}.")
    # SciPy's reader takes 1,5 for 1 and can crash on what follows a number, so check those first.
    body = re.sub(rb"\A(\s*%.*\n)+\s*.*\n", b"", content)
    np.loadtxt(
        io.BytesIO(body), comments=None, dtype=int if b" integer " in content[:60] else float
    )
    return scipy_io.mmread(io.BytesIO(content), spmatrix=False), None


def _numpy(file: io.BytesIO) -> tuple[Any, tuple[str, ...] | None]:
    from scipy import sparse

    archive = np.load(file, allow_pickle=False)
    if isinstance(archive, np.ndarray):
        return archive, None
    names = set(archive.files) - {"states"}
    states = tuple(map(str, archive["states"].tolist())) if "states" in archive else None
    if {"format", "shape"} <= names:
        matrix = sparse.load_npz(io.BytesIO(file.getvalue()))
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return sparse.coo_array(matrix), states
    if len(names) != 1 and "Q" not in names:
        raise InputError(f"it holds {listing(sorted(names))}; save the matrix under the name Q.")
    return archive["Q" if "Q" in names else names.pop()], states
