"""Whole steps with ResNet-18 at 64 px and batch 256, beside the bare encoder."""

from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    batch, steps = bench.size(256, 8), 2 if bench.device == "cpu" else 40
    settings = [*image_settings(bench, max(4, steps) * batch, bench.size(64, 16)), f"train.batch_size={batch}"]
    with trainer_of("images", [*settings, "model.encoder=resnet18", *["data.loader=memmap"] * bench.smoke]) as trainer:
        bare = f"the bare encoder, {trainer.precision}"
        return bench.race(
            {bare: bare_encoder(trainer, steps), "ours": lambda: take_steps(trainer, steps)}, steps * batch
        )
