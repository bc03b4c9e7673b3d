"""Stored inputs on their way to a GPU: read, pinned and copied ahead of the step that needs them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from ccl_dist.sending import send

T = TypeVar("T")


def to_device(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    if device.type == "cpu":  # a second thread would only take a core from the step
        yield from batches
        return
    copies = torch.cuda.Stream(device)

    def sent() -> Iterator[tuple[Tensor, torch.cuda.Event]]:
        torch.cuda.set_device(copies.device)  # a new thread starts on GPU 0, where the loader would pin its buffers
        for batch in batches:
            with torch.cuda.stream(copies):
                copy = send(batch, device)
            yield copy, copies.record_event()

    for batch, arrived in one_ahead(sent()):
        compute = torch.cuda.current_stream(device)
        compute.wait_event(arrived)  # the GPU waits; the host does not
        batch.record_stream(compute)  # or the next copy could reuse its memory while the step reads it
        yield batch


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, each made on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
