"""From columns and rules such as `age>25` to sensitive groups and task labels."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ccl_dist.core.arrays import Floats, Mask
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, did_you_mean, setting, some
from ccl_dist.tables.categories import MISSING, Categories, category_key, category_keys, read_categories, truth_key
from ccl_dist.tables.numbers import read_numbers, require_numbers
from ccl_dist.tables.table import CellType, Table, cell_type, column_of, readings_of

MAX_NUMERIC_VALUES = 20  # a column with more different numbers needs a rule, unless the numbers are codes
MAX_GROUP_CODES = 50  # up to so many whole numbers may be codes of groups
MAX_GROUPS = 200
MAX_CLASSES = 1000
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_OPPOSITES = {">": "<=", ">=": "<", "<": ">=", "<=": ">", "==": "!=", "!=": "=="}
NO_AND_YES = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")]


@dataclass(frozen=True)
class Target:
    """An attribute or a label. It is a column, or a rule on a column: `age>25` has a `relation` and a `value`."""

    name: str
    column: str
    relation: str | None = None
    value: str = ""

    def holds_for(self, cell: str) -> bool:
        """Tell whether the rule holds for a cell that is a plain number."""
        if self.relation in _COMPARISONS:
            return _COMPARISONS[self.relation](float(cell), self.threshold)
        return (truth_key(self.value) == truth_key(cell)) == (self.relation == "==")

    @property
    def threshold(self) -> float:
        try:
            return float(self.value.removesuffix("%")) / (100 if self.value.endswith("%") else 1)
        except ValueError:
            raise UserError(f"The rule {self.name!r} needs a plain number, such as 1250.5.", code="bad-rule") from None


def parse_targets(table: Table, specs: Sequence[str], setting: str) -> list[Target]:
    """Read each spec as a column's name, or else as a comma-separated list, or else as a rule."""
    targets = []
    for spec in specs:
        rule = _as_rule(spec.strip(), table)
        column = table.find(spec)
        if column:
            targets.append(Target(spec, column))
        elif "," in spec and all(table.find(column_of(part)) for part in spec.split(",")):
            targets += parse_targets(table, [part.strip() for part in spec.split(",")], setting)
        elif rule:
            name, sign, value = rule
            relation = "==" if sign == "=" else sign
            targets.append(Target(spec, table.require(name, setting), relation, value.strip("'\"")))
        else:
            table.require(spec, setting)  # raises the error for an unknown column
    return targets


def _as_rule(spec: str, table: Table) -> tuple[str, str, str] | None:
    """Cut a spec into column, relation and value. Names may hold signs too, so the longest that is a column wins."""
    readings = readings_of(spec)
    return next((rule for rule in reversed(readings) if table.find(rule[0])), readings[0] if readings else None)


def read_attributes(table: Table, targets: Sequence[Target]) -> dict[str, Categories]:
    """Return the groups of each attribute on its own, by the attribute's name."""
    return {target.name: read_target(table, target, "group", MAX_GROUPS) for target in targets}


def read_groups(table: Table, targets: Sequence[Target]) -> Categories:
    """Return the combinations of the targets' values that occur. A row that lacks any of them is MISSING."""
    parts = [read_target(table, target, "group", MAX_GROUPS) for target in targets]
    if len(parts) < 2:
        return parts[0] if parts else Categories(np.zeros(len(table), np.int64), ("all",))
    known = np.all([part.codes != MISSING for part in parts], axis=0)
    combinations, codes = np.unique(np.stack([part.codes[known] for part in parts], 1), axis=0, return_inverse=True)
    if len(combinations) > MAX_GROUPS:
        raise UserError(
            f"{some([target.name for target in targets])} combine into {len(combinations):,} groups, and the "
            f"limit is {MAX_GROUPS}. Use fewer attributes, or rules such as 'age>25'.",
            code="too-many-groups",
        )
    spelt = [
        [name if target.relation else f"{target.column}={name}" for name in part.names]
        for target, part in zip(targets, parts, strict=True)
    ]
    names = tuple(" & ".join(words[i] for words, i in zip(spelt, row, strict=True)) for row in combinations)
    all_codes = np.full(len(table), MISSING)
    all_codes[known] = codes.ravel()
    return Categories(all_codes, names)


