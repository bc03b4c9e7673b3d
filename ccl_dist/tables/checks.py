"""The data checks: what a careful colleague would question, each with the setting that answers it."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, code_of, setting, some, warning
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories
from ccl_dist.tables.columns import IDENTIFIER, InputColumns
from ccl_dist.tables.copies import fine_amounts, share_made_up
from ccl_dist.tables.features import Category, Columns, Number, Preprocessing
from ccl_dist.tables.leaks import COPY, GIVEAWAY, Leaks
from ccl_dist.tables.screening import Screened
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import column_of
from ccl_dist.tables.targets import findings_in

CODE_SAMPLE_ROWS = 30_000
STRAY_CLASS = 2
PROXY = 0.1
MADE_UP = 0.08
MAX_SEARCHED_CLASSES = 20
_CODE_NAME = re.compile(r"(^|[\W_])(zip|zipcode|postcode|code)$", re.IGNORECASE)
_WITHOUT_SETTINGS = {
    "drop": "leave {} out of X.",
    "keep": "name {} in `keep`.",
    "categorical": "give {} the dtype category.",
}


@dataclass(frozen=True)
class Findings:
    proxies: dict[str, float]
    """The three other columns that say most about the groups."""
    copies: list[str]
    """The inputs that repeat an attribute which is meant to be none."""
    left_out: list[str]
    """Those that did, and so are no input."""
    outcomes: dict[str, str]
    """For each label that an input gives away, why nothing can be certified."""
    warnings: list[str]
    divided: str = ""
    """If the user's own split has a person among both training and validation rows, why those cannot judge a limit."""

    def warn(self, stacklevel: int = 3) -> None:
        """For an estimator's `fit`. Every table has proxies, and it has its own word for a missing attribute."""
        for line in self.warnings:
            if code_of(line) not in ("proxies", "no-attribute"):
                warnings.warn(line, stacklevel=stacklevel)


