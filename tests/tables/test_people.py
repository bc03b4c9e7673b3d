"""A person stays in one part of the split, and no output holds one, whatever the attribute is."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

from ccl_dist import FairClassifier
from ccl_dist.tables.people import find_people
from ccl_dist.tables.table import Table
from tests.helpers import ccl, codes, dataset, refused, train
from tools import synthetic

TABLE = ("table", "data.path=t.csv", "data.label=repaid")
QUICK = ("method=raw", "eval.leakage=false", "eval.report=false", "eval.every=0")
ATTRIBUTES = {
    "one that is fixed": ["data.sensitive=sex"],
    "one that changes": ["data.sensitive=age>40"],
    "two": ["data.sensitive=[sex, age>40]"],
    "an amount": ["data.sensitive=age", "data.continuous=true"],
    "none": [],
}
SPELLINGS = {
    "a name": lambda number: f"Given{number} Family",
    "an email": lambda number: f"reader{number}@example.org",
    "an address": lambda number: f"{number} Long Lane, Little Town, North",
    "a serial number": lambda number: f"S{number:03}",
    "a code": lambda number: f"QX-{104729 * number % 10**6:06}",
}


def visits(people, rows_each, seed=0):
    """Each person comes once a year, and `number` says who it is."""
    rng = np.random.default_rng(seed)
    frame = synthetic.people(people, seed).assign(number=np.arange(people))
    frame = frame.loc[frame.index.repeat(rows_each)].reset_index(drop=True)
    year = frame.index % rows_each
    return frame.assign(age=frame.age + year, reading=rng.normal(size=len(frame)).round(3))


def parts_per_person(data, numbers):
    return pd.Series(data.split).groupby(np.asarray(numbers)).nunique()


def exported_text(folder, *arguments):
    run = train(*arguments, *QUICK, f"out={folder}/run")
    assert not ccl("export", run, "--out", f"{folder}/model")
    return b"".join(file.read_bytes() for file in Path(folder, "model").iterdir()).decode("latin-1")


@pytest.mark.parametrize("attribute", ATTRIBUTES.values(), ids=ATTRIBUTES)
def test_rows_are_tied_by_the_coarsest_of_several_ids(attribute):
    frame = visits(200, 6)
    numbers = frame.pop("number")
    frame.assign(visit_id=[f"V{row // 2:05}" for row in frame.index], patient_id=numbers.map("P{:04}".format)).to_csv(
        "t.csv", index=False
    )
    data = dataset(*TABLE, *attribute)
    assert parts_per_person(data, numbers).max() == 1
    assert {"person", "identifier"} <= codes(data.findings.warnings)


@settings(max_examples=20, phases=[Phase.generate])
@given(
    attribute=st.sampled_from(list(ATTRIBUTES)),
    spelling=st.sampled_from(list(SPELLINGS)),
    header=st.sampled_from(["customer", "v7", "contact"]),
    rows_each=st.integers(1, 12),
    seed=st.integers(0, 100),
)
def test_no_export_holds_a_name_an_email_or_an_id(attribute, spelling, header, rows_each, seed):
    frame = visits(150, rows_each, seed)
    names = frame.pop("number").map(SPELLINGS[spelling])
    with TemporaryDirectory() as folder:
        frame.assign(**{header: names}).to_csv(f"{folder}/t.csv", index=False)
        text = exported_text(folder, *TABLE, f"data.path={folder}/t.csv", *ATTRIBUTES[attribute]).casefold()
    assert "region" in text
    assert not [name for name in set(names) if name.casefold() in text]


@pytest.mark.parametrize(
    ("people", "rows_each", "header", "spelling"),
    [(15, 80, "patient", "a name"), (18, 60, "email", "an email"), (60, 20, "v7", "a serial number")],
)
def test_a_few_people_with_many_rows_are_found_too(people, rows_each, header, spelling):
    frame = visits(people, rows_each)
    numbers = frame.pop("number")
    frame.assign(**{header: numbers.map(SPELLINGS[spelling])}).to_csv("t.csv", index=False)
    data = dataset(*TABLE, "data.sensitive=age>60")
    assert parts_per_person(data, numbers).max() == 1
    assert header not in [feature.column for feature in data.inputs.preprocessing.features]


def test_a_number_under_any_header_ties_rows_that_share_little_else():
    rng, frame = np.random.default_rng(0), visits(300, 6)
    numbers = frame.pop("number")
    measured = {name: rng.normal(size=len(frame)).round(2) for name in ("income", "pulse", "weight", "sugar")}
    frame.assign(**measured, MRN=rng.choice(10**7, 300, replace=False)[numbers]).to_csv("t.csv", index=False)
    assert parts_per_person(dataset(*TABLE, "data.sensitive=sex"), numbers).max() == 1


def test_a_category_and_a_bins_edge_need_five_people_and_not_five_rows():
    frame = visits(300, 6)
    frame.loc[frame.number == 7, "region"] = "a lighthouse"
    frame.to_csv("t.csv", index=False)
    text = exported_text(".", *TABLE, "data.sensitive=sex", "data.id_column=number", "data.bins=8")
    assert "lighthouse" not in text
    features = json.loads(Path("model/model.json").read_text())["stages"][0]["settings"]["features"]
    (income,) = (each for each in features if each["column"] == "income")
    edges = np.array(income["edges"]) * income["scale"] + income["mean"]
    assert len(edges) > 4
    assert np.abs(edges[:, None] - frame.income.to_numpy()).min() > 0.01


def test_a_quantiles_name_and_a_stray_class_give_nobody_away():
    frame = synthetic.people(400)
    frame = frame.assign(income=frame.income.round(), repaid=frame.repaid.mask(frame.index == 7, "see Given7 Family"))
    frame.to_csv("t.csv", index=False)
    text = exported_text(".", *TABLE, "data.sensitive=income", "data.continuous=true")
    assert "Given7" not in text
    assert " to " in text
    assert not [income for income in frame.income.astype(int) if f"to {income}" in text]


def test_a_split_that_divides_people_is_said_to_and_judges_no_limit_after_training():
    frame = visits(400, 6)
    part = np.random.default_rng(0).choice(["train", "val", "test"], len(frame))
    frame.assign(customer=frame.pop("number").map("C{:04}".format), part=part).to_csv("t.csv", index=False)
    own = (*TABLE, "data.sensitive=sex", "data.split_column=part")
    (line,) = (each for each in dataset(*own).findings.warnings if each.startswith("[person]"))
    assert "your own split puts" in line
    with refused("divided-person"):
        train(*own, "eval.max_dp=0.3")


@pytest.mark.parametrize("folder", ["patient{:05}", "p{:02}", "{}"])
def test_a_folder_in_a_path_names_the_patient(folder):
    rng, rows = np.random.default_rng(0), []
    for patient in range(80):
        sex, is_ill = rng.choice(["F", "M"]), rng.integers(2)
        for study in range(3):
            path = Path(f"scans/{folder.format(patient)}/study{study}/front.png")
            path.parent.mkdir(parents=True)
            Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
            rows.append((path, sex, is_ill))
    pd.DataFrame(rows, columns=["path", "sex", "ill"]).to_csv("sheet.csv", index=False)
    data = dataset("images", "data.path=scans", "data.sheet=sheet.csv", "data.sensitive=sex", "data.label=ill")
    assert parts_per_person(data, np.arange(80).repeat(3)).max() == 1


def test_folders_that_each_hold_many_images_name_nobody():
    rng, shards = np.random.default_rng(0), np.arange(120).repeat(50)
    frame = pd.DataFrame({"folder": [f"{shard:05}" for shard in shards], "site": rng.choice(["a", "b"], len(shards))})
    table = Table.of_frame(frame.assign(file=frame.index.map("{}.png".format)), "a sheet")
    assert not find_people(table, declared=["file"], targets=[]).tied_by


def test_the_same_pixels_stay_together_however_they_were_saved(image_run):
    sheet = pd.read_csv(synthetic.image_folder(Path("photos"), 60))
    for name in sheet.file:
        Image.open(f"photos/{name}").save(f"photos/{name}.tiff")
    pd.concat([sheet, sheet.assign(file=sheet.file + ".tiff")]).to_csv("twice.csv", index=False)
    run = train(*image_run, "data.path=photos", "data.sheet=twice.csv", *QUICK)
    first, second = pd.read_csv(run / "split.csv").sort_values("row").split.to_numpy().reshape(2, -1)
    assert len(set(first)) == 3
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("is_asked", [False, True])
def test_tensorboard_holds_a_users_images_only_when_asked(is_asked, image_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(*image_run, "train.max_steps=1", *["eval.show_images=true"] * is_asked)
    assert bool(EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]) == is_asked


def test_the_cache_carries_no_names_from_one_dataset_to_another():
    frame = synthetic.people(300)
    run = (*TABLE, "data.sensitive=region", "method=raw", "eval.report=false")
    frame.to_csv("t.csv", index=False)
    assert "north" in (train(*run, "out=named") / "metrics.json").read_text()
    frame.assign(region=frame.region.map({"east": "a", "north": "b", "south": "c", "west": "d"})).to_csv(
        "t.csv", index=False
    )
    text = (train(*run, "out=coded") / "metrics.json").read_text()
    assert "input_leakage" in text
    assert not [name for name in set(frame.region) if f'"{name}"' in text]


@pytest.mark.filterwarnings(r"error:\[(person|identifier|copies|label-leak)")
def test_ages_large_amounts_dates_as_numbers_and_rare_flags_are_left_alone():
    rng, frame = np.random.default_rng(0), synthetic.people(6000)
    label = frame.pop("repaid").eq("yes").rename("is_repaid")
    frame = frame.assign(
        price=rng.integers(10**5, 10**7, 6000),
        opened=20_200_100 + 100 * rng.integers(12, size=6000) + rng.integers(1, 29, 6000),
        years_as_customer=rng.integers(40, size=6000),
        minutes_on_phone=rng.integers(500, size=6000),
        is_staff=(rng.random(6000) < 0.003) & ~label,
    )
    band = pd.Series(np.where(frame.age > 40, "older", "younger"), name="band")
    model = FairClassifier(max_dp=0.1, keep=["age"]).fit(frame, label, sensitive_features=band)
    assert model.certificate_.rows > 1200
