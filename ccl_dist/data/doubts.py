"""What a careful colleague would question about the data, each with the setting that answers it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ccl_dist.config import DataConfig
from ccl_dist.data import clues
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, TINY_ROWS, Categories
from ccl_dist.errors import setting, some

STRAY_CLASS = 2
GIVEAWAY = 0.85
COPY = 0.95
PROXY = 0.1


@dataclass(frozen=True)
class Doubts:
    manifest: Manifest
    data: DataConfig

    def warnings(self) -> Iterator[str]:
        yield from self._about_groups()
        yield from (use.warning for use in self.manifest.columns if use.warning)
        yield from self._about_columns()
        for task, labels in self.manifest.tasks.items():
            yield from self._about_label(task, labels)
        if self.copies:
            yield f"The attribute is an input after all, as {_quoted(self.copies)}. Set {self._dropping(self.copies)}"
        if self.proxies:
            named = some([f"{column!r} ({strength:.2f})" for column, strength in self.proxies.items()])
            yield f"The strongest proxies of the sensitive attribute (0 is chance, 1 is certain): {named}."

    @cached_property
    def proxies(self) -> dict[str, float]:
        """The three other columns that say most about the groups."""
        return dict([(column, strength) for column, strength in self._strengths.items() if strength >= PROXY][:3])

    @cached_property
    def copies(self) -> list[str]:
        """The inputs that repeat an attribute which is meant to be none."""
        if self.data.sensitive_as_input:
            return []
        attributes, found = self.manifest.attributes, []
        for name, groups in attributes.items():
            strengths = self._strengths if len(attributes) == 1 else clues.column_strengths(self.manifest, groups)
            found += [column for column, strength in strengths.items() if strength >= COPY]
            found += clues.one_hot_siblings(self.manifest, name, groups)
        return list(dict.fromkeys(found))

    @cached_property
    def _strengths(self) -> dict[str, float]:
        sensitive = {use.name for use in self.manifest.columns if use.is_sensitive}
        strengths = clues.column_strengths(self.manifest, self.manifest.groups)
        return {column: strength for column, strength in strengths.items() if column not in sensitive}

    def _about_groups(self) -> Iterator[str]:
        manifest, groups = self.manifest, self.manifest.groups
        tested = groups.codes[manifest.split == manifest.split.max()]  # a clustering is scored on its training rows
        sizes = {name: int((tested == code).sum()) for code, name in enumerate(groups.names)}
        if tiny := [f"{name!r} ({size})" for name, size in sizes.items() if size < TINY_ROWS]:
            yield f"Tiny groups, with under {TINY_ROWS} rows to score: {some(tiny)}. Gaps will be very uncertain."
        train = manifest.rows(Split.TRAIN)
        if (unconditioned := train[manifest.conditions[train] == MISSING]).size:
            rare = groups.keep(unconditioned).names
            why = f"is unknown or under data.min_group_size ({some(rare)})" if rare else "is unknown"
            yield f"{len(unconditioned):,} training row(s) are contrasted with everyone, because their group {why}."
        for name, each in manifest.attributes.items():
            words = {word[0].casefold(): word for word in each.names if len(word) > 1 and word.isalpha()}
            for letter in each.names:
                if word := words.get(letter.casefold()):
                    yield f"{letter!r} and {word!r} are two groups of {name!r}. If they are one, spell them alike."

    def _about_columns(self) -> Iterator[str]:
        manifest = self.manifest
        ids = [] if self.data.id_column else clues.likely_ids(manifest)
        for column in ids:
            yield (
                f"{column!r} may name a person: each value has a few rows, all of one group. If so it is no input, and "
                f"a person's rows belong in one split: set {setting('data.id_column', [column], is_list=False)}"
            )
        targets = [*manifest.tasks.values()][:3] or [manifest.groups]
        if codes := [column for column in clues.likely_codes(manifest, targets) if column not in ids]:
            remedy = setting("data.categorical", [*self.data.categorical, *codes])
            yield f"Read as amounts, though they behave like codes: {_quoted(codes)}. If they are, set {remedy}"

    def _about_label(self, task: str, labels: Categories) -> Iterator[str]:
        sizes = dict(zip(labels.names, labels.sizes(), strict=True))
        if strays := [repr(name) for name, size in sizes.items() if size <= STRAY_CLASS]:
            yield f"The label {task!r} has classes of a row or two: {some(strays)}. If mistyped, add to data.missing."
        strengths = clues.column_strengths(self.manifest, labels)
        giveaways = [column for column, strength in strengths.items() if strength >= GIVEAWAY]
        for column in giveaways:
            remedy = self._dropping(giveaways)
            yield f"{column!r} alone gives the label {task!r} away. If it is an outcome, set {remedy}"
        siblings = clues.one_hot_siblings(self.manifest, task, labels)
        if set(siblings) - set(giveaways):
            yield (
                f"{_quoted(siblings)} and the label {task!r} are never set together, like the one-hot form of one "
                f"column. That gives the label away: set {self._dropping([*giveaways, *siblings])}"
            )

    def _dropping(self, columns: list[str]) -> str:
        return setting("data.drop", list(dict.fromkeys([*self.data.drop, *columns])))


def _quoted(columns: list[str]) -> str:
    return some([*map(repr, columns)], 10)
