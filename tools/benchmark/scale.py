"""Checking, packing and one epoch of synthetic 32 px JPEG files with a narrow conv net, once for each size."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from tools.benchmark.memory import resident
from tools.benchmark.ours import image_settings, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table


def measure(settings: list[str]) -> tuple[float, float, int, int]:
    """Seconds until the first step and for the rest of the epoch; the peak bytes, and the private ones at the end."""
    from ccl_dist.data.image_cache import choose_backend

    choose_backend("auto")  # importing FFCV takes as long as packing thousands of images
    start = time.perf_counter()
    with trainer_of("images", settings) as trainer:
        take_steps(trainer, 1)
        packed = time.perf_counter()
        take_steps(trainer, trainer.sampler.steps_per_epoch - 1)
        return packed - start, time.perf_counter() - packed, resident("VmHWM"), resident("RssAnon")


def run(bench: Bench) -> Table:
    rows = []
    for count in (bench.size(20_000, 300), bench.size(200_000, 600)):
        settings = [*image_settings(replace(bench, images=None), count, 32), "model.width=8", "train.batch_size=256"]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            packing, epoch, *memory = fresh.submit(measure, settings).result()
        rows.append([f"{count:,}", f"{packing:.1f}", f"{epoch:.1f}", *(f"{each / 1e6:,.0f}" for each in memory)])
    return ["images", "checking and packing, s", "epoch, s", "peak MB, with the mapped pack", "private MB"], rows
