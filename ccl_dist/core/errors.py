"""What reaches the user as one message, without a traceback: failures and warnings."""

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
_HAS_NAMES = ContextVar("has_names", default=False)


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

    Its `code`, such as `no-column`, names the cause, and stays the same when the wording changes.
    A command ends with exit status 2.
    """


class RunError(ExplainedError, RuntimeError):
    """A run cannot go on, for a reason other than its input, such as a full disk. A command ends with exit status 1."""


class Stopped(BaseException):
    """The run was asked to stop, and has saved what it could."""


def warning(code: str, sentence: str) -> str:
    """Give a warning its code. Programs and tests go by that, since the sentence may change."""
    return f"[{code}] {sentence}"


def code_of(line: str) -> str | None:
    """Of a warning. Those of formats 1 and 2 have none."""
    return found[1] if (found := _CODE.search(line)) else None


def without_code(line: str) -> str:
    return _CODE.sub("", line, count=1)


@contextmanager
def with_settings_named(name: Callable[[str], str]) -> Iterator[None]:
    """The table reader's remedies name config keys. A caller that has flags or arguments instead says what they are.

    Of nested callers the outermost decides, since that is the one that the user called.
    """
    is_outermost, token = not _HAS_NAMES.get(), _HAS_NAMES.set(True)
    try:
        yield
    except UserError as error:
        if not is_outermost:
            raise
        keys = r"\bdata\.(missing|not_missing|drop_missing|decimal|day_first|encoding|worksheet|positive|file_column)\b"
        raise UserError(re.sub(keys, lambda key: name(key[1]), error.message), error.code) from error
    finally:
        _HAS_NAMES.reset(token)


def for_all(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to each item. One error names the problems of all, so that one round of edits mends them."""
    results, problems = [], []
    for item in items:
        try:
            results.append(function(item))
        except UserError as error:
            problems.append(error)
            if len(problems) == MAX_PROBLEMS:
                break
    if problems:
        _, *others = dict.fromkeys(map(str, problems))
        raise UserError("\n".join([problems[0].message, *others]), problems[0].code)
    return results


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or lists them when none is close."""
    spelt = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(word.casefold(), spelt, n=1):
        return f"Did you mean {spelt[close[0]]!r}?"
    return f"The choices are {some([repr(choice) for choice in spelt.values()], 20)}."


def setting(key: str, names: Sequence[str], is_list: bool = True) -> str:
    """A setting to paste into a shell."""
    is_plain = len(names) == 1 and names[0].isidentifier()
    value = names[0] if is_plain else json.dumps(list(names) if is_list else names[0], ensure_ascii=False)
    return shlex.quote(f"{key}={value}")


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few of `items`, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
