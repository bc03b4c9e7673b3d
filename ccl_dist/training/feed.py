"""Plan, loader and views together: the batch of any step, and the plain inputs of any rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ccl_dist import distributed
from ccl_dist.data.loaders import Loader
from ccl_dist.data.plan import BatchPlan, Rows, Stream, generator, shares
from ccl_dist.data.views import Views
from ccl_dist.sending import send
from ccl_dist.training.transfer import to_device


@dataclass(frozen=True)
class Batch:
    """This rank's slice of one global batch."""

    views: Tensor
    """[2, own rows, ...]."""
    inputs: Tensor
    """[own rows, ...]: as they are stored or, under a backbone, its frozen features."""
    rows: Rows
    """The manifest rows of the whole global batch."""
    counts: list[int]
    """How many of them each rank holds."""
    step: int

    @property
    def own(self) -> slice:
        return distributed.own_rows(self.counts)

    @property
    def unit(self) -> str:
        """What to call a row."""
        return "images" if self.views.ndim == 5 else "rows"

    def gather(self, x: Tensor) -> Tensor:
        """[2, own rows, d] -> [all rows, 2, d], with gradients."""
        return distributed.gather_rows(x.transpose(0, 1), self.counts)


@dataclass(frozen=True)
class Feed:
    loader: Loader
    views: Views
    seed: int
    device: torch.device
    frozen_features: Tensor | None = None
    """[rows, dim]: what a backbone that is being fine-tuned gave at the start."""
    stop_if_asked: Callable[[], None] = lambda: None
    """All ranks call it together between the batches of long work that is not training."""

    def batches(self, plan: BatchPlan, start: int, stop: int) -> Iterator[Batch]:
        """The batches of steps start to stop - 1. Nothing here has state that a checkpoint would need."""
        step = start
        while step < stop:
            epoch, offset = divmod(step, plan.steps_per_epoch)
            for rows, counts, inputs in self.slices(plan.epoch(epoch)[offset : offset + stop - step]):
                rng = generator(self.seed, Stream.VIEWS, step)
                views = self.views(inputs, rng, rows, own := distributed.own_rows(counts))
                if self.frozen_features is not None:
                    inputs = send(self.frozen_features[rows[own]], self.device)
                yield Batch(views, inputs, rows, counts, step)
                step += 1

    def slices(self, plan: list[Rows]) -> Iterator[tuple[Rows, list[int], Tensor]]:
        """For each global batch: its rows, the ranks' shares, and this rank's stored inputs on the device."""
        counts = [shares(len(rows), distributed.world_size()) for rows in plan]
        own = [rows[distributed.own_rows(each)] for rows, each in zip(plan, counts, strict=True)]
        return zip(plan, counts, to_device(self.loader.batches(own), self.device), strict=True)
