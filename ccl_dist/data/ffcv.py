"""Shards as FFCV files, and one FFCV loader over them all, with a guard for each way in which it fails silently."""

import queue
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from ccl_dist.data.shards import Mapped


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


@contextmanager
def beton(path: Path, most: int, size: int, encoding: str) -> Iterator[Callable[[bytes], int]]:
    """A `shards.Container` for up to `most` encoded images. FFCV opens the file, with its default `os_cache=True`.

    FFCV's writer makes the header and the tables. Its own workers would hang on any error, and outlive a killed parent.
    """
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    writer = DatasetWriter(str(path), {"image": RGBImageField(), "row": IntField()})
    writer.num_samples = most
    writer.prepare()
    writer.metadata_sm.unlink()  # the memory stays ours, and a kill now leaves nothing in /dev/shm
    allocations: list[tuple[int, int, int]] = []
    with path.open("r+b") as file:
        file.seek(writer.data_region_start)

        def append(record: bytes) -> int:
            start = file.tell()
            allocations.append((len(allocations), start, file.write(record)))
            return start

        yield append
    metadata = _metadata(writer.metadata_type, np.array([start for _, start, _ in allocations]), size, encoding)
    writer.metadata_sm.buf[: metadata.nbytes] = metadata.tobytes()
    writer.header["num_samples"] = len(allocations)
    writer.finalize(allocations)
    writer.metadata_sm.close()


def _metadata(dtype: np.dtype, pointers: Ints, size: int, encoding: str) -> np.ndarray:
    """FFCV's table of samples: how each image is stored and where, and its row."""
    from ffcv.fields.rgb_image import IMAGE_MODES

    metadata = np.zeros(len(pointers), dtype)
    images = metadata["f0"]
    images["mode"] = IMAGE_MODES["jpg" if encoding == "jpeg" else "raw"]
    images["height"] = images["width"] = size
    images["data_ptr"] = pointers
    metadata["f1"] = np.arange(len(pointers))
    return metadata


class _AcrossShards:
    """Takes the place of FFCV's memory manager, which knows one file. An image's pointer is its row."""

    def __init__(self, records: Mapped) -> None:
        located = records.located
        self.state = (records.addresses, located.shard, located.start, located.length)

    def compile_reader(self) -> Callable[..., Any]:
        from ffcv.pipeline.compiler import Compiler
        from ffcv.utils import cast_int_to_byte_ptr
        from numba import carray

        def read(row: int, state: Any) -> Any:
            addresses, shard, start, length = state
            return carray(cast_int_to_byte_ptr(addresses[shard[row]] + np.uint64(start[row])), length[row])

        return Compiler.compile(read)

    def schedule_epoch(self, batches: object) -> "_AcrossShards":
        return self

    def start_batch(self, batch: int) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


class FfcvReader:
    name = "ffcv"

    def __init__(self, records: Mapped, size: int, encoding: str) -> None:
        from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
        from ffcv.loader import Loader

        # Copying raw pixels takes less time than waking a thread pool.
        workers = min(torch.get_num_threads(), usable_cores()) if encoding == "jpeg" else 1
        pipelines = {"image": [SimpleRGBImageDecoder()], "row": [IntDecoder()]}
        loader = Loader(str(records.located.paths[0]), 1, workers, os_cache=True, seed=0, pipelines=pipelines)

        # It has opened the first shard. From here on, its samples are the rows of the dataset.
        metadata = _metadata(loader.reader.metadata_type, np.arange(len(records)), size, encoding)
        loader.reader.metadata = loader.graph.metadata = metadata
        loader.memory_manager = _AcrossShards(records)
        loader.graph.memory_read = loader.memory_manager.compile_reader()
        loader.generate_code()
        allocate = loader.graph.allocate_memory
        loader.graph.allocate_memory = lambda batch_size, _: _never_reused(allocate(batch_size, 1))
        self._loader, self._records = loader, records
        self._any_row = int(records.located.found.argmax())

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        for rows in batches:
            self._records.check(rows)
        # FFCV knows one batch size, so shorter batches are padded with some row and cut again.
        order = np.full((len(batches), max([1, *map(len, batches)])), self._any_row, np.uint64)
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
                    raise RunError("FFCV served other rows than planned. Set data.loader=memmap.", code="ffcv-failed")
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
                raise RunError(
                    "FFCV's loader thread died; its error is above. Try data.loader=memmap.", code="ffcv-failed"
                ) from None
