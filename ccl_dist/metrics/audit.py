"""`audit`: the metrics of a run, for anyone's predictions or embeddings, from arrays or a table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, some, warning, with_settings_named
from ccl_dist.metrics.audit_classes import Column, on_one_scale, without_labels
from ccl_dist.metrics.audit_groups import Predicted, by_groups, find_reference, paired
from ccl_dist.metrics.audit_result import Audit
from ccl_dist.metrics.intervals import Bootstrap
from ccl_dist.metrics.leakage import collapse_warnings, leakage
from ccl_dist.metrics.probes import Labelled, fit_probe
from ccl_dist.metrics.rates import auc
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.columns import read_columns
from ccl_dist.tables.frames import attribute_columns, frame_of, table_of
from ccl_dist.tables.ids import read_ids
from ccl_dist.tables.numbers import require_numbers
from ccl_dist.tables.splits import Split, draw_split
from ccl_dist.tables.table import Table, spelling
from ccl_dist.tables.targets import parse_targets, read_attributes, read_groups


@dataclass(frozen=True)
class AuditSpec:
    """Which of a table's columns, or rules on columns, play which part."""

    groups: Sequence[str]
    label: str | None = None
    predictions: Sequence[str] = ()
    scores: Sequence[str] = ()
    """One for each prediction, or one for the last."""
    ids: str | None = None
    weight: str | None = None
    positive: str | None = None
    reference: str | None = None
    drop_missing: bool = False

    @property
    def columns(self) -> list[str]:
        return [*filter(None, [self.label, self.ids, self.weight]), *self.groups, *self.predictions, *self.scores]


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
    """Accuracy, fairness gaps and impact ratios with 95% intervals. Arguments are matched by position.

    Args:
        label: [n] true classes, of any type. A row without one counts towards dp and the impact ratio alone.
        group: [n] sensitive values; or a DataFrame, dict or [n, k] array, whose combinations are the groups.
        prediction: [n] predicted classes; or a dict or DataFrame of several, which are compared with the first.
        embeddings: [n, d], instead of `prediction`. A linear probe is fitted on 72% of the rows, chosen on 8%
            and scored on 20%, and attackers measure the leakage of the group.
        score: [n] scores of the positive class, for the AUC and the calibration; one for each prediction.
        ids: [n]; rows that share one are resampled, and split, together.
        positive: The positive class. Of 0/1, -1/1, booleans and no/yes it is the second.
        weight: [n] sampling weights.
        reference: The group that impact ratios are taken against. By default the one with the highest rate.
        inputs: [n, columns], a DataFrame or an array that the embeddings were made from. Its leakage is given too.
        drop_missing: Whether to leave rows with no group or no prediction out, and count them, instead of refusing.
        missing: Further values that mean "unknown".
        not_missing: Values, such as "NA", that are real.
    """
    columns: dict[str, Any] = {}

    def add(role: str, values: Any, several: bool = False) -> list[str]:
        """The names that the columns got. A name that is taken gets the role in front."""
        given = {} if values is None else attribute_columns(values, role) if several else {role: values}
        named = {f"{role} {name}" if name in columns else name: each for name, each in given.items()}
        if len(named) < len(given) or named.keys() & columns.keys():
            raise UserError(f"Two columns of the {role} have one name. Rename one.", code="repeated-column")
        columns.update(named)
        return list(named)

    labels, cluster_ids, weights = add("label", label), add("ids", ids), add("weight", weight)
    predictions, scores = (
        add(role, each, isinstance(each, dict | pd.DataFrame))
        for role, each in (("prediction", prediction), ("score", score))
    )
    spec = AuditSpec(
        add("group", group, several=True),
        next(iter(labels), None),
        predictions,
        scores,
        next(iter(cluster_ids), None),
        next(iter(weights), None),
        None if positive is None else spelling(positive),
        None if reference is None else spelling(reference),
        drop_missing,
    )
    table = Table.of_frame(frame_of(columns), "the input")
    table = table.read_with(missing=[*map(str, missing)], not_missing=list(not_missing))
    if inputs is not None:
        inputs = table_of(inputs if isinstance(inputs, pd.DataFrame) else np.asarray(inputs))
    with with_settings_named(lambda key: key):
        return audit_table(table, spec, embeddings, inputs)


