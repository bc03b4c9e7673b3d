"""Loading plus two views at 128 px (crop, flip, colour jitter, greyscale), in batches of 256."""

import io
import tempfile
from argparse import Namespace
from collections import deque
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from ccl_dist.config import DataConfig, ViewsConfig
from ccl_dist.data.files import list_files, read_each
from ccl_dist.data.images import scan
from ccl_dist.data.pack import ensure_pack
from ccl_dist.data.plan import BatchPlan
from ccl_dist.data.views.images import ImageViews
from ccl_dist.machine import usable_cores
from ccl_dist.training.feed import Feed
from ccl_dist.training.runtime import keep_freed_memory
from tools.benchmark.timing import Table, interleaved, spread
from tools.synthetic import image_folder

IMAGES, SIZE, BATCH = 2048, 128, 256


class TwoViews(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], views: ViewsConfig) -> None:
        jitter = transforms.ColorJitter(views.brightness, views.contrast, views.saturation, views.hue)
        self.paths = paths
        self.view = transforms.Compose(
            [
                transforms.RandomResizedCrop(SIZE, views.crop_scale),
                transforms.RandomHorizontalFlip(views.flip),
                transforms.RandomApply([jitter], views.jitter),
                transforms.RandomGrayscale(views.greyscale),
                transforms.ToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = Image.open(self.paths[index]).convert("RGB")
        return self.view(image), self.view(image)


def jpeg_files(source: Path | None, folder: Path) -> list[Path]:
    """The peer's files are shrunk ahead of time too, as our pack is."""
    if source is None:
        image_folder(folder, IMAGES, SIZE, "jpg")
    else:
        photos = [file for file in list_files(source) if file.name.endswith(".jpg")][:IMAGES]
        for position, content in read_each(photos):
            Image.open(io.BytesIO(content)).convert("RGB").resize((SIZE, SIZE)).save(
                folder / f"{position}.jpg", quality=90
            )
    return sorted(folder.rglob("*.jpg"))


def run(arguments: Namespace) -> Table:
    keep_freed_memory()  # for the peer's workers too
    views = ViewsConfig(greyscale=0.2)
    with tempfile.TemporaryDirectory() as scratch:
        paths = jpeg_files(arguments.images, Path(scratch))
        peer = DataLoader(
            TwoViews(paths, views), BATCH, shuffle=True, num_workers=usable_cores(), persistent_workers=True
        )
        contenders = {"torchvision DataLoader": lambda: deque(peer, 0)}
        images, _ = scan(list_files(Path(scratch))[: len(paths)], Path(scratch, "cache"))
        plan = BatchPlan(np.arange(len(paths)), np.zeros(len(paths), int), BATCH, seed=0)
        for loader in ["ffcv"] * bool(find_spec("ffcv")) + ["memmap"]:
            pack = ensure_pack(images, DataConfig(cache_dir=Path(scratch, "cache"), loader=loader, image_size=SIZE))
            feed = Feed(pack.loader(), ImageViews(views, SIZE), 0, torch.device("cpu"))
            contenders[f"ours, {loader}"] = lambda feed=feed: deque(feed.batches(plan, 0, plan.steps_per_epoch), 0)
        seconds = interleaved(contenders, arguments.rounds)
    base = seconds["torchvision DataLoader"]
    return ["loader", "images/s", "ratio"], [
        [name, spread(len(paths) / times, ",.0f"), spread(base / times, ".1f")] for name, times in seconds.items()
    ]
