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
    def __init__(self, to_stderr: bool) -> None:
        super().__init__()
        self.to_stderr = to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up late: a progress bar swaps them, to keep lines above itself.
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning or self.to_stderr else sys.stdout
        print(("warning: " if warning else "") + record.getMessage(), file=stream, flush=True)


def show_log(*, to_stderr: bool = False) -> None:
    """Print the log. `to_stderr` keeps standard output free for JSON."""
    log.handlers = [_Handler(to_stderr)]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def shown_log() -> Iterator[None]:
    """`show_log` for a while, in a program that is not ours."""
    before = log.handlers, log.level, log.propagate
    show_log()
    try:
        yield
    finally:
        log.handlers, log.propagate = before[0], before[2]
        log.setLevel(before[1])


@contextmanager
def quiet() -> Iterator[None]:
    """Nothing is logged meanwhile."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


@contextmanager
def log_to(path: Path) -> Iterator[None]:
    """Also append the log to `path`."""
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
    """Turn a failure that we understand into one message and its exit status."""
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
    """Yield `advance(note="", count=1)`, to be called after each `count` of the `total` items."""
    if log.isEnabledFor(logging.INFO) and (sys.stdout.isatty() or Console().is_jupyter):
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console()) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda note="", count=1: bar.update(task, advance=count, description=f"{title} {note}")
        return
    last_line = time.monotonic()

    def advance(note: str = "", count: int = 1) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            log.info("%s %s/%s %s", title, f"{done:,}", "?" if total is None else f"{total:,}", note)
            last_line = time.monotonic()

    yield advance


def in_bytes(count: float) -> str:
    unit, name = (1e12, "TB") if count >= 1e12 else (1e9, "GB") if count >= 1e9 else (1e6, "MB")
    return f"{count / unit:,.1f} {name}"


@dataclass(frozen=True)
class TextTable:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        """Aligned columns that are never cut or wrapped, so that they survive a log file."""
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
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_|$~#]|(?<=\])[(\[:])", r"\\\1", text)
