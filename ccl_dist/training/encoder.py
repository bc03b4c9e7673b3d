"""`FairEncoder`: a scikit-learn transformer."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ccl_dist.constraints.arguments import attributes_of, checked_table, ids_of, seed_of
from ccl_dist.core import migrations
from ccl_dist.core.arrays import Matrix, by_parts
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import Request, flatten, refuse_unused
from ccl_dist.core.console import shown_log
from ccl_dist.core.errors import UserError, warning
from ccl_dist.core.methods import METHODS
from ccl_dist.data.building import build_dataset
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.data.records import Records
from ccl_dist.data.summary import summarise
from ccl_dist.metrics.leakage import WORST, Leakage
from ccl_dist.metrics.scored import Embedded
from ccl_dist.model.export import origin_of, write_export
from ccl_dist.model.heads import Heads
from ccl_dist.model.model import Model
from ccl_dist.tables.frames import (
    are_embeddings,
    frame_of,
    holds_vectors,
    refuse_other_orders,
    table_of,
    table_of_embeddings,
)
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import MAX_NUMERIC_VALUES
from ccl_dist.training.components import assemble
from ccl_dist.training.fit import Fitted, fit
from ccl_dist.training.loop import ProgressBar
from ccl_dist.training.probing import measure_leakage
from ccl_dist.training.runtime import local_runtime

MIN_ROWS_TO_HOLD_OUT = 100
LABEL = "the label y"
LABEL_WEIGHT = 3.0
AGAINST_LABEL = 5.0  # times the strength, since a label pulls the attribute back in
LEAKY = 0.7  # an AUC
_DATA_KEYS = """sensitive continuous sensitive_as_input drop keep screen categorical missing not_missing decimal
day_first on_missing_sensitive known_fraction min_group_size bins""".split()
_SETTINGS = (*"views. model. loss. train. cluster. hide. eval.erase".split(), *(f"data.{key}" for key in _DATA_KEYS))


class FairEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns, without labels, an embedding that a sensitive attribute drives less. `transform` needs no attribute.

    It writes no file, and leaves the caller's threads, seeds and signal handlers as they were.

    Args:
        method: Any `method` of a config that needs no label.
        strength: How hard the attribute is hidden. More leaks less, and keeps less of everything else.
        settings: Config keys, as in `{"train.epochs": 20}`.
        random_state: Draws the initial weights, the batches and the views.
        verbose: Whether to show the progress of training.
        max_dp: Certify that no classifier on the embeddings has a larger dp. They then take few distinct values.
        confidence: With which that holds.

    Attributes:
        model_: The fitted stages, as `load` gives them.
        certificate_: With `max_dp`, its bound and what that covers. It prints as a sentence, and has `to_dict()`.
        leakage_: What attackers find in the rows that were held out, as in metrics.json. It prints as a sentence.

    Example:
        >>> encoder = FairEncoder().fit(people, sensitive_features=people["sex"])  # doctest: +SKIP
        >>> embeddings = encoder.transform(new_people)  # doctest: +SKIP
    """

    __metadata_request__fit = {"sensitive_features": True, "groups": True}  # noqa: RUF012 - asked for by default

    def __init__(
        self,
        method: str = "hide",
        strength: float = 1.0,
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
        max_dp: float | None = None,
        confidence: float = 0.95,
    ) -> None:
        self.method = method
        self.strength = strength
        self.settings = settings
        self.random_state = random_state
        self.verbose = verbose
        self.max_dp = max_dp
        self.confidence = confidence

    def fit(self, X: Any, y: Any = None, *, sensitive_features: Any = None, groups: Any = None) -> Self:
        """X [n, columns] is a DataFrame or an array. Under `max_dp` the codes keep the classes `y`; else it is ignored.

        `sensitive_features` [n] may have gaps, and several columns are several attributes. A column of X that repeats
        one of them is no input. Instead, `settings={"data.sensitive": "sex"}` takes the attribute from X. `groups` is
        a person's id. A fifth of the rows is held out of training, for the attackers, and under `max_dp` over half.
        """
        X = checked_table(self, X, reset=True)
        names_columns = any(key.startswith("data.") for key in flatten(self.settings or {}, "settings"))
        takes_vectors = are_embeddings(X) and not (names_columns and isinstance(X, pd.DataFrame))
        table = table_of_embeddings(np.asarray(X)) if takes_vectors else table_of(X)
        if takes_vectors and isinstance(X, pd.DataFrame):
            table = replace(table, embedding_parts=table_of(X).columns)
        labels = None if y is None or self.max_dp is None else _labels(y, X)
        config = self._config(_holds_embeddings(table), labels is not None)
        given = attributes_of(sensitive_features, X, len(X))
        attributes = None if given is None else Table.of_frame(given, "sensitive_features")
        names = config.data.sensitive or list(attributes.columns if attributes else ())
        purpose = "probe" if config.hide.max_dp or (names and len(X) >= MIN_ROWS_TO_HOLD_OUT) else "cluster"
        settings = config.data.model_copy(update={"sensitive": names, "purpose": purpose, "stable_split": False})
        if labels is not None:
            table, settings = table.with_column(LABEL, labels), settings.model_copy(update={"label": [LABEL]})
        data = build_dataset(Records(table, attributes=attributes, ids=ids_of(groups, X, len(X))), settings)
        data.findings.warn()
        _warn_if_nothing_is_hidden(data, config)
        with shown_log() if self.verbose else nullcontext(), local_runtime(config.train) as runtime:
            fitted = fit(assemble(data, config), runtime, [ProgressBar()] if self.verbose else [])
            *stages, last = cast(Fitted, fitted).model.stages
            self.model_ = Model([*stages, last if labels is None else Heads({}, {})])
            self.leakage_ = _leakage(self.model_, data, config.recipe.hides and config.hide.strength > 0)
        self.certificate_ = self.model_.certificate
        self._origin = origin_of(config, names, summarise(data)) | {"name": "given in Python"}
        self._origin["leakage"] = repr(self.leakage_)
        self._takes_vectors = takes_vectors
        self._n_features_out = self.model_.dim
        return self

    def transform(self, X: Any) -> Matrix:
        """[n, dim]. A DataFrame needs the columns that are inputs, in any order."""
        check_is_fitted(self)
        X = checked_table(self, X, reset=False)
        is_unnamed = self._takes_vectors and not hasattr(self, "feature_names_in_")
        return self.model_.embed(np.asarray(X) if is_unnamed else X, 4096)

    def save(self, path: str | os.PathLike[str], *, onnx: bool = False) -> None:
        """Write an export, which `ccl_dist.load` opens. `onnx` adds model.onnx to it."""
        check_is_fitted(self)
        write_export(self.model_, self._origin, Path(path), onnx)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.encoder_state(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _config(self, has_embeddings: bool, has_labels: bool) -> Config:
        own = flatten(self.settings or {}, "settings")
        for key in own:
            if not key.startswith(_SETTINGS):
                raise UserError(
                    f"{key} is no setting of FairEncoder, which reads no file and sees no label. Remove it.",
                    code="no-effect",
                )
        preset = "table"
        if self.method in METHODS and METHODS[self.method].hides:
            preset = "embeddings-hide" if has_embeddings else "table-hide"
        arguments = {"method": self.method, "hide.strength": self.strength, "seed": seed_of(self.random_state)}
        arguments |= {"data.on_missing_sensitive": "keep", "data.test_fraction": 0.16, "data.val_fraction": 0.05}
        if self.max_dp is not None:
            arguments |= {"data.test_fraction": 0.06, "data.val_fraction": 0.53, "eval.probe": "linear"}
            own = {"hide.max_dp": self.max_dp, "eval.confidence": self.confidence} | own
        if has_labels:
            arguments |= {"loss.terms.supervised.weight": LABEL_WEIGHT, "hide.strength": AGAINST_LABEL * self.strength}
        request = Request.of(preset).but(arguments) | Request.typed_in(own)
        refuse_unused([request])
        config = request.config
        if config.recipe.uses_labels:
            raise UserError(
                f"FairEncoder sees no label, so its method cannot be {config.method!r}. Choose another.",
                code="needs-labels",
            )
        return config


def _labels(y: Any, X: Any) -> pd.Series:
    """As numbered classes, so that none is stored by name. A real-valued target counts by its quartiles."""
    refuse_other_orders({"X": X, "y": y})
    if len(values := frame_of({"y": y})["y"]) != len(X):
        raise UserError(f"X has {len(X):,} rows, and y has {len(values):,}. Give one for each.", code="row-counts")
    is_amount = values.dtype.kind in "fiu" and values.nunique() > MAX_NUMERIC_VALUES
    codes = pd.Series(pd.factorize(pd.qcut(values, 4, duplicates="drop") if is_amount else values, sort=True)[0])
    return codes.where(codes >= 0).astype("Int64")


def _leakage(model: Model, data: Dataset, should_hide: bool) -> Leakage:
    if not len(data.rows(Split.TEST)):
        reason = f"that takes an attribute and {MIN_ROWS_TO_HOLD_OUT} rows"
        return Leakage({WORST: {"value": None, "low": None, "high": None, "reason": reason}})
    x = by_parts(model.encode, cast(TableInputs, data.inputs).matrix)
    found = Leakage(measure_leakage(data, *(Embedded(data.rows(each), x[data.rows(each)]) for each in Split)))
    if should_hide and (found.get(WORST, {}).get("low") or 0) > LEAKY:
        warnings.warn(warning("leaks", f"{found} Add rows, or raise `strength`."), stacklevel=3)
    return found


def _holds_embeddings(table: Table) -> bool:
    return any(holds_vectors(table[column]) for column in table.columns)


def _warn_if_nothing_is_hidden(data: Dataset, config: Config) -> None:
    if config.recipe.uses_groups and len(np.unique(data.conditions[data.conditions >= 0])) < 2:
        text = (
            f"FairEncoder has no two groups of {config.data.min_group_size} rows or more, so it hides nothing. Pass "
            "sensitive_features to fit; in a Pipeline or a search, enable scikit-learn's metadata routing."
        )
        warnings.warn(warning("no-groups", text), stacklevel=3)
