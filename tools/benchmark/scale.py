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
FEATURES = 1536
"""As many as a ViT-B gives: its class token beside the mean of its patches."""


def until_a_few_steps(preset: str, settings: list[str]) -> None:
    """`ccl train` as rank 0 runs it, up to the evaluation."""
    with patch("ccl_dist.training.fit._embed", side_effect=InterruptedError), suppress(InterruptedError):
        train(load_config(preset, settings))


def write_network(folder: Path) -> None:
    """The cheapest that has so many features."""
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "patch_size": 8, "image_size": 8}
    ViTModel(ViTConfig(hidden_size=FEATURES // 2, **sizes)).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)


def costs(bench: Bench, count: int) -> dict[str, Cost]:
    folder, found = bench.scratch / f"scale {count}", {}
    data = [*own_photos(bench, f"{folder.name}/photos", range(count), 32), f"data.cache_dir={folder / 'cache'}", *QUICK]
    plain = [*data, "data.image_size=32", "model.width=8"]
    found["packing"] = cost_of(partial(pack, [load_config("images", plain)]))
    found["start"] = cost_of(partial(until_a_few_steps, "images", [*plain, f"out={folder / 'run'}"]))

    own_photos(bench, f"{folder.name}/photos", range(count, count + count // 100), 32)
    found["adding"] = cost_of(partial(pack, [load_config("images", plain)]))

    adapting = [*data, f"model.encoder={bench.scratch / 'network'}", "data.image_size=8", "model.train_blocks=1"]
    cost_of(partial(pack, [load_config("images-adapt", adapting)]))
    found["features"] = cost_of(partial(until_a_few_steps, "images-adapt", [*adapting, f"out={folder / 'adapt'}"]))
    found["evaluation"] = cost_of(partial(train, load_config("images-adapt", [*adapting, f"out={folder / 'adapt'}"])))
    shutil.rmtree(folder)
    print(f"{count:,} images: {found}", file=sys.stderr, flush=True)
    return found


def run(bench: Bench) -> Table:
    bench, few = replace(bench, images=None), bench.size(2000, 100)
    write_network(bench.scratch / "network")
    base, counts, columns = costs(bench, few), (bench.size(100_000, 300), bench.size(1_000_000, 600)), []
    for count in counts:
        found, more = costs(bench, count), count - few
        extra = {name: Cost(*(a - b for a, b in zip(found[name], base[name], strict=True))) for name in found}
        columns.append(
            {
                "first packing, microseconds an image": extra["packing"].seconds * 1e6 / more,
                "its peak memory, bytes an image": extra["packing"].peak_bytes / more,
                "adding 1%, as a percentage of that time": 100 * found["adding"].seconds / found["packing"].seconds,
                "a later start, CPU microseconds an image": extra["start"].cpu_seconds * 1e6 / more,
                "its private memory, bytes an image": extra["start"].private_bytes / more,
                "its peak memory with mapped files, bytes an image": extra["start"].peak_bytes / more,
                f"`adapt` on {FEATURES} features, peak MB": extra["features"].peak_bytes / 1e6,
                "with rank 0's evaluation, peak MB": extra["evaluation"].peak_bytes / 1e6,
                "that evaluation, seconds": found["evaluation"].seconds - found["features"].seconds,
            }
        )
    rows = [[name, *(f"{column[name]:,.1f}" for column in columns)] for name in columns[0]]
    return ["images", *(f"{count:,}" for count in counts)], rows
