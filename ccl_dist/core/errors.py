"""The errors and warnings that reach the user as one message without a traceback, and help with their wording."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
MAX_PROBLEMS = 10
_CODE = re.compile(r"\[([a-z][a-z-]+)\] ")
_READER_KEYS = re.compile(
    r"\bdata\.(missing|not_missing|drop_missing|decimal|day_first|encoding|worksheet|positive|file_column)\b"
)
"""Matches the config keys that say how a table is read. Its one group is the key without `data.`."""
_IS_RENAMING = ContextVar("is_renaming", default=False)


class ExplainedError(Exception):
    """A failure whose cause we know. It reads as `[code] message`.

    Programs and tests go by the `code`, since the wording of the `message` may change.
    """

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}" if self.code else self.message


class UserError(ExplainedError, ValueError):
    """The input has a mistake. The message names the file, row or key, and the remedy.

    It is a `ValueError`, and reads as `[code] message`. A command that meets one ends with exit status 2.

    Args:
        message: What is wrong, and how to mend it. The wording may change between releases.
        code: A name for the cause, such as `no-column`, which stays the same when the wording changes.
            Both arguments are kept as attributes.

    Example:
        >>> from ccl_dist import UserError, load
        >>> try:
        ...     load("no-such-folder")
        ... except UserError as error:
        ...     print(error.code)
        no-model
    """


class RunError(ExplainedError, RuntimeError):
    """A run cannot go on, for a reason other than its input, such as a full disk. A command ends with exit status 1."""


class Stopped(BaseException):
    """The run was asked to stop, and has saved what it could. No `except Exception` catches this."""


def warning(code: str, sentence: str) -> str:
    """Return a warning as `[code] sentence`. Programs and tests go by the code, since the sentence may change."""
    return f"[{code}] {sentence}"


def code_of(line: str) -> str | None:
    """Return the code of a warning, or None if it has none."""
    match = _CODE.search(line)
    return match[1] if match else None


def without_code(line: str) -> str:
    """Return a warning without its code."""
    return _CODE.sub("", line, count=1)


@contextmanager
def with_settings_named(name: Callable[[str], str]) -> Iterator[None]:
    """Rename the `_READER_KEYS` in any `UserError` of the block: `data.encoding` becomes `name("encoding")`.

    The table reader's remedies name config keys, but some of its callers have flags or arguments instead. Of nested
    blocks the outermost decides, since that is the one that the user called.
    """
    is_outermost = not _IS_RENAMING.get()
    token = _IS_RENAMING.set(True)
    try:
        yield
    except UserError as error:
        if not is_outermost:
            raise
        message = _READER_KEYS.sub(lambda key: name(key[1]), error.message)
        raise UserError(message, error.code) from error
    finally:
        _IS_RENAMING.reset(token)


def for_all(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to each item, and return the results.

    If some items raise a `UserError`, one error names up to `MAX_PROBLEMS` of their problems, so that one round of
    edits mends them. It has the code of the first.
    """
    results = []
    problems = []
    for item in items:
        try:
            results.append(function(item))
        except UserError as error:
            problems.append(error)
            if len(problems) == MAX_PROBLEMS:
                break
    if problems:
        first = problems[0]
        distinct = list(dict.fromkeys(map(str, problems)))
        # Each line shows its own code. The first line gets its code from the new error.
        raise UserError("\n".join([first.message, *distinct[1:]]), code=first.code)
    return results


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest of `choices`, or that lists them when none is close."""
    spellings = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word.casefold(), spellings, n=1)
    if close:
        return f"Did you mean {spellings[close[0]]!r}?"
    quoted = [repr(choice) for choice in spellings.values()]
    return f"The choices are {some(quoted, 20)}."


def setting(key: str, names: Sequence[str], is_list: bool = True) -> str:
    """Write `key=names` so that it can be pasted into a shell. Unless `is_list`, the key takes the first name alone."""
    if len(names) == 1 and (names[0].isidentifier() or re.fullmatch(r"-\d+", names[0])):
        value = names[0]
    else:
        value = json.dumps(list(names) if is_list else names[0], ensure_ascii=False)
    return shlex.quote(f"{key}={value}")


def some(items: Sequence[object], limit: int = 5) -> str:
    """List the first `limit` of `items`, and say how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
