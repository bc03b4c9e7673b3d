import math

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from ccl_dist.methods.clustering import entropy, sharpening_kl
from ccl_dist.nn.alignment import sinkhorn
from ccl_dist.nn.clusterer import log_assignments

GROUPS = np.array([0, 1, 1, 0, 2, 2, 1, 0, -1, 2, 1])


@pytest.fixture
def inputs(device):
    generator = torch.manual_seed(0)
    u, centres = (torch.randn(n, 5, generator=generator, dtype=torch.float64) for n in (len(GROUPS), 3))
    return u.to(device).requires_grad_(), centres.to(device).requires_grad_()


def slow_assignments(u, centres):
    odds = torch.stack([torch.stack([cosine_similarity(row, c, dim=0) / 0.2 for c in centres]) for row in u]).exp()
    return odds / odds.sum(dim=1, keepdim=True)


def slow_entropy(p):
    return sum(-(row * row.log()).sum() for row in p) / len(p)


def slow_kl(p):
    total = 0
    for row, group in zip(p, GROUPS, strict=True):
        q = (row**2 / p[group == GROUPS].sum(dim=0)).detach()
        total += (row * (row / (q / q.sum())).log()).sum()
    return total / len(p)


@pytest.mark.parametrize(("fast", "slow"), [(entropy, slow_entropy), (sharpening_kl, slow_kl)])
def test_each_regulariser_equals_its_formula(fast, slow, inputs):
    values = fast(log_assignments(*inputs, 0.2), GROUPS), slow(slow_assignments(*inputs))
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs) for value in values))


@pytest.mark.parametrize("regulariser", [entropy, sharpening_kl])
def test_certain_assignments_and_an_empty_cluster_stay_finite(regulariser):
    u = torch.tensor([[1.0, 0.0]] * len(GROUPS), requires_grad=True)
    value = regulariser(log_assignments(u, torch.tensor([[1.0, 0.0], [-1.0, 0.0]]), 0.01), GROUPS)
    assert math.isfinite(value.item())
    assert torch.autograd.grad(value, u)[0].isfinite().all()


def test_the_divergence_sees_unequal_confidence_that_equal_cluster_sizes_hide():
    from geomloss import SamplesLoss

    sure, unsure = (torch.tensor([[p, 1 - p], [1 - p, p]] * 8, dtype=torch.float64) for p in (0.99, 0.6))
    groups, peer = np.arange(32) // 16, SamplesLoss("sinkhorn", blur=0.1**0.5, scaling=0.99, backend="tensorized")
    assert sinkhorn(torch.cat([sure, sure]), groups).item() == pytest.approx(0, abs=1e-9)
    assert sinkhorn(torch.cat([sure, unsure]), groups).item() == pytest.approx(peer(sure, unsure).item(), rel=0.01)
    assert peer(sure, unsure) > 0.1
