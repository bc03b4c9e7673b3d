"""Tables whose rows are JSON objects: the lines of one file, or a file for each row."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import pandas as pd

from ccl_dist.core.arrays import ROWS_AT_A_TIME
from ccl_dist.core.errors import UserError
from ccl_dist.tables.table import Table, check_shape

JSON_LINES = re.compile(r'\s*\{\s*"')
"""Matches the start of a file of JSON lines."""


def read_json_lines(text: str, origin: str) -> Table:
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    numbers = list(lines)
    frame = frame_of_objects(lines.values(), lambda row: f"{origin}, line {numbers[row]}")
    check_shape(origin, *frame.shape)
    return Table.of_frame(frame, origin, numbers)


def frame_of_objects(texts: Iterable[str | bytes], place: Callable[[int], str]) -> pd.DataFrame:
    """Make a row of each JSON text. The keys of an inner object become columns such as `person.age`."""
    rows = (_parsed(text, place, row) for row, text in enumerate(texts))
    parts = []
    while part := list(islice(rows, ROWS_AT_A_TIME)):
        parts.append(pd.DataFrame(part, dtype=object))  # as floats, long ids would lose their last digits
    return pd.concat(parts, ignore_index=True).convert_dtypes()


def _parsed(text: str | bytes, place: Callable[[int], str], row: int) -> dict[str, Any]:
    try:
        content = json.loads(text)
        return dict(_leaves(content)) if isinstance(content, dict) else {"json": content}
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{place(row)} is not one whole JSON object ({error}). Correct or remove it.", code="bad-json"
        ) from error


def _leaves(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
