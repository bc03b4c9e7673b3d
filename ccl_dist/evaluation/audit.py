"""The same figures for anyone's predictions or embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.console import log, text_table
from ccl_dist.data.arrays import attribute_columns, frame_of, table_of
from ccl_dist.data.columns import fit_inputs
from ccl_dist.data.splits import Split, draw_split, read_ids
from ccl_dist.data.tables.categories import MISSING, Categories, category_key
from ccl_dist.data.tables.numbers import require_numbers
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.targets import NO_AND_YES, Target, orient, parse_targets, read_groups, read_target
from ccl_dist.errors import UserError, some
from ccl_dist.evaluation.figures import ABOUT_LEAKAGE, TITLES, figure, group_table, leakage_headline, title
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.evaluation.leakage import collapse_flags, leakage
from ccl_dist.evaluation.metrics import score_predictions
from ccl_dist.evaluation.probes import Labelled, fit_probe

_TRUTH = {word: truth for pair in NO_AND_YES for truth, word in enumerate(pair)}


@dataclass(frozen=True, repr=False)
class Audit:
    """Prints as a table. `to_dict()` is one task's object of metrics.json."""

    _content: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self._content

    def __repr__(self) -> str:
        content = self._content
        figures = content | content.get("leakage", {})
        rows = [
            [title(key), figure(key, figures[key]), figures[key].get("reason", "")] for key in TITLES if key in figures
        ]
        classes = content["classes"]
        kind = f"positive class {classes[1]!r}" if len(classes) == 2 else f"the worst of {len(classes)} classes"
        parts = [
            *([f"{leakage_headline(content)}\n{ABOUT_LEAKAGE}"] if "leakage" in content else []),
            f"{content['rows']:,} rows, {kind}, 95% intervals. eo is eopp plus the false-positive gap.",
            text_table(["figure", "value", ""], rows),
            text_table(*group_table(content)),
            *(f"Caution: {flag}" for flag in content["flags"]),
        ]
        return "\n\n".join(parts)


def audit(
    *,
    label: Any,
    group: Any,
    prediction: Any = None,
    embeddings: Any = None,
    score: Any = None,
    ids: Any = None,
    positive: Any = None,
    inputs: Any = None,
) -> Audit:
    """Accuracy and fairness gaps with 95% intervals. Arguments are matched by position.

    Args:
        label: [n] true classes, of any type.
        group: [n] sensitive values; or a DataFrame, dict or [n, k] array, whose combinations are the groups.
        prediction: [n] predicted classes.
        embeddings: [n, d], instead of `prediction`. A linear probe is fitted on 72% of the rows, chosen on 8%
            and scored on 20%, and the leakage of the group is measured too.
        score: [n] scores of the positive class, for the AUC.
        ids: [n]; rows that share one are resampled, and split, together.
        positive: The positive class. Of 0/1, -1/1, booleans and no/yes it is the second.
        inputs: [n, columns], a DataFrame or an array that the embeddings were made from. Its leakage is given too.
    """
    optional = {"prediction": prediction, "score": score, "ids": ids}
    given = {name: values for name, values in optional.items() if values is not None}
    own = {"label": label, **given}
    groups = {
        f"group {name}" if name in own else name: each for name, each in attribute_columns(group, "group").items()
    }
    named: dict[str, Any] = {name: name for name in given}
    return audit_table(
        Table.of_frame(frame_of(own | groups), "the input"),
        "label",
        list(groups),
        embeddings=embeddings,
        inputs=None if inputs is None else table_of(inputs if isinstance(inputs, pd.DataFrame) else np.asarray(inputs)),
        positive=None if positive is None else str(positive),
        **named,
    )


def audit_table(
    table: Table,
    label: str,
    group: Sequence[str],
    *,
    prediction: str | None = None,
    embeddings: Any = None,
    inputs: Table | None = None,
    score: str | None = None,
    ids: str | None = None,
    positive: str | None = None,
    drop_missing: bool = False,
) -> Audit:
    """`audit` for the columns, or rules on columns, of a table."""
    if (prediction is None) == (embeddings is None):
        raise UserError("Give either a prediction or embeddings.")
    if embeddings is not None:
        embeddings = _checked(embeddings, len(table))
    target = parse_targets(table, [label], "the label")[0]
    read = {
        label: read_target(table, target),
        some(group): read_groups(table, parse_targets(table, group, "the group")),
    }
    if prediction is not None:
        read[prediction] = read_target(table, guess := parse_targets(table, [prediction], "the prediction")[0])
    keep = _complete_rows(table, read, drop_missing)
    table, labels, groups = table.keep(keep), read[label].keep(keep), read[some(group)].keep(keep)
    if len(groups.names) < 2:
        raise UserError(f"All rows of {table.origin} are in one group, {some(groups.names)}, so there is no gap.")
    units = read_ids(table, table.require(ids, "the id")) if ids else np.arange(len(table))

    if prediction is None:
        labels = labels if target.relation else orient(labels, label, positive)
        content = _audit_embeddings(embeddings[keep], labels, groups, units)
        if inputs is not None:
            content |= _input_leakage(inputs, keep, groups, units)
    else:
        labels, predictions = _on_one_scale(table, target, guess, read[label], read[prediction], keep, positive)
        scores = _scores(table, score, labels) if score else None
        content = score_predictions(labels, predictions, groups, units, scores).to_dict() | {"rows": len(table)}
    if dropped := int((~keep).sum()):
        content["flags"].append(f"{dropped:,} row(s) with a missing value were left out.")
    return Audit(content)


