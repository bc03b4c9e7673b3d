"""Find the table in a grid of cells: below any titles, without blank rows, repeated headers or footnotes."""

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.data.tables.table import Spill, Table, check_shape, column_of, fold, tidy
from ccl_dist.errors import UserError, some

Line = tuple[int, list[str]]
"""A row's line number and its cells."""

SAMPLE_ROWS = 200
CHUNK_CELLS = 30_000
MAX_FOOTNOTES = 10
UNNAMED = "unnamed column "
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Millions of short-lived lists, none of them in a cycle, would keep the garbage collector busy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collector()
def table_of_grid(lines: Iterator[Line], origin: str, expected: Sequence[str], ragged: bool = False) -> Table:
    """`ragged` says that rows simply end at their last filled cell, as a worksheet's do."""
    sample = list(islice((line for line in lines if _filled(line[1])), SAMPLE_ROWS))
    if len(sample) < 2:
        raise UserError(f"{origin} has no rows below its header. Check that it was saved whole.")
    top = _header_position(sample, expected)
    header = [tidy(cell) for cell in sample[top][1]]
    header += [""] * (max(len(cells) for _, cells in sample[top:]) - len(header) if ragged else 0)
    check_shape(origin, 0, len(header))

    skipped: dict[str, list[int]] = defaultdict(list, {"title": [number for number, _ in sample[:top]]})
    body = _body(chain(sample[top + 1 :], lines), header, origin, ragged, skipped)
    spill, numbers, n_rows = Spill(), [], 0
    while chunk := list(islice(body, max(500, CHUNK_CELLS // len(header)))):
        check_shape(origin, n_rows := n_rows + len(chunk), len(header))
        numbers.append(np.array([number for number, _ in chunk]))
        cells = pc.utf8_trim_whitespace(pa.array([cell for _, row in chunk for cell in row], pa.string()))
        cells = pc.replace_substring_regex(cells, r'^="(.*)"$', r"\1")  # how exports keep leading zeros
        for position in range(len(header)):
            spill.append(position, cells.take(np.arange(position, len(cells), len(header))))
    if not n_rows:
        raise UserError(f"{origin} has no rows below its header. Check that it was saved whole.")

    positions = _name_columns(header, spill, origin)
    notes = tuple(f"skipped {kind} line(s) {some(found)}" for kind, found in skipped.items() if found)
    return Table(
        origin,
        tuple(positions),
        lambda column: spill.column(positions[column]),
        np.concatenate(numbers),
        np.arange(n_rows),
        notes=notes,
    )


def count_expected(cells: list[str], expected: Sequence[str]) -> int:
    """How many of the `expected` columns, or rules on columns, a would-be header names."""
    names = set(map(fold, cells)) - {""}
    return sum(bool({fold(spec), fold(column_of(spec))} & names) for spec in expected)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_position(sample: list[Line], expected: Sequence[str]) -> int:
    """The first row that names the most expected columns and is about as wide as the rows below."""
    usual = Counter(_filled(cells) for _, cells in sample).most_common(1)[0][0]
    wide = max(min(usual, 2), usual - 1) if usual > 3 else usual  # an index column has no name

    def score(position: int) -> tuple[int, int]:
        cells = sample[position][1]
        return count_expected(cells, expected) * (_filled(cells) >= min(usual, 2)), min(_filled(cells), wide)

    return max(range(min(len(sample) - 1, 50)), key=score)


def _body(
    lines: Iterator[Line], header: list[str], origin: str, ragged: bool, skipped: dict[str, list[int]]
) -> Iterator[Line]:
    """The data rows, each as wide as the header."""
    width = len(header)
    named = max(position for position, name in enumerate(header, 1) if name)
    folded, last_name = [fold(name) for name in header[:named]], header[named - 1].casefold()
    held: list[Line] = []  # rows that are footnotes if nothing follows them

    def fitted(number: int, cells: list[str]) -> Line:
        if _filled(cells[width:]) or (len(cells) < named and not ragged):
            raise UserError(
                f"{origin}, line {number} has {len(cells)} cells, and the header has {named}. Give every row "
                "one cell for each column, and put quotation marks around a cell that holds the separator."
            )
        return number, cells[:width] + [""] * (width - len(cells))

    for number, cells in lines:
        last = cells[named - 1].strip() if len(cells) == width else ""
        if last and last.casefold() != last_name and not held and not _TOTAL.fullmatch(cells[0]):
            yield number, cells  # the usual case, kept cheap
        elif not _filled(cells):
            continue
        elif [fold(cell) for cell in cells[:named]] == folded:
            skipped["repeated header"].append(number)
        elif len(held) < MAX_FOOTNOTES and _is_footnote(cells, named):
            held.append((number, cells))
        else:
            yield from (fitted(*line) for line in [*held, (number, cells)])
            held.clear()
    skipped["footer"] += [number for number, _ in held]


def _is_footnote(cells: list[str], named: int) -> bool:
    lone_remark = named > 1 and not _filled(cells[1:]) and re.search(r"^[#*(]|:|\w \w+ \w|\d rows", cells[0])
    return bool(lone_remark or _TOTAL.fullmatch(cells[0].strip()))


def _name_columns(header: list[str], spill: Spill, origin: str) -> dict[str, int]:
    """Each column's position, without empty nameless columns and exact copies."""
    positions: dict[str, int] = {}
    for position, name in enumerate(header):
        if not name or re.fullmatch(r"Unnamed: \d+", name):
            if pc.any(pc.not_equal(spill.column(position), "")).as_py():
                positions[f"{UNNAMED}{position + 1}"] = position
        elif name not in positions:
            positions[name] = position
        elif not spill.column(position).equals(spill.column(positions[name])):
            raise UserError(f"{origin} has two different columns named {name!r}. Rename one.")
    return positions
