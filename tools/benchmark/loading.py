"""Loading plus two views at 128 px (crop, flip, colour jitter, greyscale), in batches of 256."""

from collections import deque
from functools import partial
from importlib.util import find_spec

from ccl_dist.training.loop import Trainer
from tools.benchmark.ours import image_settings, jpeg_folder, trainer_of
from tools.benchmark.peers import lightly_loader
from tools.benchmark.timing import Bench, Table


def load_an_epoch(trainer: Trainer) -> None:
    deque(trainer.loader.batches(trainer.sampler, 0, trainer.sampler.steps_per_epoch), 0)


def run(bench: Bench) -> Table:
    count, size, rows = bench.size(1024, 32), bench.size(128, 16), []
    loaders = ["ffcv"] * bool(find_spec("ffcv") and not bench.smoke) + ["memmap"]
    for blur in (0, 0.5):
        contenders = {"lightly": partial(deque, lightly_loader(jpeg_folder(bench, count, size), size, 256, blur), 0)}
        for loader in loaders:
            settings = [f"data.loader={loader}", f"views.blur={blur}", "train.batch_size=256"]
            with trainer_of("images", image_settings(bench, count, size) + settings) as trainer:
                contenders[f"ours, {loader}"] = partial(load_an_epoch, trainer)
        header, raced = bench.race(contenders, count)
        rows += [[name + ", half of them blurred" * bool(blur), *cells] for name, *cells in raced]
    return header, rows
