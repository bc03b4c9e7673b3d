"""A row's split follows from its key, or its person's."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccl_dist.core.config import DataConfig
from ccl_dist.data.split_points import points_by_key
from ccl_dist.tables.splits import Split, draw_split
from tests.helpers import dataset
from tools import synthetic


def split_of(keys, **settings):
    data = DataConfig(**settings)
    return draw_split(pd.factorize(keys)[0], None, data, points_by_key(keys.astype(np.uint64), data.split_seed))


@given(st.integers(0, 2**32 - 1), st.integers(300, 900))
def test_a_key_keeps_its_split_among_any_others_in_any_order(seed, count):
    rng = np.random.default_rng(seed)
    keys, some = rng.integers(2**63, size=1000), rng.permutation(1000)[:count]
    np.testing.assert_array_equal(split_of(keys[some], split_seed=seed), split_of(keys, split_seed=seed)[some])


def test_the_shares_are_those_asked_for_and_the_seed_draws_others():
    keys = np.arange(100_000)  # as regular as keys can be
    np.testing.assert_allclose(np.bincount(split_of(keys)) / len(keys), [0.72, 0.08, 0.2], atol=0.005)
    is_tested_twice = (split_of(keys) == Split.TEST) & (split_of(keys, split_seed=1) == Split.TEST)
    assert is_tested_twice.mean() == pytest.approx(0.04, abs=0.003)


@given(st.integers(0, 2**32 - 1), st.integers(10, 200))
def test_folds_test_each_row_once_and_no_part_is_empty(seed, count):
    splits = np.stack([split_of(np.arange(count), split_seed=seed, fold=fold) for fold in range(5)])
    assert ((splits == Split.TEST).sum(axis=0) == 1).all()
    assert all(Split.TRAIN in split and Split.TEST in split for split in splits)
    assert count < 30 or all(Split.VAL in split for split in splits)


def test_appended_rows_move_no_row_of_a_table(table_run):
    people = synthetic.people(900)
    people[:650].to_csv("first.csv", index=False)
    people.to_csv("later.csv", index=False)
    first, later = (dataset(*table_run, f"data.path={name}.csv").split for name in ("first", "later"))
    np.testing.assert_array_equal(first, later[:650])
    assert np.bincount(later).tolist() == [648, 72, 180]
    assert len({tuple(hundred) for hundred in later.reshape(9, 100)}) == 9


@pytest.mark.parametrize("named", [["data.id_column=who"], []], ids=["named", "found"])
def test_a_person_keeps_their_split_when_their_rows_are_others(table_run, named):
    people = synthetic.people(400).assign(who=[f"Person {number}" for number in range(400)])
    rows = people.loc[people.index.repeat(3)].assign(amount=np.random.default_rng(0).normal(size=1200))
    splits = []
    for seed, share in ((0, 0.6), (1, 0.9)):
        (some := rows.sample(frac=share, random_state=seed)).to_csv("t.csv", index=False)
        splits.append(pd.Series(dataset(*table_run, "data.path=t.csv", *named).split, some.who))
    assert pd.concat(splits).groupby("who").nunique().max() == 1
