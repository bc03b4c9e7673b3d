"""How often FairClassifier's certificates hold: python -m tools.budget_coverage [ESTIMATOR ...] [--trials 200]

Each trial fits on people drawn from Adult, and is checked on all of Adult, which is then the population. The trials
take the limits in turn. It needs Adult in $CCL_DATA.
"""

import argparse
import logging
import warnings
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from ccl_dist import FairClassifier, UserError
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.data.published_tables import read_adult

PEOPLE = 4000
ESTIMATORS = {
    "boosted trees": None,
    "logistic regression": LogisticRegression(solver="newton-cholesky"),
    "a tree": DecisionTreeClassifier(),
    "a forest": RandomForestClassifier(25),
    "k-NN": KNeighborsClassifier(algorithm="brute"),
}
FORMS = ("plain", "equal by chance", "some twice", "oversampled", "weighted", "three rows a person", "nested ids")
LIMITS = ({"max_dp": 0.08}, {"min_impact_ratio": 0.6}, {"max_eo": 0.2}, {"max_dp": 0.12, "min_recall": 0.4})


@cache
def population(is_coarse: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Adult's inputs, labels and sex. In coarse inputs, whoever works under 40 hours has nothing but an age."""
    table = read_adult(DataConfig()).table
    frame = pd.DataFrame({column: table[column].to_numpy() for column in table.columns})
    numbers = frame[["age", "education-num", "hours-per-week", "capital-gain"]].astype(float)
    x = np.hstack([(numbers - numbers.mean()) / numbers.std(), pd.get_dummies(frame["relationship"], dtype=float)])
    if is_coarse:
        x[numbers["hours-per-week"] < 40, 1:] = 0
    y = (frame["income"] == ">50K").to_numpy()
    is_male = (frame["sex"] == "Male").to_numpy()
    return x.astype(np.float32), y, is_male


@cache
def distinct_inputs(is_coarse: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of the inputs, and each person's position among them. Predicting on those is faster."""
    x, _, _ = population(is_coarse)
    return np.unique(x, axis=0, return_inverse=True)


def sample(form: str, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray, dict[str, Any]]:
    """Draw a sample in one of the `FORMS`, and return X, y and the keyword arguments for `fit`."""
    x, y, sex = population(form == "equal by chance")
    chances = np.ones(len(y))
    if form == "weighted":
        chances = np.where(y, 2.0, 1.0) * np.where(x[:, 0] > 0, 1.5, 1.0)
    rows = rng.choice(len(y), PEOPLE, p=chances / chances.sum())
    keywords = {}
    if form == "oversampled":
        rows = np.append(rows, rng.choice(rows[y[rows]], PEOPLE - 2 * y[rows].sum()))
    if form == "some twice":
        rows = np.append(rows, rows[: PEOPLE // 3])
    if form == "weighted":
        keywords["sample_weight"] = 1 / chances[rows]
    if form == "three rows a person":
        rows = rows.repeat(3)
        keywords["groups"] = np.arange(PEOPLE).repeat(3)
    if form == "nested ids":
        rows = rows.repeat(4)
    inputs = frame_of(x[rows])
    if form in ("three rows a person", "nested ids"):  # so that a person's rows are no copies
        inputs["x2"] += rng.normal(0, 0.01, len(rows)).astype(np.float32)
    if form == "nested ids":  # which screening has to find
        inputs["visit"] = [f"V{row // 2:05}" for row in inputs.index]
        inputs["patient"] = [f"P{row // 4:05}" for row in inputs.index]
    return inputs, y[rows], keywords | {"sensitive_features": sex[rows]}


def frame_of(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x")


def with_inputs_alone(estimator: Any, x: pd.DataFrame) -> Any:
    """Put the estimator in a pipeline that drops any columns of ids, because a user's own estimator takes no text."""
    if estimator is None or "patient" not in x:
        return estimator
    return make_pipeline(make_column_transformer(("drop", ["visit", "patient"]), remainder="passthrough"), estimator)


def holds(limits: dict[str, float], decisions: np.ndarray) -> bool:
    """Return whether the decisions for the whole population keep to the limits."""
    _, y, sex = population()
    selected = pd.Series(decisions).groupby(sex).mean()
    tpr = pd.Series(decisions[y]).groupby(sex[y]).mean()
    fpr = pd.Series(decisions[~y]).groupby(sex[~y]).mean()
    values = {
        "max_dp": np.ptp(selected),
        "max_eo": np.ptp(tpr) + np.ptp(fpr),
        "min_recall": tpr.min(),
        "min_impact_ratio": selected.min() / selected.max(),
    }
    return all(values[key] <= limit if key.startswith("max") else values[key] >= limit for key, limit in limits.items())


def trial(estimator: str, form: str, seed: int) -> tuple[bool, float] | None:
    """Return whether the certificate holds and the accuracy in the population, or None if the fit is refused."""
    x, y, keywords = sample(form, np.random.default_rng(seed))
    limits = LIMITS[seed % len(LIMITS)]
    model = FairClassifier(with_inputs_alone(ESTIMATORS[estimator], x), random_state=seed, **limits)
    try:
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, y, **keywords)
    except UserError:
        return None
    distinct, position = distinct_inputs(form == "equal by chance")
    with_any_ids = frame_of(distinct).reindex(columns=x.columns, fill_value="new")
    decisions = model.predict(with_any_ids)[position]
    _, all_labels, _ = population()
    return holds(limits, decisions), (decisions == all_labels).mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.budget_coverage", description=__doc__)
    parser.add_argument("estimators", nargs="*", metavar="ESTIMATOR", help=f"any of {', '.join(ESTIMATORS)}")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000, help="seeds under 1000 served in development")
    arguments = parser.parse_args()
    log.setLevel(logging.ERROR)  # the distinct inputs are spread unlike any sample, which would count as drift
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.trials)
    print(f"| Held / not refused (accuracy %) | {' | '.join(FORMS)} |\n" + "|---" * (1 + len(FORMS)) + "|")
    for estimator in arguments.estimators or ESTIMATORS:
        cells = []
        for form in FORMS:
            with threadpool_limits(1):
                outcomes = [trial(estimator, form, seed) for seed in seeds]
            fitted = [outcome for outcome in outcomes if outcome]
            held, accuracy = np.array(fitted or [(0, np.nan)]).T
            cells.append(f"{held.sum():.0f} / {len(fitted)} ({100 * accuracy.mean():.1f})")
        print(f"| {estimator} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
