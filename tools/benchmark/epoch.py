"""A whole epoch of the small conv net at 32 px and batch 256, beside a plain lightly script with the same model."""

from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, jpeg_folder, take_steps, trainer_of
from tools.benchmark.peers import lightly_loader, lightly_script
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    batch = bench.size(256, 8)
    steps = bench.size(16, 4)
    settings = [*image_settings(bench, batch * steps, 32), f"train.batch_size={batch}"]
    if bench.smoke:
        settings.append("data.loader=memmap")
    with trainer_of("images", settings) as trainer:
        folder = jpeg_folder(bench, batch * steps, 32)
        loader = lightly_loader(folder, size=32, batch_size=batch, blur=0, device=bench.device)
        lightly_epoch, _ = lightly_script(trainer, loader)
        contenders = {
            "lightly": lightly_epoch,
            "ours": lambda: take_steps(trainer, steps),
            "the bare encoder": bare_encoder(trainer, steps),
        }
        return bench.race(contenders, batch * steps)
