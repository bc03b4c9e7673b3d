from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from ccl_dist.data.sampler import BatchSampler
from ccl_dist.methods.objective import encode_in_chunks
from ccl_dist.nn import distributed
from ccl_dist.nn.norm_groups import GroupBatchNorm, group_numbers
from ccl_dist.nn.weights import frozen
from tools.fake_gpu import Watch, rank_among


@pytest.mark.parametrize("n", [256, 251, 130, 40])
def test_a_groups_partners_are_spread_evenly_over_other_groups(n):
    blocks = BatchSampler(np.arange(n), np.zeros(n), 256, 0, norm_rows=64).blocks(n)
    first, second = group_numbers(blocks, slice(0, n))
    assert set(first).isdisjoint(second)
    shared = pd.crosstab(first, second)
    assert (shared.max(axis=1) <= np.ceil(shared.sum(axis=1) / 4)).all()
    assert shared.sum(axis=1).min() >= 8
    np.testing.assert_array_equal(group_numbers(blocks, slice(7, 33)), np.stack([first, second])[:, 7:33])


@pytest.mark.parametrize("way", ["local", "straddling", pytest.param("compiled", marks=pytest.mark.slow)])
def test_it_is_batch_norm_on_each_group_alone(way):
    ours = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh()).double()
    x, numbers = torch.randn(70, 2, 3, 3, dtype=torch.float64), group_numbers([18, 17], slice(0, 35)).ravel()
    expected, alone = torch.empty(70, 3, 3, 3, dtype=torch.float64), [deepcopy(ours) for _ in range(16)]
    for number, network in enumerate(alone):
        expected[numbers == number] = network(x[numbers == number])
    expected.square().sum().backward()

    norm = GroupBatchNorm([18, 17], [35], slice(0, 35), views=2)
    norm.is_local = way != "straddling"
    found = norm.apply(torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours, x)
    found.square().sum().backward()
    torch.testing.assert_close(found, expected)
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(weight.grad, sum(each.get_parameter(name).grad for each in alone))
    for name in ("1.running_mean", "1.running_var"):
        torch.testing.assert_close(ours.get_buffer(name), sum(each.get_buffer(name) for each in alone) / 16)


def test_a_chunk_that_another_thread_replays_stays_alone():
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def backward(loss):
        with Watch() as watch:
            loss.backward()
        return watch.collectives

    with rank_among(2), distributed.alone(), ThreadPoolExecutor(1) as thread:
        loss = encode_in_chunks(network, network, torch.randn(8, 2), 2).square().sum()
        assert not thread.submit(backward, loss).result()


def test_at_rest_products_are_true_float32_too_and_the_users_switch_comes_back():
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    with frozen(nn.Identity()):
        within = matmul.fp32_precision, conv.fp32_precision
    after, matmul.fp32_precision = matmul.fp32_precision, before
    assert (*within, after) == ("ieee", "ieee", "tf32")
