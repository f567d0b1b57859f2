"""The `invprob` command. Each module here without an underscore is one subcommand."""

from invprob.cli._main import main

__all__ = ["main"]
