"""The cheap probe that `eval.every` runs during training."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from ccl_dist import distributed
from ccl_dist.data.loaders import ArrayLoader
from ccl_dist.data.splits import Split
from ccl_dist.evaluation.figures import HEADLINE
from ccl_dist.fitting.assessment import score
from ccl_dist.fitting.embedded import Embedded
from ccl_dist.fitting.goals import Probing
from ccl_dist.fitting.parts import Parts
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Feed
from ccl_dist.training.hooks import Readings

ROWS = 2000


def online_probe(parts: Parts, feed: Feed) -> Callable[[], Readings]:
    goal = cast(Probing, parts.goal)  # a clustering refuses eval.every
    chosen = goal.rows(ROWS)
    train, val = chosen[Split.TRAIN], chosen[Split.VAL]
    # Kept in memory, since the loader will be in the middle of an epoch.
    inputs = torch.cat(list(feed.loader.batches([train, val]))).numpy()
    kept = Feed(ArrayLoader(inputs), feed.views, feed.seed, feed.device)

    def validate() -> Readings:
        x = embed(parts.network, kept, np.arange(len(inputs)), rows_at_a_time(parts.recipe.train))
        if not distributed.is_main():
            return {}
        return _readings(goal, Embedded(train, x[: len(train)]), Embedded(val, x[len(train) :]))

    return validate


def _readings(goal: Probing, train: Embedded, val: Embedded) -> Readings:
    readings = {}
    for task in goal.tasks:
        figures = score(task.name, val.rows, task.probe("linear", train, val).probabilities(val.x), goal.data).figures
        for metric in HEADLINE:
            if (value := figures[metric].value) is not None:
                readings[f"validation/{task.name}/{metric}"] = value
    return readings