@dataclass(frozen=True)
class DataChecks:
    columns: InputColumns
    split: NDArray[np.int8]
    groups: Categories
    attributes: dict[str, Categories]
    tasks: dict[str, Categories]
    screened: Screened
    kept: Sequence[str]
    """The columns that the user vouches for."""
    leaves_out: bool = True
    """Whether the inputs can still change."""
    conditions: Ints | None = None
    data: DataConfig | None = None
    """The settings that the remedies add to. `FairClassifier` has none."""
    line: Callable[[int], str] = "row {}".format
    """Where a row stands in the source."""

    def run(self) -> Findings:
        sensitive = {use.name for use in self.columns.uses if use.is_sensitive}
        strengths = {key: each for key, each in self._leaks.strengths(self.groups).items() if key not in sensitive}
        exact, close = ([], []) if self.data and self.data.sensitive_as_input else self._copies(strengths)
        left_out = [column for column in exact if self.leaves_out and column not in self.kept]
        copies = [column for column in dict.fromkeys(exact + close) if column not in left_out]
        proxies = dict([item for item in strengths.items() if item[1] >= PROXY and item[0] not in left_out][:3])

        found = [*self._about_groups(), *(use.warning for use in self.columns.uses if use.warning)]
        found += self._about_people()
        if codes := [column for column in self._likely_codes() if column not in left_out]:
            text = f"Read as amounts, though they behave like codes: {_quoted(codes)}. If so, "
            found.append(warning("codes", text + self._remedy("categorical", codes)))
        outcomes = {}
        for task, labels in self.tasks.items():
            lines, outcomes[task] = self._about_label(task, labels, [*left_out, *self.kept])
            found += lines
        if left_out:
            text = f"No input, since they repeat the attribute: {_quoted(left_out)}. To use them all the same, "
            found.append(warning("copy-of-attribute", text + self._remedy("keep", left_out)))
        if unasked := [column for column in copies if column not in self.kept]:
            text = f"The attribute is an input after all, as {_quoted(unasked)}: {self._remedy('drop', unasked)}"
            found.append(warning("copy-of-attribute", text))
        if proxies:
            named = some([f"{column!r} ({strength:.2f})" for column, strength in proxies.items()])
            found.append(warning("proxies", f"The attribute's strongest proxies (0 is chance, 1 is certain): {named}."))
        outcomes = {task: why for task, why in outcomes.items() if why}
        return Findings(proxies, copies, left_out, outcomes, found, self._why_validation_cannot_judge())

    def _why_validation_cannot_judge(self) -> str:
        people, is_fitted_on = self.screened.people, self.split != Split.TEST
        if not people.tied_by or not _divided(people.ids[is_fitted_on], self.split[is_fitted_on]):
            return ""
        return (
            f"Your own split has values of {_quoted(list(people.tied_by))} among both training and validation rows. A "
            "limit that was shown on people whom the encoder has seen would not hold for others. Keep each person in "
            f"one part. If they are different people, {self._remedy('keep', list(people.tied_by))}"
        )

    def _copies(self, of_groups: dict[str, float]) -> tuple[list[str], list[str]]:
        """The columns that repeat an attribute, and those that only come close."""
        exact, close, several = [], [], len(self.attributes) > 1
        for name, groups in (self.attributes | ({"": self.groups} if several else {})).items():
            strengths = self._leaks.strengths(groups) if several else of_groups
            exact += self._leaks.copies_of(name, groups, strengths)
            close += [column for column, strength in strengths.items() if strength >= COPY]
        return list(dict.fromkeys(exact)), close

    def _about_groups(self) -> Iterator[str]:
        if self.data and not self.attributes:
            yield warning(
                "no-attribute", "data.sensitive is not set, so no group is trained for and no gap is measured."
            )
        scored = self.groups.take(self.split == self.split.max())  # the test rows, if there are any
        sizes = zip(scored.names, scored.sizes(), strict=True)
        if self.attributes and (tiny := [f"{name!r} ({size})" for name, size in sizes if size < TINY_ROWS]):
            text = f"Tiny groups, with under {TINY_ROWS} rows to score: {some(tiny)}. Gaps will be very uncertain."
            if self.data and len(tiny) < len(scored.names) - 1:
                text += " If one stands for unknown, name it in data.missing, with data.on_missing_sensitive=keep."
            yield warning("tiny-groups", text)
        if self.attributes and self.conditions is not None:
            rows = np.flatnonzero((self.split == Split.TRAIN) & (self.conditions == MISSING))
            rare = self.groups.keep(rows).names
            why = f"is unknown or under data.min_group_size ({some(rare)})" if rare else "is unknown"
            if len(rows):
                yield warning("no-group", f"{len(rows):,} training row(s) train without a group, because it {why}.")
        for name, each in self.attributes.items():
            words = {word[0].casefold(): word for word in each.names if len(word) > 1 and word.isalpha()}
            for letter in each.names:
                if word := words.get(letter.casefold()):
                    text = f"{letter!r} and {word!r} are two groups of {name!r}. If they are one, spell them alike."
                    yield warning("initial", text)

    def _about_people(self) -> Iterator[str]:
        people = self.screened.people
        if columns := [use.name for use in self.columns.uses if use.why == IDENTIFIER and not use.warning]:
            subject = _quoted(columns) if len(columns) == 1 else f"Each of {_quoted(columns)}"
            text = f"{subject} is an identifier of people or rows, it seems, and so no input. If that is wrong, "
            yield warning("identifier", text + self._remedy("keep", columns))
        if tied_by := list(people.tied_by):
            divided = _divided(people.ids, self.split)
            text = f"Rows that share a value of {_quoted(tied_by)} count as one person's"
            if divided:
                text += f", and your own split puts {divided:,} such people in two parts, which flatters the results."
            else:
                text += ", and stay together."
            confirm = (
                f"set {setting('data.id_column', tied_by[-1:], is_list=False)}" if self.data else "pass it as `groups`."
            )
            text += f" If they are different people, {self._remedy('keep', tied_by).removesuffix('.')}. To confirm it, "
            yield warning("person", text + confirm)
        if count := int(self.screened.is_copy.sum()):
            divided = _divided(self.screened.ids, self.split) - _divided(people.ids, self.split)
            remedy = remedy_for_copies(has_settings=bool(self.data))
            text = f"{count:,} row(s) equal another, and may be copies. "
            text += f"Your own split divides {divided:,} such sets." if divided > 0 else "They stay with it."
            yield warning("copies", f"{text} A limit must hold whether they count or not. {remedy}")

    def _about_label(self, task: str, labels: Categories, exempt: Sequence[str]) -> tuple[list[str], str]:
        """The warnings, and any reason against a certificate."""
        found, strengths = [], self._leaks.strengths(labels)
        rare = np.flatnonzero(labels.sizes() <= STRAY_CLASS)
        if strays := [f"{labels.names[code]!r} ({self.line(int((labels.codes == code).argmax()))})" for code in rare]:
            text = f"The label {task!r} has classes of a row or two: {some(strays)}. If mistyped, mark them as missing."
            found.append(warning("stray-class", text))
        found += self._about_cells(task, labels)
        outcomes = [column for column in self._leaks.outcomes_of(task, labels, strengths) if column not in exempt]
        close = [column for column, strength in strengths.items() if strength >= GIVEAWAY and column not in exempt]
        if not (suspects := list(dict.fromkeys(close + outcomes))):
            return found, ""
        text = f"The label {task!r} is given away by {_quoted(suspects)}. If that is an outcome, which is not known "
        text += f"when a decision is made, {self._remedy('drop', suspects)}"
        refusal = f"{text}\nA limit that was shown with it would not hold then. If it is known, "
        return [*found, warning("label-leak", text)], refusal + self._remedy("keep", outcomes) if outcomes else ""

    def _about_cells(self, task: str, labels: Categories) -> Iterator[str]:
        if self.data is None:
            return
        if lists := [
            name for name, parts in zip(labels.names, findings_in(labels.names), strict=True) if len(parts) > 1
        ]:
            text = f"Cells of {task!r} list several findings, as {lists[0]!r} does, and each list counts as one class."
            yield warning("listed-findings", f"{text} To ask for one finding, name it in data.positive.")
        sizes, blank = labels.sizes(), (labels.codes == MISSING).mean()
        if len(sizes) == 2 and blank > 0.2 and sizes[1] > 2 * sizes[0]:
            text = f"{blank:.0%} of the rows have no {task!r}, and most others are positive. If a blank means no, "
            yield warning("blank-labels", text + self._remedy("blank_is_no", [column_of(task).strip()]))

    def _remedy(self, key: str, columns: list[str]) -> str:
        if self.data is None:
            return _WITHOUT_SETTINGS[key].format(_quoted(columns))
        columns = list(dict.fromkeys([*(getattr(self.data, key) or []), *columns]))
        return f"set {setting(f'data.{key}', columns)}"

    def _likely_codes(self) -> list[str]:
        """Columns of whole numbers whose neighbouring values have little in common, or that are called codes."""
        found = set()
        for target in [*self.tasks.values()][:3] or [self.groups]:
            rows = self._leaks.sample(target, CODE_SAMPLE_ROWS)
            outcome = (target.codes[rows] == target.sizes().argmax()).astype(float)
            for feature, values in self._whole_numbers(rows):
                if _could_be_codes(feature, values) and (
                    _CODE_NAME.search(feature.column) or _is_jagged(values, outcome)
                ):
                    found.add(feature.column)
        return [column for column in self._leaks.columns if column in found]

    def _whole_numbers(self, rows: Ints) -> Iterator[tuple[Number, Matrix]]:
        """They are standardised."""
        for feature, values, _ in self._leaks.columns.values() if len(rows) else ():
            if isinstance(feature, Number) and feature.kind == "number" and _are_whole(feature, values[rows[:100]]):
                yield feature, np.nan_to_num(values[rows])

    @cached_property
    def _leaks(self) -> Leaks:
        return Leaks(self.columns, np.flatnonzero(self.split == Split.TRAIN))


