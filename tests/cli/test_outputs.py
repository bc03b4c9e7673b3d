"""A command replaces only what it wrote, whole or not at all, and no person stands in what it writes."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist import FairEncoder, load
from tests.forks import Command, kill_at_write, limit_files_to, print_nothing
from tests.helpers import CCL, assert_reported, ccl, dataset, execute, read, refused, train
from tools import synthetic


@pytest.fixture(scope="module")
def shared(table_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    synthetic.people(300).to_csv(folder / "t.csv", index=False)
    for seed, name in enumerate("ab"):
        train(*table_run, f"data.path={folder / 't.csv'}", "train.max_steps=2", f"seed={seed}", f"out={folder / name}")
    return folder


@pytest.fixture
def runs(shared):
    """Two finished runs, `a` and `b`, and new rows."""
    for name in "ab":
        shutil.copytree(shared / name, name)
    shutil.copy(shared / "t.csv", "new.csv")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("command", "mine"),
    [
        ("predict a new.csv --out mine.csv", "mine.csv"),
        ("embed a new.csv --out mine.npy", "mine.npy"),
        ("export a --out mine", "mine/model.json"),
        ("audit new.csv --prediction repaid --group sex --out mine.html", "mine.html"),
        *(
            ("report a --out paper", f"paper/{name}")
            for name in "results.tex results.md results.csv report.html".split()
        ),
        ("compare a/config.yaml --methods raw --seeds 1 out=study", "study/results.csv"),
        ("tradeoff a/config.yaml out=study", "study/tradeoff.png"),
    ],
)
def test_a_file_that_we_did_not_write_is_kept(runs, command, mine, capsys):
    Path(mine).parent.mkdir(exist_ok=True)
    Path(mine).write_text('{"row": "# mine"}')
    assert ccl(*command.split()) == 2
    assert_reported(capsys.readouterr().err, "output-exists", Path(mine).parts[0])
    assert Path(mine).read_text() == '{"row": "# mine"}'


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_kept_also_through_a_link(runs, shared, link, capsys):
    assert (
        ccl("predict", "a", "new.csv", "--keep", "age", "--keep", "income", "--keep", "region", "--out", "p.csv") == 0
    )
    for number, source in enumerate([Path("p.csv"), shared / "t.csv"]):
        link(source.absolute(), f"{number}.csv")
        assert ccl("predict", "a", "p.csv", "--out", f"{number}.csv") == 2
        assert_reported(capsys.readouterr().err, "output-is-input", f"{number}.csv")


@pytest.mark.parametrize(
    ("name", "reader"),
    [("p.csv", pd.read_csv), ("p.tsv", pd.read_table), ("p.parquet", pd.read_parquet), ("p.xlsx", pd.read_excel)],
)
def test_the_suffix_names_the_format_and_a_replaced_file_keeps_its_mode(runs, name, reader):
    new = pd.read_csv("new.csv").assign(note="=1+1")
    new.to_csv("new.csv", index=False)
    assert ccl("embed", "a", "new.csv", "--out", name) == 0
    np.testing.assert_allclose(reader(name).filter(like="embedding"), load("a").embed(new), atol=1e-5)
    Path(name).chmod(0o640)
    assert ccl("predict", "b", "new.csv", "--keep", "note", "--out", name) == 0
    np.testing.assert_allclose(reader(name).score, load("b").predict(new).score, atol=1e-6)
    assert reader(name).note.str.endswith("=1+1").all()
    assert Path(name).stat().st_mode & 0o777 == 0o640
    assert ccl("predict", "a", "new.csv", "--out", "p.npy") == 2


def test_embed_replaces_its_own_array_and_leaves_the_users_file_beside_it(runs):
    Path("x.files.csv").write_text("mine")
    assert [ccl("embed", run, "new.csv", "--out", "x.npy") for run in "ab"] == [0, 0]
    np.testing.assert_array_equal(np.load("x.npy"), load("b").embed("new.csv"))
    assert Path("x.files.csv").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "out"),
    [("export RUN", "model"), ("predict RUN new.csv", "model/p.csv"), ("embed RUN new.csv", "model/x.npy")],
)
def test_a_kill_at_any_write_or_a_full_disk_leaves_the_old_output_or_the_new(runs, command, out):
    def arguments(run, folder):
        return [*command.replace("RUN", run).split(), "--out", f"{folder}/{out}"]

    def visible(folder):
        return {name: each for name, each in contents(f"{folder}/model").items() if not name.startswith(".")}

    def attempt(folder, *hooks):
        shutil.copytree("before", folder)
        return Command(*arguments("b", folder), hooks=hooks).status()

    for run, folder in (("a", "before"), ("b", "after")):
        assert ccl(*arguments(run, folder)) == 0
        Path(folder, "model", "notes.txt").write_text("mine")
    for size in (100, 5000):
        assert attempt(f"try-full{size}", print_nothing, partial(limit_files_to, size)) != 0
    kills = 0
    while status := attempt(f"try-{kills}", partial(kill_at_write, kills)):
        assert status == -signal.SIGKILL
        kills += 1
    tries = list(Path().glob("try-*"))
    assert len(tries) > 4
    assert {[visible("before"), visible("after")].index(visible(folder)) for folder in tries} == {0, 1}
    for folder in tries[:6]:
        assert ccl(*arguments("b", folder)) == 0
        assert visible(folder) == visible("after")
        assert [path.name for path in folder.iterdir()] == ["model"]


def test_a_run_that_was_repeated_and_did_not_finish_serves_nothing(runs, monkeypatch):
    monkeypatch.setattr("ccl_dist.runs.execution.finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ccl("train", "a/config.yaml", "out=a", "eval.balanced=true")
    with refused("unfinished-run"):
        load("a")


def everything_in(*folders):
    return b"".join(path.read_bytes() for each in folders for path in Path(each).rglob("*") if path.is_file())


def customers(repeats):
    frame = synthetic.people(400)
    frame = frame.assign(
        v1=[f"Planted Name{i}" for i in range(400)], v2=np.random.default_rng(0).permutation(400) * 1999
    )
    frame.loc[:1, "region"], frame.loc[2, "sex"] = "Planted Street", "Planted Slip"
    loans = frame.loc[frame.index.repeat(np.resize(repeats, 400))].sample(frac=1, random_state=0)
    return loans.assign(amount=np.random.default_rng(1).normal(size=len(loans)))


@pytest.mark.parametrize("repeats", [[3], [2, 1, 1, 1, 1, 1], [3, 1, 1, 12]], ids=str)
def test_people_are_no_input_and_stay_in_one_split(table_run, repeats):
    (loans := customers(repeats)).to_csv("t.csv", index=False)
    data = dataset(*table_run, "data.path=t.csv")
    assert [each.column for each in data.inputs.preprocessing.features] == ["age", "income", "region", "amount"]
    assert pd.Series(data.split).groupby(loans.v1.to_numpy()).nunique().max() == 1


@pytest.mark.filterwarnings(r"ignore:\[")
@pytest.mark.usefixtures("one_attacker")
def test_a_planted_name_in_a_table_is_in_no_output(table_run):
    (loans := customers([3])).to_csv("t.csv", index=False)
    run = train(*table_run, "data.path=t.csv", "train.max_steps=2", "eval.report=true", "data.bins=4")
    assert ccl("export", run, "--out", "model") == 0
    encoder = FairEncoder(settings={"train.max_steps": 2}).fit(
        loans.drop(columns="repaid"), sensitive_features=loans.sex
    )
    encoder.save("saved")
    assert b"Planted" not in everything_in(run, "model", "saved")
    income = read("model", "model.json")["stages"][0]["settings"]["features"][1]
    edges = np.array(income["edges"])[[0, -1]] * income["scale"] + income["mean"]
    assert not np.isclose(edges[:, None], loans.income.to_numpy(), rtol=1e-9).any()


def test_a_planted_name_in_a_sheet_or_a_files_name_is_in_no_output():
    sheet = pd.read_csv(path := synthetic.image_folder(Path("photos"), 60))
    for name in sheet.file:
        Path("photos", name).rename(Path("photos", name).with_stem(f"Planted {Path(name).stem}"))
    names = [str(Path(name).with_stem(f"Planted {Path(name).stem}")) for name in sheet.file]
    Path("photos", names[0]).write_text("broken")
    sheet.assign(file=names, who=[f"Planted {i}" for i in range(60)]).to_csv(path, index=False)
    arguments = "data.sensitive=site data.label=bright data.on_bad_image=drop method=random data.image_size=16"
    run = train("images", "data.path=photos", f"data.sheet={path}", *arguments.split(), "data.loader=memmap")
    assert ccl("export", run, "--out", "model") == 0
    assert b"Planted" not in everything_in(run, "model")


def test_text_stays_text_in_tensorboard_and_sbatch(table_run, capsys):
    frame = synthetic.people(200).replace({"Male": "=1+1"})
    frame.rename(columns={"repaid": "was\nrepaid"}).to_csv("t.csv", index=False)
    run = train(*table_run, "data.path=t.csv", "data.label=was\nrepaid", "method=raw")
    cells = pd.read_table(run / "tensorboard/00000/embedding/metadata.tsv")
    assert (list(cells), set(cells.group)) == (["group", "label was repaid", "row"], {"'=1+1", "Female"})
    for out in ("50%jan", "first\\nsecond"):
        Path("sweep.yaml").write_text(f'config: demo\nout: "{out}"\n')
        assert ccl("sweep", "sweep.yaml", "--dry-run") == 2
        assert_reported(capsys.readouterr().err, "slurm-path", "`out`")


@pytest.mark.slow
def test_an_ascii_locale_prints_any_group():
    synthetic.people(100).replace({"Male": "Männlich"}).to_csv("t.csv", index=False)
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"M\xe4nnlich" in execute(*CCL, "audit", "t.csv", "--prediction", "repaid", "--group", "sex", env=plain)
