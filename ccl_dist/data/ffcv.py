"""The image cache as an FFCV file, with a guard for each way in which FFCV 1.0.2 fails silently."""

import queue
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import RunError
from ccl_dist.core.machine import usable_cores
from ccl_dist.data.images import JPEG_QUALITY, Pixels
from ccl_dist.data.loader import check_rows


@cache
def import_fault() -> str | None:
    """Import FFCV, or say why that fails. Nothing else here may run before it."""
    threads = torch.get_num_threads()
    try:
        from ffcv.loader import epoch_iterator
        from ffcv.pipeline import compiler
    except (ImportError, OSError) as error:
        return f"it fails to import ({error})"
    finally:
        torch.set_num_threads(threads)
    # FFCV resets torch's thread count on import, and again from its own thread at every epoch.
    compiler.ch = SimpleNamespace(set_num_threads=lambda _: None)
    epoch_iterator.IS_CUDA = False  # or every rank's loader thread opens streams on GPU 0, with nothing to send
    return None


def write(path: Path, images: Iterable[tuple[int, Pixels]], count: int, size: int, encoding: str) -> None:
    """Drive FFCV's writer in this process: its own workers hang on any error, and outlive a killed parent."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.memory_allocator import MemoryAllocator
    from ffcv.writer import MIN_PAGE_SIZE, DatasetWriter, handle_sample

    image = RGBImageField("jpg" if encoding == "jpeg" else "raw", jpeg_quality=JPEG_QUALITY)
    fields = {"image": image, "row": IntField()}
    page = max(MIN_PAGE_SIZE, 1 << (192 * size**2).bit_length())  # no image straddles two, so keep them roomy
    writer = DatasetWriter(str(path), fields, page_size=page)
    writer.num_samples = count
    writer.prepare()
    writer.metadata_sm.unlink()  # the memory stays ours, and a kill now leaves nothing in /dev/shm
    metadata = np.zeros(count, writer.metadata_type)
    allocator = MemoryAllocator(str(path), writer.data_region_start, page)
    with allocator:
        for position, pixels in images:
            handle_sample((pixels, position), position, metadata.dtype.names, metadata, allocator, fields)
    writer.metadata_sm.buf[: metadata.nbytes] = metadata.tobytes()
    writer.finalize(allocator.allocations)
    writer.metadata_sm.close()


class FfcvReader:
    name = "ffcv"

    def __init__(self, path: Path, count: int, size: int, encoding: str) -> None:
        from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
        from ffcv.loader import Loader

        # Copying raw pixels takes less time than waking a thread pool.
        workers = min(torch.get_num_threads(), usable_cores()) if encoding == "jpeg" else 1
        pipelines = {"image": [SimpleRGBImageDecoder()], "row": [IntDecoder()]}
        self._loader = Loader(str(path), 1, num_workers=workers, os_cache=True, seed=0, pipelines=pipelines)
        self._count = count
        allocate = self._loader.graph.allocate_memory
        self._loader.graph.allocate_memory = lambda batch_size, _: _never_reused(allocate(batch_size, 1))

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        check_rows(batches, self._count)
        # FFCV knows one batch size, so shorter batches are padded with row 0 and cut again.
        order = np.zeros((len(batches), max([1, *map(len, batches)])), np.uint64)
        for padded, rows in zip(order, batches, strict=True):
            padded[: len(rows)] = rows
        loader = self._loader
        loader.batch_size = order.shape[1]
        # The first gives the order and the second the length; a stale second one would cut the epoch short.
        loader.traversal_order.indices = loader.first_traversal_order = order.ravel()
        epoch = iter(loader)
        try:
            for rows in batches:
                images, served = _next_batch(epoch)
                if not np.array_equal(served[: len(rows), 0], rows):
                    raise RunError(f"FFCV served other rows than planned. Delete {loader.fname} and run again.")
                yield torch.from_numpy(images[: len(rows)])
        finally:
            epoch.close()
            with suppress(queue.Empty):  # wakes the thread if it waits for room
                epoch.output_queue.get_nowait()


def _never_reused(buffers: Any) -> Any:
    """FFCV decodes into a ring of buffers, from which we would have to copy. This ring has a new one at every turn."""
    if isinstance(buffers, dict):
        return {key: _never_reused(each) for key, each in buffers.items()}
    return _Fresh(buffers[0]) if isinstance(buffers, np.ndarray) else buffers


@dataclass(frozen=True)
class _Fresh:
    like: np.ndarray

    def __getitem__(self, slot: int) -> np.ndarray:
        return np.empty_like(self.like)


def _next_batch(epoch: Any) -> tuple[Any, Any]:
    """`next(epoch)`, which would wait forever if the loader's thread had died."""
    while True:
        alive = epoch.is_alive()
        try:
            return epoch.output_queue.get(timeout=1)[1]
        except queue.Empty:
            if not alive:
                raise RunError("FFCV's loader thread died; its error is above. Try data.loader=memmap.") from None
