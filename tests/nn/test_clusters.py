import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons

from ccl_dist.core.layers import ClusterHead
from ccl_dist.nn.clusterer import diffused, log_assignments, paired_clusters
from ccl_dist.nn.encoders import as_layers, projector


@pytest.mark.parametrize("prepare", [lambda each: each, torch.nn.SyncBatchNorm.convert_sync_batchnorm])
def test_the_stored_head_assigns_as_training_did(prepare):
    torch.manual_seed(0)
    network, x, centres = projector(6, 9, 4), torch.randn(50, 6), torch.randn(3, 4)
    network(3 * x + 1)  # moves BatchNorm's statistics
    head = ClusterHead.from_arrays(
        ClusterHead.of(as_layers(prepare(network)), centres.numpy(), x.numpy(), 3, 0.2, 0).to_arrays()
    )
    expected = log_assignments(network.eval()(x), centres, 0.2).exp().detach()
    np.testing.assert_allclose(head.probabilities(x.numpy()), expected, atol=1e-5)


def test_diffusion_moves_a_boundary_to_where_rows_are_sparse():
    points, moon = make_moons(1500, noise=0.05, random_state=0)
    x = np.column_stack([points, 5 * (-1.0) ** np.arange(1500)]).astype(np.float32)  # makes cosines distances
    noisy = np.where(np.random.default_rng(0).random(1500) < 0.25, 1 - moon, moon)
    noisy[0] = -1
    smoothed = diffused(noisy, x, np.zeros(1500, int), 2, 0)
    assert (smoothed == moon).mean() > 0.98
    assert smoothed[0] == -1


def test_groups_that_look_nothing_alike_are_paired_by_the_arrangement_of_their_clusters():
    rng = np.random.default_rng(0)
    y, groups = np.arange(400) % 5, np.arange(400) // 200
    x = rng.normal(size=(5, 8))[y] + rng.normal(0, 0.05, (400, 8))
    x[groups == 1] = x[groups == 1] @ np.linalg.qr(rng.normal(size=(8, 8))).Q
    clusters, _ = paired_clusters(x.astype(np.float32), x.astype(np.float32), groups, 5, 0)
    assert len(set(zip(clusters, y, strict=True))) == len(set(clusters)) == 5
