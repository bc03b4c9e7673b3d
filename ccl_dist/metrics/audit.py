"""`audit`: the metrics of a run, for anyone's predictions or embeddings, from arrays or a table's columns.

A rule, such as 'age>25', may stand wherever a column is named. It acts as a column of two values. An audit's content is
the dict that `Audit` wraps, and audit_result.py lists its keys. A model is one column of predictions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.errors import UserError, some, warning, with_settings_named
from ccl_dist.metrics.audit_classes import Column, on_one_scale, without_labels
from ccl_dist.metrics.audit_embeddings import audit_embeddings, audit_inputs, checked_embeddings
from ccl_dist.metrics.audit_groups import Predicted, by_groups, find_reference, paired
from ccl_dist.metrics.audit_result import Audit
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.frames import attribute_columns, frame_of, table_of
from ccl_dist.tables.ids import read_ids
from ccl_dist.tables.numbers import require_numbers
from ccl_dist.tables.table import Table, spelling
from ccl_dist.tables.targets import parse_targets, read_attributes, read_groups


@dataclass(frozen=True)
class AuditSpec:
    """Says which of a table's columns, or rules on columns, play which part in an audit. `audit` explains the parts."""

    groups: Sequence[str]
    label: str | None = None
    predictions: Sequence[str] = ()
    scores: Sequence[str] = ()
    """Either one score for each prediction, or a single score that belongs to the last prediction."""
    ids: str | None = None
    """The column that names each row's person."""
    weight: str | None = None
    positive: str | None = None
    """The name of the positive class."""
    reference: str | None = None
    """The name of the group that impact ratios are taken against."""
    drop_missing: bool = False

    @property
    def columns(self) -> list[str]:
        """Every column or rule that the audit reads."""
        optional = [name for name in (self.label, self.ids, self.weight) if name]
        return [*optional, *self.groups, *self.predictions, *self.scores]


def audit(
    *,
    label: Any = None,
    group: Any,
    prediction: Any = None,
    embeddings: Any = None,
    score: Any = None,
    ids: Any = None,
    positive: Any = None,
    weight: Any = None,
    reference: Any = None,
    inputs: Any = None,
    drop_missing: bool = False,
    missing: Sequence[Any] = (),
    not_missing: Sequence[str] = (),
) -> Audit:
    """Measure the accuracy, fairness gaps and impact ratios of any model's predictions, with 95% intervals.

    The rows of the arguments are matched by position. Give either `prediction` or `embeddings`.

    Args:
        label: The true classes [n], of any type. A row without one counts towards dp and the impact ratio alone.
        group: The sensitive values [n]; or a DataFrame, dict or array [n, k], whose combinations are the groups.
        prediction: The predicted classes [n]; or a dict or DataFrame of several, which are compared with the first.
        embeddings: An array [n, d]. A linear probe is fitted on 72% of the rows, chosen on 8% and scored on 20%, and
            attackers measure the leakage of the group.
        score: The scores [n] of the positive class, for the AUC and the calibration. Give one for each prediction.
        ids: Each row's person [n]. Rows that share an id are resampled, and split, together.
        positive: The positive class. Of 0/1, -1/1, booleans and no/yes, the default is the second.
        weight: Sampling weights [n].
        reference: The group that impact ratios are taken against. The default is the one with the highest rate.
        inputs: The DataFrame or array [n, columns] that the embeddings were made from. Its leakage is given too.
        drop_missing: Whether to leave out, and count, the rows with no group or no prediction. Otherwise they are
            refused.
        missing: Further values that mean "unknown".
        not_missing: Values, such as "NA", that are real.

    Returns:
        An `Audit`, which prints as tables. Its `to_dict()` has each metric's `value`, and the `low` and `high` ends of
        the interval. With several predictions, each one's metrics stand under `predictions`.

    Example:
        >>> from ccl_dist import audit
        >>> result = audit(label=[1, 0, 1, 0], prediction=[1, 0, 0, 0], group=["a", "a", "b", "b"])
        >>> metrics = result.to_dict()
        >>> metrics["accuracy"]["value"], metrics["dp"]["value"]
        (0.75, 0.5)
    """
    columns: dict[str, Any] = {}
    label_name = _add_column(columns, "label", label)
    ids_name = _add_column(columns, "ids", ids)
    weight_name = _add_column(columns, "weight", weight)
    predictions = _add_columns(columns, "prediction", prediction, several=isinstance(prediction, dict | pd.DataFrame))
    scores = _add_columns(columns, "score", score, several=isinstance(score, dict | pd.DataFrame))
    groups = _add_columns(columns, "group", group, several=True)
    spec = AuditSpec(
        groups=groups,
        label=label_name,
        predictions=predictions,
        scores=scores,
        ids=ids_name,
        weight=weight_name,
        positive=None if positive is None else spelling(positive),
        reference=None if reference is None else spelling(reference),
        drop_missing=drop_missing,
    )
    table = Table.of_frame(frame_of(columns), "the input")
    table = table.read_with(missing=[*map(str, missing)], not_missing=list(not_missing))
    if inputs is not None:
        inputs = table_of(inputs if isinstance(inputs, pd.DataFrame) else np.asarray(inputs))
    with with_settings_named(lambda key: key):  # errors then name this function's arguments, and no config keys
        return audit_table(table, spec, embeddings, inputs)


