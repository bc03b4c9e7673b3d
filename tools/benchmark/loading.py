"""Loading plus two views (crop, flip, colour jitter, greyscale), in batches of 256, from 100 shards."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

from ccl_dist.data import store
from ccl_dist.training.loop import Trainer
from tools.benchmark.ours import image_settings, jpeg_folder, trainer_of
from tools.benchmark.peers import lightly_loader
from tools.benchmark.timing import Bench, Table

CASES = {"128 px": (128, 0, "raw"), "128 px, half blurred": (128, 0.5, "raw"), "JPEG at 224 px": (224, 0, "jpeg")}
"""Each case's side in pixels, share of blurred views, and format of the pack."""


def exhaust(batches: Iterable) -> None:
    deque(batches, maxlen=0)


def load_an_epoch(trainer: Trainer) -> None:
    exhaust(trainer.loader.batches(trainer.sampler, 0, trainer.sampler.steps_per_epoch))


def run(bench: Bench) -> Table:
    loaders = ["ffcv", "memmap"] if find_spec("ffcv") and not bench.smoke else ["memmap"]
    count = bench.size(1100, 32)
    rows = []
    for name, (full_size, blur, encoding) in CASES.items():
        size = bench.size(full_size, 16)
        theirs = lightly_loader(jpeg_folder(bench, count, size), size, batch_size=256, blur=blur)
        contenders = {"lightly": partial(exhaust, theirs)}
        for loader in loaders:
            settings = [f"data.loader={loader}", f"data.pack_format={encoding}", f"views.blur={blur}"]
            settings += [*image_settings(bench, count, size), "train.batch_size=256"]
            with patch.object(store, "shard_images", lambda _: 11), trainer_of("images", settings) as trainer:
                contenders[f"ours, {loader}"] = partial(load_an_epoch, trainer)
        header, raced = bench.race(contenders, count)
        rows += [[f"{name}: {contender}", *cells] for contender, *cells in raced]
    return header, rows
