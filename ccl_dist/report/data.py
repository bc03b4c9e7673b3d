"""Writing out the summary of a dataset, as a run's data.json holds it, for a terminal or a page.

`summarise` in data/summary.py makes that `summary`. Its `tasks` has each task's classes, of which the second of two is
the positive one. Its `counts` has the numbers of rows by task, split, group and class.
"""

from typing import Any

from ccl_dist.core.arrays import FULL_DEPTH
from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import some

NO_LABEL = "(no label)"


def short_form(summary: dict[str, Any]) -> str:
    """Describe the rows, groups, features and tasks in a line each, with any dropped rows and notes."""
    rows = summary["rows"]
    if rows["test"]:
        lines = [f"Rows: {rows['train']:,} train, {rows['val']:,} validation, {rows['test']:,} test"]
    else:
        lines = [f"Rows: {rows['train']:,}, all clustered"]
    if summary.get("encoding"):
        lines.append(f"Encoding: {summary['encoding']}")
    groups = [f"{name} ({count:,})" for name, count in summary["groups"].items()]
    lines.append(f"Groups: {some(groups, 12)}")
    if summary["features"]:
        lines.append(_features_line(summary))
    bits = summary["image_bits"]
    if bits and bits < FULL_DEPTH:
        lines.append(f"16-bit images use {bits} bits, so {2**bits - 1:,} is white")
    lines += [_task_line(summary, task) for task in summary["tasks"]]
    for dropped in summary["dropped"]:
        lines.append(f"Dropped {dropped['rows']:,} row(s): {dropped['reason']} ({some(dropped['examples'][:3])})")
    lines += [f"Note: {note}" for note in summary["notes"]]
    return "\n".join(lines)


def _features_line(summary: dict[str, Any]) -> str:
    """Give the number of a table's input features, and say whether the attribute is among them."""
    if summary["copies"]:  # other columns that repeat the attribute
        copies = [repr(column) for column in summary["copies"]]
        presence = f"is among them, as {some(copies)}"
    elif summary["sensitive_is_input"]:
        presence = "is among them"
    else:
        presence = "is not among them"
    return f"Features: {summary['features']:,}; the sensitive attribute {presence}"


def _task_line(summary: dict[str, Any], task: str) -> str:
    """Give a task's positive class or its number of classes, and count any rows that lack its label."""
    classes = summary["tasks"][task]
    if len(classes) == 2 and summary["rows"]["test"]:  # a clustering has no test rows, and no positive class
        line = f"Task {task}: positive class {classes[1]!r}"
    else:
        line = f"Task {task}: {len(classes)} classes"
    by_split = summary["counts"][task]
    unlabelled = sum(by_class.get(NO_LABEL, 0) for by_group in by_split.values() for by_class in by_group.values())
    if unlabelled:
        line += f"; {unlabelled:,} row(s) have no label"
    return line


def details(summary: dict[str, Any]) -> str:
    """Tabulate how each column was taken, and each task's rows by split, group and class."""
    columns = [[column["name"], column["role"], column["why"]] for column in summary["columns"]]
    tables = [TextTable("", ["column", "taken as", "why"], columns)]
    for task, by_split in summary["counts"].items():
        rows = []
        for split, by_group in by_split.items():
            rows += [[split, group, *by_class.values()] for group, by_class in by_group.items()]
        classes = next(iter(by_split["train"].values()))
        tables.append(TextTable(f"Rows by group and {task}", ["split", "group", *classes], rows))
    return "\n\n".join(map(str, tables))


def long_form(summary: dict[str, Any]) -> str:
    """Return what `ccl check` prints: the short form, the details and the warnings."""
    warnings = "\n".join(f"warning: {warning}" for warning in summary["warnings"])
    return "\n\n".join([short_form(summary), details(summary), warnings]).rstrip()
