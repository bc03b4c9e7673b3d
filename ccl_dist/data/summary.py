"""What was understood of the data, and what looks wrong with it: the content of `ccl check`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.report.data import NO_LABEL
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.columns import Role
from ccl_dist.tables.splits import UNUSED, Split


def summarise(dataset: Dataset) -> dict[str, Any]:
    """Return what `ccl check` shows about a dataset, as values that JSON can write."""
    groups = dataset.groups.take(dataset.split != UNUSED)
    inputs = dataset.inputs
    proxies = dataset.findings.proxies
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
        "proxies": [{"column": column, "strength": strength} for column, strength in proxies.items()],
        "copies": dataset.findings.copies,
        "warnings": dataset.findings.warnings,
    }


def _about_unread(count: int) -> list[str]:
    """Return a note that `count` images are unread, or no note if none is."""
    text = f"{count:,} image(s) are not read yet, so some may be bad and the split is a draft; `ccl pack` reads them"
    return [text] if count else []


def _counts(dataset: Dataset, labels: Categories) -> dict[str, dict[str, dict[str, int]]]:
    """Count the rows by split, group and class. Rows without a group, and empty parts of the split, are left out."""
    classes = list(labels.names)
    if (labels.codes == MISSING).any():
        classes.append(NO_LABEL)  # MISSING is -1, and so counts as this last class
    counts = np.zeros((len(Split), len(dataset.groups.names), len(classes)), int)
    known = (dataset.groups.codes != MISSING) & (dataset.split != UNUSED)
    np.add.at(counts, (dataset.split[known], dataset.groups.codes[known], labels.codes[known]), 1)

    by_split = {}
    for split in Split:
        if len(dataset.rows(split)):
            by_group = zip(dataset.groups.names, counts[split].tolist(), strict=True)
            by_split[split.name.lower()] = {group: dict(zip(classes, row, strict=True)) for group, row in by_group}
    return by_split
