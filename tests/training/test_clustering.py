"""Whole clustering runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch

from ccl_dist import load
from ccl_dist.core.run_folder import find_runs
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report.experiment import experiments
from tests.helpers import assert_reported, ccl, codes, curve, read, train, weights


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    """Three kinds at two sites, which lie further apart than the kinds do."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("blobs") / "blobs.csv"
    kind, site = rng.integers(3, size=480), rng.integers(2, size=480)
    x = np.column_stack([np.eye(3)[kind], np.tile(site[:, None], 4)]) + rng.normal(0, 0.12, (480, 7))
    pd.DataFrame(x, columns=list("abcdefg")).assign(kind=kind, site=site).to_csv(path, index=False)
    data = [f"data.path={path}", "data.sensitive=site", "data.label=kind", "cluster.k=3", "method=cluster"]
    quick = """train.epochs=12 train.batch_size=96 train.lr=0.01 train.weight_decay=0 model.width=16 model.depth=1
    views.noise=0.5 loss.temperature=1 train.device=cpu eval.report=false"""
    return ["table", *data, *quick.split()]


def score(run, name):
    return read(run)["clustering"][name]["value"]


def test_clusters_follow_the_kind_where_k_means_follows_the_site(blobs, device):
    fair, plain = train(*blobs, f"train.device={device}"), train(*blobs, "method=raw", "data.purpose=cluster")
    assert score(plain, "acc") < 0.7
    assert score(plain, "balance") == 0
    assert score(fair, "acc") > 0.95
    assert score(fair, "balance") > 0.7
    assert score(fair, "conf_diff") < 0.02
    assert curve(fair, "cluster/confidence")[-1][1] > 0.9


def test_the_sinkhorn_term_alone_evens_the_groups_out(blobs):
    """With no pre-training, the first clusters follow the site."""
    alone = [*blobs, "cluster.start=0", "cluster.contrastive_weight=0", "cluster.regulariser_weight=0"]
    on, off = (train(*alone, f"cluster.sinkhorn_weight={weight}", f"out={weight}") for weight in (1, 0))
    assert score(on, "di") < 0.2 < 0.5 < score(off, "di")


def test_labels_only_score(blobs):
    unlabelled = train(*blobs, "data.label=null", "data.drop=kind", "train.epochs=2", "out=none")
    assert weights(unlabelled) == weights(train(*blobs, "train.epochs=2"))
    assert list(pd.read_csv(unlabelled / "assignments.csv")) == ["row", "group", "cluster", "confidence"]
    assert score(unlabelled, "acc") is None


def test_baselines_and_ablations_are_compared_as_clusterings(blobs):
    short = [*blobs, "train.epochs=2", "data.known_fraction=0.5"]
    assert ccl("cluster", *short, "cluster.sinkhorn_weight=0", "out=runs/off") == 0
    assert ccl("cluster", *(each for each in short if not each.startswith("loss.")), "method=raw", "out=runs/raw") == 0
    assert ccl("cluster", *short, "out=runs/on") == 0
    assert sum(map(sum, read("runs/on")["clustering"]["counts"].values())) == 480, "hidden groups are still scored"
    (study,) = experiments(find_runs(Path("runs")))
    compared = [(arm.label, other.label) for arm, other, *_ in study.contrasts(CLUSTERING, [])]
    assert compared == [("raw", "cluster"), ("cluster cluster.sinkhorn_weight=0.0", "cluster")]


def test_a_run_resumes_exactly_within_each_stage_and_at_its_border(blobs):
    staged = [*blobs, "train.epochs=4", "cluster.start=0.8", "cluster.self_labelling=2", "cluster.pair_groups=true"]
    for steps in (3, 8, 10, 16, 18):  # the stages begin at 8, 12 and 16
        train(*staged, f"train.max_steps={steps}", "out=parts")
        assert ("cut-short" in codes(read("parts")["flags"])) == (steps <= 16)
    parts, whole = train(*staged, "out=parts"), train(*staged, "out=whole")
    assert weights(parts) == weights(whole)
    assert (parts / "assignments.csv").read_text() == (whole / "assignments.csv").read_text()


def test_images_on_a_backbone_are_reported_and_an_export_assigns_them_alike(image_run, tmp_path, capsys):
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "backbone.safetensors")
    frozen = ["model.backbone=test_resnet", "model.weights=backbone.safetensors", "model.encoder=mlp", "cluster.k=2"]
    arguments = [*image_run, *frozen, f"data.cache_dir={tmp_path}/cache"]
    assert ccl("cluster", *arguments, "out=run", "eval.report=true", "eval.show_images=true") == 0
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(f'alt="{plot} of cluster"' in page for plot in ("shares", "confidence", "t-SNE", "members"))

    assert ccl("export", "run", "--out", "model") == 0
    folder = next(each.partition("=")[2] for each in image_run if each.startswith("data.path"))
    files = [f"{folder}/{name}" for name in pd.read_csv(f"{folder}/sheet.csv")["file"]]
    predicted, assigned = load("model").predict(files), pd.read_csv("run/assignments.csv")
    assert list(predicted["cluster"]) == list(assigned["cluster"])
    np.testing.assert_allclose(predicted["confidence"], assigned["confidence"], atol=1e-3)

    train(*arguments, "model.width=4", "method=random", "data.purpose=cluster")
    assert len(list(tmp_path.glob("cache/shards/features-*"))) == 1, "the head's settings do not change the features"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("cluster.k=null", ["bad-setting", "cluster.k"]),
        ("cluster.k=300", ["cluster-count", "cluster.k=300"]),
        ("train.batches=one-group", ["unmixed-batches", "train.batches=mixed"]),
        ("eval.max_dp=0.1", ["bad-setting", "probe"]),
        ("data.label=kind,a>0", ["one-label", "data.label"]),
        ("method=supervised data.purpose=cluster", ["bad-setting", "labels"]),
        ("cluster.start=0 cluster.self_labelling=1", ["bad-setting", "cluster.self_labelling"]),
        ("model.backbone=resnet18", ["images-only", "backbone"]),
    ],
)
def test_what_cannot_be_clustered_is_refused(change, expected, blobs, capsys):
    assert ccl("train", *blobs, *change.split()) == 2
    assert_reported(capsys.readouterr().err, *expected)
