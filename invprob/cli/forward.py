"""`invprob forward`: the spectrum at later times."""

from typing import Annotated

import typer

from invprob.cli._options import Columns, GeneratorFile, Lossy, SpectrumFile
from invprob.cli._report import Report


def command(
    generator: GeneratorFile,
    spectrum: SpectrumFile,
    time: Annotated[
        list[float],
        typer.Option("--time", "-t", help="How much later, in the rates' time unit. Repeatable."),
    ],
    columns: Columns = False,
    lossy: Lossy = False,
) -> Report:
    """Run a spectrum forward in time."""
    import numpy as np

    import invprob as ip
    from invprob.cli._generators import read_generator
    from invprob.cli._spectra import read_spectrum
    from invprob.plots._spectra import spectra

    model = read_generator(generator, columns, lossy)
    start = read_spectrum(spectrum, model.states)
    p, times = start.complete(), list(dict.fromkeys(time))
    later = np.asarray(ip.forward(model.generator, p, np.array(times)))
    curves = {f"t = {t:.15g}": row for t, row in zip(times, later, strict=True)}
    return Report(
        f"The spectrum after t = {', '.join(f'{t:.15g}' for t in times)}",
        {"t": times if len(times) > 1 else times[0]},
        {"spectrum": {"state": start.states, **(curves if len(times) > 1 else {"p": later[0]})}},
        model.notes,
        lambda: spectra(start.states, {"start": p, **curves}),
    )
