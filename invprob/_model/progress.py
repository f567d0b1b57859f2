"""Progress of long searches, shown on a terminal once they have lasted a while."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE = 2.0


@contextmanager
def progress(what: str) -> Iterator[Callable[[], None]]:
    """Gives a function to call at each step of a search of unknown length."""
    start, bars = time.monotonic(), []
    with ExitStack() as stack:

        def tick() -> None:
            if not bars and time.monotonic() - start > _PATIENCE and sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import BarColumn, Progress, TimeElapsedColumn

                columns = (what, BarColumn(), "{task.completed} fits", TimeElapsedColumn())
                bar = Progress(*columns, console=Console(stderr=True), transient=True)
                bars.append((stack.enter_context(bar), bar.add_task(what, total=None)))
            for bar, task in bars:
                bar.advance(task)

        yield tick
