"""The data checks: what a careful colleague would question, each with the setting that answers it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import code_of, setting, some, warning
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories, category_keys
from ccl_dist.tables.columns import IDENTIFIER, InputColumns
from ccl_dist.tables.leaks import COPY, GIVEAWAY, Leaks
from ccl_dist.tables.numeric_codes import likely_codes
from ccl_dist.tables.screening import Screened
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import column_of
from ccl_dist.tables.targets import findings_in

STRAY_CLASS = 2  # a class with this many rows or fewer may be a typing mistake
PROXY = 0.1  # the least strength, as `Leaks.strengths` measures it, of a column that is reported as a proxy
_WITHOUT_SETTINGS = {
    "drop": "leave {} out of X.",
    "keep": "name {} in `keep`.",
    "categorical": "give {} the dtype category.",
}


@dataclass(frozen=True)
class Findings:
    """What the data checks have found."""

    proxies: dict[str, float]
    """Up to three other inputs that predict the groups best, each with its strength from 0 to 1."""
    copies: list[str]
    """The columns that repeat the attribute and are still inputs."""
    left_out: list[str]
    """The columns that are left out because they repeat the attribute."""
    outcomes: dict[str, str]
    """For each label that an input gives away, the message with which a limit on that label is refused."""
    warnings: list[str]
    divided: str = ""
    """The message that refuses a limit, if the user's split has a person among both training and validation rows."""

    def warn(self, stacklevel: int = 3) -> None:
        """Issue the warnings from an estimator's `fit`.

        Two are left out: every table has proxies, and an estimator has its own message for a missing attribute.
        """
        for line in self.warnings:
            if code_of(line) not in ("proxies", "no-attribute"):
                warnings.warn(line, stacklevel=stacklevel)


