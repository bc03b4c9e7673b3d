"""A whole epoch of the small conv net at 32 px and batch 256, beside a plain lightly script with the same model."""

from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, jpeg_folder, take_steps, trainer_of
from tools.benchmark.peers import lightly_loader, lightly_script
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    batch, steps = bench.size(256, 8), bench.size(16, 4)
    settings = [*image_settings(bench, batch * steps, 32), f"train.batch_size={batch}"]
    with trainer_of("images", settings + ["data.loader=memmap"] * bench.smoke) as trainer:
        loader = lightly_loader(jpeg_folder(bench, batch * steps, 32), 32, batch, 0, bench.device)
        contenders = {
            "lightly": lightly_script(trainer, loader)[0],
            "ours": lambda: take_steps(trainer, steps),
            "the bare encoder": bare_encoder(trainer, steps),
        }
        return bench.race(contenders, batch * steps)
