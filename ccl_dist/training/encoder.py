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
LABEL = "the label y"  # the name of the column that y becomes
LABEL_WEIGHT = 3.0  # of the supervised term
AGAINST_LABEL = 5.0  # times the strength, since a label pulls the attribute back in
LEAKY = 0.7  # an attacker's AUC above which `fit` warns
_DATA_KEYS = """sensitive continuous sensitive_as_input drop keep screen categorical missing not_missing decimal
day_first on_missing_sensitive known_fraction min_group_size bins""".split()
_SETTINGS = (*"views. model. loss. train. cluster. hide. eval.erase".split(), *(f"data.{key}" for key in _DATA_KEYS))
"""The beginnings of the config keys that `settings` may have."""


class FairEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A transformer that learns an embedding that a sensitive attribute drives less.

    `transform` needs no attribute. Training uses no labels, unless `max_dp` is set and `fit` is given `y`. The encoder
    writes no file, and leaves the caller's threads, seeds and signal handlers as they were.

    Args:
        method: Any `method` of a config that needs no label.
        strength: How hard the attribute is hidden. More leaks less, and keeps less of everything else.
        settings: Config keys, as in `{"train.epochs": 20}`.
        random_state: The seed of the initial weights, the batches and the views.
        verbose: Whether to show the progress of training.
        max_dp: A limit to certify on the gap in demographic parity of every classifier on the embeddings. The
            embeddings then take few distinct values.
        confidence: The confidence with which that limit holds.

    Attributes:
        model_: The fitted model, as `load` would return it.
        certificate_: With `max_dp`, the certified bound and what it covers. It prints as a sentence, and has
            `to_dict()`.
        leakage_: What attackers find in the rows that were held out, as in metrics.json. It prints as a sentence.

    Example:
        >>> import numpy as np
        >>> from ccl_dist import FairEncoder
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(300, 5))
        >>> sex = rng.choice(["female", "male"], 300)
        >>> encoder = FairEncoder(settings={"hide.dim": 4, "train.max_steps": 20}).fit(X, sensitive_features=sex)
        >>> encoder.transform(X[:10]).shape
        (10, 4)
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
        """Train the encoder, and measure what attackers can still find in its output.

        A fifth of the rows is held out of training, for the attackers. Under `max_dp`, over half is held out.

        Args:
            X: The inputs [n, columns], as a DataFrame or an array.
            y: The labels [n], which are ignored without `max_dp`. With it, they add a supervised term to the loss, so
                that the embeddings keep the classes, and `strength` is multiplied by five to make up for that.
            sensitive_features: The attribute [n], which may have gaps. Several columns are several attributes. A column
                of X that repeats one of them is not used as an input. In place of this argument,
                `settings={"data.sensitive": "sex"}` takes the attribute from X.
            groups: The id [n] of the person whom each row is about, so that a person's rows are held out together.

        Returns:
            This encoder, fitted.
        """
        X = checked_table(self, X, reset=True)
        table, takes_vectors = self._table(X)
        labels = None if y is None or self.max_dp is None else _labels(y, X)
        config = self._config(has_embeddings=_holds_embeddings(table), has_labels=labels is not None)
        given = attributes_of(sensitive_features, X, len(X))
        attributes = None if given is None else Table.of_frame(given, "sensitive_features")
        names = config.data.sensitive or list(attributes.columns if attributes else ())

        holds_rows_out = config.hide.max_dp or (names and len(X) >= MIN_ROWS_TO_HOLD_OUT)
        purpose = "probe" if holds_rows_out else "cluster"  # for clustering, all rows are training rows
        settings = config.data.model_copy(update={"sensitive": names, "purpose": purpose, "stable_split": False})
        if labels is not None:
            table = table.with_column(LABEL, labels)
            settings = settings.model_copy(update={"label": [LABEL]})
        data = build_dataset(Records(table, attributes=attributes, ids=ids_of(groups, X, len(X))), settings)
        data.findings.warn()
        _warn_if_nothing_is_hidden(data, config)
        logging = shown_log() if self.verbose else nullcontext()
        with logging, local_runtime(config.train) as runtime:
            fitted = fit(assemble(data, config), runtime, [ProgressBar()] if self.verbose else [])
            *stages, last = cast(Fitted, fitted).model.stages
            if labels is not None:
                last = Heads({}, {})  # the probe for y is not handed on
            self.model_ = Model([*stages, last])
            should_hide = config.recipe.hides and config.hide.strength > 0
            self.leakage_ = _leakage(self.model_, data, should_hide)
        self.certificate_ = self.model_.certificate
        self._origin = origin_of(config, names, summarise(data)) | {"name": "given in Python"}
        self._origin["leakage"] = repr(self.leakage_)
        self._takes_vectors = takes_vectors
        self._n_features_out = self.model_.dim
        return self

    def transform(self, X: Any) -> Matrix:
        """Embed rows with the fitted encoder.

        Args:
            X: The inputs [n, columns]. A DataFrame needs the columns that are inputs, in any order.

        Returns:
            The embeddings [n, dim], in float32.
        """
        check_is_fitted(self)
        X = checked_table(self, X, reset=False)
        is_unnamed = self._takes_vectors and not hasattr(self, "feature_names_in_")
        return self.model_.embed(np.asarray(X) if is_unnamed else X, batch_size=4096)

    def save(self, path: str | os.PathLike[str], *, onnx: bool = False) -> None:
        """Write the fitted encoder as an export, which `ccl_dist.load` opens.

        Args:
            path: The folder to write.
            onnx: Whether to add model.onnx to it.
        """
        check_is_fitted(self)
        write_export(self.model_, self._origin, Path(path), onnx)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.encoder_state(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _table(self, X: Any) -> tuple[Table, bool]:
        """Return X as a table, and whether each row of X is taken as one embedding instead of column by column."""
        names_columns = any(key.startswith("data.") for key in flatten(self.settings or {}, "settings"))
        is_frame = isinstance(X, pd.DataFrame)
        if not are_embeddings(X) or (names_columns and is_frame):
            return table_of(X), False
        table = table_of_embeddings(np.asarray(X))
        if is_frame:
            table = replace(table, embedding_parts=table_of(X).columns)
        return table, True

    def _config(self, has_embeddings: bool, has_labels: bool) -> Config:
        """Return the config to train with: a preset, changed by the arguments, and then by `settings`."""
        user_settings = flatten(self.settings or {}, "settings")
        for key in user_settings:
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
        if self.max_dp is not None:  # the certification rows come out of the validation rows
            arguments |= {"data.test_fraction": 0.06, "data.val_fraction": 0.53, "eval.probe": "linear"}
            user_settings = {"hide.max_dp": self.max_dp, "eval.confidence": self.confidence} | user_settings
        if has_labels:
            arguments |= {"loss.terms.supervised.weight": LABEL_WEIGHT, "hide.strength": AGAINST_LABEL * self.strength}
        request = Request.of(preset).but(arguments) | Request.typed_in(user_settings)
        refuse_unused([request])
        config = request.config
        if config.recipe.uses_labels:
            raise UserError(
                f"FairEncoder sees no label, so its method cannot be {config.method!r}. Choose another.",
                code="needs-labels",
            )
        return config


def _labels(y: Any, X: Any) -> pd.Series:
    """Return y as numbered classes, so that no class is stored by name. A real-valued y counts by its quartiles.

    X is only there to check that y has the same rows, in the same order.
    """
    refuse_other_orders({"X": X, "y": y})
    values = frame_of({"y": y})["y"]
    if len(values) != len(X):
        raise UserError(f"X has {len(X):,} rows, and y has {len(values):,}. Give one for each.", code="row-counts")
    is_amount = values.dtype.kind in "fiu" and values.nunique() > MAX_NUMERIC_VALUES
    classes = pd.qcut(values, 4, duplicates="drop") if is_amount else values
    codes = pd.Series(pd.factorize(classes, sort=True)[0])
    return codes.where(codes >= 0).astype("Int64")


def _leakage(model: Model, data: Dataset, should_hide: bool) -> Leakage:
    """Attack the embeddings of the held-out rows. Warn if the model `should_hide` the attribute and does not."""
    if not len(data.rows(Split.TEST)):
        reason = f"that takes an attribute and {MIN_ROWS_TO_HOLD_OUT} rows"
        return Leakage({WORST: {"value": None, "low": None, "high": None, "reason": reason}})
    x = by_parts(model.encode, cast(TableInputs, data.inputs).matrix)
    train, val, test = (Embedded(data.rows(split), x[data.rows(split)]) for split in Split)
    leakage = Leakage(measure_leakage(data, train, val, test))
    least_auc = leakage.get(WORST, {}).get("low") or 0  # the low end of the best attacker's interval
    if should_hide and least_auc > LEAKY:
        warnings.warn(warning("leaks", f"{leakage} Add rows, or raise `strength`."), stacklevel=3)
    return leakage


def _holds_embeddings(table: Table) -> bool:
    return any(holds_vectors(table[column]) for column in table.columns)


def _warn_if_nothing_is_hidden(data: Dataset, config: Config) -> None:
    if config.recipe.uses_groups and len(np.unique(data.conditions[data.conditions >= 0])) < 2:
        text = (
            f"FairEncoder has no two groups of {config.data.min_group_size} rows or more, so it hides nothing. Pass "
            "sensitive_features to fit; in a Pipeline or a search, enable scikit-learn's metadata routing."
        )
        warnings.warn(warning("no-groups", text), stacklevel=3)
