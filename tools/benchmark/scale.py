"""Synthetic 32 px JPEG files with a sheet, once for each size. Imports, and what 2,000 images take, are not counted."""

import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from ccl_dist.core.config_files import load_config
from ccl_dist.runs.run import pack
from ccl_dist.runs.run import run as train
from tools.benchmark.fresh import Cost, cost_of
from tools.benchmark.ours import own_photos
from tools.benchmark.timing import Bench, Table

QUICK = ["train.max_steps=10", "train.batch_size=64", "eval.every=0", "eval.report=false", "eval.leakage=false"]
FEATURES = 768
"""As many features as DINOv2-small gives: its class token beside the mean of its patches."""


def until_a_few_steps(preset: str, settings: list[str]) -> None:
    """Run `ccl train` as rank 0 does, and stop before the evaluation."""
    with patch("ccl_dist.training.fit.embed_splits", side_effect=InterruptedError), suppress(InterruptedError):
        train(load_config(preset, settings))


def write_network(folder: Path) -> None:
    """Write the cheapest network that has `FEATURES` features."""
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "patch_size": 8, "image_size": 8}
    ViTModel(ViTConfig(hidden_size=FEATURES // 2, **sizes)).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)


def costs(bench: Bench, count: int) -> dict[str, Cost]:
    """Measure each stage of working with `count` images, each in a fresh process."""
    folder = bench.scratch / f"scale {count}"
    photos = f"{folder.name}/photos"
    data = [*own_photos(bench, photos, range(count), 32), f"data.cache_dir={folder / 'cache'}", *QUICK]
    plain = [*data, "data.image_size=32", "model.width=8"]
    stages = {}
    stages["packing"] = cost_of(partial(pack, [load_config("images", plain)]))
    stages["start"] = cost_of(partial(until_a_few_steps, "images", [*plain, f"out={folder / 'run'}"]))

    own_photos(bench, photos, range(count, count + count // 100), 32)
    stages["adding"] = cost_of(partial(pack, [load_config("images", plain)]))

    adapting = [*data, f"model.encoder={bench.scratch / 'network'}", "data.image_size=8", "model.train_blocks=1"]
    cost_of(partial(pack, [load_config("images-adapt", adapting)]))
    adapting.append(f"out={folder / 'adapt'}")
    stages["features"] = cost_of(partial(until_a_few_steps, "images-adapt", adapting))
    stages["evaluation"] = cost_of(partial(train, load_config("images-adapt", adapting)))
    shutil.rmtree(folder)
    print(f"{count:,} images: {stages}", file=sys.stderr, flush=True)
    return stages


def figures(stages: dict[str, Cost], base: dict[str, Cost], more: int) -> dict[str, float]:
    """Return one column of the table. `stages` had `more` images than `base`, whose costs are taken off."""
    extra = {name: minus(cost, base[name]) for name, cost in stages.items()}
    return {
        "first packing, microseconds an image": extra["packing"].seconds * 1e6 / more,
        "its peak memory, bytes an image": extra["packing"].peak_bytes / more,
        "adding 1%, as a percentage of that time": 100 * stages["adding"].seconds / stages["packing"].seconds,
        "a later start, CPU microseconds an image": extra["start"].cpu_seconds * 1e6 / more,
        "its private memory, bytes an image": extra["start"].private_bytes / more,
        "its peak memory with mapped files, bytes an image": extra["start"].peak_bytes / more,
        f"`adapt` on {FEATURES} features, peak MB": extra["features"].peak_bytes / 1e6,
        "with rank 0's evaluation, peak MB": extra["evaluation"].peak_bytes / 1e6,
        "that evaluation, seconds": stages["evaluation"].seconds - stages["features"].seconds,
    }


def minus(cost: Cost, base: Cost) -> Cost:
    return Cost(*(whole - part for whole, part in zip(cost, base, strict=True)))


def run(bench: Bench) -> Table:
    bench = replace(bench, images=None)
    write_network(bench.scratch / "network")
    few = bench.size(2000, 100)
    base = costs(bench, few)
    counts = (bench.size(100_000, 300), bench.size(1_000_000, 600))
    columns = [figures(costs(bench, count), base, more=count - few) for count in counts]
    rows = [[name, *(f"{column[name]:,.1f}" for column in columns)] for name in columns[0]]
    return ["images", *(f"{count:,}" for count in counts)], rows
