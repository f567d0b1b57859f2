"""The report on an earlier spectrum that comes with intervals."""

from typing import Any

import numpy as np

import invprob as ip
from invprob._model.generator import Generator
from invprob.cli._measurements import Measurement
from invprob.cli._report import Report
from invprob.cli._terminal import progress
from invprob.plots._spectra import band


def recovery(Q: Generator, data: Measurement, t: float, level: float, name: str) -> Report:
    """The spectrum `t` ago in the column `name`, beside its bounds."""
    with progress("Recovering"):
        result = ip.recover(Q, data.values, t, noise=data.noise, level=level)
    parts: list[Any] = [np.asarray(x) for x in (result.estimate, result.lower, result.upper)]
    interval = f"{100 * level:g}% interval"
    return Report(
        f"The spectrum t = {t:.15g} ago, with a {interval} for each state",
        {"t": t, "level": level, "precision": data.precision},
        {
            "spectrum": {
                "state": data.states,
                **dict(zip((name, "lower", "upper"), parts, strict=True)),
            }
        },
        list(data.notes),
        lambda: band(data.states, parts[0], parts[1], parts[2], interval),
    )
