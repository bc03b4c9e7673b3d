"""Decide what each column holds, and fit its encoding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.errors import UserError, setting, warning
from ccl_dist.tables.categories import FEW_PEOPLE, MISSING, Categories, count_people, read_categories
from ccl_dist.tables.dates import looks_like_dates, read_dates
from ccl_dist.tables.features import Category, Feature, Number, Vector, bin_edges, read_seconds
from ccl_dist.tables.frames import holds_vectors, read_vectors
from ccl_dist.tables.ids import is_first_of_person
from ccl_dist.tables.numbers import Numbers, marks_in_file, read_numbers
from ccl_dist.tables.people import SENTENCE
from ccl_dist.tables.table import CellType, Table, cell_type, is_called_a_row_number, matches

MAX_CATEGORIES = 1000
MAX_DOTTED_CODES = 150  # a column with more different numbers is not searched for codes such as 1.1 and 1.10


class Verdict(NamedTuple):
    """What a column was taken as, and why."""

    why: str
    feature: Feature | None = None
    """How the column is encoded, or None if it is no input."""
    values: Any = None
    """The column, as `feature.read` would give it."""
    warning: str | None = None


CONSTANT = Verdict("the same in all training rows")


@dataclass(frozen=True)
class Inference:
    """Gives a verdict on each column.

    A column's type comes from all rows, so that none is misread, and its statistics from the `train` rows.
    """

    table: Table
    train: Mask
    categorical: Sequence[str] = ()
    bins: int = 0
    ids: Ints | None = None
    """[rows]: equal for one person's rows. If they are given, no value that only a few people share is stored."""
    kept: Sequence[str] = ()
    """The columns that the user vouches for."""

    def verdict(self, column: str) -> Verdict:
        if column in self.categorical:
            return self._category(column, "named in data.categorical")
        match cell_type(self.table[column]):
            case CellType.NUMBER:
                return self._numbers(column)
            case CellType.DATE:
                return self._dates(column)
            case CellType.DURATION:
                return self._scaled("duration", column, read_seconds(self.table, column), "durations, in seconds")
            case CellType.CATEGORY:
                return self._category(column, "stored as categories")
        if holds_vectors(self.table[column]):
            return self._vectors(column)
        if looks_like_dates(self.table, column):
            return self._dates(column)
        text = self.table.text(column)
        if matches(text.filter(pc.starts_with(text, "0")), r"0\d{3,}").sum() > 0.01 * len(text):
            return self._category(column, "codes with leading zeros")
        return self._numbers(column)

    @cached_property
    def _marks_in_file(self) -> set[str]:
        return marks_in_file(self.table)

    def _vectors(self, column: str) -> Verdict:
        vectors = read_vectors(self.table, column)
        training = vectors[self.train]
        mean = training.mean(axis=0, dtype=float)
        training -= mean.astype(np.float32)
        scale = float(np.sqrt(np.square(training, out=training).mean(dtype=float)))
        if not scale:
            return CONSTANT
        feature = Vector(column=column, mean=tuple(mean), scale=scale, parts=self.table.embedding_parts)
        return Verdict(f"embeddings of {feature.width:,} numbers", feature, vectors)

    def _dates(self, column: str) -> Verdict:
        dates = read_dates(self.table, column)
        day_first = self.table.conventions.day_first if dates.day_first is None else dates.day_first
        return self._scaled("date", column, dates.days, "dates, counted in days", day_first=day_first)

    def _numbers(self, column: str) -> Verdict:
        numbers = read_numbers(self.table, column, lambda: self._marks_in_file)
        if numbers.unreadable.any():
            return self._words(column, numbers)
        why = "numbers, with decimal commas" if numbers.decimal == "comma" else "numbers"
        decimal = numbers.decimal or self.table.conventions.decimal
        verdict = self._scaled("number", column, numbers.values, why, decimal=decimal)

        known = numbers.values[~np.isnan(numbers.values)]
        pair = self._two_spellings(column, known) if numbers.decimal == "point" else None
        if pair:
            text = f"{column!r} holds both {pair}, which as numbers are equal. If they are codes, set "
            text += setting("data.categorical", [*self.categorical, column])
            return verdict._replace(warning=warning("two-spellings", text))
        all_differ = len(known) > 20 and (known == known.round()).all() and len(np.unique(known)) == len(known)
        if all_differ and column not in self.kept:
            if is_called_a_row_number(column):
                return _identifier(column)
            if (np.diff(known) > 0).all() or np.ptp(known) == len(known) - 1:
                text = f"{column!r} may be an identifier. If so, leave it out."
                return verdict._replace(warning=warning("possible-identifier", text))
        return verdict

    def _two_spellings(self, column: str, known: Floats) -> str | None:
        """Find two spellings of one number, such as 1.1 and 1.10, in a column with few enough values to be codes."""
        if cell_type(self.table[column]) is not CellType.TEXT or len(np.unique(known[:1000])) > MAX_DOTTED_CODES:
            return None
        cells = set(self.table.head(10_000).text(column).unique().to_pylist())
        short = (cell for cell in sorted(cells) if re.fullmatch(r"\d+\.[1-9]", cell) and f"{cell}0" in cells)
        return next((f"{cell} and {cell}0" for cell in short), None)

    def _words(self, column: str, numbers: Numbers) -> Verdict:
        """Take a column that is not all numbers as a category, or refuse it if its words look like mistakes."""
        first = int(numbers.unreadable.argmax())
        words = self.table.text(column).filter(numbers.unreadable)
        known = numbers.values[~np.isnan(numbers.values)]
        has_few_words = len(known) > 4 * len(words) or len(words.unique()) <= 3
        if cell_type(self.table[column]) is CellType.NUMBER or (has_few_words and len(np.unique(known)) > 10):
            raise UserError(
                f"{self.table.where(first)}: {words[0].as_py()!r} is not a number, though {column!r} holds many. "
                "Correct it, add it to data.missing, or name the column in data.categorical.",
                code="not-a-number",
            )
        return self._category(column, "text")

    def _scaled(
        self, kind: Literal["number", "date", "duration"], column: str, values: Floats, why: str, **form: Any
    ) -> Verdict:
        """Standardise the `values` [rows]. `form` holds the `decimal` or `day_first` of the `Number`."""
        is_known = self.train & ~np.isnan(values)
        known = values[is_known]
        per_person = self._one_per_person(known, is_known)
        n_missing = int(self.train.sum()) - len(known)
        if not len(known) or (not n_missing and np.ptp(known) == 0):
            return CONSTANT
        if self.ids is not None and n_missing and len(per_person) < FEW_PEOPLE:
            return Verdict(f"under {FEW_PEOPLE} people have a value")
        mean = known.mean()
        scale = float(known.std()) if np.ptp(known) else 1.0
        least = 1 if self.ids is None else FEW_PEOPLE
        edges = tuple((bin_edges(per_person, self.bins, least) - mean) / scale)
        feature = Number(
            kind=kind, column=column, mean=mean, scale=scale, flags_missing=n_missing > 0, edges=edges, **form
        )
        if n_missing:
            why += f"; {n_missing:,} missing in training rows"
        return Verdict(why, feature, feature.standardised(values))

    def _one_per_person(self, values: Floats, among: Mask) -> Floats:
        """Of the `values` of the rows in the mask `among`, keep only that of each person's first row."""
        if self.ids is None or self.table.conventions.as_formerly or self._are_all_different_people:
            return values
        return values[is_first_of_person(self.ids[among])]

    @cached_property
    def _are_all_different_people(self) -> bool:
        return self.ids is None or bool(is_first_of_person(self.ids).all())

    def _category(self, column: str, why: str) -> Verdict:
        cells = self.table.text(column)
        distinct = len(cells.unique())
        if column not in self.kept and distinct > 20 and distinct > 0.9 * (~matches(cells, "")).sum():
            are_sentences = matches(cells, SENTENCE).mean() > 0.5
            return _free_text(column) if are_sentences else _identifier(column)
        too_many = UserError(
            f"Column {column!r} of {self.table.origin} has {distinct:,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Merge some, add it to data.drop, or make it the data.id_column.",
            code="too-many-categories",
        )
        if distinct > 10 * MAX_CATEGORIES:  # merging spellings would take long, and could not help
            raise too_many
        categories = read_categories(self.table, column)
        seen = categories.keep(self.train)
        common = self._common_names(seen)
        if len(common) > MAX_CATEGORIES:
            raise too_many
        feature = Category(column=column, values=common, flags_missing=bool((seen.codes == MISSING).any()))
        feature = feature.with_spellings_of(self.table)
        if len(seen.names) + feature.flags_missing < 2:
            return CONSTANT
        if not common:
            return Verdict(f"none of its values is shared by {FEW_PEOPLE} people")
        why += f"; {len(common)} categories"
        if len(common) < len(seen.names):
            why += f", and {len(seen.names) - len(common)} that under {FEW_PEOPLE} people share"
        if feature.flags_missing:
            why += " and missing"
        if "NA" in seen.names:
            why += "; 'NA' is one of them"
        return Verdict(why, feature, feature.slots_of(categories), self._na_warning(column, seen.names))

    def _common_names(self, seen: Categories) -> tuple[str, ...]:
        """Return the names of the categories that enough people share for the names to be stored."""
        if self.ids is None:
            return seen.names
        people = count_people(seen, self.ids[self.train])
        return tuple(name for name, count in zip(seen.names, people, strict=True) if count >= FEW_PEOPLE)

    def _na_warning(self, column: str, names: Sequence[str]) -> str | None:
        are_codes = any(re.fullmatch("[A-Z]{2}", name) for name in names) and "NA" not in names
        if are_codes and "NA" not in self.table.conventions.missing and matches(self.table.text(column), "NA").any():
            return warning("na", f"'NA' in {column!r} is taken as missing. If it is a code, set data.not_missing=NA")
        return None


def _identifier(column: str) -> Verdict:
    text = f"{column!r} is an identifier (its rows all differ), so it is no input."
    return Verdict("an identifier", warning=warning("identifier", text))


def _free_text(column: str) -> Verdict:
    text = f"{column!r} holds free text, so it is no input. "
    text += "To use it, embed it with a language model, and save the embeddings as a list column in Parquet."
    return Verdict("free text", warning=warning("free-text", text))
