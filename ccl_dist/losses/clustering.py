"""Soft assignments to clusters, and the regularisers that sharpen them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccl_dist.losses.blocks import unit_length


def log_assignments(u: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """log p [..., n, k], the softmax over clusters of cos(u, centre) / temperature. u [..., n, d], centres [k, d].

    Only directions count, so nothing can raise its confidence by growing.
    """
    return (unit_length(u.to(centres.dtype)) @ unit_length(centres).T / temperature).log_softmax(dim=-1)


def entropy(log_p: Tensor, groups: NDArray[np.int64]) -> Tensor:
    """The mean entropy of the rows' assignments, whatever their `groups`. log_p [..., n, k] -> [...]."""
    return -(log_p.exp() * log_p).sum(dim=-1).mean(dim=-1)


def sharpening_kl(log_p: Tensor, groups: NDArray[np.int64]) -> Tensor:
    """The mean KL(p || q) of Li et al. (2020). log_p [..., n, k], groups [n] -> [...].

    q is p squared, over the cluster's total in the row's own group, and normalised. It is a target, so no gradient
    flows through it. Rows of no known group are a group of their own.
    """
    _, codes = np.unique(groups, return_inverse=True)
    belongs = torch.from_numpy(np.eye(codes.max() + 1)[codes]).to(log_p, non_blocking=True)
    with torch.no_grad():
        totals = belongs @ (belongs.T @ log_p.exp())
        log_q = (2 * log_p - totals.clamp(min=1e-30).log()).log_softmax(dim=-1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean(dim=-1)
