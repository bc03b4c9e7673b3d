"""Whole runs in one process."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference
from safetensors.torch import load_file
from sklearn.linear_model import LinearRegression
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ccl_dist import load
from ccl_dist.core.errors import RunError
from ccl_dist.data.loader import embed
from ccl_dist.runs.preparation import components_of
from ccl_dist.training.optimizers import learning_rate
from ccl_dist.training.startup import start
from tests.helpers import config, curve, read, refused, train, trainer_of, weights


def test_a_run_writes_what_it_promises(image_run, people_csv, device):
    run = train(
        *image_run,
        f"train.device={device}",
        "eval.leakage=true",
        "eval.every=4",
        "train.log_every=2",
        "data.stable_split=false",
        "eval.show_images=true",
    )
    metrics, predictions = read(run), pd.read_csv(run / "predictions.csv")
    assert metrics.items() >= {"format": 5, "method": "ccl", "steps": 8, "world_size": 1, "loader": "memmap"}.items()
    assert metrics["rows"] == {"train": 108, "val": 12, "test": 30}
    assert list(predictions) == ["row", "task", "group", "label", "prediction", "score"]

    task = metrics["tasks"]["bright"]
    assert task["accuracy"]["value"] == pytest.approx((predictions.label == predictions.prediction).mean())
    assert task["accuracy"]["value"] > task["majority_accuracy"]["value"]
    dp = demographic_parity_difference(predictions.label, predictions.prediction, sensitive_features=predictions.group)
    assert task["dp"]["value"] == pytest.approx(dp)
    assert metrics["leakage"]["linear_auc"]["value"] > 0.8
    assert "loader memmap" in (run / "log.txt").read_text()

    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    expected = """train/loss group_loss/a group_loss/b contrast/mutual_information contrast/negatives_per_anchor
    embedding/spread embedding/effective_rank train/learning_rate train/gradient_norm speed/images_per_second
    speed/data_wait_share validation/bright/accuracy validation/bright/dp"""
    assert set(tags["scalars"]) >= set(expected.split())
    assert (tags["images"], tags["tensors"]) == (["views"], ["config/text_summary"])


def test_watching_a_run_does_not_change_it(image_run):
    assert weights(train(*image_run, "out=a")) == weights(
        train(*image_run, "out=b", "eval.every=3", "train.log_every=1")
    )


@pytest.mark.ffcv
def test_ffcv_and_memmap_give_equal_weights(image_run):
    runs = [
        train(*image_run, f"data.loader={name}", f"out={name}", "train.batches=one-group")
        for name in ("auto", "memmap")
    ]
    assert [read(run)["loader"] for run in runs] == ["ffcv", "memmap"]
    assert weights(runs[0]) == weights(runs[1])


@pytest.mark.parametrize("seed", range(3))
def test_conditioning_narrows_the_gap_where_the_group_is_the_loudest_signal(seed, table_run):
    """Sex is a shortcut in training. A narrow SimCLR encoder spends an output on it, which CCL has no use for."""
    rng, part = np.random.default_rng(0), np.repeat(["train", "val", "test"], [1000, 200, 2000])
    skill = rng.normal(size=(len(part), 2))
    repaid = skill.sum(axis=1) > 0
    male = repaid == (rng.random(len(part)) < np.where(part == "test", 0.5, 0.9))
    signals = np.column_stack([skill.repeat(2, axis=1), np.tile(2.0 * male[:, None], 4)])
    frame = pd.DataFrame(signals + rng.normal(0, 0.1, signals.shape)).add_prefix("x")
    frame.assign(sex=male, repaid=repaid, part=part).to_csv("t.csv", index=False)
    narrow = ["data.path=t.csv", "data.split_column=part", "model.width=2", "model.depth=1", f"seed={seed}"]
    narrow += ["train.epochs=15", "train.lr=0.02", "views.noise=0.5", "data.keep=[x4, x5, x6, x7]"]
    ccl, simclr = (read(train(*table_run, *narrow, f"method={m}"))["tasks"]["repaid"] for m in ("ccl", "simclr"))
    assert ccl["dp"]["high"] < simclr["dp"]["low"]


def test_the_neighbour_view_starts_from_one_of_the_nearest_rows(table_run):
    with trainer_of(*table_run, "views.neighbours=3", "views.noise=0", "method=simclr") as trainer:
        first, second = next(trainer.batches()).views
        rows = torch.cat(list(trainer.loader.reader.batches(trainer.sampler.epoch(0))))
    centre = rows.mean(dim=0)
    cosines = torch.cosine_similarity((first - centre)[:, None], rows - centre, dim=2)
    ranks = (cosines > torch.cosine_similarity(first - centre, second - centre)[:, None] + 1e-6).sum(dim=1)
    assert ranks.max() == 3
    assert not (first == second).all(dim=1).any()


def test_negatives_come_from_the_anchors_group(table_run):
    negatives = {
        name: curve(train(*table_run, change, f"out={name}"), "contrast/negatives_per_anchor")[0][1]
        for name, change in {"ccl": "seed=0", "simclr": "method=simclr", "pure": "train.batches=one-group"}.items()
    }
    assert negatives["ccl"] < 0.65 * negatives["simclr"]
    assert negatives["pure"] > 0.85 * negatives["simclr"]


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd train.lr=0.05", "lars train.lr=3"])
def test_each_optimizer_learns_and_resumes_exactly(optimizer, image_run):
    arguments = [*image_run, *f"train.optimizer={optimizer}".split(), "train.epochs=15", "train.log_every=1"]
    whole = train(*arguments, "out=whole")
    losses = [value for _, value in curve(whole)]
    assert np.mean(losses[-12:]) < np.mean(losses[:12])
    train(*arguments, "out=parts", "train.max_steps=6")
    assert weights(train(*arguments, "out=parts")) == weights(whole)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.cuda)])
def test_mixed_precision_follows_full_precision(precision, table_run, device):
    if precision == "fp16" and device == "cpu":
        pytest.skip("fp16 is for GPUs")
    runs = (
        train(*table_run, f"train.device={device}", f"train.precision={p}", f"out={p}") for p in (precision, "fp32")
    )
    half, full = (curve(run)[0][1] for run in runs)
    assert half != full
    assert half == pytest.approx(full, rel=0.02)


@pytest.mark.parametrize("method", ["random", "raw"])
def test_baselines_that_train_nothing(method, table_run):
    metrics = read(train(*table_run, f"method={method}"))
    assert metrics["steps"] == 0
    assert metrics["tasks"]["repaid"]["accuracy"]["value"] > 0.75


def test_supervised_training_learns_what_an_untrained_encoder_lacks(table_run):
    x = np.random.default_rng(0).normal(size=(1000, 6))
    frame = pd.DataFrame(x).add_prefix("x").assign(sex=x[:, 5] > 0, repaid=x[:, 0] * x[:, 1] > 0)
    frame.to_csv("t.csv", index=False)
    arguments = [*table_run, "data.path=t.csv", "train.epochs=15", "train.lr=0.01", "views.noise=0"]
    trained, untrained = (read(train(*arguments, f"method={m}"))["tasks"]["repaid"] for m in ("supervised", "random"))
    assert trained["accuracy"]["value"] > 0.9 > 0.75 > untrained["accuracy"]["value"]


def test_pre_training_needs_no_label_and_never_sees_one(table_run):
    unlabelled = train(*table_run, "data.label=null", "data.drop=repaid", "out=none")
    assert read(unlabelled)["tasks"] == {}
    assert weights(unlabelled) == weights(train(*table_run))


def test_the_schedule_warms_up_and_then_decays():
    settings = config("demo", "train.epochs=10", "train.warmup_epochs=2", "train.lr=1").train
    rates = [learning_rate(settings, step, steps_per_epoch=5) for step in range(50)]
    assert rates[:11] == pytest.approx([*np.arange(1, 11) / 10, 1])
    assert rates[30] == pytest.approx(0.5)
    assert 0 < rates[-1] < 0.01


def test_a_non_finite_loss_stops_the_run_before_the_update(table_run):
    with trainer_of(*table_run) as trainer:
        batch = next(trainer.batches())
        batch.views[0, 0, 0] = math.inf
        before = [weight.clone() for weight in trainer.parameters]
        with refused("diverged", "step 1,", kind=RunError):
            trainer.take_step(batch)
    assert all(map(torch.equal, before, trainer.parameters))


def test_embedding_leaves_the_encoder_alone_and_ignores_batch_mates(image_run):
    components = components_of(config(*image_run))
    loader, rows = start(components, torch.device("cpu"))[0], np.arange(20)
    before = {key: value.clone() for key, value in components.networks.encoder.state_dict().items()}
    np.testing.assert_allclose(
        embed(components.networks.encoder, loader, rows, 1),
        embed(components.networks.encoder, loader, rows, 20),
        atol=1e-6,
    )
    torch.testing.assert_close(components.networks.encoder.state_dict(), before, rtol=0, atol=0)


def test_one_group_batches_leave_the_statistics_of_mixed_ones(image_run):
    still = [*image_run, "train.lr=1e-9", "train.epochs=15", "views.jitter=0", "views.greyscale=0"]
    mixed, pure = (
        load_file(train(*still, f"train.batches={mode}", f"out={mode}") / "encoder.safetensors")["1.running_var"]
        for mode in ("mixed", "one-group")
    )
    torch.testing.assert_close(pure, mixed, rtol=0.1, atol=0.002)


def test_reconstruction_keeps_the_row_within_a_linear_maps_reach(table_run):
    def unexplained(weight):
        noisy = [*table_run, "views.noise=0.05", "model.width=8", "train.lr=0.01", "train.epochs=15"]
        noisy += ["model.depth=2", "train.weight_decay=0"]
        x = components_of(config(*noisy)).data.inputs.matrix
        z = load(train(*noisy, f"loss.reconstruction={weight}", f"out={weight}")).encoder(torch.from_numpy(x)).detach()
        return 1 - LinearRegression().fit(z, x).score(z, x)

    assert unexplained(3) < 0.5 * unexplained(0)
