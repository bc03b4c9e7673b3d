from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ccl_dist.nn import norm_groups
from ccl_dist.nn.norm_groups import GroupBatchNorm, group_numbers, route_of, runs_of
from ccl_dist.nn.norm_policy import NormPolicy
from ccl_dist.nn.weights import frozen


def policy(batch_size, rows, layers=54):
    return NormPolicy(batch_size, rows, layers, views=2)


@pytest.mark.parametrize("n", [256, 251, 130, 40])
def test_a_groups_partners_are_spread_evenly_over_other_groups(n):
    first, second = group_numbers(policy(256, 64).blocks(n))
    assert set(first).isdisjoint(second)
    shared = pd.crosstab(first, second)
    assert (shared.max(axis=1) <= np.ceil(shared.sum(axis=1) / 4)).all()
    assert shared.sum(axis=1).min() >= 8


@given(st.integers(2, 300), st.integers(16, 80), st.integers(1, 40))
def test_every_group_reaches_one_rank_whole(n, rows, ranks):
    blocks, counts = tuple(policy(n, rows).blocks(n)), tuple(policy(n, rows).rank_shares(n, ranks))
    routes = [route_of(blocks, counts, rank, 2) for rank in range(ranks)]
    held = [part.ravel() for part in np.split(group_numbers(blocks), np.cumsum(counts)[:-1], axis=1)]
    if routes[0].leaving is not None:
        parcels = [
            np.split(own[route.leaving], np.cumsum(route.sent)[:-1]) for own, route in zip(held, routes, strict=True)
        ]
        assert [route.received for route in routes] == np.transpose([route.sent for route in routes]).tolist()
        held = [np.concatenate(arrived) for arrived in zip(*parcels, strict=True)]
    groups = [
        group
        for views, route in zip(held, routes, strict=True)
        for group in np.split(views[route.order], np.cumsum(route.sizes, dtype=int))[:-1]
    ]
    assert all(len(set(group)) == 1 for group in groups)
    assert sorted(group[0] for group in groups) == list(range(routes[0].n_groups))
    assert sum(map(len, groups)) == 2 * n


@pytest.mark.parametrize("chunk_views", [None, 10])
@pytest.mark.parametrize("way", ["singly", "folded", pytest.param("compiled", marks=pytest.mark.slow)])
def test_it_is_batch_norm_on_each_group_alone(way, chunk_views, device, monkeypatch):
    monkeypatch.setattr(norm_groups, "runs_of", lambda sizes, singly: runs_of(sizes, singly=way == "singly"))
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 3, 1),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.Flatten(2),
        nn.BatchNorm1d(3, momentum=0.3),
    ]
    ours = nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(27, affine=False)).to(device).double()
    x, aim = (torch.randn(70, *shape).to(device).double() for shape in ((2, 3, 3), (27,)))
    numbers, expected = group_numbers([18, 17]).ravel(), torch.empty_like(aim)
    alone = [deepcopy(ours) for _ in range(16)]
    for number, network in enumerate(alone):
        expected[numbers == number] = network(x[numbers == number])
    (expected * aim).sum().backward()

    torch._dynamo.reset()
    norm = GroupBatchNorm([18, 17], [35], slice(0, 35), views=2)
    network = torch.compile(ours, fullgraph=True, dynamic=False, backend="aot_eager") if way == "compiled" else ours
    found = norm.apply(network, x, chunk_views)
    norm.finish()
    (found * aim).sum().backward()
    torch.testing.assert_close(found, expected)
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(weight.grad, sum(each.get_parameter(name).grad for each in alone))
    for name in (name for name, _ in ours.named_buffers() if "running" in name):
        torch.testing.assert_close(ours.get_buffer(name), sum(each.get_buffer(name) for each in alone) / 16)


@pytest.mark.parametrize(
    ("batch_size", "rows", "ranks", "named"),
    [
        (256, None, 8, []),
        (2048, 64, 32, []),
        (256, 64, 1, []),
        (256, 64, 8, ["train.batch_size=512", "train.norm_rows=32"]),
        (2048, None, 32, ["train.norm_rows=64"]),
        (256, None, 32, ["train.norm_rows=64", "train.batch_size=2048"]),
        (256, 64, 256, ["train.batch_size=16384"]),
    ],
)
def test_advice_is_given_where_the_ranks_do_not_suit_and_following_it_ends_it(batch_size, rows, ranks, named):
    advice = policy(batch_size, rows).advice(ranks) or ""
    assert [word.rstrip(".") for word in advice.split() if "=" in word] == named
    changes = dict(word.removeprefix("train.").split("=") for word in named)
    for followed in [{key: value} for key, value in changes.items()] if " or " in advice else [changes]:
        assert not policy(
            int(followed.get("batch_size", batch_size)), int(followed.get("norm_rows", rows or 0))
        ).advice(ranks)


def test_at_rest_products_are_true_float32_too_and_the_users_switch_comes_back():
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    with frozen(nn.Identity()):
        within = matmul.fp32_precision, conv.fp32_precision
    after, matmul.fp32_precision = matmul.fp32_precision, before
    assert (*within, after) == ("ieee", "ieee", "tf32")
