from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from sklearn.metrics import normalized_mutual_info_score

from ccl_dist.core.errors import code_of
from ccl_dist.metrics.clustering import cluster_warnings, score_clusters
from ccl_dist.tables.categories import MISSING, Categories
from tests.helpers import assert_reported


def scores(clusters, confidence, groups, labels=None, k=3):
    groups, labels = (None if c is None else Categories(c, tuple("abc"[: c.max() + 1])) for c in (groups, labels))
    return score_clusters(clusters, confidence, k, groups, labels, np.arange(len(clusters)))


@given(st.integers(0, 999), st.integers(2, 3))
def test_each_score_equals_its_definition(seed, n_groups):
    rng = np.random.default_rng(seed)
    y, groups, confidence = rng.integers(3, size=150), rng.integers(n_groups, size=150), rng.uniform(0.4, 1, 150)
    clusters = rng.permutation(3)[np.where(rng.random(150) < 0.7, y, rng.integers(3, size=150))]
    right = max((np.array(order)[clusters] == y for order in permutations(range(3))), key=np.sum)
    counts = pd.crosstab(clusters, groups).to_numpy()
    expected = {
        "acc": right.mean(),
        "nmi": normalized_mutual_info_score(y, clusters),
        "balance": min(min(row) / max(row) for row in counts),
        "mnce": min(map(entropy, counts)) / entropy(counts.sum(axis=0)),
        "di": max(map(np.ptp, counts / counts.sum(axis=0))),
        "conf_diff": np.ptp([confidence[groups == g].mean() for g in range(n_groups)]),
        "eod": np.mean([np.ptp([right[(y == c) & (groups == g)].mean() for g in range(n_groups)]) for c in range(3)]),
    }
    found = scores(clusters, confidence, groups, y)
    assert {name: each.value for name, each in found.items()} == pytest.approx(expected)
    assert all(each.low <= each.value <= each.high for each in found.values())


def test_rows_without_a_group_or_a_label_count_only_where_they_can():
    clusters, groups = np.array([0, 0, 1, 1, 1, 0]), np.array([0, 1, 0, 1, MISSING, MISSING])
    found = scores(clusters, np.ones(6), groups, np.array([1, 1, 0, 0, 1, MISSING]), k=2)
    assert (found["balance"].value, found["di"].value, found["acc"].value) == (1, 0, 0.8)
    assert scores(clusters, np.ones(6), groups, k=2)["acc"].reason == "no label was given"


def test_empty_and_collapsed_clusters_are_reported():
    assert list(cluster_warnings(np.arange(300) % 3, 3)) == []
    collapsed, empty, nearly = list(cluster_warnings(np.array([0] * 299 + [2]), 3))
    assert_reported(collapsed, "one-cluster", "cluster 0")
    assert [(code_of(line), line[-4:]) for line in (empty, nearly)] == [("empty", "[1]."), ("nearly-empty", "[2].")]
    assert scores(np.arange(40) % 2, np.ones(40), np.arange(40) // 20)["balance"].value == 0
