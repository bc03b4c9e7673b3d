"""A finished model on disk. A run folder holds one, and an export is a copy with a model card."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from ccl_dist.data.tables.features import Preprocessing
from ccl_dist.errors import UserError
from ccl_dist.evaluation.budget import BudgetHead
from ccl_dist.evaluation.erasure import Eraser
from ccl_dist.evaluation.probes import Probe
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.clusters import ClusterHead
from ccl_dist.models.encoders import Encoder, EncoderSpec
from ccl_dist.storage import read_json, sha256, write_bytes, write_json
from ccl_dist.training.checkpoints import storable

FORMAT = 1
ENCODER, PROBES, DESCRIPTION = ("encoder.safetensors", "probes.safetensors", "model.json")
BACKBONE = "backbone.safetensors"


class Description(BaseModel, frozen=True):
    encoder: EncoderSpec
    backbone: EncoderSpec | None = None
    preprocessing: Preprocessing | None
    """For tables."""
    decode_size: int | None
    """For images: the side of the centre square that files are decoded to, before the encoder's own size."""
    tasks: dict[str, tuple[str, ...]]
    """Each probe's classes."""

    @property
    def weight_files(self) -> list[str]:
        return [ENCODER, PROBES, *([BACKBONE] if self.backbone else [])]


@dataclass(frozen=True)
class Bundle:
    description: Description
    encoder: Encoder
    backbone: Backbone | None = None
    probes: dict[str, Probe | BudgetHead] = field(default_factory=dict)
    eraser: Eraser | None = None
    clusters: ClusterHead | None = None

    def write(self, folder: Path) -> None:
        for name, module in ((ENCODER, self.encoder.network), (BACKBONE, self.backbone)):
            if module is not None:
                weights = {key: storable(value) for key, value in module.state_dict().items()}
                write_bytes(folder / name, safetensors.torch.save(weights))
        parts: dict[str, dict[str, Any]] = {str(i): probe.to_arrays() for i, probe in enumerate(self.probes.values())}
        parts |= {"eraser": asdict(self.eraser)} if self.eraser else {}
        parts |= {"clusters": self.clusters.to_arrays()} if self.clusters else {}
        arrays = {f"{owner}.{name}": array for owner, part in parts.items() for name, array in part.items()}
        write_bytes(folder / PROBES, safetensors.numpy.save(arrays))
        checksums = {name: sha256(folder / name) for name in self.description.weight_files}
        write_json(
            folder / DESCRIPTION, {"format": FORMAT, **self.description.model_dump(mode="json"), "sha256": checksums}
        )

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} has no {DESCRIPTION}. Give an export, or the folder of a finished run.")
        stored = read_json(folder / DESCRIPTION, FORMAT)
        try:
            description = Description.model_validate(stored)
            for name in description.weight_files:
                if sha256(folder / name) != stored["sha256"][name]:
                    raise OSError(f"{name} does not match its checksum")
            encoder = Encoder(description.encoder)
            encoder.network.load_state_dict(safetensors.torch.load_file(folder / ENCODER))
            if backbone := Backbone(description.backbone) if description.backbone else None:
                backbone.load_state_dict(safetensors.torch.load_file(folder / BACKBONE))
            arrays = safetensors.numpy.load_file(folder / PROBES)
        except (ValidationError, SafetensorError, OSError, KeyError, RuntimeError) as error:
            raise UserError(f"The model in {folder} is damaged ({error}). Copy or export it again.") from error
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, array in arrays.items():
            owner, name = key.split(".", 1)
            parts[owner][name] = array
        heads = (parts[str(i)] for i in range(len(description.tasks)))
        probes = [BudgetHead.from_arrays(head) if "weights" in head else Probe.from_arrays(head) for head in heads]
        eraser = Eraser(**parts["eraser"]) if "eraser" in parts else None
        clusters = ClusterHead.from_arrays(parts["clusters"]) if "clusters" in parts else None
        by_task = dict(zip(description.tasks, probes, strict=True))
        return cls(description, encoder.eval(), backbone, by_task, eraser, clusters)
