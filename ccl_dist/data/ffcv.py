"""Shards as FFCV files, and one FFCV loader over them all, with a guard for each way in which it fails silently.

A pack is a dataset's images in shards, and a record is the bytes of one image there. `shards.py` describes both
`Mapped`, which gives the record of each row of a dataset, and `Container`. FFCV calls its file format beton.
"""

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
    """Import FFCV, and return why that fails, or None if it works. Call this before anything else in this module.

    It also patches FFCV, so that it leaves torch's threads and the GPUs alone.
    """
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
    """Write an FFCV file of up to `most` encoded images. This is a `shards.Container`.

    It yields a function that appends one image and returns where that starts in the file. The images are squares of
    `size` pixels a side, and their `encoding` is "jpeg" or "raw".

    FFCV can open the file with its default `os_cache=True`. Its writer makes only the header and the tables, since
    its own workers would hang on any error, and outlive a killed parent.
    """
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    writer = DatasetWriter(str(path), {"image": RGBImageField(), "row": IntField()})
    writer.num_samples = most
    writer.prepare()
    writer.metadata_sm.unlink()  # the memory stays ours, and a kill now leaves nothing in /dev/shm
    allocations: list[tuple[int, int, int]] = []  # each record's number, start and length
    with path.open("r+b") as file:
        file.seek(writer.data_region_start)

        def append(record: bytes) -> int:
            start = file.tell()
            length = file.write(record)
            allocations.append((len(allocations), start, length))
            return start

        yield append
    starts = np.array([start for _, start, _ in allocations])
    metadata = _metadata(writer.metadata_type, starts, size, encoding)
    writer.metadata_sm.buf[: metadata.nbytes] = metadata.tobytes()
    writer.header["num_samples"] = len(allocations)
    writer.finalize(allocations)
    writer.metadata_sm.close()


def _metadata(dtype: np.dtype, pointers: Ints, size: int, encoding: str) -> np.ndarray:
    """Return FFCV's table of samples, which says how and where each image is stored, and gives its row.

    `pointers` [images] are what FFCV hands its memory manager to get each image: offsets in a file, or else rows.
    """
    from ffcv.fields.rgb_image import IMAGE_MODES

    metadata = np.zeros(len(pointers), dtype)
    images = metadata["f0"]  # FFCV names the fields by position: f0 is "image", and f1 is "row"
    images["mode"] = IMAGE_MODES["jpg" if encoding == "jpeg" else "raw"]
    images["height"] = images["width"] = size
    images["data_ptr"] = pointers
    metadata["f1"] = np.arange(len(pointers))
    return metadata


class _AcrossShards:
    """A stand-in for FFCV's memory manager, which knows only one file. Here an image's pointer is its row."""

    def __init__(self, records: Mapped) -> None:
        located = records.located
        self.state = (records.addresses, located.shard, located.start, located.length)

    def compile_reader(self) -> Callable[..., Any]:
        """Return the compiled function with which FFCV gets the bytes of a row's record."""
        from ffcv.pipeline.compiler import Compiler
        from ffcv.utils import cast_int_to_byte_ptr
        from numba import carray

        def read(row: int, state: Any) -> Any:
            addresses, shard, start, length = state
            address = addresses[shard[row]] + np.uint64(start[row])
            return carray(cast_int_to_byte_ptr(address), length[row])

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
    """A `loader.Reader` that serves all shards of a pack through one FFCV loader."""

    name = "ffcv"

    def __init__(self, records: Mapped, size: int, encoding: str) -> None:
        from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
        from ffcv.loader import Loader

        # Copying raw pixels takes less time than waking a thread pool.
        workers = min(torch.get_num_threads(), usable_cores()) if encoding == "jpeg" else 1
        pipelines = {"image": [SimpleRGBImageDecoder()], "row": [IntDecoder()]}
        first_shard = str(records.located.paths[0])
        loader = Loader(first_shard, batch_size=1, num_workers=workers, os_cache=True, seed=0, pipelines=pipelines)

        # The loader has opened the first shard. From here on, its samples are the rows of the dataset.
        metadata = _metadata(loader.reader.metadata_type, np.arange(len(records)), size, encoding)
        loader.reader.metadata = loader.graph.metadata = metadata
        loader.memory_manager = _AcrossShards(records)
        loader.graph.memory_read = loader.memory_manager.compile_reader()
        loader.generate_code()
        allocate = loader.graph.allocate_memory
        loader.graph.allocate_memory = lambda batch_size, _: _never_reused(allocate(batch_size, 1))
        self._loader = loader
        self._records = records
        self._padding_row = int(records.located.found.argmax())  # the first row that has a record

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        """Yield the uint8 images [rows, size, size, 3] of each batch of rows. To FFCV, the batches are one epoch."""
        for rows in batches:
            self._records.check(rows)
        # FFCV knows one batch size, so shorter batches are padded with some row and cut again.
        batch_size = max([1, *map(len, batches)])
        order = np.full((len(batches), batch_size), self._padding_row, np.uint64)
        for padded, rows in zip(order, batches, strict=True):
            padded[: len(rows)] = rows
        loader = self._loader
        loader.batch_size = batch_size
        # FFCV takes the epoch's length from `first_traversal_order`, so a stale one would cut the epoch short.
        loader.traversal_order.indices = loader.first_traversal_order = order.ravel()
        epoch = iter(loader)
        try:
            for rows in batches:
                images, served_rows = _next_batch(epoch)  # `served_rows` is [batch_size, 1]
                if not np.array_equal(served_rows[: len(rows), 0], rows):
                    raise RunError("FFCV served other rows than planned. Set data.loader=memmap.", code="ffcv-failed")
                yield torch.from_numpy(images[: len(rows)])
        finally:
            epoch.close()
            with suppress(queue.Empty):  # wakes the thread if it waits for room
                epoch.output_queue.get_nowait()


def _never_reused(buffers: Any) -> Any:
    """Replace FFCV's rings of buffers, from which we would have to copy, by rings with a new buffer at every turn."""
    if isinstance(buffers, dict):
        return {key: _never_reused(ring) for key, ring in buffers.items()}
    return _Fresh(buffers[0]) if isinstance(buffers, np.ndarray) else buffers


@dataclass(frozen=True)
class _Fresh:
    """A ring of buffers in which every slot is a new array with the shape and type of `like`."""

    like: np.ndarray

    def __getitem__(self, slot: int) -> np.ndarray:
        return np.empty_like(self.like)


def _next_batch(epoch: Any) -> tuple[Any, Any]:
    """Return the next images and their rows. A plain `next(epoch)` would wait forever if FFCV's thread had died."""
    while True:
        alive = epoch.is_alive()
        try:
            _slot, images_and_rows = epoch.output_queue.get(timeout=1)
            return images_and_rows
        except queue.Empty:
            if not alive:
                raise RunError(
                    "FFCV's loader thread died; its error is above. Try data.loader=memmap.", code="ffcv-failed"
                ) from None
