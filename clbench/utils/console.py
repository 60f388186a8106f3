"""Console output: results go to stdout, and progress and log messages to stderr."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

# Markup is disabled, so that brackets in names and paths are printed literally.
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def make_progress_bar() -> Progress:
    """Returns a progress display that is enabled only in a terminal or notebook. Tasks need the field `detail`."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=8),
        TimeRemainingColumn(compact=True, table_column=Column(min_width=7)),
        TextColumn("{task.fields[detail]}", markup=False, style="dim"),
        console=stderr_console,
        transient=True,
        disable=not (stderr_console.is_terminal or stderr_console.is_jupyter),
        redirect_stdout=False,
        refresh_per_second=4,
    )
