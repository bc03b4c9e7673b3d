"""The product's own parts, set up as a run sets them up."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pandas as pd
from PIL import Image

from ccl_dist.core.archives import list_files, read_each
from ccl_dist.core.config_files import load_config
from ccl_dist.runs.preparation import components_of
from ccl_dist.runs.replicas import start_runtime
from ccl_dist.training.loop import Trainer
from ccl_dist.training.startup import start
from tools import synthetic
from tools.benchmark.timing import Bench

SIMCLR_VIEWS = """views.crop_scale=[0.08,1] views.brightness=0.8 views.contrast=0.8 views.saturation=0.8 views.hue=0.2
views.greyscale=0.2""".split()
"""The defaults of lightly's SimCLRTransform, but for the blur."""


def jpeg_folder(bench: Bench, count: int, size: int) -> Path:
    """Return a folder of `count` JPEG files and their sheet.csv, at the final size, so no peer has to shrink them."""
    folder = bench.scratch / f"{count}x{size}"
    if folder.exists():
        return folder
    sheet = synthetic.image_folder(folder, count, size, "jpg")
    if bench.images:
        paths = [folder / name for name in pd.read_csv(sheet)["file"]]
        photos = [file for file in list_files(bench.images) if file.name.endswith(".jpg")][:count]
        if len(photos) < count:
            raise SystemExit(f"{bench.images} has {len(photos)} JPEG files, and this case needs {count}.")
        for position, content in read_each(photos):
            Image.open(io.BytesIO(content)).convert("RGB").resize((size, size)).save(paths[position], quality=90)
    return folder


def own_photos(bench: Bench, name: str, numbers: range, size: int) -> list[str]:
    """Add numbered images to the folder `name`, and return the settings that read it. They are from any `--images`."""
    files = [file for file in list_files(bench.images) if file.name.endswith(".jpg")][:64] if bench.images else []
    photos = [Image.open(io.BytesIO(content)).convert("RGB") for _, content in read_each(files)]
    sheet = synthetic.many_jpegs(bench.scratch / name, numbers, size, photos)
    return [f"data.path={sheet.parent}", f"data.sheet={sheet}", "data.sensitive=site", "data.label=bright"]


def image_settings(bench: Bench, count: int, size: int) -> list[str]:
    """Return settings for the `images` preset that train on all of `count` made-up images, and hold none out."""
    folder = jpeg_folder(bench, count, size)
    data = [f"data.path={folder}", f"data.sheet={folder / 'sheet.csv'}", "data.sensitive=site"]
    data += [f"data.image_size={size}", f"data.cache_dir={bench.scratch / 'cache'}", "data.purpose=cluster"]
    return [*data, "cluster.k=2", f"train.device={bench.device}", *SIMCLR_VIEWS]


@contextmanager
def trainer_of(preset: str, settings: list[str]) -> Iterator[Trainer]:
    """Yield a trainer that is ready to step, and will not run out of epochs."""
    config = load_config(preset, [*settings, "train.epochs=100000"])
    with start_runtime(config.train, config.folder) as runtime:
        components = components_of(config)
        yield components.trainer(start(components, runtime.device)[0], runtime)


def take_steps(trainer: Trainer, steps: int) -> None:
    """Take whole steps, from loading to the update, with the monitor's readings as often as a run has them."""
    for batch in islice(trainer.batches(), steps):
        trainer.take_step(batch, is_logged=trainer.step % trainer.settings.log_every == 0)
