"""The losses as their formulas read: dense, slow and obvious."""

import torch


def similarities(z1, z2, temperature):
    u = torch.nn.functional.normalize(torch.cat([z1, z2]).double(), dim=1)
    return u @ u.T / temperature


def anchor_losses(z1, z2, groups, temperature, unknown=None):
    """By anchor (the first views, then the second), for those that have a negative."""
    s, n, group = similarities(z1, z2, temperature), len(z1), groups.tolist() * 2
    losses = {}
    for i in range(2 * n):
        candidates = [j for j in range(2 * n) if j != i and group[i] in (group[j], unknown)]
        if len(candidates) > 1:
            losses[i] = s[i, candidates].logsumexp(0) - s[i, (i + n) % (2 * n)]
    return losses


def info_nce(z1, z2, groups, temperature, unknown=None):
    return torch.stack(list(anchor_losses(z1, z2, groups, temperature, unknown).values())).mean()
