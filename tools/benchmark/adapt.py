"""Whole steps of `images-adapt`, beside the bare network's forward and backward passes on the same views."""

from tools import synthetic
from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    steps = 3 if bench.device == "cpu" else 40
    settings = image_settings(bench, 128, bench.size(112, 16))
    if bench.smoke:
        synthetic.tiny_dinov2(bench.scratch / "dinov2")
        settings += [f"model.encoder={bench.scratch / 'dinov2'}", "data.loader=memmap"]
    with trainer_of("images-adapt", settings) as trainer:
        bare = f"the bare network, {trainer.precision}"
        contenders = {bare: bare_encoder(trainer, steps), "ours": lambda: take_steps(trainer, steps)}
        return bench.race(contenders, steps * trainer.settings.batch_size)
