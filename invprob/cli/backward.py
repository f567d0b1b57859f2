"""`invprob backward`: the spectrum at an earlier time."""

from typing import Annotated

import typer

from invprob.cli._options import Columns, Exact, GeneratorFile, Lossy, SpectrumFile, Time
from invprob.cli._report import Report


def command(
    generator: GeneratorFile,
    spectrum: SpectrumFile,
    time: Time,
    signed: Annotated[
        bool, typer.Option("--signed", help="Go past the age, where amounts turn negative.")
    ] = False,
    exact: Exact = False,
    columns: Columns = False,
    lossy: Lossy = False,
) -> Report:
    """Run a spectrum backward in time."""
    from invprob.cli._generators import read_generator
    from invprob.cli._measurements import read_measurement
    from invprob.cli._recovery import earlier

    model = read_generator(generator, columns, lossy)
    data = read_measurement(spectrum, model, False, None, exact)
    report = earlier(model.labelled(data.states), data, time, signed)
    report.notes += model.notes
    return report
