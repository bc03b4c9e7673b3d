"""Checkpoints: safetensors files with a checksum, written atomically. The two newest are kept.

The `objective` is the module that holds all that a run trains: the encoder, any projector, and the terms of the loss.
"""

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
"""The errors that reading a damaged checkpoint can raise."""


@dataclass(frozen=True)
class Checkpoint:
    """The state of training after a step.

    The tensors are named `model.<key of the state dict>` and `optimizer.<parameter's name>.<key of its state>`.
    """

    step: int
    tensors: dict[str, Tensor]
    extras: dict[str, Any]
    """Whatever else the loop needs, as JSON."""
    format: int = FORMAT

    @classmethod
    def capture(cls, step: int, objective: Objective, optimizer: torch.optim.Optimizer, **extras: Any) -> "Checkpoint":
        """Copy the state of the objective and the optimiser to the host, leaving out the frozen weights."""
        frozen = objective.frozen_weights()
        tensors = {f"model.{key}": value for key, value in objective.state_dict().items() if key not in frozen}
        names = _optimised_names(objective, optimizer)
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{names[index]}.{key}": value for key, value in state.items()}
        return cls(step, {key: storable(value) for key, value in tensors.items()}, extras)

    def restore(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        """Load this state into the objective and the optimiser. The frozen weights stay as they were loaded."""
        names = _optimised_names(objective, optimizer)
        weights = dict(objective.named_parameters())
        frozen = objective.frozen_weights()
        model_state = {name: value for name, value in objective.state_dict().items() if name in frozen}
        optimizer_state: dict[int, dict[str, Tensor]] = {}  # by the optimiser's number for a weight
        for stored_name, value in migrations.checkpoint(self.format, self.tensors, names).items():
            # `optimizer.encoder.weight.exp_avg` has the owner `optimizer`, the weight `encoder.weight` and the key
            # `exp_avg`. For the owner `model`, `name` is the whole key of the state dict.
            owner, name = stored_name.split(".", 1)
            weight_name, _, key = name.rpartition(".")
            if owner == "model":
                model_state[name] = value
            elif weight_name in names:
                weight_state = optimizer_state.setdefault(names.index(weight_name), {})
                weight_state[key] = _laid_out_like(weights[weight_name], value)
        objective.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})

    def checksum(self) -> str:
        names = sorted(self.tensors)
        contents = (self.tensors[name].reshape(-1).view(torch.uint8).numpy() for name in names)
        return fingerprint(self.step, self.extras, names, *contents)


class Writer(ThreadPoolExecutor):
    """Writes checkpoints, with their checksums, on a thread and one at a time, while training goes on."""

    def __init__(self, folder: Path) -> None:
        super().__init__(max_workers=1)
        self._folder = folder
        self._pending = self.submit(lambda: None)  # so that the first `wait` has something to wait for

    def start(self, checkpoint: Checkpoint) -> None:
        """Begin to write the checkpoint, as soon as the one before it is on disk."""
        self.wait()
        self._pending = self.submit(write_checkpoint, self._folder, checkpoint)

    def wait(self) -> None:
        """Wait until the last checkpoint is on disk. If writing it failed, raise that error."""
        self._pending.result()


def _optimised_names(module: nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """Return the parameters' names, in the order in which the optimiser numbers them.

    `torch.distributed.checkpoint.state_dict` does this renaming too, but it steps an optimiser that has no state yet,
    and needs the parameter groups, which a checkpoint does not hold.
    """
    names = {weight: name for name, weight in module.named_parameters()}
    return [names[weight] for group in optimizer.param_groups for weight in group["params"]]


def _laid_out_like(weight: Tensor, state: Tensor) -> Tensor:
    """Give `state` the weight's memory layout, since a fused optimiser walks the two in memory order.

    A state of another shape than the weight's, such as the count of steps, is returned as it is.
    """
    return torch.empty_like(weight).copy_(state) if state.shape == weight.shape else state


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Write the checkpoint into `folder`, and delete all but the `KEPT` newest."""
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
    """Return the newest checkpoint that can be read, if there is one.

    Broken newer ones are renamed to `.broken`, so that they never push a good one out.
    """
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
    """Read a checkpoint and verify its checksum. A damaged file raises one of the `_BROKEN` errors."""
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