@dataclass(frozen=True)
class DataChecks:
    """Checks a table's columns, groups and labels. `run` gives the findings."""

    columns: InputColumns
    split: NDArray[np.int8]
    groups: Categories
    attributes: dict[str, Categories]
    tasks: dict[str, Categories]
    screened: Screened
    kept: Sequence[str]
    """The columns that the user vouches for."""
    leaves_out: bool = True
    """Whether a copy of the attribute may be left out of the inputs."""
    conditions: Ints | None = None
    data: DataConfig | None = None
    """The settings that the remedies add to. `FairClassifier` has none."""
    line: Callable[[int], str] = "row {}".format
    """Tells where a row stands in the source."""

    def run(self) -> Findings:
        sensitive = {use.name for use in self.columns.uses if use.is_sensitive}
        strengths = {name: value for name, value in self._leaks.strengths(self.groups).items() if name not in sensitive}
        exact, close = self._copies(strengths)
        left_out = [column for column in exact if self.leaves_out and column not in self.kept]
        copies = [column for column in dict.fromkeys(exact + close) if column not in left_out]
        strong = [(name, value) for name, value in strengths.items() if value >= PROXY and name not in left_out]
        proxies = dict(strong[:3])

        messages = list(self._about_groups())
        messages += [use.warning for use in self.columns.uses if use.warning]
        messages += self._about_minus_one()
        messages += self._about_people()
        messages += self._about_codes(left_out)
        outcomes = {}
        for task, labels in self.tasks.items():
            lines, refusal = self._about_label(task, labels, [*left_out, *self.kept])
            messages += lines
            if refusal:
                outcomes[task] = refusal
        messages += self._about_attribute(left_out, copies, proxies)
        return Findings(proxies, copies, left_out, outcomes, messages, self._why_validation_cannot_certify())

    def _why_validation_cannot_certify(self) -> str:
        people = self.screened.people
        is_not_test = self.split != Split.TEST
        if not people.tied_by or not _count_divided(people.ids[is_not_test], self.split[is_not_test]):
            return ""
        return (
            f"Your own split has values of {_quoted(people.tied_by)} among both training and validation rows. A "
            "limit that was shown on people whom the encoder has seen would not hold for others. Keep each person in "
            f"one part. If they are different people, {self._remedy('keep', people.tied_by)}"
        )

    def _copies(self, group_strengths: dict[str, float]) -> tuple[list[str], list[str]]:
        """Return the inputs that repeat an attribute, and those that come close, unless attributes may be inputs."""
        if self.data and self.data.sensitive_as_input:
            return [], []
        exact, close = [], []
        has_several = len(self.attributes) > 1
        targets = self.attributes | {"": self.groups} if has_several else self.attributes
        for name, groups in targets.items():
            strengths = self._leaks.strengths(groups) if has_several else group_strengths
            exact += self._leaks.copies_of(name, groups, strengths)
            close += [column for column, strength in strengths.items() if strength >= COPY]
        return list(dict.fromkeys(exact)), close

    def _about_attribute(self, left_out: list[str], copies: list[str], proxies: dict[str, float]) -> Iterator[str]:
        if left_out:
            text = f"No input, since they repeat the attribute: {_quoted(left_out)}. To use them all the same, "
            yield warning("copy-of-attribute", text + self._remedy("keep", left_out))
        unasked = [column for column in copies if column not in self.kept]
        if unasked:
            text = f"The attribute is an input after all, as {_quoted(unasked)}: {self._remedy('drop', unasked)}"
            yield warning("copy-of-attribute", text)
        if proxies:
            named = some([f"{column!r} ({strength:.2f})" for column, strength in proxies.items()])
            yield warning("proxies", f"The attribute's strongest proxies (0 is chance, 1 is certain): {named}.")

    def _about_codes(self, left_out: list[str]) -> Iterator[str]:
        likely = likely_codes(self._leaks, [*self.tasks.values()][:3] or [self.groups])
        codes = [column for column in likely if column not in left_out]
        if codes:
            text = f"Read as amounts, though they behave like codes: {_quoted(codes)}. If so, "
            yield warning("codes", text + self._remedy("categorical", codes))

    def _about_groups(self) -> Iterator[str]:
        if self.data and not self.attributes:
            yield warning(
                "no-attribute", "data.sensitive is not set, so no group is trained for and no gap is measured."
            )
        scored = self.groups.take(self.split == self.split.max())  # the test rows, if there are any
        sizes = zip(scored.names, scored.sizes(), strict=True)
        tiny = [f"{name!r} ({size})" for name, size in sizes if size < TINY_ROWS]
        if self.attributes and tiny:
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
        for name, groups in self.attributes.items():  # a group such as M may be short for another, such as Male
            words = {word[0].casefold(): word for word in groups.names if len(word) > 1 and word.isalpha()}
            for letter in groups.names:
                word = words.get(letter.casefold())
                if word:
                    text = f"{letter!r} and {word!r} are two groups of {name!r}. If they are one, spell them alike."
                    yield warning("initial", text)

    def _about_minus_one(self) -> Iterator[str]:
        for name, categories in (self.attributes | self.tasks).items():
            keys = set(category_keys(categories.names))
            if self.data and len(keys) > 2 and "-1" in keys and "-1" not in self.data.not_missing:
                text = f"-1 counts as a value of {name!r}. If it means unknown, set data.missing=-1"
                yield warning("minus-one", f"{text}, and otherwise data.not_missing=-1")

    def _about_people(self) -> Iterator[str]:
        people = self.screened.people
        columns = [use.name for use in self.columns.uses if use.why == IDENTIFIER and not use.warning]
        if columns:
            subject = _quoted(columns) if len(columns) == 1 else f"Each of {_quoted(columns)}"
            text = f"{subject} is an identifier of people or rows, it seems, and so no input. If that is wrong, "
            yield warning("identifier", text + self._remedy("keep", columns))
        tied_by = people.tied_by
        if tied_by:
            divided = _count_divided(people.ids, self.split)
            text = f"Rows that share a value of {_quoted(tied_by)} count as one person's"
            if divided:
                text += f", and your own split puts {divided:,} such people in two parts, which flatters the results."
            else:
                text += ", and stay together."
            id_setting = setting("data.id_column", tied_by[-1:], is_list=False)
            confirm = f"set {id_setting}" if self.data else "pass it as `groups`."
            text += f" If they are different people, {self._remedy('keep', tied_by).removesuffix('.')}. To confirm it, "
            yield warning("person", text + confirm)
        count = int(self.screened.is_copy.sum())
        if count:
            divided = _count_divided(self.screened.ids, self.split) - _count_divided(people.ids, self.split)
            remedy = remedy_for_copies(has_settings=bool(self.data))
            text = f"{count:,} row(s) equal another, and may be copies. "
            text += f"Your own split divides {divided:,} such sets." if divided > 0 else "They stay with it."
            yield warning("copies", f"{text} A limit must hold whether they count or not. {remedy}")

    def _about_label(self, task: str, labels: Categories, exempt: Sequence[str]) -> tuple[list[str], str]:
        """Return the warnings about a label, and the refusal of any limit on it, which may be empty."""
        messages = []
        strengths = self._leaks.strengths(labels)
        rare = np.flatnonzero(labels.sizes() <= STRAY_CLASS)
        strays = [f"{labels.names[code]!r} ({self.line(int((labels.codes == code).argmax()))})" for code in rare]
        if strays:
            text = f"The label {task!r} has classes of a row or two: {some(strays)}. If mistyped, mark them as missing."
            messages.append(warning("stray-class", text))
        messages += self._about_lists_and_blanks(task, labels)
        outcomes = [column for column in self._leaks.outcomes_of(task, labels, strengths) if column not in exempt]
        close = [column for column, strength in strengths.items() if strength >= GIVEAWAY and column not in exempt]
        suspects = list(dict.fromkeys(close + outcomes))
        if not suspects:
            return messages, ""
        text = f"The label {task!r} is given away by {_quoted(suspects)}. If that is an outcome, which is not known "
        text += f"when a decision is made, {self._remedy('drop', suspects)}"
        messages.append(warning("label-leak", text))
        if not outcomes:
            return messages, ""
        refusal = f"{text}\nA limit that was shown with it would not hold then. If it is known, "
        return messages, refusal + self._remedy("keep", outcomes)

    def _about_lists_and_blanks(self, task: str, labels: Categories) -> Iterator[str]:
        if self.data is None:
            return
        lists = [name for name, parts in zip(labels.names, findings_in(labels.names), strict=True) if len(parts) > 1]
        if lists:
            text = f"Cells of {task!r} list several findings, as {lists[0]!r} does, and each list counts as one class."
            yield warning("listed-findings", f"{text} To ask for one finding, name it in data.positive.")
        sizes = labels.sizes()
        blank = (labels.codes == MISSING).mean()
        if len(sizes) == 2 and blank > 0.2 and sizes[1] > 2 * sizes[0]:
            text = f"{blank:.0%} of the rows have no {task!r}, and most others are positive. If a blank means no, "
            yield warning("blank-labels", text + self._remedy("blank_is_no", [column_of(task).strip()]))

    def _remedy(self, key: str, columns: Sequence[str]) -> str:
        """Tell the user how to add `columns` to `data.<key>`, or how to do the same in an estimator."""
        if self.data is None:
            return _WITHOUT_SETTINGS[key].format(_quoted(columns))
        columns = list(dict.fromkeys([*(getattr(self.data, key) or []), *columns]))
        return f"set {setting(f'data.{key}', columns)}"

    @cached_property
    def _leaks(self) -> Leaks:
        return Leaks(self.columns, np.flatnonzero(self.split == Split.TRAIN))


def remedy_for_copies(has_settings: bool) -> str:
    ids = "name their ids in data.id_column" if has_settings else "pass each one's id as `groups`"
    return f"If equal rows are copies, remove them. If they are different people, {ids}."


def _count_divided(ids: Ints, split: NDArray[np.int8]) -> int:
    """Count the `ids` that lie in more than one part."""
    pairs = np.unique(ids * len(Split) + split.clip(0)) // len(Split)
    return len(np.unique(pairs[1:][np.diff(pairs) == 0]))


def _quoted(columns: Sequence[str]) -> str:
    return some([*map(repr, columns)], 10)