def _add_columns(columns: dict[str, Any], role: str, values: Any, several: bool) -> list[str]:
    """Add the `values` of the argument of `audit` that is called `role` to `columns`, and return their names there.

    With `several`, the values may be several named columns. A name that is taken gets the role in front.
    """
    if values is None:
        return []
    given = attribute_columns(values, role) if several else {role: values}
    named = {f"{role} {name}" if name in columns else name: column for name, column in given.items()}
    if len(named) < len(given) or named.keys() & columns.keys():
        raise UserError(f"Two columns of the {role} have one name. Rename one.", code="repeated-column")
    columns.update(named)
    return list(named)


def _add_column(columns: dict[str, Any], role: str, values: Any) -> str | None:
    names = _add_columns(columns, role, values, several=False)
    return names[0] if names else None


@dataclass(frozen=True)
class _Rows:
    """The audited columns of a table, parsed. Every array has all of the table's rows."""

    groups: Categories
    """The combinations of the attributes."""
    attributes: dict[str, Categories]
    predictions: dict[str, Column]
    label: Column | None
    ids: Ints
    """Codes that are equal for one person's rows."""
    usable: Mask
    """Whether a row has every prediction."""
    complete: Mask
    """Whether a row has every prediction, and also a group."""
    unknown: dict[str, int]
    """The number of missing values in each column."""
    flags: list[str]
    """The warnings about missing values."""


def audit_table(table: Table, spec: AuditSpec, embeddings: Any = None, inputs: Table | None = None) -> Audit:
    """Audit the predictions in a table, or `embeddings` [rows, d] of its rows. `audit` and `ccl audit` call this."""
    _check_spec(spec, has_embeddings=embeddings is not None)
    targets = parse_targets(table, spec.groups, "the group")
    groups = read_groups(table, targets)
    attributes = read_attributes(table, targets)
    if spec.reference:
        spec = replace(spec, reference=find_reference(spec.reference, [groups, *attributes.values()]))
    rows = _read_rows(table, spec, groups, attributes)
    if embeddings is None:
        return Audit(_of_predictions(table, spec, rows))
    return Audit(_of_embeddings(checked_embeddings(embeddings, len(table)), inputs, spec, rows))


def _check_spec(spec: AuditSpec, has_embeddings: bool) -> None:
    if bool(spec.predictions) == has_embeddings:
        raise UserError("Give either a prediction or embeddings.", code="nothing-to-audit")
    if len(spec.scores) not in (0, 1, len(spec.predictions)):
        raise UserError("Give one score for each prediction, in the same order, or none.", code="score-count")
    if has_embeddings and spec.weight:
        raise UserError(
            "Weights are for predictions: the attackers of embeddings take none. Leave them out.", code="no-effect"
        )


