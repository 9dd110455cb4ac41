"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snugfit.utils.machine import resident_memory
from snugfit.utils.units import format_size

ProgressCallback = Callable[[str, float], None]  # what is being worked on, and the fraction that is done
_SECONDS_BETWEEN_LINES = 10


def silent(label: str, done: float) -> None:
    pass


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[ProgressCallback]:
    if not shown:
        yield silent
        return
    console = Console(stderr=True, markup=False, highlight=False)
    columns = [TextColumn(title), BarColumn(20), TextColumn("{task.description}", markup=False)]
    started_at = time.monotonic()
    printed_at = -float("inf")

    def update(label: str, done: float) -> None:
        nonlocal printed_at
        now = time.monotonic()
        time_left = timedelta(seconds=round((now - started_at) * (1 - done) / done)) if done else "?"
        status = f"{label}, {time_left} left, {format_size(resident_memory())} in use"
        bar.update(task, completed=done, description=status)
        if not console.is_terminal and now - printed_at > _SECONDS_BETWEEN_LINES:
            console.print(f"{title} {done:.0%}: {status}", soft_wrap=True)
            printed_at = now

    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2)
    task = bar.add_task("", total=1)
    if console.is_terminal:
        with bar:
            yield update
    else:
        yield update
