"""Two views of a batch in memory at 128 px (crop, flip, colour jitter, greyscale)."""

import numpy as np
import torch
from kornia import augmentation

from ccl_dist.core.config import ViewsConfig
from ccl_dist.data.image_views import ImageViews
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    n = bench.size(256, 4)
    size = bench.size(128, 16)
    config = ViewsConfig(greyscale=0.2)
    batch = torch.randint(256, (n, size, size, 3), dtype=torch.uint8, device=bench.device)
    rng = np.random.default_rng(0)
    rows = np.arange(n)

    def ours(**options: bool) -> object:
        return ImageViews(config, size, **options)(batch, rng, rows, slice(0, n))

    theirs = torch.nn.Sequential(
        augmentation.RandomResizedCrop((size, size), config.crop_scale, cropping_mode="resample"),
        augmentation.RandomHorizontalFlip(config.flip),
        augmentation.ColorJitter(config.brightness, config.contrast, config.saturation, config.hue, p=config.jitter),
        augmentation.RandomGrayscale(p=config.greyscale),
    )
    # On a CPU, kornia is faster on parts that stay in the cache.
    parts = (batch.permute(0, 3, 1, 2) / 255).contiguous().split(32 if bench.device == "cpu" else n)
    contenders = {
        "kornia": lambda: [theirs(part) for part in parts for _ in range(2)],
        "ours": ours,
        "ours, compiled": lambda: ours(fused=not bench.smoke),
        "two plain float copies": lambda: batch.expand(2, *batch.shape).float(),
    }
    return bench.race(contenders, n)
