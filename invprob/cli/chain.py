"""`invprob chain`: the report of a Markov chain in discrete time."""

from pathlib import Path
from typing import Annotated, Any

import typer

from invprob._model.errors import InputError
from invprob.cli._options import Columns
from invprob.cli._report import Report


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="The transition probabilities: a matrix with states in its first row and column, "
            "a from, to, probability table, or a .mtx or .npz file.",
        ),
    ],
    hit: Annotated[
        list[str] | None,
        typer.Option(help="Add the chance of reaching this state, and the mean steps. Repeatable."),
    ] = None,
    start: Annotated[str | None, typer.Option(help="Add the law after --steps from here.")] = None,
    steps: Annotated[int, typer.Option(min=0, help="The number of steps from --start.")] = 1,
    counts: Annotated[
        bool, typer.Option("--counts", help="The entries are counts or weights.")
    ] = False,
    columns: Columns = False,
) -> Report:
    """Report a chain's classes, periods, stationary laws, absorption and mixing."""
    from invprob.cli._chains import read_chain, state_named

    chain, notes = read_chain(file, columns, counts)
    if start is None and steps != 1:
        raise InputError("--steps needs --start STATE.")
    summary = chain.summary()
    table, first = summary.to_frame(), None
    if hit:
        targets = [state_named(name, chain) for name in hit]
        table["hitting probability"] = chain.hitting_probability(targets)
        table["hitting time"] = chain.mean_hitting_time(targets)
    if start is not None:
        first = state_named(start, chain)
        table[f"law at step {steps}"] = chain.forward(first, steps)
    if summary.closed.sum() > 1:
        notes.append("Each closed class has a stationary law of its own; each sums to 1.")
    figures = ("reversible", "spectral_gap", "mixing_time", "entropy_rate")
    values: dict[str, Any] = {
        "closed_classes": chain.closed_classes(),
        "transient_states": chain.transient_states(),
        "periods": summary.periods[summary.closed],
        **{name: getattr(summary, name) for name in figures},
    }
    tables = {"states": table.rename_axis("state").reset_index()}
    return Report(summary.headline(), values, tables, notes, lambda: chain.plot(first, steps))