def remedy_for_copies(has_settings: bool) -> str:
    ids = "name their ids in data.id_column" if has_settings else "pass each one's id as `groups`"
    return f"If equal rows are copies, remove them. If they are different people, {ids}."


def _divided(ids: Ints, split: NDArray[np.int8]) -> int:
    """How many `ids` lie in more than one part."""
    pairs = np.unique(ids * len(Split) + split.clip(0)) // len(Split)
    return len(np.unique(pairs[1:][np.diff(pairs) == 0]))


def refuse_made_up_rows(preprocessing: Preprocessing, values: Columns, classes: Ints) -> None:
    """Before a certificate. Such rows are not the population's, and each one tells of the two that it was made from."""
    numeric = zip(preprocessing.features, values, strict=True)
    amounts = fine_amounts(each for feature, each in numeric if not isinstance(feature, Category))
    if amounts is None:
        return
    largest = np.argsort(-np.bincount(classes - MISSING))[:MAX_SEARCHED_CLASSES] + MISSING
    if (share := max(share_made_up(amounts[classes == each]) for each in largest)) > MADE_UP:
        raise UserError(
            f"About {share:.0%} of some class's rows lie exactly between two others, as SMOTE's do. A limit that "
            "was shown on made-up rows would not hold for people. Give the measured rows alone; to favour a rare "
            "class, set a floor on its recall.",
            code="made-up-rows",
        )


def _quoted(columns: list[str]) -> str:
    return some([*map(repr, columns)], 10)


def _are_whole(feature: Number, standardised: Matrix) -> bool:
    """As far as float32 can tell."""
    numbers = standardised[~np.isnan(standardised)].astype(float) * feature.scale + feature.mean
    return bool(np.allclose(numbers, numbers.round(), rtol=0, atol=1e-3 + 1e-6 * feature.scale))


def _could_be_codes(feature: Number, standardised: Matrix) -> bool:
    """Amounts that are mostly zero are jagged too."""
    is_zero = np.abs(standardised.astype(float) * feature.scale + feature.mean) < 0.5
    return 2 < len(np.unique(standardised)) < min(1000, len(standardised) / 5) and is_zero.mean() < 0.7


def _is_jagged(values: Matrix, outcome: Floats) -> bool:
    """Whether a mean for each value explains clearly more of `outcome` than a monotone or a cubic curve does."""
    from sklearn.isotonic import isotonic_regression

    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    means, place = np.bincount(level, outcome) / counts, counts.cumsum() - counts / 2
    curves = [isotonic_regression(means, sample_weight=counts, increasing=way) for way in (True, False)]
    curves.append(np.polynomial.Polynomial.fit(place, means, min(3, len(means) - 2), w=np.sqrt(counts))(place))
    # With no more to explain than noise, this would be chi-squared with about len(means) degrees of freedom.
    unexplained = min((counts * (means - curve) ** 2).sum() for curve in curves) / max(outcome.var(), 1e-9)
    return bool(unexplained - len(means) > max(0.015 * len(values), 6 * np.sqrt(2 * len(means))))
