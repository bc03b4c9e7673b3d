from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from ccl_dist import load
from ccl_dist.methods.targets import anchor_targets, distillation_targets
from tests.helpers import ccl, curve, dataset, train, weights


def test_targets_of_all_groups_share_one_distribution_by_the_dial():
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=6000)
    features = (rng.normal(size=(6000, 8)) * (1 + groups[:, None]) + 3 * rng.normal(size=(3, 8))[groups]).astype(
        np.float32
    )

    def distance(strength, known=groups):
        targets = distillation_targets(features, known, np.arange(4000), 4, strength)[np.arange(4000, 6000)]
        assert targets.shape == (2000, 4)
        first, last = (targets[groups[4000:] == group] for group in (0, 2))
        return np.abs(first.mean(axis=0) - last.mean(axis=0)).max() + np.abs(np.cov(first.T) - np.cov(last.T)).max()

    assert distance(0) > distance(0.5) > 3 * distance(1) == 3 * distance(5)
    assert distance(1) < 0.5
    assert distance(1, np.where(rng.random(6000) < 0.5, groups, -1)) < distance(0.5), "the others' groups are guessed"


def test_a_student_learns_its_targets_resumes_exactly_and_is_served_by_its_head(image_run, taught):
    arguments = [*image_run, *taught, "train.epochs=15", "train.lr=0.01", "views.jitter=0", "views.crop_scale=[0.9,1]"]
    whole = train(*arguments, "hide.strength=0", "out=whole")
    assert curve(whole, "terms/distillation")[-1][1] < 0.4
    train(*arguments, "hide.strength=0", "train.max_steps=7", "out=parts")
    assert weights(train(*arguments, "hide.strength=0", "out=parts")) == weights(whole)

    fair, photos = train(*arguments, "out=fair"), dataset(*image_run).inputs.images.files
    is_first = dataset(*image_run).groups.codes == 0
    gaps = []
    for run in (whole, fair):
        x = load(run).embed([file.path for file in photos])
        gaps.append(np.linalg.norm(x[is_first].mean(axis=0) - x[~is_first].mean(axis=0)))
    assert x.shape == (150, 4)
    assert gaps[1] < gaps[0] / 2


@pytest.mark.slow
def test_a_student_is_exported_without_its_teacher(image_run, taught):
    assert ccl("export", train(*image_run, *taught, "hide.strength=3"), "--out", "model", "--onnx") == 0
    assert not Path("model/backbone.safetensors").exists()
    images = np.random.default_rng(0).random((5, 3, 16, 16), np.float32)
    (served,) = onnxruntime.InferenceSession("model/model.onnx").run(["embedding"], {"images": images})
    np.testing.assert_allclose(served, load("model").embed(torch.from_numpy(images)), atol=1e-4)


def test_anchors_stay_in_the_networks_space_and_lose_the_group_by_the_dial():
    rng = np.random.default_rng(0)
    groups, train = rng.integers(3, size=6000), np.arange(4000)
    features = 5 + rng.normal(size=(6000, 8)) * (1 + groups[:, None]) + 3 * rng.normal(size=(3, 8))[groups]
    features = features.astype(np.float32)

    def distance(strength, known=groups):
        targets = anchor_targets(features, known, train, strength)[np.arange(4000, 6000)]
        np.testing.assert_allclose(targets.mean(axis=0), features.mean(axis=0), atol=0.3)
        first, last = (targets[groups[4000:] == group] for group in (0, 2))
        return np.abs(first.mean(axis=0) - last.mean(axis=0)).max() + np.abs(first.std() - last.std())

    assert distance(0) > 1.5 * distance(0.5) > 6 * distance(1) == 6 * distance(5)
    assert distance(1, np.where(rng.random(6000) < 0.5, groups, -1)) < distance(0.5), "the others' groups are guessed"
    np.testing.assert_array_equal(anchor_targets(features, np.zeros_like(groups), train, 1), features)
