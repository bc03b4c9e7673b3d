import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ccl_dist.data.sampler import BatchSampler
from ccl_dist.nn.distributed import shares


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=5), st.integers(2, 40), st.sampled_from(["mixed", "one-group"])
)
def test_an_epoch_serves_every_row_once(sizes, batch_size, mode):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    plan = BatchSampler(3 * np.arange(len(groups)), groups, batch_size, seed=1, mode=mode)
    batches = plan.epoch(4)
    assert len(batches) == plan.steps_per_epoch
    assert sorted(np.concatenate(batches) // 3) == list(range(len(groups)))
    assert all(0 < len(batch) <= batch_size for batch in batches)
    if mode == "one-group":
        owners = [group for batch in batches for group in set(groups[batch // 3])]
        assert np.bincount(owners).tolist() == [math.ceil(size / batch_size) for size in sizes]


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        return np.concatenate(BatchSampler(np.arange(50), np.arange(50) % 2, 8, seed).epoch(epoch)).tolist()

    assert order(0, 1) == order(0, 1)
    assert len({tuple(order(seed, epoch)) for seed in range(3) for epoch in range(3)}) == 9


@given(st.integers(0, 100), st.integers(1, 16))
def test_ranks_share_a_batch_evenly(n, ranks):
    counts = shares(n, ranks)
    assert (sum(counts), len(counts)) == (n, ranks)
    assert max(counts) - min(counts) <= 1
