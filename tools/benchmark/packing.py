"""Packing JPEG files at 128 px on all cores. Ours includes listing, checking, hashing and the index."""

import os
import shutil
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ccl_dist.core.config_files import load_config
from ccl_dist.core.machine import usable_cores
from ccl_dist.data.packs import JPEG_QUALITY, choose_backend
from ccl_dist.runs.run import pack
from tools.benchmark.ours import own_photos
from tools.benchmark.timing import Bench, Table

SIZE = 128
CASES = {200: 20_000, 2500: 300}
"""Maps the side of the files, in pixels, to their number."""


class Folder:
    """A dataset like torchvision's ImageFolder, which is what FFCV's guide gives to its writer."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.rglob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> tuple[np.ndarray, int]:
        return np.asarray(Image.open(self.paths[position]).convert("RGB")), position


def with_ffcvs_writer(folder: Path, out: Path, encoding: str) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    image = RGBImageField("jpg" if encoding == "jpeg" else "raw", max_resolution=SIZE, jpeg_quality=JPEG_QUALITY)
    with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):
        writer = DatasetWriter(str(out), {"image": image, "label": IntField()}, num_workers=usable_cores())
        writer.from_indexed_dataset(Folder(folder), chunksize=25)
    out.unlink()


def with_ours(settings: list[str], cache: Path) -> None:
    pack([load_config("images", [*settings, f"data.cache_dir={cache}"])])
    shutil.rmtree(cache)


def run(bench: Bench) -> Table:
    choose_backend("ffcv")
    rows = []
    for side, count in CASES.items():
        count = bench.size(count, 40)
        data = own_photos(bench, f"{side}px", range(count), side)
        for encoding in ("raw", "jpeg"):
            settings = [*data, f"data.image_size={SIZE}", f"data.pack_format={encoding}", "data.loader=ffcv"]
            contenders = {
                "FFCV's writer": partial(with_ffcvs_writer, bench.scratch / f"{side}px", bench.scratch / "b", encoding),
                "ours": partial(with_ours, settings, bench.scratch / "packing"),
            }
            header, raced = bench.race(contenders, count)
            rows += [[f"{side} px to {encoding}: {contender}", *cells] for contender, *cells in raced]
    return header, rows
