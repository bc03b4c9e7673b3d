"""The audit of embeddings: a linear probe's metrics, and the leakage of the embeddings and of their inputs.

`ids` [n] are equal for one person's rows, which stay in one part of the split. The split depends on the ids alone, so
every function here that draws it gets the same one.
"""

from typing import Any

import numpy as np

from ccl_dist.core.arrays import Ints, Mask, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.metrics.audit_groups import Predicted, by_groups
from ccl_dist.metrics.intervals import Bootstrap, as_dicts
from ccl_dist.metrics.leakage import collapse_warnings, leakage
from ccl_dist.metrics.probes import Labelled, fit_probe
from ccl_dist.metrics.rates import auc
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.columns import read_columns
from ccl_dist.tables.splits import Split, draw_split
from ccl_dist.tables.table import Table


def checked_embeddings(embeddings: Any, n: int) -> Matrix:
    """Return the embeddings as float32 [n, d], and refuse another shape or a value that is not finite."""
    x = np.asarray(embeddings)
    if x.ndim != 2 or len(x) != n or x.dtype.kind not in "fiub" or not x.size:
        raise UserError(
            f"The embeddings are {x.dtype} {list(x.shape)}, and must be numbers [{n}, d], one row for each.",
            code="bad-shape",
        )
    x = x.astype(np.float32, copy=False)
    is_bad = ~np.isfinite(x).all(axis=1)
    if is_bad.any():
        raise UserError(
            f"Row {is_bad.argmax()} of the embeddings is not finite. Check the model that made them.", code="not-finite"
        )
    return x


def audit_embeddings(
    x: Matrix, labels: Categories | None, groups: Categories, ids: Ints, reference: str | None
) -> dict[str, Any]:
    """Return the leakage of x [n, d] and, if there are labels, the metrics of a linear probe on the test rows.

    `reference` names the group that impact ratios are taken against. The result's "flags" are its warnings.
    """
    split = draw_split(ids, given=None, data=DataConfig())
    is_test = split == Split.TEST
    content: dict[str, Any] = {"rows": int(is_test.sum()), "flags": []}
    if labels is not None:
        probabilities = _probe_probabilities(x, labels, split)
        scores = probabilities[:, 1] if probabilities.shape[1] == 2 else None
        predictions = probabilities.argmax(axis=1)
        predicted = Predicted(labels.take(is_test), predictions=predictions, ids=ids[is_test], scores=scores)
        content = by_groups(predicted, groups.take(is_test), reference)
        # `by_groups` has an AUC for two classes only.
        content["auc"] = auc(predicted.labels, probabilities, Bootstrap(predicted.ids)).to_dict()
    return content | {"flags": content["flags"] + collapse_warnings(x), "leakage": _leakage(x, groups, ids)}


def audit_inputs(inputs: Table, keep: Mask, groups: Categories, ids: Ints) -> dict[str, Any]:
    """Return the leakage of the columns that the embeddings were made from, or nothing if those cannot be encoded.

    `keep` selects the rows of `inputs` that `groups` and `ids` describe.
    """
    if len(inputs) != len(keep):
        raise UserError(
            f"The inputs have {len(inputs):,} rows, and must have {len(keep):,}, one for each embedding.",
            code="row-counts",
        )
    is_training = draw_split(ids, given=None, data=DataConfig()) == Split.TRAIN
    try:
        table = inputs.keep(keep)
        columns = read_columns(table, DataConfig(), reserved={}, sensitive=[], train=is_training)
        columns.refuse_too_many_features(table)
        matrix = columns.preprocessing.encode(columns.values)
    except UserError as error:  # the embeddings' own metrics stand without the inputs
        log.warning("The leakage of the inputs is not measured: %s", error)
        return {}
    names = [feature.column for feature in columns.preprocessing.features]
    return {"input_leakage": _leakage(matrix, groups, ids), "input_columns": names}


def _probe_probabilities(x: Matrix, labels: Categories, split: np.ndarray) -> np.ndarray:
    """Fit a linear probe, and return its probabilities [test rows, classes]. `split` [n] has each row's `Split`."""
    has_label = labels.codes != MISSING
    is_train = (split == Split.TRAIN) & has_label
    is_val = (split == Split.VAL) & has_label
    is_test = split == Split.TEST
    if len(np.unique(labels.codes[is_train])) < 2 or not is_val.any() or not is_test.any():
        raise UserError(
            "There are too few rows, or too few classes, to fit a probe on the embeddings. Add more.",
            code="too-few-rows",
        )
    train = Labelled(x[is_train], labels.codes[is_train])
    val = Labelled(x[is_val], labels.codes[is_val])
    return fit_probe("linear", train, val, len(labels.names)).probabilities(x[is_test])


def _leakage(x: Matrix, groups: Categories, ids: Ints) -> dict[str, Any]:
    """Return the AUC with which each attacker recovers the groups from x [n, d].

    A run fits each attacker a second time, on rows that its encoder never saw. An audit cannot tell which those are.
    """
    split = draw_split(ids, given=None, data=DataConfig())
    train, val, test = (Labelled(x[split == part], groups.codes[split == part]) for part in Split)
    return as_dicts(leakage(train, val, test, groups.names, ids=ids[split == Split.TEST], also_unseen=False))
