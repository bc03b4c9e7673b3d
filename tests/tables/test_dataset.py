import numpy as np
import pandas as pd
import pytest

from ccl_dist.data.summary import summarise
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table
from tests.helpers import assert_reported, dataset, encoded, refused
from tools.synthetic import people


def of(frame, *settings):
    frame.to_csv("t.csv", index=False)
    return dataset("table", "data.path=t.csv", "data.sensitive=sex", "data.label=repaid", *settings)


def inputs(built):
    return [feature.column for feature in built.inputs.preprocessing.features]


def test_the_label_is_never_an_input_and_the_attribute_only_on_request():
    assert inputs(of(people(100))) == ["age", "income", "region"]
    assert inputs(of(people(100), "data.sensitive_as_input=true", "data.drop=age,region")) == ["income", "sex"]
    assert inputs(of(people(100), "data.label=[repaid, income>4e4]", "data.sensitive=age>25")) == ["region", "sex"]


def test_preprocessing_is_fitted_on_training_rows_alone():
    frame = people(200)
    held_out = of(frame).split != Split.TRAIN
    frame.loc[held_out, ["income", "region"]] = 1e9, "mars"
    built = of(frame)
    np.testing.assert_array_equal(built.inputs.matrix[~held_out], of(people(200)).inputs.matrix[~held_out])
    assert built.inputs.matrix[~held_out, 1].std() == pytest.approx(1)
    assert not built.inputs.matrix[held_out, 2:].any()


def test_missing_features_get_the_mean_and_a_flag():
    frame = people(200).astype({"age": float})
    frame.loc[:19, ["age", "region"]] = np.nan
    features = of(frame).inputs
    assert features.matrix[0, [0, 1, -1]].tolist() == [0, 1, 1]
    np.testing.assert_array_equal(encoded(features.preprocessing, Table.of_frame(frame, "")), features.matrix)


def test_a_stray_word_among_numbers_is_refused():
    frame = people(100).astype({"income": object})
    frame.loc[40:70, "income"] = "unknown"
    with refused("not-a-number", "line 42", "'unknown'"):
        of(frame)
    assert of(frame, "data.missing=unknown").inputs.preprocessing.features[1].kind == "number"


@pytest.mark.parametrize("token", ["", "?", "NA", "n/a"])
def test_a_missing_attribute_never_becomes_a_group(token):
    frame = people(100)
    frame.loc[[3, 8], "sex"] = token
    with refused("missing-attribute", "line 5", "sex", "2 row"):
        of(frame)
    built = of(frame, "data.on_missing_sensitive=drop")
    assert (built.groups.names, built.dropped[0].rows) == (("Female", "Male"), 2)
    assert built.source_rows[:5].tolist() == [0, 1, 2, 4, 5]
    np.testing.assert_array_equal(built.split, of(people(100)).split[built.source_rows])


def test_rows_without_a_label_stay_and_a_fraction_keeps_every_class():
    frame = people(400)
    frame.loc[::2, "repaid"] = ""
    built = of(frame)
    assert len(built.split) == 400
    assert (built.labelled("repaid", 1, 0) % 2 == 1).all()
    assert sorted(built.tasks["repaid"].codes[built.labelled("repaid", 0.001, 0)]) == [0, 1]
    assert set(built.labelled("repaid", 0.1, 0)) < set(built.labelled("repaid", 0.5, 0))


def test_rules_state_their_side_and_lose_to_a_column_of_that_name():
    frame = people(300)
    groups = of(frame, "data.sensitive=age>25").groups
    assert groups.names == ("age<=25", "age>25")
    np.testing.assert_array_equal(groups.codes, frame.age > 25)
    assert of(frame.assign(**{"age>25": frame.region}), "data.sensitive=age>25").groups.names[0] == "east"
    np.testing.assert_array_equal(of(frame, "data.sensitive=region!=EAST").groups.codes, frame.region != "east")
    with refused("too-many-numbers", "'age>"):
        of(frame, "data.sensitive=age")
    with refused("no-column", "'sexx'", "'sex'?"):
        of(frame, "data.sensitive=sexx")


