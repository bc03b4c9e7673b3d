"""Runs on all the folds of one dataset, as one run that tested every row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ccl_dist.budgets.limits import is_within
from ccl_dist.data.tables.categories import Categories
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.reporting.finished import Run, grouped, tally
from ccl_dist.storage import fingerprint

FOLD = "data.fold"


class Pooled(Run):
    """Test figures are those of all rows together. Leakage and validation figures are means over the folds.

    What only one model can have, such as a certificate or a map of its embedding, is the first fold's.
    """

    def __init__(self, folds: Sequence[Run]) -> None:
        super().__init__(folds[0].folder)
        self.folders = [fold.folder for fold in folds]
        self.settings[FOLD] = "pooled"
        self.rows = _joined([fold.held_out for fold in folds])
        parts = [fold.metrics for fold in folds]
        self.metrics["flags"] = _flags(parts)
        self.metrics["rows"]["test"] = len(self.rows.units)
        for name in ("leakage", "input_leakage"):
            if all(name in part for part in parts):
                self.metrics[name] = _averaged([part[name] for part in parts])
        for task in self.rows.labels:
            self.metrics["validation"][task] = _averaged([part["validation"][task] for part in parts])
            self.metrics["tasks"][task] = self._task(task, [part["tasks"][task] for part in parts])

    def _task(self, task: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        rows = self.held_out
        pooled: dict[str, Any] = rows.scores(task).to_dict() | {"flags": _flags(parts)}
        if not (budget := parts[0].get("budget")):
            return pooled
        if without := rows.without_budget(task):
            budget = budget | {"without": {name: each.to_dict() for name, each in without.items()}}
        if self.config.eval.budget_groups == "each":  # the stored rows have only the attributes' combinations
            is_met = all(part["budget"]["met_on_test"] for part in parts)
        else:
            values = ((metric, pooled[metric]["value"], limit) for metric, limit in budget["limits"].items())
            is_met = all(is_within(metric, value, limit) for metric, value, limit in values if value is not None)
        constant = any(part["budget"].get("only_a_constant") for part in parts)
        return pooled | {"budget": budget | {"met_on_test": is_met, "only_a_constant": constant}}


def with_folds_pooled(runs: Sequence[Run]) -> Iterator[Run]:
    """Each fold's lowest seed goes into one pool, its next into another, and so on. Other runs stay as they are."""
    for alike in grouped(runs, _apart_from_the_fold):
        count, by_fold = 1 / alike[0].config.data.test_fraction, grouped(alike, lambda run: run.config.data.fold)
        pooled: list[Run] = []
        if len(by_fold) > 1 and np.isclose(len(by_fold), count) and not alike[0].config.clusters:
            by_fold.sort(key=lambda same: same[0].config.data.fold)
            in_order = (sorted(same, key=lambda run: run.config.seed) for same in by_fold)
            for folds in filter(_are_disjoint, zip(*in_order, strict=False)):
                pooled += folds
                yield Pooled(folds)
        yield from (run for run in alike if run not in pooled)


def _apart_from_the_fold(run: Run) -> str:
    return fingerprint(run.settings | {FOLD: None}, run.config.data.path, run.config.data.sheet)


def _are_disjoint(folds: Sequence[Run]) -> bool:
    """They are not if the file changed between the runs."""
    rows = np.concatenate([fold.held_out.source_rows for fold in folds])
    return len(np.unique(rows)) == len(rows) and len({fold.held_out.groups.names for fold in folds}) == 1


def _joined(parts: list[HeldOut]) -> HeldOut:
    def categories(each: list[Categories]) -> Categories:
        return Categories(np.concatenate([part.codes for part in each]), each[0].names)

    first = parts[0]
    return replace(
        first,
        source_rows=np.concatenate([part.source_rows for part in parts]),
        units=np.concatenate([part.units for part in parts]),
        groups=categories([part.groups for part in parts]),
        labels={task: categories([part.labels[task] for part in parts]) for task in first.labels},
        probabilities={task: np.vstack([part.probabilities[task] for part in parts]) for task in first.labels},
        unbudgeted={task: np.vstack([part.unbudgeted[task] for part in parts]) for task in first.unbudgeted},
    )


def _averaged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Each figure's value and ends. One that is undefined in any fold stays so."""
    averaged = {}
    for name, first in parts[0].items():
        if isinstance(first, dict) and "value" in first:
            each = [part.get(name, {"value": None, "reason": "not measured"}) for part in parts]
            undefined = next((one for one in each if one["value"] is None), None)
            averaged[name] = undefined or {end: np.mean([one[end] for one in each]) for end in ("value", "low", "high")}
    return averaged


def _flags(parts: list[dict[str, Any]]) -> list[str]:
    return tally([part["flags"] for part in parts], "folds")
