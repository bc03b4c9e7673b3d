"""Cells, pixels and files that invite a wrong reading get the right value, or a message that names the cause."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ccl_dist import audit, load
from ccl_dist.data.images import decode
from ccl_dist.tables.categories import read_categories
from ccl_dist.tables.numbers import read_known_numbers, require_numbers
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.table import Table
from tests.helpers import assert_reported, ccl, dataset, encoded, read, refused, train, weights
from tests.tables.test_typed_tables import file, learnt, values
from tools.synthetic import image_folder, people

OWN = ("table", "data.path=t.csv", "data.sensitive=sex", "data.label=repaid")
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (["2020-01-01T14:00:00+02:00", "2020-01-02T00:00:00Z"], [18262.5, 18263]),
        (["2020-01", "2020-02"], [18262, 18293]),
    ],
)
def test_offsets_and_months_are_dates(cells, days):
    table = file("a,b\n" + "".join(f"{cell},x\n" for cell in cells))
    assert values(learnt(table), table) == pytest.approx(days, abs=1e-3)


def test_school_years_are_no_months():
    years = "".join(f"20{year:02}-{year + 1:02},x\n" for year in range(3, 13))
    assert learnt(file("a,b\n" + years)).features[0].kind == "category"


def test_dotted_codes_are_kept_apart_and_a_lone_spelling_is_still_its_number():
    table = file("a,b\n1.1,0.50\n1.10,2\n1.2,2\n")
    assert read_categories(table, "a").names == ("1.1", "1.10", "1.2")
    features = encoded(learnt(table, categorical=["a", "b"]), file("a,b\n1.10,0.5\n1.1,2.0\n"))
    assert features.tolist() == [[0, 1, 0, 1, 0], [1, 0, 0, 0, 1]]
    result = audit(label=["1.1", "1.10"] * 4, prediction=["1.10"] * 8, group=list("aabbaabb"), positive="1.10")
    assert result.to_dict()["groups"]["a"]["selection_rate"]["value"] == 1


@pytest.mark.parametrize(
    ("last", "rows"), [("total,7,f", 4), ("total,,", 3), ("Total,6,all", 3), ("sum,6,", 3), ("total,0,m", 4)]
)
def test_a_last_row_is_a_total_only_with_a_gap_or_a_sum(last, rows):
    assert len(file(f"cover,n,sex\npartial,1,f\nnone,2,m\npartial,3,f\n{last}\n")) == rows


def test_a_few_bare_commas_among_whole_numbers_are_named():
    table = file("age;b\n" + "41;x\n" * 200 + ",30;x\n")
    with refused("bare-comma", "',30'", "t.csv, line 202"):
        require_numbers(table, "age", "")
    assert require_numbers(table.read_with(decimal="comma"), "age", "")[-1] == 0.3
    assert require_numbers(file("p;b\n,30;x\n,25;x\n"), "p", "").tolist() == [0.3, 0.25]


@pytest.mark.parametrize("cells", [["yes", "Y", "no"], ["true", "false", "0"], ["yes", "no", "N", "maybe"]])
def test_two_words_for_one_answer_are_refused(cells):
    with refused("synonyms"):
        audit(label=cells * 4, prediction=cells * 4, group=["a", "b"] * 2 * len(cells))


def test_a_zip_of_one_table_is_read_and_one_of_two_is_refused():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("data/a.csv", "a,b\n1,x\n2,y\n")
        archive.writestr("README.txt", "Read me")
    assert require_numbers(read_table(Path("t.zip")), "a", "").tolist() == [1, 2]
    with zipfile.ZipFile("t.zip", "a") as archive:
        archive.writestr("b.csv", "a,b\n1,x\n")
    with refused("not-one-table", "b.csv, data/a.csv"):
        read_table(Path("t.zip"))


def test_a_file_without_a_header_is_told_so():
    people(50).to_csv("t.csv", header=False, index=False)
    with refused("no-column", "header row"):
        dataset(*OWN)


def test_check_names_all_problems_at_once_and_refuses_what_train_would(capsys):
    frame = people(200).astype({"age": object, "income": object})
    frame.loc[3, "age"] = frame.loc[5, "income"] = "unknown"
    frame.to_csv("t.csv", index=False)
    for changes, expected in [
        (["data.sensitive=gender", "data.drop=notes"], ["no-column", "'gender'", "'notes'"]),
        ([], ["not-a-number", "line 5", "line 7"]),
        (["data.missing=unknown", "model.encoder=resnet18"], ["wrong-encoder", "resnet18"]),
    ]:
        assert ccl("check", *OWN, *changes) == 2
        assert_reported(capsys.readouterr().err, *expected)


def test_remedies_name_flags_for_a_command_and_arguments_in_python(table_run, capsys):
    run = train(*table_run, "method=raw")
    Path("new.csv").write_text("age;income;region\n30;1,234;east\n30;2,5;east\n")
    assert ccl("predict", run, "new.csv", "--out", "p.csv") == 2
    assert_reported(capsys.readouterr().err, "other-decimal-mark", "--decimal=comma")
    with refused("other-decimal-mark", " decimal=comma"):
        load(run).predict("new.csv")


@pytest.mark.slow
def test_a_runs_own_files_are_not_overwritten_and_a_damaged_one_is_made_again(table_run, people_csv, capsys):
    run = train(*table_run)
    predictions, encoder = (run / "predictions.csv").read_bytes(), weights(run)
    assert ccl("predict", run, people_csv, "--out", run / "predictions.csv") == 2
    assert ccl("predict", run, people_csv, "--out", run / "new.csv") == 0
    (run / "encoder.safetensors").write_bytes(encoder[:-9])
    assert ccl("train", *table_run) == 0
    assert "Resuming from step" in capsys.readouterr().out
    assert (weights(run), (run / "predictions.csv").read_bytes()) == (encoder, predictions)


def test_a_run_that_took_na_for_a_region_goes_on_doing_so(table_run):
    people(300).assign(sex=RNG.choice(["EU", "NA"], 300)).to_csv("t.csv", index=False)
    arguments = [*table_run, "data.path=t.csv", "out=run"]
    train(*arguments, "data.not_missing=NA", "train.max_steps=2")
    stored = Path("run/config.yaml")  # release 1 needed no setting for it
    stored.write_text(stored.read_text().replace("- NA\n", "  []\n").replace("[NA]", "[]"))
    assert list(read(train(*arguments))["tasks"]["repaid"]["groups"]) == ["EU", "NA"]


FORMS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "t.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "t.csv.gz": lambda frame, path: Path(path).write_bytes(gzip.compress(frame.to_csv().encode())),
    "t.zip": lambda frame, path: frame.to_csv(path, index=False),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
}
ROW = st.fixed_dictionaries(
    {
        "age": st.integers(18, 99),
        "income": st.integers(0, 10**7).map(lambda cents: cents / 100) | st.just(np.nan),
        "region": st.sampled_from(["east", "West ", "süd", None]),
        "other": st.sampled_from(["1,2", "1.5", "text"]),
    }
)


@pytest.fixture(scope="module")
def model(table_run, tmp_path_factory):
    return load(train(*table_run, f"out={tmp_path_factory.mktemp('run')}"))


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(ROW, min_size=1, max_size=4), st.permutations(["age", "income", "region", "other"]))
def test_a_rows_prediction_is_the_same_in_any_form_and_company(model, rows, columns):
    frame = pd.DataFrame(rows)[columns]
    alone = model.predict(frame.drop(columns="other")[:1])["score"][0]
    for name, write in FORMS.items():
        write(frame, name)
    for form in (
        *FORMS,
        frame.astype(object),
        frame.astype("string"),
        frame.astype("category"),
        frame.convert_dtypes(),
    ):
        assert model.predict(form)["score"][0] == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.slow
def test_sixteen_bit_images_keep_their_contrast_by_one_rule_that_the_model_stores(bits, image_run):
    Path("rays").mkdir()
    levels = RNG.integers(1, 256, 60) | (np.arange(60) == 0) * 255
    for number, level in enumerate(levels):
        Image.new("I;16", (9, 9 + number), int(level) << (bits - 8)).save(f"rays/{number}.png")
    pd.DataFrame({"id": range(60), "site": ["a", "b"] * 30, "bright": levels > 128}).to_csv("rays.csv", index=False)
    arguments = [*image_run, "data.path=rays", "data.sheet=rays.csv", "method=raw"]
    assert [pixels[0, 0, 0] for _, pixels in dataset(*arguments).inputs.images.decoded(4)] == levels.tolist()

    Image.new("L", (9, 9), int(levels.min())).save("plain.png")
    darkest, plain = load(train(*arguments)).embed([f"rays/{levels.argmin()}.png", "plain.png"])
    np.testing.assert_array_equal(darkest, plain)


def test_pixels_beyond_the_models_bits_and_a_damaged_avif_are_faults():
    Image.new("I;16", (9, 9), 5000).save(deep := io.BytesIO(), "PNG")
    with pytest.raises(ValueError, match="uses 13 bits"):
        decode(deep.getvalue(), 8, bits=12)
    Image.fromarray(RNG.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(whole := io.BytesIO(), "AVIF")
    content = whole.getvalue()
    start = content.index(b"mdat") + 4
    for damaged in (content[:-200], content[:start] + bytes(len(content) - start)):
        with pytest.raises(ValueError, match=r"\w"):
            decode(damaged, 8)


def test_ids_with_a_point_name_the_images_and_ages_never_do(image_run):
    Path("faces").mkdir()
    for number in range(1, 61):
        Image.new("L", (9, 9), number).save(f"faces/{number}.png")
    sheet = pd.DataFrame({"id": np.arange(1.0, 61), "age": RNG.integers(18, 40, 60), "site": ["a", "b"] * 30})
    arguments = [*image_run, "data.path=faces", "data.sheet=t.csv", "data.label=null"]
    sheet.to_csv("t.csv", index=False)
    assert [image.name for image in dataset(*arguments).inputs.images.files] == [f"{i}.png" for i in range(1, 61)]
    sheet.assign(id=sheet.id + 100).to_csv("t.csv", index=False)
    with refused("no-file-column"):
        dataset(*arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("one_attacker")
def test_embeddings_of_images_are_matched_by_name_and_unread_pictures_are_named(image_run, capsys):
    sheet = pd.read_csv(image_folder(Path("photos"), 200))
    Path("photos/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert ccl("embed", train(*image_run, "method=random"), "photos", "--out", "x.npy") == 0
    assert "1 file(s) in photos are left out: phone.HEIC" in capsys.readouterr().err

    sheet.sample(frac=0.9, random_state=0).to_csv("t.csv", index=False)
    assert ccl("audit", "t.csv", "--group", "site", "--embeddings", "x.npy", "--json") == 0
    assert json.loads(capsys.readouterr().out)["leakage"]["linear_auc"]["value"] > 0.95
    data = dataset("embeddings-hide", "data.path=x.npy", "data.sheet=t.csv", "data.sensitive=site")
    row = pd.read_csv("x.files.csv").set_index("file").row[pd.read_csv("t.csv").file]
    np.testing.assert_array_equal(data.inputs.matrix, data.inputs.preprocessing.encode([np.load("x.npy")[row]]))

    sheet.assign(file=sheet.file.replace(sheet.file[4], "other.png")).to_csv("t.csv", index=False)
    assert ccl("audit", "t.csv", "--group", "site", "--embeddings", "x.npy") == 2
    assert_reported(capsys.readouterr().err, "which-image", "line 6", "'other.png'", "fits 0")


def test_few_ids_widen_the_intervals():
    label, group = RNG.random((2, 2000)) < 0.5
    arguments = {"label": label, "prediction": label ^ (RNG.random(2000) < 0.2), "group": group}
    rows, ids = (audit(**arguments, ids=ids).to_dict() for ids in (None, np.arange(2000) % 2))
    for metric in ("accuracy", "dp", "eo"):
        assert ids[metric]["high"] - ids[metric]["low"] > 3 * (rows[metric]["high"] - rows[metric]["low"])


CLASSES, YES = np.arange(400) % 40, np.arange(400) % 4 > 0
TWO_GROUPS = np.arange(400) // 200


@pytest.mark.parametrize(
    ("arguments", "accuracy"),
    [
        ({"label": CLASSES, "prediction": np.where(CLASSES == 7, 8, CLASSES)}, 39 / 40),
        ({"label": CLASSES, "prediction": np.where(CLASSES == 7, 40, CLASSES)}, 39 / 40),
        ({"label": ["no", "yes"] * 200, "prediction": ["no", "yes", "no", "unsure"] * 100}, 3 / 4),
        ({"label": np.ones(400, bool), "prediction": YES}, 3 / 4),
        ({"label": YES, "prediction": YES, "positive": 1}, 1),
        ({"label": YES.astype(int), "prediction": YES.astype(int), "positive": True}, 1),
        ({"label": YES, "prediction": YES, "group": 100 + 7 * (np.arange(400) % 30)}, 1),
        ({"label": YES, "prediction": YES, "group": pd.cut(np.arange(400), 3)}, 1),
        ({"label": pd.Series(YES * 1, dtype="Sparse[int]"), "prediction": YES}, 1),
    ],
)
def test_ordinary_input_is_audited(arguments, accuracy):
    assert audit(**({"group": TWO_GROUPS} | arguments)).to_dict()["accuracy"]["value"] == pytest.approx(accuracy)


def test_a_trained_number_may_come_as_booleans():
    assert values(learnt(pd.DataFrame({"a": [0, 1]})), Table.of_frame(pd.DataFrame({"a": [True, False]}), "")) == [1, 0]


def test_a_late_cell_that_a_model_would_read_with_the_other_mark_is_refused():
    table = file("a;b\n" + "1.5;x\n" * 2000 + "1.234;x\n")
    with refused("other-decimal-mark", "1.234", "line 2002", "data.decimal=point"):
        read_known_numbers(table, "a", "comma")
