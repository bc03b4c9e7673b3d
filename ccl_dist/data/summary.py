"""What was understood of the data, and what looks wrong with it: the content of `ccl check`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ccl_dist.console import text_table
from ccl_dist.data.columns import Role
from ccl_dist.data.inputs import TableInputs
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.data.tables.features import Vector
from ccl_dist.errors import some

TINY_GROUP = 30  # test rows; a rate over fewer is uncertain by about 0.18 either way
STRAY_CLASS = 2
GIVEAWAY = 0.95
PROXY = 0.1
SAMPLE_ROWS = 4000
NO_LABEL = "(no label)"


def overview(manifest: Manifest) -> dict[str, Any]:
    groups, inputs = manifest.groups, manifest.inputs
    return {
        "rows": {split.name.lower(): len(manifest.rows(split)) for split in Split},
        "groups": dict(zip(groups.names, groups.sizes().tolist(), strict=True)),
        "features": inputs.preprocessing.width if isinstance(inputs, TableInputs) else None,
        "sensitive_is_input": any(use.is_sensitive and use.role is Role.INPUT for use in manifest.columns),
        "tasks": {name: list(labels.names) for name, labels in manifest.tasks.items()},
        "columns": [{"name": use.name, "role": use.taken_as, "why": use.why} for use in manifest.columns],
        "dropped": [dropped._asdict() for dropped in manifest.dropped],
        "notes": list(manifest.notes),
        "counts": {name: _counts(manifest, labels) for name, labels in manifest.tasks.items()},
    }


def summarise(manifest: Manifest) -> dict[str, Any]:
    """The overview, and what looks wrong."""
    sensitive = {use.name for use in manifest.columns if use.is_sensitive}
    strengths = _column_strengths(manifest, manifest.groups)
    proxies = [{"column": c, "strength": s} for c, s in strengths.items() if s >= PROXY and c not in sensitive][:3]
    return overview(manifest) | {"proxies": proxies, "warnings": list(_warnings(manifest, proxies))}


def short_form(summary: dict[str, Any]) -> str:
    rows = summary["rows"]
    held_out = f" train, {rows['val']:,} validation, {rows['test']:,} test" if rows["test"] else ", all clustered"
    lines = [f"Rows: {rows['train']:,}{held_out}"]
    lines.append("Groups: " + some([f"{name} ({count:,})" for name, count in summary["groups"].items()], 12))
    if summary["features"]:
        attribute = "is among them" if summary["sensitive_is_input"] else "is not among them"
        lines.append(f"Features: {summary['features']:,}; the sensitive attribute {attribute}")
    for task, classes in summary["tasks"].items():
        kind = f"positive class {classes[1]!r}" if len(classes) == 2 and rows["test"] else f"{len(classes)} classes"
        absent = sum(row.get(NO_LABEL, 0) for split in summary["counts"][task].values() for row in split.values())
        lines.append(f"Task {task}: {kind}" + f"; {absent:,} row(s) have no label" * bool(absent))
    lines += [f"Dropped {d['rows']:,} row(s): {d['reason']} ({some(d['examples'][:3])})" for d in summary["dropped"]]
    return "\n".join(lines + [f"Note: {note}" for note in summary["notes"]])


def details(summary: dict[str, Any]) -> str:
    columns = [[column["name"], column["role"], column["why"]] for column in summary["columns"]]
    parts = [text_table(["column", "taken as", "why"], columns)]
    for task, by_split in summary["counts"].items():
        rows = [[split, group, *counts.values()] for split in by_split for group, counts in by_split[split].items()]
        classes = next(iter(by_split["train"].values()))
        parts.append(f"Rows by group and {task}\n" + text_table(["split", "group", *classes], rows))
    return "\n\n".join(parts)


def long_form(summary: dict[str, Any]) -> str:
    warnings = "\n".join(f"warning: {warning}" for warning in summary["warnings"])
    return "\n\n".join([short_form(summary), details(summary), warnings]).rstrip()


def _counts(manifest: Manifest, labels: Categories) -> dict[str, dict[str, dict[str, int]]]:
    """By split, group and class."""
    classes = [*labels.names, *([NO_LABEL] if (labels.codes == MISSING).any() else [])]
    counts = np.zeros((len(Split), len(manifest.groups.names), len(classes)), int)
    known = manifest.groups.codes != MISSING
    np.add.at(counts, (manifest.split[known], manifest.groups.codes[known], labels.codes[known]), 1)
    return {
        split.name.lower(): {
            group: dict(zip(classes, row, strict=True))
            for group, row in zip(manifest.groups.names, counts[split].tolist(), strict=True)
        }
        for split in Split
        if len(manifest.rows(split))
    }


def _warnings(manifest: Manifest, proxies: list[dict[str, Any]]) -> Iterator[str]:
    groups = manifest.groups
    tested = groups.codes[manifest.split == manifest.split.max()]  # a clustering is scored on its training rows
    sizes = {name: int((tested == code).sum()) for code, name in enumerate(groups.names)}
    if tiny := [f"{name!r} ({size})" for name, size in sizes.items() if size < TINY_GROUP]:
        yield f"Tiny groups, with under {TINY_GROUP} rows to score: {some(tiny)}. Gaps will be very uncertain."
    train = manifest.rows(Split.TRAIN)
    if (unconditioned := train[manifest.conditions[train] == MISSING]).size:
        rare = groups.keep(unconditioned).names
        why = f"is unknown or under data.min_group_size ({some(rare)})" if rare else "is unknown"
        yield f"{len(unconditioned):,} training row(s) are contrasted with everyone, because their group {why}."
    if "NA" in groups.names:
        yield "'NA' was taken as a real group. If it means that the value is missing, set data.missing=NA."
    yield from (use.warning for use in manifest.columns if use.warning)
    for task, labels in manifest.tasks.items():
        sizes = dict(zip(labels.names, labels.sizes(), strict=True))
        if strays := [repr(name) for name, size in sizes.items() if size <= STRAY_CLASS]:
            yield f"The label {task!r} has classes of a row or two: {some(strays)}. If mistyped, add to data.missing."
        for column, strength in _column_strengths(manifest, labels).items():
            if strength >= GIVEAWAY:
                yield f"{column!r} alone gives the label {task!r} away. If it is an outcome, add it to data.drop."
    if proxies:
        named = some([f"{proxy['column']!r} ({proxy['strength']:.2f})" for proxy in proxies])
        yield f"The strongest proxies of the sensitive attribute (0 is chance, 1 is certain): {named}."


def _column_strengths(manifest: Manifest, target: Categories) -> dict[str, float]:
    """How well each input column alone predicts `target`, strongest first.

    This is the balanced accuracy of a small tree on training rows that it was not fitted on, rescaled so that
    chance is 0.
    """
    rows = generator(0, Stream.SAMPLE).permutation(manifest.rows(Split.TRAIN))
    rows = rows[target.codes[rows] != MISSING][:SAMPLE_ROWS]
    fit, held_out = rows[::2], rows[1::2]
    truth = target.codes[held_out]
    if not isinstance(manifest.inputs, TableInputs) or (n_classes := len(np.unique(truth))) < 2:
        return {}
    from sklearn.tree import DecisionTreeClassifier  # seconds of start-up, which only tables have to pay

    strengths = {}
    for feature, span in manifest.inputs.preprocessing.spans():
        if isinstance(feature, Vector):  # an embedding is no single column; the run's attackers judge it
            continue
        tree = DecisionTreeClassifier(
            max_leaf_nodes=max(8, 2 * n_classes, feature.width), class_weight="balanced", random_state=0
        )
        tree.fit(manifest.inputs.matrix[fit, span], target.codes[fit])
        right = tree.predict(manifest.inputs.matrix[held_out, span]) == truth
        recall = np.mean([right[truth == label].mean() for label in np.unique(truth)])
        strengths[feature.column] = round(float((n_classes * recall - 1) / (n_classes - 1)), 3)
    return dict(sorted(strengths.items(), key=lambda item: -item[1]))
