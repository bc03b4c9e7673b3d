"""A run's model as it stands: finished, or at a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ccl_dist.core import plugins
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.core.run_folder import PLUGIN_CODE, RunFolder
from ccl_dist.model.heads import Heads
from ccl_dist.model.model import Model, load
from ccl_dist.nn.tuning import merge_adapters
from ccl_dist.runs import checkpoints
from ccl_dist.runs.preparation import components_of
from ccl_dist.training.clustering import Clustering
from ccl_dist.training.components import Components
from ccl_dist.training.fit import needs_recalibration, recalibrate
from ccl_dist.training.optimizers import build_optimizer
from ccl_dist.training.startup import build_loader, initialise_model, prepare_data


@dataclass(frozen=True)
class StoredRun:
    """A run folder, and which of its models is meant."""

    folder: RunFolder
    checkpoint: Path | None
    """The checkpoint that is meant, or None for the model that the run finished with."""

    @classmethod
    def at(cls, path: Path) -> "StoredRun":
        """Open a checkpoint or a run folder. A run that has not finished stands for its newest checkpoint."""
        if path.is_file() and path.match("step-[0-9]*.safetensors"):
            folder = RunFolder(path.absolute().parents[1])
            if folder.exists():
                return cls(folder, path)
        folder = RunFolder(path)
        if not folder.exists():
            raise UserError(
                f"{path} is not a run folder, nor a checkpoint in one. Give the `out` of a run.", code="no-run"
            )
        if folder.is_finished():
            return cls(folder, None)
        newest = checkpoints.newest_intact(path / "checkpoints")
        if newest is None:
            raise UserError(
                f"The run in {path} has not finished, and has saved no step. Run its command again.",
                code="unfinished-run",
            )
        return cls(folder, newest)

    @property
    def step(self) -> int:
        """How many steps the model that is meant has been trained for."""
        if self.checkpoint:
            return int(self.checkpoint.stem.removeprefix("step-"))
        return self.folder.status()["total"]

    def model(self, config: Config, trust_code: bool) -> Model:
        """Load the model.

        A checkpoint's model has no probe. It is built again from the run's `config`, so it needs the data, and
        is refused if the data or the pretrained weights have changed.
        """
        if self.checkpoint is None:
            return load(self.folder.path, trust_code=trust_code)
        for name in (config.data.source, *config.import_paths):
            plugins.refuse_untrusted(name, trust_code)
        components = components_of(config.model_copy(update={"out": self.folder.path}))
        stored = self.folder.status()["fingerprints"]
        for part, current in components.fingerprints.items():
            if part != PLUGIN_CODE and stored.get(part) != current:
                raise UserError(
                    f"The {part} of {self.folder.path} changed since it was trained. Restore that.", code="data-changed"
                )
        return _restored(components, self.checkpoint)


def _restored(components: Components, checkpoint: Path) -> Model:
    """Load the checkpoint into the components, and finish the model as `fit` would, but without heads."""
    objective = components.objective
    networks = components.networks
    cpu = torch.device("cpu")
    assert objective is not None
    if networks.has_frozen_backbone:  # the centre and scale of its features are in no checkpoint, so fit them again
        initialise_model(components, prepare_data(components, cpu))
    optimizer = build_optimizer(objective, components.config.train, networks.pretrained)
    checkpoints.restore(checkpoint, objective, optimizer)
    merge_adapters(networks.live)
    if needs_recalibration(components):
        recalibrate(components, build_loader(components, prepare_data(components, cpu), cpu))
    clusters = components.task.learnt(objective) if isinstance(components.task, Clustering) else None
    return Model([*components.stages(), clusters or Heads(classes={}, heads={})])
