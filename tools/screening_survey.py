"""What screening does to real tables, each under five attributes: python -m tools.screening_survey

It lists each column that is left out or that ties rows, and any refusal of a loose limit. The tables are read from
$CCL_DATA as a user would read them, without the columns that are known to give the label away.
"""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ccl_dist import FairClassifier, UserError
from ccl_dist.core.console import log
from ccl_dist.core.errors import code_of

DATA = Path(os.environ.get("CCL_DATA", "data"))
ADULT = "age workclass fnlwgt education years marital job relationship race sex gain loss hours country income".split()
SHOWN = ("identifier", "person", "copies", "copy-of-attribute")


def tables() -> Iterator[tuple[str, pd.DataFrame, pd.Series, list[str]]]:
    """Yield each table's name, inputs and label, and five rules that each give an attribute."""
    adult = pd.read_csv(DATA / "adult/adult.data", names=ADULT, skipinitialspace=True)
    rules = ["sex", "race == 'White'", "age > 40", "country == 'United-States'", "marital == 'Never-married'"]
    yield "Adult", adult, adult.pop("income") == ">50K", rules

    acs = pd.read_parquet(DATA / "acs/ACSIncome.validation.parquet")[:60_000]
    yield "ACSIncome", acs, acs.pop("PINCP"), ["SEX", "RAC1P == 1", "AGEP > 40", "MAR == 1", "POBP < 100"]

    german = pd.read_csv(DATA / "german/german.data", sep=" ", header=None).add_prefix("a")
    rules = ["a12 > 25", "a8 == 'A92'", "a14 == 'A152'", "a18 == 'A192'", "a12 > 40"]
    yield "German Credit", german, german.pop("a20") == 1, rules

    compas = pd.read_csv(DATA / "compas/compas-scores-two-years.csv")
    label = compas.pop("two_year_recid")
    outcomes = compas.filter(regex=r"^(r_|vr_|is_|violent_recid|event|start|end|in_custody|out_custody)").columns
    rules = ["sex", "race == 'Caucasian'", "age_cat", "age > 25", "race == 'African-American'"]
    yield "COMPAS", compas.drop(columns=outcomes), label, rules

    names = re.findall(r"@attribute (\S+)", (DATA / "crime/communities.names").read_text())
    crime = pd.read_csv(DATA / "crime/communities.data", names=names, na_values="?")
    rules = ["racepctblack > 0.06", "racePctHisp > 0.04", "agePct65up > 0.42", "medIncome > 0.32", "pctUrban > 0.5"]
    yield "Crime", crime, crime.pop("ViolentCrimesPerPop") < 0.15, rules

    crime = pd.read_csv(DATA / "crime/CommViolPredUnnormalizedData.txt", header=None, na_values="?").dropna(subset=145)
    rules = ["c7 > 3", "c10 > 2", "c14 > 12", "c17 > 31000", "c16 > 50"]
    yield "Crime, unnormalised", crime.iloc[:, :129].add_prefix("c"), crime[145] < 374, rules

    bar = pd.read_csv(DATA / "law_school/bar_pass_prediction.csv").dropna(subset=["sex", "race1"])
    label = bar.pop("pass_bar")
    outcomes = bar.filter(regex="bar").columns
    rules = ["sex", "race1 == 'white'", "fam_inc > 3", "parttime", "tier > 3"]
    yield "Bar passage", bar.drop(columns=outcomes), label, rules

    law = pd.read_csv(DATA / "law_school/law_data.csv")
    rules = ["sex", "race == 'White'", "race == 'Black'", "region_first == 'FW'", "region_first == 'NE'"]
    yield "Law School (Kusner et al.)", law, law.pop("first_pf"), rules

    law = pd.read_csv(DATA / "law_school/law_school_clean.csv")
    rules = ["male", "race", "fam_inc > 3", "fulltime", "tier > 3"]
    yield "Law School (Le Quy et al.)", law, law.pop("pass_bar"), rules


def findings(x: pd.DataFrame, y: pd.Series, rule: str) -> Iterator[str]:
    """Fit under a loose limit, and yield any refusal and the screening's warnings, without their remedies."""
    attribute = x.eval(rule, engine="python").rename(rule if rule in x else "group")
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            FairClassifier(max_dp=0.3).fit(x, y, sensitive_features=attribute)
        except UserError as error:
            yield f"REFUSED: {error}"
    for warning in caught:
        line = str(warning.message)
        if code_of(line) in SHOWN:
            yield re.split(r"\. (If|To) ", line)[0]


def main() -> None:
    log.setLevel(logging.ERROR)
    for name, x, y, rules in tables():
        by_rule = {rule: list(findings(x, y, rule)) for rule in rules}
        print(f"{name}, {len(x):,} x {x.shape[1]}", flush=True)
        for line in dict.fromkeys(line for lines in by_rule.values() for line in lines):
            under = [rule for rule, lines in by_rule.items() if line in lines]
            when = "always" if len(under) == len(rules) else "; ".join(under)
            print(f"  {when}: {line}")


if __name__ == "__main__":
    main()
