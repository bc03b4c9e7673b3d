import math

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from ccl_dist.nn import bounds, tiles
from ccl_dist.nn.contrastive import mutual_information
from ccl_dist.nn.tiles import Layout
from tests.nn import reference

FORMULAS = {
    bounds.donsker_varadhan: lambda positive, negative: positive.mean() - negative.exp().mean().log(),
    bounds.jensen_shannon: lambda positive, negative: -softplus(-positive).mean() - softplus(negative).mean(),
    bounds.wasserstein: lambda positive, negative: positive.mean() - negative.mean(),
}


@pytest.mark.parametrize("loss", FORMULAS)
def test_each_bound_equals_its_formula(loss, device, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_TILE_ROWS", 5)
    monkeypatch.setattr(tiles, "CPU_TILE_LOGITS", 1)
    groups = np.array([0, 1, -1, 1, 0, 7, 1, 1, -1, 0, 1])  # 7 has no negative, and -1 is unknown
    z = torch.randn(2, 11, 6, generator=torch.manual_seed(0), dtype=torch.float64).to(device).requires_grad_()
    s, row, expected = reference.similarities(*z, 0.3), np.arange(22) % 11, 0
    for group in (-1, 0, 1):
        anchors = np.flatnonzero(groups[row] == group)
        negatives = [s[i, j] for i in anchors for j in range(22) if row[i] != row[j] and group in (groups[row[j]], -1)]
        expected -= FORMULAS[loss](s[anchors, (anchors + 11) % 22], torch.stack(negatives)) * len(anchors) / 20
    ours = loss(z.transpose(0, 1), Layout.of(groups, slice(0, 11), unknown=-1), 0.3)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, z) for value in (ours, expected)))


def test_the_estimate_stays_below_the_true_conditional_information_and_rises_with_it():
    """Given the group, the views are Gaussians with a known correlation. The group shifts both by a lot."""
    generator, n, d = torch.manual_seed(0), 4000, 8
    groups, estimates = np.arange(n) % 2, []
    for rho in (0.0, 0.3, 0.6, 0.8):
        x, noise = torch.randn(2, n, d, generator=generator)
        pairs = torch.stack([x, rho * x + math.sqrt(1 - rho**2) * noise], dim=1)
        pairs[:, :, 0] += 2 * torch.from_numpy(2 * groups - 1)[:, None]

        def best(conditions, pairs=pairs):
            layout = Layout.of(conditions, slice(0, n))
            return max(mutual_information(layout.arrange(pairs), layout, t).item() for t in (0.07, 0.15, 0.35, 1, 50))

        estimates.append(best(groups))
        truth = -d / 2 * math.log(1 - rho**2)
        assert 0.5 * truth - 0.02 < estimates[-1] < truth + 0.02
        if rho == 0:
            assert best(0 * groups) > 0.2, "without the conditioning, the shared group counts as information"
    assert estimates == sorted(estimates)
