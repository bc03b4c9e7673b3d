"""What was understood of the data, and what looks wrong with it: the content of `ccl check`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import some
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.columns import Role
from ccl_dist.tables.dataset import FULL_DEPTH, Dataset, TableInputs
from ccl_dist.tables.splits import UNUSED, Split

NO_LABEL = "(no label)"


def summarise(dataset: Dataset) -> dict[str, Any]:
    groups, inputs = dataset.groups.take(dataset.split != UNUSED), dataset.inputs
    return {
        "rows": {split.name.lower(): len(dataset.rows(split)) for split in Split},
        "groups": dict(zip(groups.names, groups.sizes().tolist(), strict=True)),
        "features": inputs.preprocessing.width if isinstance(inputs, TableInputs) else None,
        "image_bits": None if isinstance(inputs, TableInputs) else inputs.images.bits,
        "sensitive_is_input": any(use.is_sensitive and use.role is Role.INPUT for use in dataset.columns),
        "tasks": {name: list(labels.names) for name, labels in dataset.tasks.items()},
        "columns": [{"name": use.name, "role": use.taken_as, "why": use.why} for use in dataset.columns],
        "encoding": dataset.encoding,
        "cropped": not isinstance(inputs, TableInputs) and inputs.images.crop,
        "screened": dataset.settings.screen,
        "former_screening": asdict(dataset.settings.former) if dataset.settings.former else None,
        "dropped": [dropped._asdict() for dropped in dataset.dropped],
        "notes": [*dataset.notes, *_about_unread(dataset.unread)],
        "counts": {name: _counts(dataset, labels) for name, labels in dataset.tasks.items()},
        "proxies": [{"column": column, "strength": each} for column, each in dataset.findings.proxies.items()],
        "copies": dataset.findings.copies,
        "warnings": dataset.findings.warnings,
    }


def _about_unread(count: int) -> list[str]:
    text = f"{count:,} image(s) are not read yet, so some may be bad and the split is a draft; `ccl pack` reads them"
    return [text] if count else []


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


def _counts(dataset: Dataset, labels: Categories) -> dict[str, dict[str, dict[str, int]]]:
    """By split, group and class."""
    classes = [*labels.names, *([NO_LABEL] if (labels.codes == MISSING).any() else [])]
    counts = np.zeros((len(Split), len(dataset.groups.names), len(classes)), int)
    known = (dataset.groups.codes != MISSING) & (dataset.split != UNUSED)
    np.add.at(counts, (dataset.split[known], dataset.groups.codes[known], labels.codes[known]), 1)
    return {
        split.name.lower(): {
            group: dict(zip(classes, row, strict=True))
            for group, row in zip(dataset.groups.names, counts[split].tolist(), strict=True)
        }
        for split in Split
        if len(dataset.rows(split))
    }