def _read_rows(table: Table, spec: AuditSpec, groups: Categories, attributes: dict[str, Categories]) -> _Rows:
    """Read the predictions, the label and the ids, and find the rows that lack something. Refuse a single group."""
    predictions = {name: _column(table, name, "prediction") for name in spec.predictions}
    label = _column(table, spec.label, "label") if spec.label else None

    needed = attributes | {name: prediction.values for name, prediction in predictions.items()}
    unknown = _count_unknown(table, needed, spec.drop_missing)
    usable = np.ones(len(table), bool)
    for prediction in predictions.values():
        usable &= prediction.values.codes != MISSING
    complete = usable & (groups.codes != MISSING)
    if len(groups.keep(complete).names) < 2:
        raise UserError(
            f"All rows of {table.origin} are in one group, {some(groups.names)}, so there is no gap.", code="one-group"
        )
    ids = read_ids(table, table.require(spec.ids, "the id")) if spec.ids else np.arange(len(table))

    flags = []
    if not complete.all():
        flags.append(warning("left-out", f"{(~complete).sum():,} row(s) with a missing value were left out."))
    if label and (label.values.codes == MISSING).any():
        unlabelled = int((label.values.codes == MISSING).sum())
        unknown[label.target.name] = unlabelled
        text = f"{unlabelled:,} row(s) have no label. They count towards dp and the impact ratio alone."
        flags.append(warning("no-label", text))
    return _Rows(
        groups=groups,
        attributes=attributes,
        predictions=predictions,
        label=label,
        ids=ids,
        usable=usable,
        complete=complete,
        unknown=unknown,
        flags=flags,
    )


def _of_embeddings(x: Any, inputs: Table | None, spec: AuditSpec, rows: _Rows) -> dict[str, Any]:
    """Return the content of an audit of embeddings x [rows, d], and of any `inputs` that they were made from."""
    groups = rows.groups.keep(rows.complete)
    labels = rows.label.oriented(spec.positive).take(rows.complete) if rows.label else None
    ids = rows.ids[rows.complete]
    content = audit_embeddings(x[rows.complete], labels, groups, ids, spec.reference)
    if inputs is not None:
        content |= audit_inputs(inputs, rows.complete, groups, ids)
    return _with_context(content, spec, rows)


def _of_predictions(table: Table, spec: AuditSpec, rows: _Rows) -> dict[str, Any]:
    """Return the content of an audit of one prediction, or of several with their differences from the first."""
    groups = rows.groups.keep(rows.complete)
    has_group = rows.complete[rows.usable]  # [usable rows], since the models hold only those
    models = _read_models(table, spec, rows)
    contents = {}
    for name, model in models.items():
        content = _with_context(by_groups(model.take(has_group), groups, spec.reference), spec, rows)
        alone = _each_alone(model, rows, spec.reference) if len(rows.attributes) > 1 else {}
        contents[name] = content | {"prediction": name, "attributes": alone}

    first, *others = models
    if not others:
        return contents[first]
    baseline = models[first].take(has_group)
    differences = {f"{name} minus {first}": paired(models[name].take(has_group), baseline, groups) for name in others}
    return {"predictions": contents, "differences": differences}


def _with_context(content: dict[str, Any], spec: AuditSpec, rows: _Rows) -> dict[str, Any]:
    """Add to some metrics what the groups are, whether the rows are weighted, and which values were missing."""
    return content | {
        "by": " & ".join(rows.attributes),
        "unknown": rows.unknown,
        "weighted": bool(spec.weight),
        "flags": content["flags"] + rows.flags,
    }


