"""Progress of long searches, shown on a terminal once they have lasted a while."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_PATIENCE = 1.0


@contextmanager
def progress(what: str) -> Iterator[Callable[..., None]]:
    """Gives `tick(done=None, total=None)`, to call at each step; without `done` it counts them."""
    start = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def tick(done: float | None = None, total: float | None = None) -> None:
            if not bars and time.monotonic() - start > _PATIENCE and sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import BarColumn, Progress, TimeElapsedColumn

                columns = (what, BarColumn(), "step {task.completed}", TimeElapsedColumn())
                bar = Progress(*columns, console=Console(stderr=True), transient=True)
                bars.append((stack.enter_context(bar), bar.add_task(what, total=None)))
            for bar, task in bars:
                bar.update(task, advance=int(done is None), completed=done, total=total)

        yield tick
