"""Checkpoints: safetensors files with a checksum, written atomically. The two newest are kept."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ccl_dist.core import migrations
from ccl_dist.core.console import log
from ccl_dist.core.errors import RunError, UserError
from ccl_dist.core.storage import FORMAT, check_format, fingerprint, write_bytes
from ccl_dist.methods.objective import Objective
from ccl_dist.nn.weights import storable

KEPT = 2
_BROKEN = (SafetensorError, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: dict[str, Tensor]
    extras: dict[str, Any]
    """Whatever else the loop needs, as JSON."""
    format: int = FORMAT

    @classmethod
    def capture(cls, step: int, objective: Objective, optimizer: torch.optim.Optimizer, **extras: Any) -> "Checkpoint":
        frozen = objective.frozen_weights()
        tensors = {f"model.{key}": value for key, value in objective.state_dict().items() if key not in frozen}
        names = _optimised_names(objective, optimizer)
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{names[index]}.{key}": value for key, value in state.items()}
        return cls(step, {key: storable(value) for key, value in tensors.items()}, extras)

    def restore(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        """The objective's frozen weights stay as they were loaded."""
        names, weights = _optimised_names(objective, optimizer), dict(objective.named_parameters())
        frozen = objective.frozen_weights()
        model = {name: value for name, value in objective.state_dict().items() if name in frozen}
        state: dict[int, dict[str, Tensor]] = {}
        for stored_name, value in migrations.checkpoint(self.format, self.tensors, names).items():
            owner, name = stored_name.split(".", 1)
            weight, _, key = name.rpartition(".")
            if owner == "model":
                model[name] = value
            elif weight in names:
                # A fused optimiser walks a weight and its state in memory order, so their layouts must agree.
                is_like_weight = value.shape == weights[weight].shape
                laid_out = torch.empty_like(weights[weight]).copy_(value) if is_like_weight else value
                state.setdefault(names.index(weight), {})[key] = laid_out
        objective.load_state_dict(model)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def checksum(self) -> str:
        names = sorted(self.tensors)
        contents = (self.tensors[name].reshape(-1).view(torch.uint8).numpy() for name in names)
        return fingerprint(self.step, self.extras, names, *contents)


class Writer(ThreadPoolExecutor):
    """Sums and writes checkpoints on a thread, one at a time, while training goes on."""

    def __init__(self, folder: Path) -> None:
        super().__init__(1)
        self._folder, self._pending = folder, self.submit(lambda: None)

    def start(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._pending = self.submit(write_checkpoint, self._folder, checkpoint)

    def wait(self) -> None:
        """Until the last checkpoint is on disk. If that failed, this raises."""
        self._pending.result()


def _optimised_names(module: nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """The parameters' names, in the order in which the optimiser numbers them."""
    names = {weight: name for name, weight in module.named_parameters()}
    return [names[weight] for group in optimizer.param_groups for weight in group["params"]]


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    header = {"format": FORMAT, "step": checkpoint.step, "extras": checkpoint.extras, "checksum": checkpoint.checksum()}
    path = folder / f"step-{checkpoint.step:09d}.safetensors"
    try:
        write_bytes(path, save(checkpoint.tensors, {"ccl_dist": json.dumps(header)}))
    except OSError as error:
        raise RunError(
            f"Could not write {path} ({error.strerror}). Earlier checkpoints are intact: make room, and run the "
            "same command again.",
            code="disk-full",
        ) from error
    for old in _newest_first(folder)[KEPT:]:
        old.unlink()


def newest_intact(folder: Path) -> Path | None:
    """Broken newer checkpoints are set aside, so that they never push a good one out."""
    for path in _newest_first(folder):
        try:
            read_checkpoint(path)
        except UserError:
            raise
        except _BROKEN as error:
            log.warning("%s is broken (%s); falling back to the checkpoint before it, or to the start.", path, error)
            path.replace(path.with_suffix(".broken"))
        else:
            return path
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["ccl_dist"])
        check_format(header["format"], path)
        tensors = {key: file.get_tensor(key).clone() for key in file.offset_keys()}
    checkpoint = Checkpoint(header["step"], tensors, header["extras"], header["format"])
    if checkpoint.checksum() != header["checksum"]:
        raise ValueError("its checksum does not match")
    return checkpoint


def restore(path: Path, objective: Objective, optimizer: torch.optim.Optimizer) -> Checkpoint:
    """Read the checkpoint at `path` into the objective and the optimiser."""
    try:
        checkpoint = read_checkpoint(path)
        checkpoint.restore(objective, optimizer)
    except UserError:
        raise
    except _BROKEN as error:
        raise UserError(
            f"{path} is broken ({error}). Take the checkpoint before it.", code="damaged-checkpoint"
        ) from error
    except RuntimeError as error:
        raise UserError(
            f"{path} holds other weights than this run's networks have. If your own term or encoder has changed, "
            "undo that, or choose another `out`.",
            code="weights-misfit",
        ) from error
    return checkpoint


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), reverse=True)
