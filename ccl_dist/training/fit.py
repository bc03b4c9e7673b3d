"""The one `fit`: under the command line, on any number of ranks, and in `FairEncoder`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ccl_dist.core.arrays import Rows
from ccl_dist.core.errors import RunError, Stopped
from ccl_dist.data.loader import DataLoader
from ccl_dist.data.store import ImageStore
from ccl_dist.metrics.scored import Embeddings
from ccl_dist.model.model import Model
from ccl_dist.nn import distributed
from ccl_dist.nn.batch_norm import global_statistics
from ccl_dist.nn.tuning import merge_adapters
from ccl_dist.training.components import Components, sampler_of
from ccl_dist.training.embedding import KeptParts, embed_splits
from ccl_dist.training.loop import Callback
from ccl_dist.training.runtime import Runtime
from ccl_dist.training.startup import start

RECALIBRATION_BATCHES = 50


class Fitted(NamedTuple):
    """What `fit` returns on rank 0: the model, and what its evaluation needs."""

    model: Model
    embedded: Embeddings
    """The encoder's output for the rows that the task type asked for, by split."""
    loader: DataLoader
    untouched: Rows | None
    """The features [rows, dim] that a pretrained network gave before it was trained, if one was."""
    kept: KeptParts | None
    """The copy of `embedded` in the cache, if there is one. Whoever has written the results removes it."""


def fit(
    components: Components, runtime: Runtime, callbacks: Sequence[Callback] = (), store: ImageStore | None = None
) -> Fitted | None:
    """Train the encoder, embed the rows, and fit the stages after it. Every rank calls it; rank 0 gets the model.

    The task type, `components.task`, chooses those rows and fits those stages. `store` is the cache of images, by
    default the one that the config names. If it is given, the images' embeddings outlast a stop there. `fit` raises
    `Stopped` if a callback on any rank asks to stop.
    """

    def stop_if_asked() -> None:
        is_asked_here = any(callback.wants_stop() for callback in callbacks)
        if any(distributed.all_objects(is_asked_here)):
            raise Stopped

    is_main = distributed.is_main()
    loader, prepared = start(components, runtime.device, store)
    with ExitStack() as fitting_contexts:
        for callback in callbacks:
            fitting_contexts.enter_context(callback.fitting(loader))
        if components.objective:
            components.trainer(loader, runtime).train(callbacks)
            merge_adapters(components.networks.live)
            if needs_recalibration(components):
                recalibrate(components, loader)
        reader = prepared.served_pixels or loader.reader  # the images as the finished model will read them
        kept = KeptParts.of(components, store) if store and prepared.pixels and is_main else None
        embedded = embed_splits(components, replace(loader, reader=reader, stop_if_asked=stop_if_asked), kept)
        runtime.leave()  # from here on, rank 0 works alone
    if not is_main:
        return None
    stop_if_asked()
    if not all(np.isfinite(part.x.sum(dtype=float)) for part in embedded.values()):
        raise RunError(
            "The encoder's output is not finite: training diverged. Lower train.lr, with a new `out`.", code="diverged"
        )
    model = Model([*components.stages(), *components.task.fit(embedded, components.objective)])
    untouched = None if components.networks.has_frozen_backbone else prepared.untouched
    return Fitted(model, embedded, loader, untouched, kept)


def needs_recalibration(components: Components) -> bool:
    """Tell whether BatchNorm's running statistics must be taken again after training.

    After batches of one group each, they describe only the last few groups.
    """
    encoder = components.networks.encoder
    has_statistics = any(isinstance(module, _BatchNorm) for module in encoder.modules())
    return components.config.train.batches == "one-group" and has_statistics and not encoder.keeps_statistics


def recalibrate(components: Components, loader: DataLoader) -> None:
    """Take the encoder's running statistics again, on mixed batches."""
    sampler = sampler_of(components.data, components.config, mixed=True)
    mixed = loader.batches(sampler, 0, RECALIBRATION_BATCHES)
    with global_statistics():
        torch.optim.swa_utils.update_bn((batch.views.flatten(0, 1) for batch in mixed), components.networks.encoder)
