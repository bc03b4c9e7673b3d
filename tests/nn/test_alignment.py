import itertools

import numpy as np
import pytest
import torch

from ccl_dist.nn import tiles
from ccl_dist.nn.alignment import BANDWIDTHS, draw_frequencies, fourier_mmd, mmd, on_sphere, sinkhorn
from tools.fake_gpu import Watch

GROUPS = np.array([0] * 20 + [1] * 12 + [4] * 7 + [-1] * 5 + [9])  # the unknown rows and the lone one take no part


def cloud(device):
    x = torch.randn(len(GROUPS), 5, generator=torch.manual_seed(0), dtype=torch.float64)
    return on_sphere(x + torch.from_numpy(GROUPS == 1)[:, None]).to(device).requires_grad_()


def over_pairs(distance, x):
    return sum(distance(x[a == GROUPS], x[b == GROUPS]) for a, b in itertools.combinations((0, 1, 4), 2)) / 3


def test_mmd_equals_its_formula(device):
    def mean_kernel(pairs):
        return torch.stack([sum((-(p - q).square().sum() / b).exp() for b in BANDWIDTHS) for p, q in pairs]).mean()

    def slow(a, b):
        within = (mean_kernel(itertools.combinations(each, 2)) for each in (a, b))
        return sum(within) - 2 * mean_kernel(itertools.product(a, b))

    x = cloud(device)
    values = mmd(x, GROUPS), over_pairs(slow, x)
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, x) for value in values))


@pytest.mark.parametrize(("iterations", "tolerance"), [(500, 2e-3), (20, 0.05)])
def test_sinkhorn_equals_geomloss(iterations, tolerance):
    from geomloss import SamplesLoss

    x = cloud("cpu")
    peer = SamplesLoss("sinkhorn", p=2, blur=0.1**0.5, scaling=0.999, backend="tensorized")
    values = sinkhorn(x, GROUPS, 0.1, iterations), over_pairs(peer, x)
    assert values[0].item() == pytest.approx(values[1].item(), rel=tolerance)
    ours, theirs = (torch.autograd.grad(value, x)[0] for value in values)
    assert (ours - theirs).norm() < 5 * tolerance * theirs.norm()


@pytest.mark.parametrize("distance", [mmd, sinkhorn])
def test_views_are_separate_batches_and_one_group_costs_nothing(distance, device):
    x = cloud(device)
    torch.testing.assert_close(distance(torch.stack([x, x.flip(0)]), GROUPS)[1], distance(x.flip(0), GROUPS))
    assert (torch.autograd.grad(distance(x, 0 * GROUPS), x)[0] == 0).all()


def test_random_features_estimate_the_mmd_and_its_gradient():
    rng = np.random.default_rng(0)
    groups = rng.integers(-1, 3, 90)
    x = on_sphere(torch.from_numpy(rng.normal(size=(2, 90, 6)) + groups[:, None])).requires_grad_()
    frequencies = torch.from_numpy(draw_frequencies(6, rng, 8000))
    exact, estimate = mmd(x, groups), fourier_mmd(x, groups, frequencies)
    torch.testing.assert_close(estimate, exact, rtol=0.03, atol=0)
    (expected,), (found,) = (torch.autograd.grad(each.sum(), x) for each in (exact, estimate))
    assert (found - expected).norm() < 0.08 * expected.norm()


def test_random_features_go_a_tile_at_a_time_and_have_their_own_estimates_gradient(monkeypatch):
    x, frequencies = cloud("cpu"), torch.from_numpy(draw_frequencies(5, np.random.default_rng(0), 20))
    whole = fourier_mmd(x, GROUPS, frequencies)
    monkeypatch.setattr(tiles, "MIN_TILE_ROWS", 7)
    monkeypatch.setattr(tiles, "CPU_TILE_LOGITS", 1)
    with Watch() as watch:
        torch.testing.assert_close(fourier_mmd(x, GROUPS, frequencies), whole)
    assert watch.largest <= 2 * 7 * frequencies.shape[1] * x.element_size()
    assert torch.autograd.gradcheck(lambda x: fourier_mmd(x, GROUPS, frequencies), x)
