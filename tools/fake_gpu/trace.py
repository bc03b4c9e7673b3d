"""Trace one step of a config, on made-up data, as one rank of a world would take it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._dynamo.utils import counters

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import Request
from ccl_dist.core.errors import UserError
from ccl_dist.data.loader import DataLoader
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.nn.encoders import FOR_ROWS
from ccl_dist.runs.preparation import components_of
from ccl_dist.training.components import Components
from ccl_dist.training.loop import Trainer
from ccl_dist.training.runtime import Runtime
from ccl_dist.training.startup import start
from tools import synthetic
from tools.fake_gpu.device import GPU, fake_gpu, rank_among
from tools.fake_gpu.plain import plain_step
from tools.fake_gpu.watch import Watch

ROWS = 120


@dataclass(frozen=True)
class Counts:
    """What one step that is not logged asks of the GPU. The gradient's own all-reduce is in none of the counts."""

    operations: int
    collectives: int
    sent: int
    """The bytes that the collectives sent and received."""
    waits: int
    """How often the host waited for the GPU."""
    graphs: int
    """How many graphs were compiled, over the first two steps."""
    graph_breaks: int


def on_made_up_data(preset: str, overrides: Sequence[str], folder: Path) -> Config:
    """Return the config with made-up data in `folder`. Any teacher becomes a tiny one, as it has no part in a step."""
    request = Request.of(preset, overrides)
    config = request.config
    data = {"cache_dir": folder / "cache", "loader": "memmap", "skew": None, "positive": None, "split_column": None}
    if config.model.encoder in FOR_ROWS and not config.model.backbone:
        synthetic.people(5 * ROWS).to_csv(folder / "people.csv", index=False)
        data |= {"source": "table", "path": folder / "people.csv", "sensitive": "sex", "label": "repaid"}
    else:
        sheet = synthetic.image_folder(folder / "images", ROWS)
        data |= {"source": "images", "path": sheet.parent, "sheet": sheet, "sensitive": "site", "label": "bright"}
    settings = {f"data.{key}": value for key, value in data.items()} | {"out": folder / "run"}
    if config.recipe.has("distillation"):
        synthetic.tiny_dinov2(folder / "teacher", width=config.hide.outputs + config.hide.outputs % 2)
        settings |= {"distill.teacher": str(folder / "teacher"), "distill.teacher_size": 16}
    return request.but(settings).config


@contextmanager
def tracing(config: Config, backend: str = "aot_eager") -> Iterator["Tracer"]:
    """Yield a `Tracer` for the config. Whatever is compiled meanwhile is only traced, and its graphs run as they are.

    The `backend` "eager" traces no backward pass, which takes half the time and finds the same graph breaks.
    """
    if not config.recipe.trains:
        raise UserError(f"method={config.method} takes no step. Choose one that trains.", code="nothing-to-train")
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        components = components_of(config)
        yield Tracer(components, start(components, torch.device("cpu"))[0])


@dataclass(frozen=True)
class Tracer:
    """Takes steps of one config on the fake GPU, for any number of ranks."""

    components: Components
    loader: DataLoader

    def counts(self, ranks: int, precision: str = "bf16", rows: int | None = None) -> Counts:
        """Count one of our steps, on a batch of so many `rows`, or else on a full one."""
        torch._dynamo.reset()
        counters.clear()
        with self.trainer(ranks, precision) as trainer:
            batches = trainer.loader.batches(self.plan(rows), 0, 2)
            ours = _watch_the_second(lambda: trainer.take_step(next(batches)))
        return Counts(
            operations=ours.operations.total(),
            collectives=ours.collectives.total(),
            sent=ours.sent,
            waits=ours.waits,
            graphs=counters["stats"]["unique_graphs"],
            graph_breaks=counters["graph_break"].total(),
        )

    def plain_operations(self, ranks: int, precision: str = "bf16") -> int:
        """Count the operations in one step of a plain PyTorch loop."""
        with self.trainer(ranks, precision) as trainer:
            rows = max(1, trainer.settings.batch_size // ranks)
            step = plain_step(trainer, rows, self.components.networks.input_shape)
            return _watch_the_second(step).operations.total()

    @contextmanager
    def trainer(self, ranks: int, precision: str = "bf16") -> Iterator[Trainer]:
        """Yield a trainer that is on the fake GPU, in the last phase of its schedule."""
        views: Any = self.loader.views
        if getattr(views, "donors", None) is not None:
            views = replace(views, donors=views.donors.to(GPU), columns=views.columns.to(GPU))
        if hasattr(views, "fused"):
            views = replace(views, fused=self.components.config.train.compile)
        loader = replace(self.loader, device=GPU, views=views)
        parts = self.components
        with rank_among(ranks), fake_gpu():
            trainer = Trainer(parts.objective, loader, parts.sampler, parts.config.train, Runtime(GPU), precision)
            trainer.objective.phase = -1
            trainer.total = 10**9
            yield trainer

    def plan(self, rows: int | None = None) -> BatchSampler:
        """Return a sampler of batches of so many `rows`, or else of the config's size. The few made-up rows repeat."""
        size = rows or self.components.config.train.batch_size
        real = self.components.sampler
        repeated: Ints = np.resize(np.concatenate(real.epoch(0)), size)
        return BatchSampler(repeated, repeated, size, seed=0, rank_shares=real.rank_shares)


def _watch_the_second(step: Callable[[], object]) -> Watch:
    """Take two steps and return the second's counts. The first also compiles, and makes the optimiser's state."""
    for _ in range(2):
        with Watch() as watch:
            step()
    return watch
