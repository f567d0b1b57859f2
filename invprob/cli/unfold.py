"""`invprob unfold`: the spectrum of initial energies behind a histogram of ranges."""

from pathlib import Path
from typing import Annotated, Any

import typer

from invprob._model.errors import InputError
from invprob.cli import _ranges
from invprob.cli._options import Level
from invprob.cli._report import Report


def command(
    histogram: Annotated[
        Path,
        typer.Argument(
            help="Columns: from, to and count; or range (the bin's centre) and count; or layer "
            "and count; or a range for each particle."
        ),
    ],
    particle: _ranges.Particle = None,
    material: _ranges.MaterialName = None,
    table: _ranges.TableFile = None,
    layers: _ranges.LayersFile = None,
    density: _ranges.Density = None,
    excitation: _ranges.Excitation = None,
    unit: _ranges.Unit = None,
    projected: _ranges.Projected = False,
    per_nucleon: _ranges.PerNucleon = False,
    resolution: _ranges.Resolution = 0.0,
    background: Annotated[
        float, typer.Option(help="The count expected in each bin from other sources.")
    ] = 0.0,
    bins: Annotated[int | None, typer.Option(help="The number of bins of energy.")] = None,
    energies: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The energies that those bins span."),
    ] = None,
    smooth: Annotated[
        bool, typer.Option(help="Take the spectrum to be smooth where no sharp feature shows.")
    ] = True,
    level: Level = 0.95,
) -> Report:
    """Find the spectrum of initial energies from a histogram of ranges."""
    import numpy as np

    media = material, table, layers, density, excitation, unit
    model, columns, notes = _ranges.as_model(
        _ranges.read_stops(histogram),
        particle,
        *media,
        projected=projected,
        per_nucleon=per_nucleon,
    )
    if "sigma" in columns:
        raise InputError("Unfolding needs one --resolution for all; drop the sigma column.")
    if bins is not None and not 0 < bins <= 10**6:
        raise InputError(f"--bins is {bins}; give a number of bins such as 20.")
    spectrum = model.unfold(
        **_histogram(columns, model.layers, str(histogram)),
        energies=np.linspace(*energies, (bins or 20) + 1) if energies else bins,
        resolution=resolution,
        background=background,
        smooth=smooth,
        level=level,
    )
    values = {"unit": model.energy_unit, "range_unit": model.unit, "level": level}
    values["consistent"] = spectrum.consistent
    return Report(
        spectrum.headline(), values, {"spectrum": spectrum.to_frame()}, notes, spectrum.plot
    )


def _histogram(columns: dict[str, Any], layers: int, name: str) -> dict[str, Any]:
    import numpy as np

    counts = columns.get("count")
    if "from" in columns and counts is not None:
        order = np.argsort(columns["from"])
        starts, ends = columns["from"][order], columns["to"][order]
        if (gap := ~np.isclose(starts[1:], ends[:-1], rtol=1e-9, atol=0)).any():
            raise InputError(
                f"{name}: no bin starts at {ends[gap.argmax()]:g}, where one ends. List every bin "
                "once, the empty ones too."
            )
        return {"counts": counts[order], "edges": np.append(starts, ends[-1])}
    if "range" in columns and counts is not None:
        order = np.argsort(columns["range"])
        centres = columns["range"][order]
        # A line through all the centres averages out their rounding.
        rank = np.arange(len(centres))
        width, first = np.polyfit(rank, centres, 1) if len(centres) > 1 else (0.0, 0.0)
        if not np.abs(centres - first - width * rank).max() < 0.15 * width:
            raise InputError(
                f"{name}: the ranges are not evenly spaced. List the empty bins too, or give "
                "'from' and 'to' columns."
            )
        edges = first + width * (np.arange(len(centres) + 1) - 0.5)
        return {"counts": counts[order], "edges": edges}
    if "range" in columns:
        return {"ranges": columns["range"]}
    if "layer" not in columns:
        raise InputError(f"{name} has 'from' and 'to' columns, but no 'count' column.")
    if not np.isin(columns["layer"], np.arange(layers + 1)).all():
        raise InputError(
            f"{name}: --layers has the layers 0 to {layers - 1}, and {layers} means 'went through'."
        )
    return {"counts": np.bincount(columns["layer"].astype(int), counts, layers)}
