"""Sheets as people keep them: their own split, lists of findings, blanks, -1, and a spreadsheet's encoding."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist.tables.splits import Split
from tests.helpers import ccl, codes, dataset, read, refused, train
from tools.synthetic import people

OWN = ("table", "data.path=t.csv", "data.sensitive=sex", "data.label=repaid")
QUICK = ("method=raw", "eval.leakage=false", "eval.report=false")
PEOPLE, RNG = people(600), np.random.default_rng(0)


def read_as_dataset(frame, *changes):
    frame.to_csv("t.csv", index=False)
    return dataset(*OWN, *changes)


@pytest.mark.parametrize(("header", "names"), [("split", [0, 1, 2]), ("set", ["train", "val", "test"])])
def test_a_sheets_own_split_is_taken_unless_the_column_is_kept(header, names):
    part = RNG.integers(3, size=600)
    frame = PEOPLE.assign(**{header: np.array(names)[part]})
    np.testing.assert_array_equal(read_as_dataset(frame).rows(Split.TEST), np.flatnonzero(part == 2))
    assert set(part[read_as_dataset(frame, f"data.keep={header}").rows(Split.TEST)]) == {0, 1, 2}


@pytest.mark.parametrize("mark", ["|", "; ", ",", " / "])
@pytest.mark.parametrize("asked", [["data.label=found", "data.positive=Fluid"], ["data.label=found==Fluid"]], ids=str)
def test_a_finding_counts_wherever_a_cell_lists_it(asked, mark):
    has = RNG.random((600, 3)) < 0.35
    cells = [mark.join(np.array(["Mass", "Fluid", "Fluid level"])[row]) or "Clear" for row in has]
    (labels,) = read_as_dataset(PEOPLE.assign(found=cells), *asked).tasks.values()
    np.testing.assert_array_equal(labels.codes, has[:, 1])


def test_a_finding_counts_beside_one_that_never_occurs_alone():
    cells = RNG.choice(["Mass", "Fluid, Mass", "Fluid, Nodule", "Clear"], 600)
    (labels,) = read_as_dataset(PEOPLE.assign(found=cells), "data.label=found", "data.positive=Mass").tasks.values()
    np.testing.assert_array_equal(labels.codes, np.char.endswith(cells, "Mass"))


@pytest.mark.parametrize("words", [["train", "eval", "test"], ["train", "test", ""], ["tr", "te"], [0, 1]], ids=str)
def test_a_split_column_that_cannot_be_read_is_not_passed_over(words):
    frame = PEOPLE.assign(split=RNG.choice(words, 600))
    with refused("bad-split", "'split'", "data.keep"):
        read_as_dataset(frame)
    assert len(read_as_dataset(frame, "data.keep=split").split) == 600


def test_blanks_that_may_mean_no_are_pointed_out():
    is_ill = RNG.random(600) < 0.3
    frame = PEOPLE.assign(ill=np.where(is_ill, "1", np.where(RNG.random(600) < 0.1, "0", "")))
    assert "blank-labels" in codes(read_as_dataset(frame, "data.label=ill").findings.warnings)
    told = read_as_dataset(frame, "data.label=ill", "data.blank_is_no=ill")
    np.testing.assert_array_equal(told.tasks["ill"].codes, is_ill)


@pytest.mark.parametrize("asked", [["data.sensitive=skin>3"], ["data.sensitive=skin", "data.continuous=true"]], ids=str)
def test_a_lone_minus_one_is_asked_about(asked):
    frame = PEOPLE.assign(skin=RNG.choice([-1, 1, 2, 3, 4, 5, 6], 600))
    with refused("doubtful-missing", "data.missing=-1", "data.not_missing=-1"):
        read_as_dataset(frame, *asked)
    assert len(read_as_dataset(frame, *asked, "data.not_missing=-1").split) == 600
    known = read_as_dataset(frame, *asked, "data.missing=-1", "data.on_missing_sensitive=drop")
    assert len(known.split) == (frame.skin > 0).sum()


def test_several_codes_for_unknown_are_asked_about_and_a_class_of_minus_one_is_pointed_out():
    frame = PEOPLE.assign(skin=RNG.choice([-9, -1, 1, 2, 3, 4], 600), ill=RNG.choice([-1, 0, 1], 600))
    with refused("doubtful-missing", "-9, -1"):
        read_as_dataset(frame, "data.sensitive=skin>3")
    assert "minus-one" in codes(read_as_dataset(frame, "data.label=ill").findings.warnings)
    assert "minus-one" not in codes(read_as_dataset(frame, "data.label=ill", "data.not_missing=-1").findings.warnings)


@pytest.mark.parametrize("row", [5, 500], ids=["in training", "among the test rows"])
def test_a_group_of_one_row_leaves_the_others_their_gaps(row):
    frame = PEOPLE.assign(part=["train"] * 400 + ["test"] * 200)
    frame.assign(sex=frame.sex.mask(frame.index == row, "Unsaid")).to_csv("t.csv", index=False)
    run = train(*OWN, *QUICK)
    tested = pd.read_csv(run / "predictions.csv").query(f"row != {row}")
    assert "left-out" in codes(read(run)["tasks"]["repaid"]["flags"])
    shares = tested.filter(like="prediction").squeeze().groupby(frame.sex[tested.row].to_numpy()).mean()
    assert read(run)["tasks"]["repaid"]["dp"]["value"] == pytest.approx(np.ptp(shares))


def test_an_encoding_in_doubt_is_asked_for_and_a_model_remembers_the_answer():
    frame = PEOPLE.assign(region=RNG.choice(["Español", "Catalan"], 600))
    frame = frame.assign(repaid=np.where((frame.region == "Español") ^ (RNG.random(600) < 0.3), "yes", "no"))
    frame.to_csv("t.csv", index=False, encoding="cp1252")
    with refused("which-encoding", "t.csv, line", "'Español'", "data.encoding"):
        dataset(*OWN)
    run = train(*OWN, *QUICK, "data.encoding=cp1252")
    for encoding in ("cp1252", "utf-8"):
        frame[:10].to_csv("new.csv", index=False, encoding=encoding)
        assert not ccl("predict", run, "new.csv", "--out", f"{encoding}.csv")
    assert Path("cp1252.csv").read_text() == Path("utf-8.csv").read_text()


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1252", ["Español", "Inglés", "Francés"]), ("mac_roman", ["Zürich", "Genève"]), ("cp850", ["München", "Köln"])],
)
def test_a_guess_of_little_confidence_is_never_taken_in_silence(encoding, names):
    PEOPLE.assign(region=RNG.choice(names, 600)).to_csv("t.csv", index=False, encoding=encoding)
    with refused("which-encoding"):
        dataset(*OWN)
    features = dataset(*OWN, f"data.encoding={encoding}").inputs.preprocessing.features
    assert sorted(names) in [sorted(each.values) for each in features if each.column == "region"]


def test_statas_single_precision_falls_on_the_side_of_a_rule_that_it_was_typed_on():
    share = RNG.choice([0.1, 0.3, 0.5], 600)
    PEOPLE.assign(share=share.astype(np.float32)).to_stata("t.dta", write_index=False)
    groups = dataset(*OWN, "data.path=t.dta", "data.sensitive=share>0.3").groups
    assert (share > 0.3).sum() in groups.sizes()


@pytest.mark.parametrize("cell", ["50%", r"'C:\dir'"])
def test_a_cell_that_an_arff_file_does_not_declare_is_a_plain_error(cell):
    head = "@relation t\n@attribute sex {Male,Female}\n@attribute repaid {yes,no}\n@data\n"
    Path("t.arff").write_text(f"{head}Male,yes\n{cell},no\n")
    with refused("damaged-file", "t.arff"):
        dataset(*OWN, "data.path=t.arff")
