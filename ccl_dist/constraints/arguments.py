"""Checks and conversions of the arguments that `FairClassifier` and `FairEncoder` take."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state
from sklearn.utils.validation import column_or_1d, validate_data

from ccl_dist.core.arrays import Mask
from ccl_dist.core.errors import UserError, some
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.frames import attribute_columns, frame_of, refuse_other_orders
from ccl_dist.tables.ids import read_ids
from ccl_dist.tables.table import Table

MIN_IDS = 10  # many rows with fewer ids suggest that the attribute was passed as `groups`


def checked_table(estimator: Any, X: Any, reset: bool) -> pd.DataFrame | np.ndarray:
    """Validate X as scikit-learn does. `reset` is true in `fit`, and records X's columns on the estimator.

    Return X as a frame or an array. Frames keep their columns' types and are matched with those of `fit` by name.
    Anything else is matched by position.
    """
    if hasattr(X, "to_pandas"):  # Arrow's and Polars's tables
        X = X.to_pandas()
    X = in_fitted_order(estimator, X, reset)
    has_names = isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns)
    if has_names and not reset and hasattr(estimator, "feature_names_in_"):
        return X  # its columns are looked up by name when they are read, so their order and number are free
    if isinstance(X, pd.DataFrame) and X.size:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return X if has_names and reset else _named(estimator, X)
    min_rows = 2 if reset else 1
    array = validate_data(estimator, X, reset=reset, dtype=None, ensure_all_finite=False, ensure_min_samples=min_rows)
    if hasattr(estimator, "feature_names_in_"):
        return _named(estimator, pd.DataFrame(array, copy=False))
    return array


def in_fitted_order(estimator: Any, X: Any, reset: bool) -> Any:
    """Put a frame's columns in the order that `fit` saw, if their names are not text, such as 0, 1 and 2.

    scikit-learn matches columns by name only if all names are text. With `reset`, which is true in `fit`, X is returned
    as it is, and such names are recorded in `estimator.column_labels_`.
    """
    names = list(X.columns) if isinstance(X, pd.DataFrame) else None
    has_non_text_names = names is not None and not all(isinstance(name, str) for name in names)
    if reset:
        estimator.column_labels_ = names if has_non_text_names else None
        return X
    fitted_names = getattr(estimator, "column_labels_", None)
    if not has_non_text_names or names == fitted_names or hasattr(estimator, "feature_names_in_"):
        return X
    wanted = fitted_names or range(getattr(estimator, "n_features_in_", 0))  # an array's columns are 0, 1 and so on
    absent = [name for name in wanted if name not in X.columns]
    if absent:
        raise UserError(
            f"X lacks the columns {some(absent)}. Name them as in fit, or match by position with .to_numpy().",
            code="no-column",
        )
    return X[list(wanted)] if wanted else X


def _named(estimator: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """Give the columns the names that `fit` saw, or else x0, x1 and so on."""
    by_position = [f"x{position}" for position in range(estimator.n_features_in_)]
    return frame.set_axis(getattr(estimator, "feature_names_in_", by_position), axis=1)


def attributes_of(sensitive_features: Any, X: Any, n_rows: int) -> pd.DataFrame | None:
    """Return the sensitive features as a frame with one column for each attribute, or None if none were given.

    Here and in `ids_of` and `weights_of`, X serves only to refuse a pandas index that has its rows in another order.
    """
    if sensitive_features is None:
        return None
    refuse_other_orders({"X": X, "sensitive_features": sensitive_features})
    name = getattr(sensitive_features, "name", None)
    attributes = frame_of(attribute_columns(sensitive_features, name if isinstance(name, str) else "group"))
    if len(attributes) != n_rows:
        raise UserError(
            f"X has {n_rows:,} rows, and sensitive_features has {len(attributes):,}. Give one for each.",
            code="row-counts",
        )
    return attributes


def seed_of(random_state: int | np.random.RandomState | None) -> int:
    """Turn a `random_state` into a seed. None gives a fresh seed, and leaves numpy's global generator alone."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    generator = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(generator.randint(2**31))


def ids_of(groups: Any, X: Any, n_rows: int) -> np.ndarray | None:
    """Return codes [rows] that are equal for one person's rows, or None without `groups`.

    `groups` is scikit-learn's name for the people's ids. Ids so few that they look like sensitive groups are refused.
    """
    if groups is None:
        return None
    refuse_other_orders({"X": X, "groups": groups})
    ids = read_ids(Table.of_frame(frame_of({"groups": groups}), "groups"), "groups")
    n_people = len(np.unique(ids))
    looks_like_an_attribute = n_people < MIN_IDS and n_rows >= 10 * MIN_IDS
    if len(ids) != n_rows or looks_like_an_attribute:
        raise UserError(
            f"groups must hold a person's id for each of the {n_rows:,} rows, and has {n_people:,} values "
            f"in {len(ids):,}. The attribute goes into sensitive_features.",
            code="bad-ids",
        )
    return ids


def weights_of(sample_weight: Any, X: Any, n_rows: int) -> np.ndarray | None:
    """Return the sample weights [rows], scaled to a mean of 1."""
    if sample_weight is None:
        return None
    refuse_other_orders({"X": X, "sample_weight": sample_weight})
    weights = np.asarray(sample_weight, float)
    is_valid = np.isfinite(weights) & (weights >= 0)
    if weights.shape != (n_rows,) or not is_valid.all() or not weights.any():
        raise UserError(
            f"sample_weight must be {n_rows:,} numbers of 0 or more, and not all weights can be zero.",
            code="bad-weights",
        )
    return weights / weights.mean()


def known_labels(y: Any) -> tuple[Mask, np.ndarray]:
    """Return which rows have a label [n], and the labels of those rows."""
    if hasattr(y, "to_pandas"):
        y = y.to_pandas()
    if isinstance(y, pd.Series) and y.hasnans:
        y = y.astype(object)
    values = column_or_1d(y, warn=True)
    known = ~pd.isna(values) if values.dtype == object else np.ones(len(values), bool)
    if known.all():
        return known, values[known]
    return known, np.array(values[known].tolist())  # without the missing ones, they regain their own dtype


def combined_groups(attributes: dict[str, Categories], n_rows: int) -> Categories:
    """Return the attributes' combinations as groups, for screening. A row that lacks any attribute has no group.

    Unlike `tables.targets.read_groups`, it allows any number of them, since the limits may be on each attribute alone.
    """
    columns = list(attributes.values())
    if not columns:
        return Categories(np.zeros(n_rows, np.int64), ("all",))
    if len(columns) == 1:
        return columns[0]
    parts = np.stack([column.codes for column in columns], axis=1)  # [rows, attributes]
    distinct, codes = np.unique(parts, axis=0, return_inverse=True)
    names = []
    for combination in distinct:
        names.append(" & ".join(column.names[code] for column, code in zip(columns, combination, strict=True)))
    is_known = (parts != MISSING).all(axis=1)
    groups = Categories(np.where(is_known, codes.ravel(), MISSING), tuple(names))
    return groups.keep(np.ones(n_rows, bool))  # drops the combinations with an unknown part
