import numpy as np
import pytest
import torch

from ccl_dist.methods.hiding import RIDGE, contrasts, dependence, draw_waves


def measure(z, groups):
    waves = torch.from_numpy(draw_waves(z.shape[1], np.random.default_rng(0))).to(z)
    c = torch.from_numpy(contrasts(groups, slice(None))).to(z)
    return dependence(z, c, waves, len(z), int((groups >= 0).sum())), waves


def test_it_equals_its_formula(device):
    groups = np.array([0, 1, 1, -1, 3, 0, 1, 3, 1, -1, 0, 1])
    z = torch.randn(12, 3, generator=torch.manual_seed(0), dtype=torch.float64).to(device).requires_grad_()
    ours, waves = measure(z, groups)

    phi = torch.cos(z @ waves[:-1] + waves[-1])
    phi, covariance = phi - phi.mean(dim=0).detach(), torch.cov(phi.detach().T, correction=0)
    inverse = (covariance + (RIDGE * covariance.trace() + 1e-4) * torch.eye(len(covariance)).to(z)).inverse()
    known = np.flatnonzero(groups >= 0)
    share = {group: (groups[known] == group).mean() for group in groups[known]}
    pairs = [(i, j) for i in known for j in known if i != j]
    slow = sum(((groups[i] == groups[j]) / share[groups[i]] - 1) * phi[i] @ inverse @ phi[j] for i, j in pairs) / 10**2
    torch.testing.assert_close(ours, slow, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(*(torch.autograd.grad(value, z) for value in (ours, slow)), rtol=1e-4, atol=1e-6)


def test_it_is_zero_for_independent_groups_and_sees_a_shift_and_a_spread():
    groups, z = np.arange(2000) % 2, torch.randn(2000, 4, generator=torch.manual_seed(0))
    second = torch.from_numpy(groups[:, None] == 1)
    assert measure(z, groups)[0].item() == pytest.approx(0, abs=0.01)
    assert measure(z + second, groups)[0] > 0.3
    assert measure(z * (0.5 + second), groups)[0] > 0.3


@pytest.mark.parametrize("groups", [np.zeros(9, int), np.full(9, -1)], ids=["one group", "none known"])
def test_without_two_groups_it_is_zero(groups):
    assert measure(torch.ones(9, 2), groups)[0] == 0
