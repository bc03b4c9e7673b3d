"""How often FairClassifier's budgets hold: python -m tools.budget_coverage [CASE ...] [--share 0.2] [--first-seed 0]

Each trial fits on rows drawn with replacement from a real table, and is judged on the whole table, which is then the
population. It needs Adult and ACSIncome in $CCL_DATA.
"""

import argparse
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ccl_dist import FairClassifier, UserError
from ccl_dist.constraints.bounds import describe_limits, is_within
from ccl_dist.core.config import DataConfig
from ccl_dist.data.published_tables import read_adult

ARGUMENTS = {"dp": "max_dp", "eo": "max_eo", "impact_ratio": "min_impact_ratio"}
Population = tuple[pd.DataFrame, np.ndarray, np.ndarray]
"""Inputs, labels and groups."""


@dataclass(frozen=True)
class Case:
    data: str
    metric: str
    limit: float
    rows: int
    trials: int


CASES = {
    "dp-small": Case("Adult", "dp", 0.05, 2000, 200),
    "eo-small": Case("Adult", "eo", 0.2, 2000, 200),
    "ratio-small": Case("ACSIncome", "impact_ratio", 0.6, 2000, 200),
    "dp-large": Case("Adult", "dp", 0.05, 16_000, 50),
    "eo-large": Case("Adult", "eo", 0.1, 16_000, 50),
    "ratio-large": Case("ACSIncome", "impact_ratio", 0.8, 16_000, 50),
}


@cache
def population(name: str) -> Population:
    """The attributes are no inputs. ACSIncome's four groups are sex by white or not."""
    if name == "Adult":
        table = read_adult(DataConfig()).table
        frame = pd.DataFrame({column: table[column].to_numpy() for column in table.columns})
        numbers = ["age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
        inputs = frame.drop(columns=["sex", "income"]).astype("category").astype(dict.fromkeys(numbers, float))
        return inputs, (frame["income"] == ">50K").to_numpy(), frame["sex"].to_numpy(str)
    frame = pd.read_parquet(next(Path(os.environ["CCL_DATA"], "acs").glob("ACSIncome*.parquet")))
    groups = 2 * (frame["SEX"] == 1) + (frame["RAC1P"] == 1)
    return frame.drop(columns=["SEX", "RAC1P", "PINCP"]), frame["PINCP"].to_numpy() == 1, groups.to_numpy()


def true_value(metric: str, decisions: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    def rates(rows: np.ndarray | slice) -> pd.Series:
        return pd.Series(decisions[rows]).groupby(groups[rows]).mean()

    if metric == "eo":
        return np.ptp(rates(labels)) + np.ptp(rates(~labels))
    selected = rates(slice(None))
    return np.ptp(selected) if metric == "dp" else selected.min() / selected.max()


def trial(case: Case, seed: int, judged_rows: int | None = None) -> tuple[float, float] | None:
    """The metric and the accuracy in the population, or None for a refusal."""
    inputs, labels, groups = population(case.data)
    rng = np.random.default_rng(seed)
    rows = rng.integers(len(labels), size=case.rows)
    model = FairClassifier(random_state=seed, **{ARGUMENTS[case.metric]: case.limit})
    try:
        model.fit(inputs.iloc[rows].reset_index(drop=True), labels[rows], sensitive_features=groups[rows])
    except UserError:
        return None
    judged = rng.permutation(len(labels))[:judged_rows]
    decisions = model.predict(inputs.iloc[judged])
    return true_value(case.metric, decisions, labels[judged], groups[judged]), (decisions == labels[judged]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.budget_coverage", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--share", type=float, default=1, help="of each case's trials")
    parser.add_argument("--first-seed", type=int, default=1000, help="seeds under 1000 served in development")
    parser.add_argument("--judged", type=int, help="judge on at most so many random rows, which is faster and noisier")
    arguments = parser.parse_args()
    print("| Data | Budget | Rows | Trials | Refused | Held | Mean value | Accuracy % |\n" + "|---" * 8 + "|")
    for case in (CASES[name] for name in arguments.cases or CASES):
        count = round(case.trials * arguments.share)
        with threadpool_limits(1):
            fitted = [
                each for seed in range(count) if (each := trial(case, arguments.first_seed + seed, arguments.judged))
            ]
        held = sum(is_within(case.metric, value, case.limit) for value, _ in fitted)
        value, accuracy = np.mean(fitted or [(np.nan, np.nan)], axis=0)
        cells = [case.data, describe_limits({case.metric: case.limit}), f"{case.rows:,}", count, count - len(fitted)]
        cells += [f"{held} of {len(fitted)}", f"{value:.3f}", f"{100 * accuracy:.1f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