def read_labels(table: Table, target: Target, positive: str | None, has_sides: bool = True) -> Categories:
    """Return a task's classes. If it `has_sides`, or `positive` names a class, `orient` puts the positive second."""
    labels = read_target(table, target)
    if len(labels.names) < 2:
        blanks = setting("data.blank_is_no", [target.column])
        remedy = f"If a blank means no, set {blanks}" if labels.names and MISSING in labels.codes else "Choose another."
        raise UserError(
            f"The label {target.name!r} has one class or none in {table.origin}. {remedy}", code="one-class"
        )
    if target.relation is not None or not (has_sides or positive):
        return labels
    return orient(labels, target.name, positive, reads_lists=not table.conventions.as_formerly)


def orient(labels: Categories, name: str, positive: str | None, reads_lists: bool = True) -> Categories:
    """Put the positive class second. Naming one of several classes sets it against the rest.

    Where cells list several findings, as in `Fluid|Shadow`, every cell that lists the positive one counts.
    """
    keys = category_keys(labels.names)
    listing = _names_listing(labels.names, positive) if positive is not None and reads_lists else []
    if positive is not None and listing:
        return _binary(np.isin(labels.codes, listing), labels.codes == MISSING, (f"not {positive}", positive))
    if positive is not None:
        (wanted,) = category_keys([positive], keys)
        if wanted not in keys:  # true may stand for 1, and 1 for true
            keys = [truth_key(key) for key in keys]
            wanted = truth_key(positive)
        if wanted not in keys:
            raise UserError(
                f"The label {name!r} has no class {positive!r}. {did_you_mean(positive, labels.names)}",
                code="unknown-class",
            )
        chosen = keys.index(wanted)
    elif len(keys) != 2:
        return labels
    elif are_no_and_yes(*keys):
        chosen = 1
    elif are_no_and_yes(*reversed(keys)):
        chosen = 0
    else:
        chosen = 1 - int(labels.sizes()[::-1].argmin())  # the rarer class, or the second in a tie
        log.warning(
            "[rarer-class] Taking the rarer class, %r, as the positive one of %r. "
            "Equal opportunity depends on this; to choose, "
            "name the positive class: data.positive, or --positive for an audit.",
            labels.names[chosen],
            name,
        )
    rest = labels.names[1 - chosen] if len(keys) == 2 else f"not {labels.names[chosen]}"
    return _binary(labels.codes == chosen, labels.codes == MISSING, (rest, labels.names[chosen]))


def findings_in(names: Sequence[str]) -> list[list[str]]:
    """Return what each name lists.

    A bar always separates findings. Other marks do so only if some name joins findings that also occur elsewhere.
    """
    alone = set(map(category_key, names))
    lists = [[category_key(part) for part in re.split("[|;,]| [/+] ", name) if part.strip()] for name in names]
    counts = Counter(part for parts in lists for part in set(parts))
    known = alone | {part for part, count in counts.items() if count > 1 and not part.isdigit()}  # 1,5 is no list
    are_lists = any(len(known.intersection(parts)) > 1 for parts in lists)
    return [
        parts if are_lists or "|" in name else [category_key(name)] for name, parts in zip(names, lists, strict=True)
    ]


def _names_listing(names: Sequence[str], finding: str) -> list[int]:
    """Return the positions of the names that list the `finding`. There are none unless one lists it among others."""
    found = {position: parts for position, parts in enumerate(findings_in(names)) if category_key(finding) in parts}
    return list(found) if any(len(parts) > 1 for parts in found.values()) else []


def are_no_and_yes(first: str, second: str) -> bool:
    return (first, second) in NO_AND_YES or first == f"not {second}"


