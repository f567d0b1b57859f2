"""Optional dependencies, imported when they are first needed."""

from importlib import import_module
from typing import Any

from invprob._model.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """The module, or an error that says which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}: run pip install ".[{extra}]" in the invprob checkout.'
        ) from error
