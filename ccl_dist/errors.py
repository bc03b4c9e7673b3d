"""The failures that reach the user as one message, without a traceback."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in the input. The message names the file, row or key, and the remedy. Exit status 2."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that we understand. Exit status 1."""


@contextmanager
def with_settings_named(name: Callable[[str], str]) -> Iterator[None]:
    """The table reader's remedies name config keys. A caller that has flags or arguments instead says what they are."""
    try:
        yield
    except UserError as error:
        keys = r"\bdata\.(missing|not_missing|drop_missing|decimal|day_first|worksheet|positive)\b"
        raise UserError(re.sub(keys, lambda key: name(key[1]), str(error))) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or lists them when none is close."""
    spelt = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(word.casefold(), spelt, n=1):
        return f"Did you mean {spelt[close[0]]!r}?"
    return f"The choices are {some([repr(choice) for choice in spelt.values()], 20)}."


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few of `items`, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