def audit_table(table: Table, spec: AuditSpec, embeddings: Any = None, inputs: Table | None = None) -> Audit:
    if bool(spec.predictions) == (embeddings is not None):
        raise UserError("Give either a prediction or embeddings.", code="nothing-to-audit")
    if len(spec.scores) not in (0, 1, len(spec.predictions)):
        raise UserError("Give one score for each prediction, in the same order, or none.", code="score-count")
    if embeddings is not None and spec.weight:
        raise UserError(
            "Weights are for predictions: the attackers of embeddings take none. Leave them out.", code="no-effect"
        )
    targets = parse_targets(table, spec.groups, "the group")
    groups, attributes = read_groups(table, targets), read_attributes(table, targets)
    if spec.reference:
        spec = replace(spec, reference=find_reference(spec.reference, [groups, *attributes.values()]))
    guesses = {name: _column(table, name, "prediction") for name in spec.predictions}
    label = _column(table, spec.label, "label") if spec.label else None

    needed = attributes | {name: guess.values for name, guess in guesses.items()}
    unknown = _count_unknown(table, needed, spec.drop_missing)
    usable = np.all([np.ones(len(table), bool), *(guess.values.codes != MISSING for guess in guesses.values())], axis=0)
    complete = usable & (groups.codes != MISSING)
    if len(groups.keep(complete).names) < 2:
        raise UserError(
            f"All rows of {table.origin} are in one group, {some(groups.names)}, so there is no gap.", code="one-group"
        )
    cluster_ids = read_ids(table, table.require(spec.ids, "the id")) if spec.ids else np.arange(len(table))

    flags = [warning("left-out", f"{(~complete).sum():,} row(s) with a missing value were left out.")]
    flags = [] if complete.all() else flags
    if label and (unlabelled := int((label.values.codes == MISSING).sum())):
        unknown[label.target.name] = unlabelled
        text = f"{unlabelled:,} row(s) have no label. They count towards dp and the impact ratio alone."
        flags.append(warning("no-label", text))
    shared = {"by": " & ".join(attributes), "unknown": unknown, "weighted": bool(spec.weight)}

    if embeddings is not None:
        x, known = checked_embeddings(embeddings, len(table))[complete], groups.keep(complete)
        labels = label.oriented(spec.positive).take(complete) if label else None
        content = audit_embeddings(x, labels, known, cluster_ids[complete], spec.reference)
        if inputs is not None:
            content |= audit_inputs(inputs, complete, known, cluster_ids[complete])
        return Audit(content | shared | {"flags": content["flags"] + flags})

    models = _read_models(table, spec, label, guesses, cluster_ids, usable)
    found = {}
    for name, model in models.items():
        content = by_groups(model.take(complete[usable]), groups.keep(complete), spec.reference)
        alone = _each_alone(model, attributes, usable, spec.reference) if len(attributes) > 1 else {}
        found[name] = content | shared | {"prediction": name, "attributes": alone, "flags": content["flags"] + flags}
    (first_name, first), *others = ((name, model.take(complete[usable])) for name, model in models.items())
    differences = {f"{name} minus {first_name}": paired(model, first, groups.keep(complete)) for name, model in others}
    return Audit({"predictions": found, "differences": differences} if others else found[first_name])


def _column(table: Table, name: str, role: str) -> Column:
    first, *others = parse_targets(table, [name], f"the {role}")
    if others:
        raise UserError(
            f"{name!r} names several columns as the {role}. Give each a flag of its own.", code="several-columns"
        )
    return Column.read(table, first, "class" if role == "label" else role)


def _count_unknown(table: Table, columns: dict[str, Categories], drop_missing: bool) -> dict[str, int]:
    for name, column in columns.items():
        if (missing := column.codes == MISSING).any() and not drop_missing:
            raise UserError(
                f"{table.where(int(missing.argmax()))}: {name} is missing, as in {missing.sum():,} row(s) in all. Fill "
                "them in, or count them as unknown with data.drop_missing; a real value such as NA needs "
                "data.not_missing.",
                code="missing-value",
            )
    return {name: int((column.codes == MISSING).sum()) for name, column in columns.items()}


def _read_models(
    table: Table,
    spec: AuditSpec,
    label: Column | None,
    guesses: dict[str, Column],
    cluster_ids: NDArray[np.int64],
    usable: NDArray[np.bool_],
) -> dict[str, Predicted]:
    """For the `usable` rows, which have every prediction."""
    table, models = table.keep(usable), {}
    weights = _weights(table, spec.weight) if spec.weight else None
    label = replace(label, values=label.values.take(usable)) if label and label.values.names else None
    score_of = dict(zip(reversed(spec.predictions), reversed(spec.scores), strict=False))
    for name, guess in guesses.items():
        guess = replace(guess, values=guess.values.take(usable))
        if label:
            labels, predictions = on_one_scale(label, guess, spec.positive, table.origin)
        else:
            labels, predictions = without_labels(guess, spec.positive)
        scores = _scores(table, score_of[name], labels, predictions) if name in score_of else None
        models[name] = Predicted(labels, predictions, cluster_ids[usable], scores, weights)
    return models


