"""How a plan is cut into parts, and how its progress is counted."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from ccl_dist.data.sharing import SMALLEST_PART, Plan


@pytest.mark.parametrize(("count", "part_size"), [(1, 256), (700, 256), (40_000, 800), (1_000_000, 4000)])
def test_each_item_is_in_one_part_and_the_last_parts_are_small(count, part_size):
    parts = Plan.in_folder(Path("plans"), lambda: np.arange(count), part_size).parts
    np.testing.assert_array_equal(np.concatenate(parts), np.arange(count))
    assert len(parts[0]) == min(count, part_size)
    assert max(map(len, parts[-4:])) <= SMALLEST_PART


def test_a_part_counts_as_done_only_for_a_plan_that_is_cut_alike():
    def plan(part_size):
        return Plan.in_folder(Path("plans"), lambda: np.arange(100), part_size)

    (plan(10).folder / "0.done").touch()
    assert plan(10).is_done(0)
    assert not plan(20).is_done(0)


def test_another_workers_part_counts_as_soon_as_it_is_done_and_not_only_at_the_end():
    plan = Plan.in_folder(Path("plans"), lambda: np.arange(4), part_size=1)
    has_claimed, may_finish, has_finished, may_go_on = (Event() for _ in range(4))
    counted = []

    def tell_and_wait(told, awaited):
        told.set()
        assert awaited.wait(60)

    with ThreadPoolExecutor() as threads:
        other = threads.submit(
            plan.carry_out,
            work=lambda *_: tell_and_wait(has_claimed, may_finish),
            on_done=lambda _: tell_and_wait(has_finished, may_go_on),
        )
        assert has_claimed.wait(60)
        plan.carry_out(work=lambda *_: tell_and_wait(may_finish, has_finished), on_done=counted.extend)
        may_go_on.set()
        other.result()
    assert counted == [1, 0, 2, 3]
