"""Messages, tables and the progress bar. File and field names are printed as plain text, never parsed as markup."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from pcclean.formats import DataLossWarning
from pcclean.reports.table import build_table, escape_control_characters, replace_non_finite

_SPEED_ESTIMATE_WINDOW_SECONDS = 600
_MAX_LABEL_WIDTH = 40


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_message(message: str) -> None:
    typer.echo(escape_control_characters(message), err=True)


def print_warnings(input_name: str, warnings: Iterable[str], *, quiet: bool = False) -> None:
    """Print `warnings`, or with `quiet` only those about content that the output lacks."""
    for warning in warnings:
        if not quiet or isinstance(warning, DataLossWarning):
            print_message(f"{input_name}: note: {warning}")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(f"note: {record.getMessage()}")


def route_logged_warnings(*, quiet: bool) -> None:
    """Print the warnings that the library logs, which concern no particular input, or with `quiet` discard them."""
    logging.getLogger("pcclean").handlers = [logging.NullHandler() if quiet else _NoteHandler()]


def print_error(message: str) -> None:
    typer.echo(typer.style("error: ", fg="red", bold=True) + escape_control_characters(message), err=True)


def print_json(record: dict[str, Any]) -> None:
    typer.echo(json.dumps(replace_non_finite(record), allow_nan=False))


def print_table(title: str, metrics: dict[str, Any], *, to_stderr: bool = False) -> None:
    from rich.console import Console

    # Render to a string first, because rich exits with its own status on a broken pipe.
    console = Console(stderr=to_stderr)
    with console.capture() as capture:
        console.print(build_table(metrics))
    typer.secho(escape_control_characters(title), bold=True, err=to_stderr)
    typer.echo(capture.get(), err=to_stderr)


@contextmanager
def open_progress_bar(label: str, *, quiet: bool) -> Iterator[Callable[[float], None]]:
    """Yield a callback that sets the completed fraction. The bar is drawn only on a terminal, and erased on exit."""
    if quiet or not sys.stderr.isatty():
        yield lambda fraction: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
    from rich.table import Column

    bar = Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=_MAX_LABEL_WIDTH)),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=_SPEED_ESTIMATE_WINDOW_SECONDS,
        redirect_stdout=False,  # The cloud may be written to stdout.
    )
    task_id = bar.add_task(escape_control_characters(label), total=1.0)

    def set_progress(fraction: float) -> None:
        # Visible only during processing, so that the bars and output of piped commands do not overlap.
        bar.update(task_id, completed=fraction)
        if fraction < 1:
            bar.start()
        else:
            bar.stop()

    try:
        yield set_progress
    finally:
        bar.stop()