def _column(table: Table, name: str, role: str) -> Column:
    """Read the one column, or rule on a column, that `name` gives. `role` is "label" or "prediction"."""
    first, *others = parse_targets(table, [name], f"the {role}")
    if others:
        raise UserError(
            f"{name!r} names several columns as the {role}. Give each a flag of its own.", code="several-columns"
        )
    return Column.read(table, first, "class" if role == "label" else role)


def _count_unknown(table: Table, columns: dict[str, Categories], drop_missing: bool) -> dict[str, int]:
    """Count each column's missing values. Without `drop_missing`, refuse any."""
    counts = {}
    for name, column in columns.items():
        missing = column.codes == MISSING
        if missing.any() and not drop_missing:
            raise UserError(
                f"{table.where(int(missing.argmax()))}: {name} is missing, as in {missing.sum():,} row(s) in all. Fill "
                "them in, or count them as unknown with data.drop_missing; a real value such as NA needs "
                "data.not_missing.",
                code="missing-value",
            )
        counts[name] = int(missing.sum())
    return counts


def _read_models(table: Table, spec: AuditSpec, rows: _Rows) -> dict[str, Predicted]:
    """Return each prediction with its labels, scores and weights, for the rows that have every prediction."""
    table = table.keep(rows.usable)
    weights = _weights(table, spec.weight) if spec.weight else None
    label = rows.label.take(rows.usable) if rows.label and rows.label.values.names else None
    # They are paired from the end, because a single score belongs to the last prediction.
    score_of = dict(zip(reversed(spec.predictions), reversed(spec.scores), strict=False))
    models = {}
    for name, column in rows.predictions.items():
        guess = column.take(rows.usable)
        if label:
            labels, predictions = on_one_scale(label, guess, spec.positive, table.origin)
        else:
            labels, predictions = without_labels(guess, spec.positive)
        scores = _scores(table, score_of[name], labels, predictions) if name in score_of else None
        models[name] = Predicted(labels, predictions, ids=rows.ids[rows.usable], scores=scores, weights=weights)
    return models


def _scores(table: Table, column: str, labels: Categories, predictions: Ints) -> Floats:
    """Read the scores [rows] of the positive class, and refuse them if incomplete or at odds with the `predictions`.

    Scores need two classes, so the predictions [rows] are 1 for the positive class and 0 for the other.
    """
    values = require_numbers(table, table.require(column, "the score"), "Correct it.")
    if len(labels.names) != 2 or np.isnan(values).any():
        raise UserError(
            f"A score needs two classes, and a value in every row of {column!r}. Leave it out otherwise.",
            code="unusable-score",
        )
    predicts_both = 0 < predictions.mean() < 1
    if predicts_both and values[predictions == 1].mean() < values[predictions == 0].mean():
        raise UserError(
            f"{column!r} is lower where the positive class {labels.names[1]!r} is predicted, so it seems to score the "
            "other class. Give the positive class's score, such as 1 - p. If the prediction is a rule, it must hold "
            "where the positive class is predicted.",
            code="reversed-score",
        )
    return values


def _weights(table: Table, column: str) -> Floats:
    weights = require_numbers(table, table.require(column, "the weight"), "Correct it.")
    is_bad = ~(weights >= 0)  # negative or NaN
    if is_bad.any() or not weights.any():
        raise UserError(
            f"{table.where(int(is_bad.argmax()))}: a weight in {column!r} must be 0 or more, and not all 0.",
            code="bad-weights",
        )
    return weights


def _each_alone(model: Predicted, rows: _Rows, reference: str | None) -> dict[str, Any]:
    """Return the metrics by each attribute on its own, for the attributes that have two groups or more.

    A row counts for every attribute that it has, even if it lacks another. `model` holds the usable rows alone.
    """
    by_attribute = {}
    for name, groups in rows.attributes.items():
        known = groups.codes != MISSING
        present = groups.keep(rows.usable & known)
        if len(present.names) > 1:
            by_attribute[name] = by_groups(model.take(known[rows.usable]), present, reference)
    return by_attribute
