import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccl_dist.metrics.probes import Labelled
from ccl_dist.metrics.robustness import NEIGHBOURS, neighbour_tally, share_in_favour, tied_tally


def world(n, seed, by_class, by_group, classes=3, groups=4):
    rng = np.random.default_rng(seed)
    y, g = rng.integers(classes, size=n), rng.integers(groups, size=n)
    x = np.hstack([by_class * np.eye(classes)[y], by_group * np.eye(groups)[g]])
    return (x + rng.normal(size=x.shape)).astype(np.float32), y, g


@given(st.integers(0, 1000), st.integers(40, 600))
def test_the_tally_counts_as_the_definition_does(seed, n):
    x, y, g = world(n, seed, 1, 1)
    x, ids = x.astype(float), np.arange(n) // 2
    y[::7], g[::11] = -1, -1
    known, expected = np.flatnonzero((y >= 0) & (g >= 0)), np.zeros((n, 2), int)
    lengths = np.linalg.norm(x, axis=1)
    for row in known[:20]:
        others = known[ids[known] != ids[row]]
        for other in others[np.argsort(-x[others] @ x[row] / lengths[others])][:NEIGHBOURS]:
            expected[row] += [y[other] == y[row] and g[other] != g[row], y[other] != y[row] and g[other] == g[row]]
    found = neighbour_tally(x, y, g, ids)
    np.testing.assert_array_equal(found[known[:20]], expected[known[:20]])
    assert not found[(y < 0) | (g < 0)].any()


@pytest.mark.parametrize(("by_class", "by_group", "low", "high"), [(6, 0, 0.9, 1), (2, 8, 0, 0.2)])
def test_both_measures_tell_an_embedding_by_class_from_one_by_group(by_class, by_group, low, high):
    parts = [world(300, seed, by_class, by_group) for seed in range(3)]
    ids = np.arange(300)
    tied = tied_tally([(Labelled(x, y), g) for x, y, g in parts], 3, 4)
    assert (tied.sum(axis=1) == 2).all(), "each row is asked in the rotations that do not pair its class and group"
    for tally in (neighbour_tally(*parts[-1], ids), tied):
        found = share_in_favour(tally, ids)
        assert low <= found.low <= found.value <= found.high <= high


def test_too_few_rows_give_no_value():
    ids = np.arange(NEIGHBOURS)
    assert share_in_favour(neighbour_tally(*world(NEIGHBOURS, 0, 1, 1), ids), ids).value is None
