"""`ccl check` questions what a careful colleague would, and the setting that it offers answers the question."""

import logging
import shlex

import numpy as np
import pandas as pd
import pytest

from ccl_dist import FairClassifier, load
from ccl_dist.core.console import log
from ccl_dist.core.errors import code_of
from ccl_dist.data.summary import summarise
from ccl_dist.report.data import short_form
from tests.helpers import dataset, train
from tools.synthetic import people

OWN = ("table", "data.path=t.csv", "data.sensitive=sex", "data.label=repaid")
RNG, PEOPLE = np.random.default_rng(0), people(3000)
REPAID, IS_MALE = PEOPLE.repaid == "yes", PEOPLE.sex == "Male"
OTHER_GRADE = RNG.integers(3, size=3000)


def check(frame, *changes):
    frame.to_csv("t.csv", index=False)
    return summarise(dataset(*OWN, *changes))


def warnings_of(summary):
    return [warning for warning in summary["warnings"] if code_of(warning) != "proxies"]


def test_ordinary_columns_raise_no_warning():
    hours = (30 + 15 * REPAID + RNG.normal(0, 12, 3000)).round(-1)
    assert not warnings_of(
        check(PEOPLE.assign(hours=hours, children=RNG.poisson(1, 3000), owner=RNG.integers(2, size=3000)))
    )


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"job": 2 * RNG.integers(20, size=3000) + (REPAID ^ (RNG.random(3000) < 0.3))}, "data.categorical=job"),
        ({"zip code": RNG.integers(10_000, 10_050, 3000)}, 'data.categorical=["zip code"]'),
        ({"closed": (REPAID ^ (RNG.random(3000) < 0.03)) * 1}, "data.drop=closed"),
        ({f"g{i}": (~REPAID & (i == OTHER_GRADE)) * 1 for i in range(3)}, "data.drop=["),
        ({"is_female": 1 - IS_MALE}, "data.keep=is_female"),
        ({"person": 2 * RNG.integers(500, size=3000) + IS_MALE}, "data.id_column=person"),
        ({"state": RNG.choice(["NY", "CA", "NA"], 3000)}, "data.not_missing=NA"),
        ({"section": RNG.choice(["1.1", "1.10", "1.2"], 3000)}, "data.categorical=section"),
    ],
)
def test_each_warning_ends_in_the_setting_that_answers_it(columns, expected):
    frame = PEOPLE.assign(**columns)
    offered = [shlex.split(doubt.rpartition("et ")[2])[0] for doubt in warnings_of(check(frame))]
    (answer,) = (each for each in offered if each.startswith(expected))
    assert not warnings_of(check(frame, answer))


def test_an_offered_list_keeps_what_was_set_and_a_copy_is_owned_up_to():
    summary = check(PEOPLE.assign(is_male=IS_MALE), "data.keep=region")
    assert warnings_of(summary)[0].endswith("""'data.keep=["region", "is_male"]'""")
    assert "the sensitive attribute is not among them" in short_form(summary)
    summary = check(PEOPLE.assign(is_male=IS_MALE), "data.keep=is_male")
    assert "the sensitive attribute is among them, as 'is_male'" in short_form(summary)


def test_sentences_point_to_embeddings_and_an_initial_to_its_word():
    frame = PEOPLE.assign(note=[f"The client rang us {i} times" for i in range(3000)])
    found = {
        code_of(line): line for line in warnings_of(check(frame.assign(sex=frame.sex.mask(frame.index % 9 == 0, "F"))))
    }
    assert "'note'" in found["free-text"]
    assert "'F' and 'Female'" in found["initial"]


@pytest.mark.parametrize("kind", ["run", "estimator"])
def test_new_rows_that_are_unlike_the_trained_ones_are_warned_of(kind, table_run, caplog, monkeypatch):
    frame = PEOPLE[:600].assign(owner=RNG.choice(["yes", "no"], 600))
    frame.to_csv("t.csv", index=False)
    x = frame.drop(columns=["sex", "repaid"])
    is_run = kind == "run"
    model = (
        load(train(*table_run, "data.path=t.csv", "method=raw")) if is_run else FairClassifier().fit(x, frame.repaid)
    )
    monkeypatch.setattr(log, "propagate", True)

    def warned(rows):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            model.predict(rows)
        return caplog.text

    assert not warned(x)
    assert "100% of the rows, 'age' is over 10 deviations" in warned(x.assign(age=x.age * 52))
    assert "100% of the rows, 'income' is over 3 deviations" in warned(x.assign(income=x.income / 1000))
    assert "100% of the rows, 'owner' has a value that training never saw" in warned(x.assign(owner=x.owner == "yes"))
    assert "100% of the rows, 'age' is missing" in warned(x.assign(age=pd.NA))
