"""The library's remedies name Python arguments; a user of the command needs its options."""

_REMEDIES = {
    "Generator.from_columns with lossy=True": "--columns with --lossy",
    "Generator(Q) with lossy=True": "--lossy without --columns",
    "Generator.from_columns": "--columns (Generator.from_columns in Python)",
    "Generator(Q, lossy=True)": "--lossy",
    "use Generator(Q)": "leave out --columns",
    "Generator.from_rates fills in the diagonal for you": "a blank diagonal is filled in for you",
    "let Generator.from_rates fill it in": "leave it blank",
    "invprob.chains.Chain": "invprob chain",
    "use stationary.": "use a very long one.",
    "signed=True": "--signed",
    "Without noise=": "With --exact",
    "noise=": "a sigma column",
}


def for_the_command(message: str) -> str:
    """`message` with options in place of arguments."""
    for python, command in _REMEDIES.items():
        message = message.replace(python, command)
    return message
