"""Arguments and options that the core commands share."""

from pathlib import Path
from typing import Annotated

import typer

GeneratorFile = Annotated[
    Path,
    typer.Argument(
        metavar="GENERATOR",
        help="The rates: a matrix with states in its first row and column, a from, to, rate "
        "table, or a .mtx or .npz file.",
    ),
]
SpectrumFile = Annotated[
    Path,
    typer.Argument(
        metavar="SPECTRUM", help="A state, p table; measured data may add a sigma column."
    ),
]
Time = Annotated[
    float, typer.Option("--time", "-t", help="How long ago, in the time unit of the rates.")
]
Columns = Annotated[
    bool, typer.Option("--columns", help="The matrix has the sources in its columns.")
]
Lossy = Annotated[
    bool, typer.Option("--lossy", help="Rows may sum below zero: the deficit is lost mass.")
]
Counts = Annotated[bool, typer.Option("--counts", help="The values are Poisson counts.")]
Relative = Annotated[
    float | None,
    typer.Option(help="Every value has this relative standard deviation, such as 0.02."),
]
Exact = Annotated[
    bool, typer.Option("--exact", help="The values are exact, however few digits they have.")
]
Level = Annotated[float, typer.Option(help="The confidence level of intervals.")]