@pytest.mark.parametrize(
    ("no", "yes", "positive"),
    [
        (0, 1, None),
        (-1, 1, None),
        (0.0, 1.0, None),
        (False, True, None),
        ("N", "Y", None),
        (1, 0, "0"),
        ("z", "a", "A"),
    ],
)
def test_the_positive_class_is_coded_1(no, yes, positive):
    frame = people(100)
    truth = frame.repaid == "yes"
    built = of(frame.assign(repaid=np.where(truth, yes, no)), f"data.positive={positive or 'null'}")
    np.testing.assert_array_equal(built.tasks["repaid"].codes, truth)


def test_the_split_follows_its_own_seed_and_keeps_ids_together():
    person = np.arange(300) % 70
    frame = people(300).assign(person=[f"{'pP'[i % 3 == 0]}{number}" for i, number in enumerate(person)])
    split = of(frame, "data.id_column=person").split
    assert pd.Series(split).groupby(person).nunique().max() == 1
    exact = of(frame, "data.id_column=person", "data.stable_split=false").split
    assert pd.Series(exact).groupby(person).nunique().max() == 1
    assert np.bincount(exact) == pytest.approx([216, 24, 60], abs=6)
    np.testing.assert_array_equal(split, of(frame, "data.id_column=person", "seed=5", "data.sensitive=region").split)
    assert (split != of(frame, "data.id_column=person", "data.split_seed=1").split).any()


def test_a_split_column_is_obeyed():
    frame = people(100).assign(part=["Train"] * 80 + ["test "] * 20, person=np.arange(100) // 3)
    split = of(frame, "data.split_column=part", "data.keep=person").split
    assert (np.bincount(split[:80]).tolist(), set(split[80:])) == (pytest.approx([72, 8], abs=2), {Split.TEST})
    with refused("divided-person", "person '26'"):
        of(frame, "data.split_column=part", "data.id_column=person")
    with refused("bad-split", "line 2", "'age'"):
        of(frame, "data.split_column=age")


def test_unknown_and_rare_groups_are_contrasted_with_everyone():
    frame = people(300)
    frame.loc[:4, "sex"], frame.loc[5:9, "sex"] = "", "Other"
    built = of(frame, "data.on_missing_sensitive=keep")
    assert built.groups.codes[:10].tolist() == [-1] * 5 + [2] * 5
    assert np.flatnonzero(built.conditions == -1).tolist() == list(range(10))
    hidden = of(people(300), "data.known_fraction=0.25")
    assert [(hidden.groups.codes[hidden.rows(split)] >= 0).mean() for split in Split] == pytest.approx(
        [0.25, 0.25, 1], abs=0.15
    )


def test_folds_test_each_row_once():
    assert (sum(of(people(103), f"data.fold={fold}").split == Split.TEST for fold in range(5)) == 1).all()


def test_bins_resolve_the_tail_of_a_column_of_mostly_zeros():
    frame = people(1000).assign(income=lambda frame: frame.income * (np.arange(1000) % 10 == 0))
    features = of(frame, "data.bins=8", "data.drop=age,region").inputs
    ramps = features.matrix[np.argsort(frame.income), 1:]
    assert ramps.shape[1] >= 7
    assert (np.diff(ramps, axis=0) >= 0).all()
    assert (ramps[0].max(), ramps[-1].min()) == pytest.approx((0, 1), abs=1e-6)


def test_a_number_in_a_spreadsheets_notation_is_no_new_class_and_a_stray_one_is_named():
    frame = people(100).assign(repaid=["1.00E+00", "about 1", *["0", "1"] * 49])
    built = of(frame)
    assert built.tasks["repaid"].names == ("0", "1", "about 1")
    assert_reported(summarise(built)["warnings"], "stray-class", "'about 1'")