def _complete_rows(table: Table, columns: dict[str, Categories], drop_missing: bool) -> Any:
    keep = np.ones(len(table), bool)
    for name, column in columns.items():
        if (missing := column.codes == MISSING).any() and not drop_missing:
            raise UserError(
                f"{table.where(int(missing.argmax()))}: {name} is missing, as in {missing.sum():,} row(s) in all. Fill "
                "them in or leave them out (--drop-missing); a real value such as NA needs --not-missing."
            )
        keep &= ~missing
    return keep


def _on_one_scale(
    table: Table,
    target: Target,
    guess: Target,
    labels: Categories,
    guesses: Categories,
    keep: Any,
    positive: str | None,
) -> tuple[Categories, Ints]:
    """Labels and predictions as codes of the same classes, the positive one second."""
    ours, theirs = ([category_key(name) for name in each.names] for each in (labels, guesses))
    said = [_TRUTH.get(key) for key in theirs] if guess.relation is None else [0, 1]
    # A class that is predicted and never true is plausible among many classes; beside two it is a score or a typo.
    may_add = set(ours) <= set(theirs) and (len(ours) > 2 or len(theirs) == 2)
    if guess.relation is None and (set(theirs) <= set(ours) or may_add):
        names = (*labels.names, *(name for name, key in zip(guesses.names, theirs, strict=True) if key not in ours))
        keys = [category_key(name) for name in names]
        recoded = np.array([keys.index(key) for key in theirs])[guesses.codes[keep]]
        labels = Categories(labels.codes[keep], names)
        oriented = labels if target.relation else orient(labels, target.name, positive)
        if oriented.names == names:
            return oriented, recoded
        return oriented, (recoded == names.index(oriented.names[1])).astype(np.int64)
    # Yes-or-no predictions can stand for named classes, once it is clear which class is "yes".
    is_clear = target.relation or positive is not None or all(key in _TRUTH for key in ours)
    if None in said or not is_clear:
        raise UserError(
            f"The predictions in {table.origin} ({some(guesses.names)}) are not the label's classes "
            f"({some(labels.names)}). Spell them alike; for 0/1 name the positive class; for scores give a rule "
            f"such as '{guess.column}>0.5'."
        )
    labels = labels.take(keep) if target.relation else orient(labels.take(keep), target.name, positive)
    yes = np.array(said)[guesses.codes[keep]]
    return labels, 1 - yes if _TRUTH.get(category_key(labels.names[1])) == 0 else yes


def _scores(table: Table, column: str, labels: Categories) -> Floats:
    values = require_numbers(table, table.require(column, "the score"), "Correct it.")
    if len(labels.names) != 2 or np.isnan(values).any():
        raise UserError(f"A score needs two classes, and a value in every row of {column!r}. Leave it out otherwise.")
    return np.stack([-values, values], axis=1)


def _checked(embeddings: Any, n: int) -> Any:
    x = np.asarray(embeddings)
    if x.ndim != 2 or len(x) != n or x.dtype.kind not in "fiub" or not x.size:
        raise UserError(
            f"The embeddings are {x.dtype} {list(x.shape)}, and must be numbers [{n}, d], one row for each."
        )
    x = x.astype(np.float32, copy=False)
    if (bad := ~np.isfinite(x).all(axis=1)).any():
        raise UserError(f"Row {bad.argmax()} of the embeddings is not finite. Check the model that made them.")
    return x


def _audit_embeddings(x: Any, labels: Categories, groups: Categories, units: Ints) -> dict[str, Any]:
    split = draw_split(units, None, DataConfig())
    train, val, test = parts = [split == part for part in Split]
    if len(np.unique(labels.codes[train])) < 2 or not val.any():
        raise UserError("There are too few rows, or too few classes, to fit a probe on the embeddings. Add more.")
    by_label = [Labelled(x[part], labels.codes[part]) for part in parts]
    p = fit_probe("linear", by_label[0], by_label[1], len(labels.names)).probabilities(x[test])
    content = score_predictions(labels.take(test), p.argmax(axis=1), groups.take(test), units[test], p).to_dict()
    content["flags"] += collapse_flags(x)
    return content | {"rows": int(test.sum()), "leakage": _leakage(x, groups, units)}


def _leakage(x: Any, groups: Categories, units: Ints) -> dict[str, Any]:
    """Nobody has said which rows the encoder saw, so there is one set of attackers."""
    split = draw_split(units, None, DataConfig())
    train, val, test = (Labelled(x[split == part], groups.codes[split == part]) for part in Split)
    found = leakage(train, val, test, groups.names, units[split == Split.TEST], also_unseen=False)
    return {name: each.to_dict() for name, each in found.items()}


def _input_leakage(inputs: Table, keep: Any, groups: Categories, units: Ints) -> dict[str, Any]:
    if len(inputs) != len(keep):
        raise UserError(f"The inputs have {len(inputs):,} rows, and must have {len(keep):,}, one for each embedding.")
    is_training = draw_split(units, None, DataConfig()) == Split.TRAIN
    try:
        encoded, _ = fit_inputs(inputs.keep(keep), DataConfig(), {}, [], is_training)
    except UserError as error:  # the embeddings' own figures stand without them
        log.warning("The leakage of the inputs is not measured: %s", error)
        return {}
    columns = [feature.column for feature in encoded.preprocessing.features]
    return {"input_leakage": _leakage(encoded.matrix, groups, units), "input_columns": columns}
