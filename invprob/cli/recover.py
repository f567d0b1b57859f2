"""`invprob recover`: the earlier spectrum from imperfect data."""

from typing import Annotated

import typer

from invprob.cli._options import (
    Columns,
    Counts,
    Exact,
    GeneratorFile,
    Level,
    Lossy,
    Relative,
    SpectrumFile,
    Time,
)
from invprob.cli._report import Report


def command(
    generator: GeneratorFile,
    spectrum: SpectrumFile,
    time: Time,
    sums: Annotated[
        list[str] | None,
        typer.Option("--sum", help="States whose total to bound too, such as a,b. Repeatable."),
    ] = None,
    counts: Counts = False,
    relative: Relative = None,
    exact: Exact = False,
    level: Level = 0.95,
    columns: Columns = False,
    lossy: Lossy = False,
) -> Report:
    """Estimate an earlier spectrum from measured data, with intervals."""
    from invprob.cli._generators import read_generator
    from invprob.cli._measurements import read_measurement
    from invprob.cli._recovery import recovery

    model = read_generator(generator, columns, lossy)
    data = read_measurement(spectrum, model, counts, relative, exact)
    report = recovery(model.labelled(data.states), data, time, level, "estimate", sums or ())
    report.notes += model.notes
    return report
