"""The summary of a dataset, as in a run's data.json, written out for a terminal or a page."""

from typing import Any

from ccl_dist.core.arrays import FULL_DEPTH
from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import some

NO_LABEL = "(no label)"


def short_form(summary: dict[str, Any]) -> str:
    rows = summary["rows"]
    held_out = f" train, {rows['val']:,} validation, {rows['test']:,} test" if rows["test"] else ", all clustered"
    lines = [f"Rows: {rows['train']:,}{held_out}"]
    lines += [f"Encoding: {summary['encoding']}"] if summary.get("encoding") else []
    lines.append("Groups: " + some([f"{name} ({count:,})" for name, count in summary["groups"].items()], 12))
    if summary["features"]:
        attribute = "is among them" if summary["sensitive_is_input"] else "is not among them"
        if copies := summary["copies"]:
            attribute = f"is among them, as {some([*map(repr, copies)])}"
        lines.append(f"Features: {summary['features']:,}; the sensitive attribute {attribute}")
    if (bits := summary["image_bits"]) and bits < FULL_DEPTH:
        lines.append(f"16-bit images use {bits} bits, so {2**bits - 1:,} is white")
    for task, classes in summary["tasks"].items():
        kind = f"positive class {classes[1]!r}" if len(classes) == 2 and rows["test"] else f"{len(classes)} classes"
        absent = sum(row.get(NO_LABEL, 0) for split in summary["counts"][task].values() for row in split.values())
        lines.append(f"Task {task}: {kind}" + f"; {absent:,} row(s) have no label" * bool(absent))
    lines += [f"Dropped {d['rows']:,} row(s): {d['reason']} ({some(d['examples'][:3])})" for d in summary["dropped"]]
    return "\n".join(lines + [f"Note: {note}" for note in summary["notes"]])


def details(summary: dict[str, Any]) -> str:
    columns = [[column["name"], column["role"], column["why"]] for column in summary["columns"]]
    parts = [TextTable("", ["column", "taken as", "why"], columns)]
    for task, by_split in summary["counts"].items():
        rows = [[split, group, *counts.values()] for split in by_split for group, counts in by_split[split].items()]
        classes = next(iter(by_split["train"].values()))
        parts.append(TextTable(f"Rows by group and {task}", ["split", "group", *classes], rows))
    return "\n\n".join(map(str, parts))


def long_form(summary: dict[str, Any]) -> str:
    warnings = "\n".join(f"warning: {warning}" for warning in summary["warnings"])
    return "\n\n".join([short_form(summary), details(summary), warnings]).rstrip()
