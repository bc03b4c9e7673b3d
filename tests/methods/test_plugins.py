"""A user's own term, encoder and dataset, from their own file."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from ccl_dist import load
from ccl_dist.core.config_files import dump_config, load_config
from tests.forks import on_ranks
from tests.helpers import ROOT, ccl, config, curve, read, refused, train, weights

MINE = """
from pathlib import Path
import torch
from ccl_dist import Term
from tools.synthetic import people

Path("imported").touch()

class Shrink(Term):
    uses_projector = False

    def __init__(self, setup, power: int = 2):
        super().__init__()
        self.power, self.centre = power, torch.nn.Parameter(torch.zeros(setup.dim))

    def forward(self, step):
        step.record("mine/power", self.power)
        return (step.features - self.centre).abs().pow(self.power).mean()

class Rows(Term):
    def forward(self, step):
        return step.features.sum(dim=2)

def net(input_shape, outputs: int):
    return torch.nn.Sequential(torch.nn.Linear(input_shape[0], outputs), torch.nn.Tanh())

def table(rows=100):
    return people(rows)

def pictures():
    return people(60), torch.randint(256, (60, 9, 9, 3), generator=torch.manual_seed(0)).byte().numpy()
"""
TERM = ["loss.terms.mine.use=mine.py:Shrink"]
ENCODER = ["model.encoder=mine.py:net", "model.options.outputs=5"]
DATASET = ["data.source=mine.py:table", "data.options.rows=300"]


@pytest.fixture(autouse=True)
def _mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def test_a_term_trains_with_its_own_settings_and_parameters_and_resumes_exactly(table_run):
    arguments = [*table_run, *TERM, "loss.terms.mine.power=4", "loss.terms.mine.weight=10"]
    whole = train(*arguments, "out=whole")
    assert curve(whole, "mine/power")[0][1] == 4
    total, mine, contrast = (curve(whole, tag)[0][1] for tag in ("train/loss", "terms/mine", "terms/ccl"))
    assert total == pytest.approx(contrast + 10 * mine)
    assert weights(whole) != weights(train(*table_run, "out=without"))

    train(*arguments, "out=parts", "train.max_steps=9")
    assert weights(train(*arguments, "out=parts")) == weights(whole)
    with refused("other-run", "loss.terms.mine.power: '4' -> None"):
        train(*table_run, *TERM, "loss.terms.mine.weight=10", "out=whole")


def test_a_method_is_only_a_name_for_its_terms(table_run):
    named = train(*table_run, "method=ccl-align", "out=named")
    spelt = train(*table_run, "method=custom", "loss.terms={ccl: {weight: 1}, alignment: {weight: 5}}", "out=spelt")
    assert weights(spelt) == weights(named)
    switched_off = train(*table_run, "method=ccl-align", "loss.terms.alignment.weight=0", "out=off")
    assert weights(switched_off) == weights(train(*table_run))


def test_settings_of_plug_ins_are_inherited_saved_and_cleared(table_run):
    Path("saved.yaml").write_text(dump_config(mine := config(*table_run, *TERM, *ENCODER, *DATASET)))
    assert load_config("saved.yaml") == mine
    assert mine.loss.terms["mine"].use == f"{Path.cwd()}/mine.py:Shrink"
    assert load_config("saved.yaml", ["loss.terms.mine.weight=3"]).loss.terms["mine"].use == mine.loss.terms["mine"].use
    assert load_config("saved.yaml", ["loss.terms=null"]).loss.terms == {}


def test_nothing_stored_is_imported_unless_the_caller_allows_it(table_run, people_csv, capsys):
    run = train(*table_run, *TERM, *ENCODER, *DATASET)
    assert sum(read(run)["rows"].values()) == 300
    Path("imported").unlink()
    Path("mine.py").write_text(MINE + "# so that it is imported afresh")
    commands = [
        ["export", run, "--out", "model"],
        ["predict", run, people_csv, "--out", "p.csv"],
        ["embed", run, people_csv, "--out", "x.npy"],
        ["eval", run, "eval.balanced=true"],
    ]
    assert [ccl(*command) for command in commands] == [2] * 4
    printed = capsys.readouterr().err
    assert printed.count("[untrusted-code]") == printed.count("--trust-code") == 4
    assert ccl("status", run) == ccl("report", run) == 0
    with refused("untrusted-code", "trust_code=True"):
        load(run)
    assert not Path("imported").exists()

    assert [ccl(*command, "--trust-code") for command in commands] == [0] * 4
    assert Path("imported").exists()
    assert load("model", trust_code=True).embed(people_csv).shape == (600, 5)


def test_a_model_that_only_trained_with_a_plug_in_needs_no_trust(table_run, people_csv):
    run = train(*table_run, *TERM, *DATASET)
    Path("mine.py").unlink()
    assert len(load(run).predict(people_csv)) == 600
    assert ccl("eval", run, "eval.balanced=true") == 2, "this would read the dataset again"


def test_a_dataset_may_hold_images(image_run):
    run = train(*image_run, "data.source=mine.py:pictures", "data.sensitive=sex", "data.label=repaid")
    assert read(run, "data.json")["features"] is None
    assert load(run).encoder.spec.input_shape == (3, 16, 16)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (["loss.terms.alignmen.weight=1"], ["bad-setting", "'alignment'?"]),
        (["loss.terms.mine.use=yours.py:Shrink"], ["plugin-import", "yours.py"]),
        (["loss.terms.mine.use=mine.py:Shrnk"], ["plugin-import", "'Shrink'?"]),
        ([*TERM, "loss.terms.mine.powr=1"], ["plugin-argument", "'power'?"]),
        ([*TERM, "loss.terms.mine.power=much"], ["plugin-kind", "loss.terms.mine.power", "'much'"]),
        ([*TERM, "loss.terms.mine.weight=-1"], ["bad-setting", "loss.terms.mine.weight"]),
        (["loss.terms.mine=1"], ["section-as-key", "loss.terms.mine"]),
        (["loss.terms.mine.use=mine.py:Rows"], ["plugin-result", "'mine'"]),
        (["method=custom"], ["no-term", "method=custom"]),
        (["model.encoder=mine.py:net"], ["plugin-argument", "model.options.outputs"]),
        (["model.options.outputs=3"], ["no-effect", "model.options"]),
        (["data.source=mine.py:Rows"], ["plugin-result", "mine.py:Rows", "DataFrame"]),
    ],
)
def test_mistakes_are_named(changes, expected, table_run):
    with refused(*expected):
        train(*table_run, *changes)


@pytest.mark.slow
def test_plug_ins_run_on_two_ranks_as_on_one(table_run):
    arguments = [*table_run, *TERM, *ENCODER, *DATASET, "train.optimizer=sgd", "train.log_every=1"]
    on_ranks(2, "train", *arguments, "out=two")
    assert read("two")["world_size"] == 2
    two, one = (dict(curve(run, "terms/mine")) for run in ("two", train(*arguments)))
    assert two == pytest.approx(one, rel=1e-4)


def test_the_fscl_example_equals_its_formula():
    z = torch.randn(2, 9, 4, generator=torch.manual_seed(0), dtype=torch.float64, requires_grad=True)
    labels, groups = torch.tensor([0, 1, 0, 1, 1, 0, -1, 1, 0]), torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 0])
    term = runpy.run_path(str(ROOT / "examples/fscl.py"))["FSCL"](temperature=0.3)
    ours = term(SimpleNamespace(projections=z, labels={"y": labels}, groups=groups))

    u, y, g = torch.nn.functional.normalize(z.flatten(0, 1)), labels.tolist() * 2, groups.tolist() * 2
    odds, losses = (u @ u.T / 0.3).exp(), []
    for i in range(18):
        if y[i] >= 0 and (against := [j for j in range(18) if y[j] not in (y[i], -1) and g[j] == g[i]]):
            towards = [j for j in range(18) if y[j] == y[i] and j != i]
            losses.append(-(odds[i, towards] / odds[i, against].sum()).log().mean())
    slow = torch.stack(losses).mean()
    torch.testing.assert_close(ours, slow)
    torch.testing.assert_close(*(torch.autograd.grad(value, z) for value in (ours, slow)))


@pytest.mark.slow
def test_the_fscl_example_runs_in_its_sweep():
    shutil.copytree(ROOT / "examples", "examples")
    quick = ["train.epochs=3", "data.loader=memmap", "eval.leakage=false"]
    assert ccl("sweep", "examples/fscl-sweep.yaml", *quick, "--local") == ccl("report", "runs/fscl-sweep") == 0
    assert pd.read_csv("runs/fscl-sweep/results.csv")["method"].nunique() == 3
    for run in Path("runs/fscl-sweep").glob("demo-custom*"):
        losses = [value for _, value in curve(run, "terms/fscl")]
        assert losses[-1] < losses[0]
