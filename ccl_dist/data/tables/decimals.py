"""Whether 1.234 is about one or about a thousand: which decimal mark a column of text has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ccl_dist.data.tables.table import Table, matches
from ccl_dist.errors import UserError, some

_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"
_FORMS = {"point": _NUMBER.format(mark=r"\.", group=","), "comma": _NUMBER.format(mark=",", group=r"\.")}


@dataclass(frozen=True)
class Marks:
    """What the cells of one column say about its decimal mark."""

    table: Table
    column: str
    text: pa.Array

    @cached_property
    def fits(self) -> dict[str, NDArray[np.bool_]]:
        """For each mark, the cells that are numbers under it."""
        return {mark: matches(self.text, form) for mark, form in _FORMS.items()}

    @property
    def is_number(self) -> NDArray[np.bool_]:
        return self.fits["point"] | self.fits["comma"]

    @cached_property
    def marked(self) -> NDArray[np.bool_]:
        """The numbers that hold a point or a comma."""
        return matches(self.text, ".*[.,].*") & self.is_number

    @property
    def ambiguous(self) -> NDArray[np.bool_]:
        return self.marked & self.fits["point"] & self.fits["comma"]

    @property
    def proofs(self) -> dict[str, int]:
        """For each mark, the position of the first cell that the other mark cannot explain."""
        point, comma = self.fits["point"], self.fits["comma"]
        only = {"point": point & ~comma, "comma": comma & ~point}
        return {mark: int(cells.argmax()) for mark, cells in only.items() if cells.any()}

    def proven(self) -> str | None:
        proofs = self.proofs
        if len(proofs) == 2:
            raise UserError(
                f"Column {self.column!r} mixes decimal marks: {self.quote(proofs['point'])} and "
                f"{self.quote(proofs['comma'])}. Use one mark, or name the column in data.categorical."
            )
        return next(iter(proofs), None)

    def refuse_bare_commas(self) -> None:
        """`,30` may be 0.3, or 30 after a slip."""
        if len(found := np.flatnonzero(self.bare_commas)):
            raise UserError(
                f"Column {self.column!r} holds {some([*map(self.quote, found.tolist())])}, with "
                "no digit before the comma. Correct that, or if it is a decimal comma, set data.decimal=comma."
            )

    @cached_property
    def bare_commas(self) -> NDArray[np.bool_]:
        return matches(self.text, r",\d+")

    def usual_for_the_separator(self) -> str | None:
        """Commas separate cells, and tabs stand beside points, only where the decimal mark is a point."""
        separator = self.table.conventions.separator
        has_comma = "," in self.text[int(self.marked.argmax())].as_py()
        return "point" if separator == "," or (separator != ";" and not has_comma) else None

    def quote(self, position: int) -> str:
        return f"{self.text[position].as_py()!r} ({self.table.where(position)})"

    def undecided(self) -> UserError:
        first = int(self.marked.argmax())
        return UserError(
            f"{self.table.where(first)}: the mark in {self.text[first].as_py()!r} (column {self.column!r}) could set "
            "off decimals or thousands. Set data.decimal=point or data.decimal=comma."
        )


def mark_to_learn(marks: Marks, in_file: Callable[[], set[str]]) -> str:
    """What the column's own cells prove; else what the user said, what other columns prove, or the separator."""
    is_rare = marks.marked.mean() < 0.05 and np.array_equal(marks.marked, marks.bare_commas)
    if is_rare and marks.table.conventions.decimal != "comma":
        marks.refuse_bare_commas()
    if mark := marks.proven() or marks.table.conventions.decimal:
        return mark
    if len(elsewhere := in_file()) == 1:
        return next(iter(elsewhere))
    if not elsewhere and (mark := marks.usual_for_the_separator()):
        return mark
    raise marks.undecided()


def mark_to_predict(marks: Marks, expected: str | None) -> str:
    """The `expected` mark decides each ambiguous cell. Other cells can lead to a refusal, never to another value."""
    if expected != "comma":
        marks.refuse_bare_commas()
    proven = marks.proven()
    if proven and not marks.ambiguous.any():
        return proven
    expected = expected or marks.usual_for_the_separator()
    if proven and expected and proven != expected:
        raise UserError(
            f"The model reads {marks.quote(int(marks.ambiguous.argmax()))} in {marks.column!r} with a decimal "
            f"{expected}, but {marks.quote(marks.proofs[proven])} has a decimal {proven}. If the whole file has, set "
            f"data.decimal={proven}."
        )
    if mark := expected or proven:
        return mark
    raise marks.undecided()
