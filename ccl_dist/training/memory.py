"""How much memory a run takes, and what to tell a user who has run out of it."""

import math
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ccl_dist.core.config import Config
from ccl_dist.core.errors import RunError


def peak_bytes(device: torch.device) -> int:
    """Return the most memory that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


@contextmanager
def naming_what_saves_memory(config: Config, ranks: int) -> Iterator[None]:
    """Turn running out of memory into one message with the settings that help."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_out_of_memory and "DefaultCPUAllocator" not in str(error):
            raise
        sentences = str(error).split(". ")
        cause = ". ".join(sentences[:2])[:200]
        raise RunError(
            f"The run is out of memory ({cause}). {_remedies(config, ranks)}", code="out-of-memory"
        ) from error


def _remedies(config: Config, ranks: int) -> str:
    """Return advice that names the settings which would still save memory."""
    train = config.train
    rows_of_a_rank = math.ceil(train.batch_size / ranks)
    rows = min(train.chunk_size or train.batch_size, rows_of_a_rank)
    settings = [f"train.chunk_size={rows // 2}"] if rows >= 4 else []
    if not train.activation_checkpoints:
        settings.append("train.activation_checkpoints=true")
    if not settings:
        return "Lower data.image_size, model.train_blocks or train.batch_size, with a new `out`."
    return (
        f"A rank encodes {rows} rows at a time. Add {' or '.join(settings)}, and the same command resumes with the "
        "same batches."
    )
