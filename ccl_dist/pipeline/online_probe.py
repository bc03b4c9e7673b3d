"""The cheap probe that `eval.every` runs during training."""

from collections.abc import Callable

import numpy as np
import torch

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.data.loaders import ArrayLoader
from ccl_dist.data.splits import Split
from ccl_dist.evaluation.assessment import Embedded, quick_readings, rows_to_embed
from ccl_dist.pipeline.assembly import Parts
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Feed

ROWS = 2000


def online_probe(config: Config, parts: Parts, feed: Feed) -> Callable[[], dict[str, float]]:
    chosen = rows_to_embed(parts.manifest, config, ROWS)
    train, val = chosen[Split.TRAIN], chosen[Split.VAL]
    # Kept in memory, since the loader will be in the middle of an epoch.
    inputs = torch.cat(list(feed.loader.batches([train, val]))).numpy()
    kept = Feed(ArrayLoader(inputs), feed.views, feed.seed, feed.device)

    def validate() -> dict[str, float]:
        x = embed(parts.encoder, kept, np.arange(len(inputs)), rows_at_a_time(config.train))
        if not distributed.is_main():
            return {}
        return quick_readings(Embedded(train, x[: len(train)]), Embedded(val, x[len(train) :]), parts.manifest, config)

    return validate
