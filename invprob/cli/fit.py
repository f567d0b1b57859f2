"""invprob fit: transition rates from a panel, or from a table of counts."""

from pathlib import Path
from typing import Annotated, Any

import typer

from invprob._model.errors import InputError
from invprob._model.progress import progress
from invprob.cli._report import Report


def _option(text: str, example: str | None = None) -> Any:
    return typer.Option(help=f"{text} Example: {example}" if example else text, show_default=False)


def command(
    file: Annotated[Path, typer.Argument(help="A table with one row for each visit.")],
    transitions: Annotated[str | None, _option("The possible direct moves.", "1-2,2-1,2-3")] = None,
    subject: Annotated[str, typer.Option(help="The column of subjects.")] = "subject",
    time: Annotated[str, typer.Option(help="The column of times or dates.")] = "time",
    state: Annotated[str, typer.Option(help="The column of states or outcomes.")] = "state",
    covariates: Annotated[str | None, _option('A formula, such as "age + sex".')] = None,
    exact_entry: Annotated[str, _option("Absorbing states whose entry time is exact.", "3,4")] = "",
    exact_times: Annotated[
        bool, typer.Option("--exact-times", help="Each state lasts until the next row.")
    ] = False,
    censored: Annotated[list[str] | None, _option("A label for several states.", "99=1,2")] = None,
    misclassified: Annotated[str, _option("True states and their wrong records.", "1-2,2-1")] = "",
    outcomes: Annotated[str, _option("Each state's family or code.", "1=normal,2=999")] = "",
    outcome_covariates: Annotated[str | None, _option("A formula for the outcome.")] = None,
    known: Annotated[str | None, _option("The column that marks certain states.")] = None,
    initial: Annotated[str, _option("The law of a hidden first state.", "1=0.9,2=0.1")] = "",
    change_points: Annotated[str, _option("Times at which the rates may change.", "5,10")] = "",
    weights: Annotated[str | None, _option("The column of the subjects' weights.")] = None,
    shared: Annotated[list[str] | None, _option("Equal parameters.", '"1 -> 3=2 -> 3"')] = None,
    fixed: Annotated[list[str] | None, _option("A parameter's value.", '"1 -> 2=0.1"')] = None,
    counts: Annotated[
        bool, typer.Option("--counts", help="The file is a matrix of counts, rows to columns.")
    ] = False,
    interval: Annotated[
        float | None, _option("The time that the counts span; 1 by default.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Give profile-likelihood intervals.")
    ] = False,
    level: Annotated[float, typer.Option(help="The coverage of the intervals.")] = 0.95,
) -> Report:
    """Fit transition rates to subjects seen now and then, or to counts of moves."""
    from invprob import fit
    from invprob.cli import _panels

    columns = {"subject": subject, "time": time, "state": state, "known": known, "weights": weights}
    formulas = {"covariates": covariates, "outcome_covariates": outcome_covariates}
    typed = {
        "exact_entry": _panels.items(exact_entry),
        "exact_times": exact_times,
        "censored": {
            k: _panels.items(v) for k, v in _panels.settings(censored, "censored").items()
        },
        "misclassified": _panels.pairs(misclassified, "misclassified"),
        "outcomes": _panels.settings(_panels.items(outcomes), "outcomes") or None,
        "initial": _panels.amounts(_panels.items(initial), "initial") or None,
        "change_points": _panels.items(change_points),
    }
    options: dict[str, Any] = {
        "transitions": _panels.pairs(transitions or "", "transitions") or None,
        "shared": [[name.strip() for name in group.split("=")] for group in shared or ()],
        "fixed": _panels.amounts(fixed, "fixed"),
    }
    if counts:
        for name in (
            k for k, v in (typed | formulas | {"known": known, "weights": weights}).items() if v
        ):
            raise InputError(
                f"--{name.replace('_', '-')} is for panels; leave it out with --counts."
            )
        table, states = _panels.read_counts(file)
        model: Any = fit.CountsModel(table, interval, states=states, **options)
    elif interval is not None:
        raise InputError("--interval needs --counts; a panel has its own times.")
    else:
        model = _panels.panel_model(file, columns, formulas, typed | options)
    with progress("Fitting") as update:
        result = model.fit(level=level, progress=lambda step, _: update(step))
    estimates = result.to_frame()
    if profile:
        free = estimates.index[estimates["note"] != "fixed"]
        with progress("Profiling") as update:
            for done, name in enumerate(free):
                update(done, len(free))
                estimates.loc[[name], ["lower", "upper"]] = result.profile(name)[["lower", "upper"]]
    values = {
        "converged": result.converged,
        "loglik": result.loglik,
        "minus2loglik": -2 * result.loglik,
        "aic": result.aic,
        "level": level,
        "states": result.states,
        "generator": result.generator.matrix,
    }
    notes = result.notes + ["The intervals are profile-likelihood intervals."] * profile
    return Report(result.headline(), values, {"parameters": estimates}, notes, result.plot)
