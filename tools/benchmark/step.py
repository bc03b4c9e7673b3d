"""Whole steps with ResNet-18 at 64 px and batch 256, beside the bare encoder."""

from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    batch = bench.size(256, 8)
    steps = 2 if bench.device == "cpu" else 40
    settings = image_settings(bench, count=max(4, steps) * batch, size=bench.size(64, 16))
    settings += [f"train.batch_size={batch}", "model.encoder=resnet18"]
    if bench.smoke:
        settings.append("data.loader=memmap")
    with trainer_of("images", settings) as trainer:
        bare = f"the bare encoder, {trainer.precision}"
        contenders = {bare: bare_encoder(trainer, steps), "ours": lambda: take_steps(trainer, steps)}
        return bench.race(contenders, steps * batch)