def read_target(table: Table, target: Target, noun: str = "class", limit: int = MAX_CLASSES) -> Categories:
    """Read the target's values. Each is a `noun`: a class, group or prediction. A rule has two: false, then true."""
    if target.relation is not None:
        return _apply_rule(table, target, target.relation)
    column = target.column
    distinct = len(table.text(column).unique())
    is_named = cell_type(table[column]) is CellType.CATEGORY
    numbers = read_numbers(table, column) if distinct > MAX_NUMERIC_VALUES and not is_named else None
    if numbers and numbers.unreadable.mean() < 0.2:
        values = np.unique(numbers.values[~np.isnan(numbers.values)])
        if len(values) > MAX_NUMERIC_VALUES and not _are_codes(values, noun):
            raise UserError(
                f"Column {column!r} of {table.origin} has {len(values):,} different numbers, too many for a {noun} "
                f"each. Give a rule, such as '{column}>{np.nanmedian(numbers.values):g}' (quoted in a shell).",
                code="too-many-numbers",
            )
    if distinct <= 10 * limit:
        categories = read_categories(_with_na_settled(table, column) if noun == "group" else table, column, strict=True)
        if len(categories.names) <= limit:
            return categories
    raise UserError(
        f"Column {column!r} of {table.origin} has over {limit:,} values, too many for a {noun} each. Merge some, "
        f"or give a rule such as '{column}==VALUE'.",
        code="too-many-values",
    )


def _with_na_settled(table: Table, column: str) -> Table:
    """Read NA as a group if it stands beside codes such as EU, or comes from Python, where None means missing."""
    conventions = table.conventions
    cells = table.text(column).unique().to_pylist()
    has_codes = any(cell != "NA" and len(cell) > 1 and cell.isalpha() and cell.isupper() for cell in cells)
    if "NA" in cells and (has_codes or table.is_in_memory) and not conventions.na_is_no_group:
        return table.read_with(not_missing=[*conventions.not_missing, "NA"])
    return table


def _are_codes(values: Floats, noun: str) -> bool:
    """Tell whether many distinct numbers, which are sorted, each name a `noun` and measure nothing."""
    if (values != values.round()).any():
        return False
    if noun == "class":  # classes are numbered from about 0, though a few numbers may not occur
        return bool(0 <= values[0] <= 2 and len(values) > 0.8 * values[-1])
    return noun == "prediction" or len(values) <= MAX_GROUP_CODES


def _apply_rule(table: Table, target: Target, relation: str) -> Categories:
    """Return two categories: the rows where the rule fails, and the rows where it holds."""
    names = (f"{target.column}{_OPPOSITES[relation]}{target.value}", f"{target.column}{relation}{target.value}")
    if relation in _COMPARISONS:
        threshold = target.threshold
        values = amounts_in(table, target.column, "Correct it, or add it to data.missing.")
        if table[target.column].dtype == np.float32 and not table.conventions.as_formerly:
            threshold = float(np.float32(threshold))  # or its 0.3 would lie above the rule's
        return _binary(_COMPARISONS[relation](values, threshold), np.isnan(values), names)
    categories = read_categories(table, target.column, strict=True)
    equal = orient(categories, target.column, target.value, not table.conventions.as_formerly).codes
    return _binary(equal == (relation == "=="), equal == MISSING, names)


def amounts_in(table: Table, column: str, remedy: str) -> Floats:
    """Read the column's numbers. If the only negative ones are codes such as -1, the user must say what they mean."""
    values = require_numbers(table, column, remedy)
    conventions = table.conventions
    negative = [f"{value:g}" for value in np.unique(values[values < 0])]
    are_codes = all(re.fullmatch("-(1|9+)", number) for number in negative) and len(np.unique(values[values >= 0])) > 1
    if are_codes and set(negative) - set(conventions.not_missing) and not conventions.as_formerly:
        raise UserError(
            f"{table.where(int((values < 0).argmax()))}: {column!r} has no negative number but {some(negative)}, which "
            f"may mean unknown. Set {setting('data.missing', [*conventions.missing, *negative])} or "
            f"{setting('data.not_missing', negative)}.",
            code="doubtful-missing",
        )
    return values


def _binary(holds: Mask, missing: Mask, names: tuple[str, str]) -> Categories:
    return Categories(np.where(missing, MISSING, holds).astype(np.int64), names)
