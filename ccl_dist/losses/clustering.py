"""Soft assignments to clusters, and the regularisers that sharpen them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccl_dist import distributed
from ccl_dist.losses.blocks import unit_length
from ccl_dist.sending import send


def log_assignments(u: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """log p [..., n, k], the softmax over clusters of cos(u, centre) / temperature. u [..., n, d], centres [k, d].

    Only directions count, so nothing can raise its confidence by growing.
    """
    return (unit_length(u.to(centres.dtype)) @ unit_length(centres).T / temperature).log_softmax(dim=-1)


def entropy(log_p: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """This rank's share of the mean entropy of the assignments. log_p [..., own rows, k], groups [n] -> [...]."""
    return -(log_p.exp() * log_p).sum(dim=(-2, -1)) / len(groups)


def sharpening_kl(log_p: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """This rank's share of the mean KL(p || q) of Li et al. (2020). log_p [..., own rows, k], groups [n] -> [...].

    q is p squared, over the cluster's total in the row's own group, and normalised. It is a target, so no gradient
    flows through it. Rows of no known group are a group of their own. `counts` are the rows on each of several ranks.
    """
    own = groups[distributed.own_rows(counts)] if counts else groups
    belongs = send(own[:, None] == np.unique(groups), log_p.device, log_p.dtype)
    with torch.no_grad():
        totals = belongs.T @ log_p.exp()
        totals = belongs @ (distributed.all_sum(totals) if counts else totals)
        log_q = (2 * log_p - totals.clamp(min=1e-30).log()).log_softmax(dim=-1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=(-2, -1)) / len(groups)
