"""Training a pretrained network on, and the evidence of what that did."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from ccl_dist import load
from ccl_dist.tables.splits import Split
from tests.forks import on_ranks
from tests.helpers import ROOT, assert_reported, ccl, codes, config, curve, dataset, read, train, weights
from tools import synthetic

PARTS = {
    "blocks": [],
    "lora": ["model.train_blocks=0", "model.lora_rank=2"],
    "both": ["model.lora_rank=2"],
    "simclr": ["method=simclr", "model.lora_rank=2"],
    "byol": ["method=byol", "model.lora_rank=2"],
}


def index(metrics):
    return metrics["bright"]["robustness_index"]["value"]


def test_adapting_narrows_the_gap_between_the_groups_and_strength_0_does_not(adapting, adapted):
    data = dataset(*adapting)
    files = [file.path for file in data.inputs.images.files]

    def gap(run):
        x = load(run).embed(files)
        return np.linalg.norm(x[data.groups.codes == 0].mean(axis=0) - x[data.groups.codes == 1].mean(axis=0))

    untouched = gap(train(*adapting, "method=frozen"))
    assert gap(adapted) < 0.4 * untouched
    assert gap(train(*adapting, "hide.strength=0", "train.epochs=12")) > 0.7 * untouched
    assert index(read(adapted)["tasks"]) > index(read(adapted)["baselines"]["untouched"])


@pytest.mark.parametrize("part", PARTS)
def test_what_is_frozen_stays_takes_no_room_and_the_run_resumes_exactly(part, adapting, dinov2, device):
    arguments = [*adapting, *PARTS[part], f"train.device={device}"]
    whole = train(*arguments, "out=whole")
    before = {f"model.{name}": weight for name, weight in load_file(dinov2 / "model.safetensors").items()}
    after = load_file(whole / "encoder.safetensors")
    assert len(after) == len(before)
    changed = {name for name, weight in after.items() if not any(torch.equal(weight, old) for old in before.values())}
    blocks = {re.search(r"\.(\d)\.|layernorm|$", name)[0].strip(".") for name in changed}
    assert blocks == {"blocks": {"2", "layernorm"}, "lora": {"0", "1", "2"}}.get(part, {"0", "1", "2", "layernorm"})

    saved = load_file(max(whole.glob("checkpoints/*")))
    assert not [name for name in saved if re.search(r"embeddings|base_layer|layer\.0\.norm", name)]
    train(*arguments, "out=parts", "train.max_steps=3")
    assert weights(train(*arguments, "out=parts")) == weights(whole) or device == "cuda"


@pytest.mark.slow
@pytest.mark.ffcv
def test_two_ranks_with_ffcv_end_where_one_process_does(adapting):
    arguments = [*adapting, "model.lora_rank=2", "train.optimizer=sgd", "train.lr=0.05"]
    printed = on_ranks(2, "train", *arguments, "data.loader=ffcv", "data.cache_dir=two", "out=two")
    assert "2 rank(s)" in printed and "loader ffcv" in printed
    one, two = (load_file(Path(run, "encoder.safetensors")) for run in (train(*arguments), "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)


def test_the_baselines_are_what_runs_of_their_own_find(adapting, adapted):
    baselines = read(adapted)["baselines"]
    assert baselines.keys() == {"untouched", "leace", "old_heads", "leace_old_heads"}
    for name, changes in {"untouched": [], "leace": ["eval.erase=true"]}.items():
        alone = read(train(*adapting, "method=frozen", *changes, f"out={name}"))["tasks"]["bright"]
        for metric in ("accuracy", "auc", "eo", "robustness_index"):
            assert baselines[name]["bright"][metric]["value"] == pytest.approx(alone[metric]["value"], abs=0.01)

    data, old = dataset(*adapting), load("untouched").last
    test = data.rows(Split.TEST)
    answers = old(load(adapted).embed([data.inputs.images.files[row].path for row in test]))["prediction"]
    expected = (answers == data.tasks["bright"].codes[test]).mean()
    assert baselines["old_heads"]["bright"]["accuracy"]["value"] == pytest.approx(expected)


def test_the_report_pairs_the_run_with_its_baselines(adapted):
    page = (adapted / "report.html").read_text()
    for text in ("adapt, new head minus LEACE", "adapt, old head minus the untouched network", "robustness index"):
        assert text in page
    assert ccl("report", adapted, "--out", "report", "--metrics", "accuracy,robustness_index") == 0
    values = pd.read_csv("report/results.csv").query("group.isna()").set_index("metric")["value"]
    assert values["untouched_robustness_index"] == pytest.approx(index(read(adapted)["baselines"]["untouched"]))


def test_under_a_limit_the_plain_head_is_what_meets_the_baselines(adapting):
    page = (train(*adapting, "eval.max_dp=0.3", "eval.confidence=null", "eval.report=true") / "report.html").read_text()
    assert "adapt, new head without limits minus LEACE" in page
    assert "adapt, new head minus LEACE" not in page


def test_a_larger_pack_does_not_part_the_reported_answers_from_the_served_ones(adapting):
    run, data = train(*adapting, "data.pack_size=20"), dataset(*adapting)
    served = load(run).predict([data.inputs.images.files[row].path for row in data.rows(Split.TEST)])
    np.testing.assert_allclose(served["score"], pd.read_csv(run / "predictions.csv")["score"], atol=1e-5)


def test_every_curve_reaches_from_the_first_step_to_the_last(adapted):
    names = ("auc", "worst_group_accuracy", "group_accuracy/a", "group_accuracy/b", "robustness_index", "dp")
    for tag in (*(f"bright/{name}" for name in names), "leakage/linear_auc"):
        assert [step for step, _ in curve(adapted, f"validation/{tag}")] == [0, 15, 30, 45, 48]


def test_a_run_that_wrecks_its_network_says_so_first(adapting, adapted, capsys):
    wrecking = ["method=hide", "hide.dim=1", "train.max_steps=1", "data.test_fraction=0.6"]
    assert ccl("train", *adapting, *wrecking, "eval.report=true", "out=run") == 0
    assert codes(read("run")["harm"]) == {"worse-than-untouched"}
    printed, page = capsys.readouterr().out, Path("run/report.html").read_text()
    assert printed.index("[worse-than-untouched]") < printed.index("test rows, with 95% intervals")
    assert page.index("[worse-than-untouched]") < page.index('class="verdict"')
    assert read(adapted)["harm"] == []


def test_pretrained_weights_learn_slowly_and_keep_their_statistics_unless_the_user_sets_a_rate(image_run):
    start = load_file(train(*image_run, "out=start") / "encoder.safetensors")

    def moved(*changes):
        after = load_file(train(*image_run, "model.encoder=./start", *changes) / "encoder.safetensors")
        return {name: (after[name] - start[name]).abs().max() for name in ("0.weight", "1.running_mean")}

    by_default, as_asked = moved("out=default"), moved("out=asked", "train.lr=2e-3")
    assert 0 < by_default["0.weight"] < as_asked["0.weight"] / 10
    assert by_default["1.running_mean"] == 0 < as_asked["1.running_mean"]


def test_the_untouched_network_is_called_frozen(image_run, dinov2, capsys):
    assert config(*image_run, f"model.encoder={dinov2}").untrained_method == "frozen"
    assert config(*image_run).untrained_method == "random"
    assert read(train(*image_run, f"model.encoder={dinov2}", "method=random", "out=run"))["method"] == "frozen"
    assert ccl("report", "run") == 0
    assert set(pd.read_csv("run/results.csv")["method"]) == {"frozen"}


def test_an_untrained_head_on_a_backbone_that_would_be_fine_tuned_is_not_constant(on_a_backbone):
    model = load(train(*on_a_backbone, "method=random", "model.fine_tune=true"))
    assert len(np.unique(model.embed(config(*on_a_backbone).data.path), axis=0)) == 150


def test_a_size_that_the_patches_do_not_divide_is_raised_for_training_and_serving(adapting):
    model = load(train(*adapting, "data.image_size=20", "train.max_steps=1"))
    assert model.prepare(config(*adapting).data.path).shape[1:] == (3, 24, 24)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("model.encoder=convnet", ["not-pretrained", "method=", "convnet"]),
        ("model.encoder=convnet method=frozen", ["not-pretrained", "method=", "convnet"]),
        ("model.encoder=convnet method=ccl", ["not-pretrained", "model.train_blocks", "convnet"]),
        ("model.train_blocks=0", ["bad-setting", "model.train_blocks"]),
        ("model.backbone=own/tiny", ["bad-setting", "model.backbone"]),
        ("method=hide loss.terms.anchor.weight=1", ["not-pretrained", "`anchor`"]),
    ],
)
def test_check_refuses_what_cannot_be_adapted(changes, expected, adapting, capsys):
    assert ccl("check", *adapting, *changes.split()) == 2
    assert_reported(capsys.readouterr().err, *expected)


def test_check_refuses_hiding_with_nothing_to_hide(people_csv, capsys):
    assert ccl("check", "table-hide", f"data.path={people_csv}") == 2
    assert_reported(capsys.readouterr().err, "no-attribute", "data.sensitive")


@pytest.mark.parametrize(("classes", "groups"), [(2, 2), (3, 3), (7, 4), (2, 5)])
def test_a_skew_ties_any_number_of_classes_to_any_number_of_groups(classes, groups):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(9000), "y": rng.choice(list("abcdefg")[:classes], 9000)})
    frame.assign(site=rng.choice(list("vwxyz")[:groups], 9000)).to_csv("rows.csv", index=False)
    data = dataset("table", "data.path=rows.csv", "data.sensitive=site", "data.label=y", "data.skew=4")
    train_cells, _, test_cells = (
        pd.crosstab(data.tasks["y"].codes[rows], data.groups.codes[rows]).to_numpy() for rows in map(data.rows, Split)
    )
    is_tied = train_cells > train_cells.min()
    assert is_tied.sum() == max(classes, groups) and is_tied.any(axis=0).all() and is_tied.any(axis=1).all()
    assert train_cells[is_tied].sum() / train_cells[~is_tied].sum() == pytest.approx(4, rel=0.02)
    assert test_cells.shape == (classes, groups) and np.ptp(test_cells) == 0


def test_the_example_reproduces_a_pacs_runs_figures_from_its_export(dinov2, monkeypatch):
    for number, (style, kind) in enumerate(np.ndindex(2, 3)):
        synthetic.image_folder(folder := Path("scratch"), 20, seed=number)
        target = Path("PACS", f"style{style}", f"class{kind}")
        target.mkdir(parents=True)
        for image in folder.glob("*/*.png"):
            image.rename(target / image.name)
    quick = ["data.image_size=16", "data.loader=memmap", "train.steps=4", "eval.report=false", "eval.leakage=false"]
    run = train("pacs-adapt", "data.path=PACS", f"model.encoder={dinov2}", "train.precision=fp32", *quick)
    assert list(read(run, "data.json")["groups"]) == ["style0", "style1"]
    assert read(run)["steps"] == 4
    assert ccl("export", run, "--out", "model", "--format", "transformers") == 0
    monkeypatch.setattr(sys, "argv", ["check_an_export.py", "model", "PACS", str(run / "split.csv")])
    found, reported = runpy.run_path(str(ROOT / "examples" / "check_an_export.py")), read(run)["tasks"]["class"]
    for metric in ("accuracy", "robustness_index"):
        assert found[metric] == pytest.approx(reported[metric]["value"], abs=0.005)