def _scores(table: Table, column: str, labels: Categories, predictions: NDArray[np.int64]) -> Floats:
    values = require_numbers(table, table.require(column, "the score"), "Correct it.")
    if len(labels.names) != 2 or np.isnan(values).any():
        raise UserError(
            f"A score needs two classes, and a value in every row of {column!r}. Leave it out otherwise.",
            code="unusable-score",
        )
    if 0 < predictions.mean() < 1 and values[predictions == 1].mean() < values[predictions == 0].mean():
        raise UserError(
            f"{column!r} is lower where the positive class {labels.names[1]!r} is predicted, so the two contradict. A "
            "score is that of the positive class, and a rule predicts 1 or yes where it holds. Turn one round.",
            code="reversed-score",
        )
    return values


def _weights(table: Table, column: str) -> Floats:
    weights = require_numbers(table, table.require(column, "the weight"), "Correct it.")
    if (bad := ~(weights >= 0)).any() or not weights.any():
        raise UserError(
            f"{table.where(int(bad.argmax()))}: a weight in {column!r} must be 0 or more, and not all 0.",
            code="bad-weights",
        )
    return weights


def _each_alone(
    model: Predicted, attributes: dict[str, Categories], usable: NDArray[np.bool_], reference: str | None
) -> dict[str, Any]:
    """A row counts for an attribute that it has, even if it lacks another."""
    found = {}
    for name, groups in attributes.items():
        known = groups.codes != MISSING
        if len((present := groups.keep(usable & known)).names) > 1:
            found[name] = by_groups(model.take(known[usable]), present, reference)
    return found


def checked_embeddings(embeddings: Any, n: int) -> Any:
    x = np.asarray(embeddings)
    if x.ndim != 2 or len(x) != n or x.dtype.kind not in "fiub" or not x.size:
        raise UserError(
            f"The embeddings are {x.dtype} {list(x.shape)}, and must be numbers [{n}, d], one row for each.",
            code="bad-shape",
        )
    x = x.astype(np.float32, copy=False)
    if (bad := ~np.isfinite(x).all(axis=1)).any():
        raise UserError(
            f"Row {bad.argmax()} of the embeddings is not finite. Check the model that made them.", code="not-finite"
        )
    return x


def audit_embeddings(
    x: Any, labels: Categories | None, groups: Categories, ids: Ints, reference: str | None
) -> dict[str, Any]:
    """The leakage and, if there are labels, the metrics of a linear probe's predictions for the test rows."""
    split = draw_split(ids, None, DataConfig())
    test = split == Split.TEST
    content: dict[str, Any] = {"rows": int(test.sum()), "flags": []}
    if labels is not None:
        train, val = ((split == part) & (labels.codes != MISSING) for part in (Split.TRAIN, Split.VAL))
        if len(np.unique(labels.codes[train])) < 2 or not val.any() or not test.any():
            raise UserError(
                "There are too few rows, or too few classes, to fit a probe on the embeddings. Add more.",
                code="too-few-rows",
            )
        fitted_on, chosen_on = (Labelled(x[part], labels.codes[part]) for part in (train, val))
        p = fit_probe("linear", fitted_on, chosen_on, len(labels.names)).probabilities(x[test])
        predicted = Predicted(labels.take(test), p.argmax(axis=1), ids[test], p[:, 1] if p.shape[1] == 2 else None)
        content = by_groups(predicted, groups.take(test), reference)
        content["auc"] = auc(predicted.labels, p, Bootstrap(predicted.ids)).to_dict()
    return content | {"flags": content["flags"] + collapse_warnings(x), "leakage": _leakage(x, groups, ids)}


def _leakage(x: Any, groups: Categories, ids: Ints) -> dict[str, Any]:
    """Nobody has said which rows the encoder saw, so there is one set of attackers."""
    split = draw_split(ids, None, DataConfig())
    train, val, test = (Labelled(x[split == part], groups.codes[split == part]) for part in Split)
    found = leakage(train, val, test, groups.names, ids[split == Split.TEST], also_unseen=False)
    return {name: each.to_dict() for name, each in found.items()}


def audit_inputs(inputs: Table, keep: Any, groups: Categories, ids: Ints) -> dict[str, Any]:
    if len(inputs) != len(keep):
        raise UserError(
            f"The inputs have {len(inputs):,} rows, and must have {len(keep):,}, one for each embedding.",
            code="row-counts",
        )
    is_training = draw_split(ids, None, DataConfig()) == Split.TRAIN
    try:
        columns = read_columns(table := inputs.keep(keep), DataConfig(), {}, [], is_training)
        columns.refuse_too_many_features(table)
        matrix = columns.preprocessing.encode(columns.values)
    except UserError as error:  # the embeddings' own metrics stand without them
        log.warning("The leakage of the inputs is not measured: %s", error)
        return {}
    names = [feature.column for feature in columns.preprocessing.features]
    return {"input_leakage": _leakage(matrix, groups, ids), "input_columns": names}
