"""The audit of embeddings. They are split 72/8/20, to fit, choose and score a probe and the attackers."""

from typing import Any

import numpy as np

from ccl_dist.auditing.predictions import Predicted, by_groups
from ccl_dist.config import DataConfig
from ccl_dist.console import log
from ccl_dist.data.columns import fit_inputs
from ccl_dist.data.splits import Split, draw_split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError
from ccl_dist.evaluation.intervals import Bootstrap, Ints
from ccl_dist.evaluation.leakage import collapse_flags, leakage
from ccl_dist.evaluation.metrics import auc
from ccl_dist.evaluation.probes import Labelled, fit_probe


def checked(embeddings: Any, n: int) -> Any:
    x = np.asarray(embeddings)
    if x.ndim != 2 or len(x) != n or x.dtype.kind not in "fiub" or not x.size:
        raise UserError(
            f"The embeddings are {x.dtype} {list(x.shape)}, and must be numbers [{n}, d], one row for each."
        )
    x = x.astype(np.float32, copy=False)
    if (bad := ~np.isfinite(x).all(axis=1)).any():
        raise UserError(f"Row {bad.argmax()} of the embeddings is not finite. Check the model that made them.")
    return x


def audit_embeddings(
    x: Any, labels: Categories | None, groups: Categories, units: Ints, reference: str | None
) -> dict[str, Any]:
    """The leakage and, if there are labels, the figures of a linear probe's predictions for the test rows."""
    split = draw_split(units, None, DataConfig())
    test = split == Split.TEST
    content: dict[str, Any] = {"rows": int(test.sum()), "flags": []}
    if labels is not None:
        train, val = ((split == part) & (labels.codes != MISSING) for part in (Split.TRAIN, Split.VAL))
        if len(np.unique(labels.codes[train])) < 2 or not val.any() or not test.any():
            raise UserError("There are too few rows, or too few classes, to fit a probe on the embeddings. Add more.")
        fitted_on, chosen_on = (Labelled(x[part], labels.codes[part]) for part in (train, val))
        p = fit_probe("linear", fitted_on, chosen_on, len(labels.names)).probabilities(x[test])
        predicted = Predicted(labels.take(test), p.argmax(axis=1), units[test], p[:, 1] if p.shape[1] == 2 else None)
        content = by_groups(predicted, groups.take(test), reference)
        content["auc"] = auc(predicted.labels, p, Bootstrap(predicted.units)).to_dict()
    return content | {"flags": content["flags"] + collapse_flags(x), "leakage": _leakage(x, groups, units)}


def _leakage(x: Any, groups: Categories, units: Ints) -> dict[str, Any]:
    """Nobody has said which rows the encoder saw, so there is one set of attackers."""
    split = draw_split(units, None, DataConfig())
    train, val, test = (Labelled(x[split == part], groups.codes[split == part]) for part in Split)
    found = leakage(train, val, test, groups.names, units[split == Split.TEST], also_unseen=False)
    return {name: each.to_dict() for name, each in found.items()}


def input_leakage(inputs: Table, keep: Any, groups: Categories, units: Ints) -> dict[str, Any]:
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
