"""`invprob age`: how old a spectrum can be, and what it started as."""

from invprob.cli._options import (
    Columns,
    Counts,
    Exact,
    GeneratorFile,
    Level,
    Lossy,
    Relative,
    SpectrumFile,
)
from invprob.cli._report import Report


def command(
    generator: GeneratorFile,
    spectrum: SpectrumFile,
    counts: Counts = False,
    relative: Relative = None,
    exact: Exact = False,
    level: Level = 0.95,
    columns: Columns = False,
    lossy: Lossy = False,
) -> Report:
    """Find how old a spectrum can be, and what it started as."""
    from invprob.cli._dating import date
    from invprob.cli._generators import read_generator
    from invprob.cli._measurements import read_measurement

    model = read_generator(generator, columns, lossy)
    data = read_measurement(spectrum, model, counts, relative, exact)
    dating = date(model.labelled(data.states), data, level)
    age = dating.age
    keys = ("tau", "lower", "upper", "status", "state", "outlier", "tau_without_outlier")
    return Report(
        age.headline(),
        {**{key: getattr(age, key) for key in keys}, "level": level, "precision": dating.precision},
        {"spectrum": {"state": data.states, "p": data.values, "origin": age.origin}},
        model.notes + data.notes + dating.notes,
        age.plot,
    )
