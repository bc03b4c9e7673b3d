"""What the user sees: log lines, tables, and progress as a bar on a terminal or plain lines in a log."""

import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ccl_dist.core.errors import RunError, UserError

log = logging.getLogger("ccl_dist")
SECONDS_BETWEEN_LINES = 10


class _Handler(logging.Handler):
    """Prints warnings to standard error, and other lines to standard output unless `to_stderr` is set."""

    def __init__(self, to_stderr: bool) -> None:
        super().__init__()
        self.to_stderr = to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up late: a progress bar swaps them, to keep lines above itself.
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning or self.to_stderr else sys.stdout
        prefix = "warning: " if is_warning else ""
        print(prefix + record.getMessage(), file=stream, flush=True)


def show_log(*, to_stderr: bool = False) -> None:
    """Send all later log lines to the terminal, and nowhere else. `to_stderr` keeps standard output free for JSON."""
    log.handlers = [_Handler(to_stderr)]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def shown_log() -> Iterator[None]:
    """Print the log within the block, and then restore the logging settings of the program that called us."""
    handlers = log.handlers
    level = log.level
    propagate = log.propagate
    show_log()
    try:
        yield
    finally:
        log.handlers = handlers
        log.propagate = propagate
        log.setLevel(level)


@contextmanager
def quiet() -> Iterator[None]:
    """Log nothing within the block."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


@contextmanager
def log_to(path: Path) -> Iterator[None]:
    """Within the block, also append the log to the file at `path`."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    level = log.level
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
        handler.close()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn a failure that we understand into one message, and exit with 2 for a user's mistake or else with 1.

    It also makes standard output escape the characters that it cannot encode.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # or an ASCII locale would fail on a user's text
    try:
        yield
    except (UserError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        mistake = UserError | PermissionError | FileExistsError | NotADirectoryError | IsADirectoryError
        raise SystemExit(2 if isinstance(error, mistake) else 1) from None


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show progress through `total` items, of which `done` are finished already.

    It yields a function `advance(note="", count=1)`, to be called after each `count` items. A terminal or a notebook
    gets a bar, and a log gets a line every few seconds.
    """
    if log.isEnabledFor(logging.INFO) and (sys.stdout.isatty() or Console().is_jupyter):
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console()) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda note="", count=1: bar.update(task, advance=count, description=f"{title} {note}")
        return
    logged_at = time.monotonic()

    def advance(note: str = "", count: int = 1) -> None:
        nonlocal done, logged_at
        done += count
        if time.monotonic() - logged_at > SECONDS_BETWEEN_LINES:
            log.info("%s %s/%s %s", title, f"{done:,}", "?" if total is None else f"{total:,}", note)
            logged_at = time.monotonic()

    yield advance


def in_bytes(count: float) -> str:
    """Write a number of bytes in MB, GB or TB."""
    if count >= 1e12:
        return f"{count / 1e12:,.1f} TB"
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:,.1f} MB"


@dataclass(frozen=True)
class TextTable:
    """A table that can be printed as plain text or as Markdown."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        """Return the table in aligned columns. They are never cut or wrapped, so that they survive a log file."""
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n".join([self.caption, *lines]).lstrip("\n")

    def markdown(self) -> str:
        rows = [[markdown_text(str(cell)) for cell in row] for row in (self.header, *self.rows)]
        rows.insert(1, ["---"] * len(self.header))
        return f"{markdown_text(self.caption)}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown_text(text: str) -> str:
    """Escape `text` so that Markdown shows it as it is, on one line."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # A bracket or a colon is escaped only after "]", where it would make a link.
    return re.sub(r"([\\`*_|$~#]|(?<=\])[(\[:])", r"\\\1", text)
