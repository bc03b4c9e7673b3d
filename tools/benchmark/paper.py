"""The paper's setting: ResNet-50 at 128 px and batch 256 with blur, and the time for its 100 CelebA epochs."""

from importlib.util import find_spec

from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, jpeg_folder, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table, spread

CELEBA_IMAGES = 100 * 162_770


def run(bench: Bench, compiled: bool = False) -> Table:
    batch, steps, size = bench.size(256, 8), bench.size(32, 2), bench.size(128, 16)
    settings = [*image_settings(bench, batch * steps, size), f"train.batch_size={batch}", "views.blur=0.5"]
    settings += [f"model.encoder=resnet{bench.size(50, '10t')}", "model.projector_hidden=2048", "data.loader=memmap"]
    with trainer_of("images", [*settings, f"train.compile={compiled and not bench.smoke}"]) as trainer:
        contenders = {"the bare encoder": bare_encoder(trainer, steps), "ours": lambda: take_steps(trainer, steps)}
        if find_spec("lightly") and not compiled:
            from tools.benchmark.peers import lightly_loader, lightly_script

            loader = lightly_loader(jpeg_folder(bench, batch * steps, size), size, batch, 0.5, bench.device)
            contenders["lightly"] = lightly_script(trainer, loader)[0]
        seconds = bench.interleaved(contenders)
    rows = [
        [
            name,
            spread(batch * steps / times, ",.0f"),
            spread(seconds["the bare encoder"] / times, ".2f"),
            spread(times / (batch * steps) * CELEBA_IMAGES / 3600, ".2f"),
        ]
        for name, times in seconds.items()
    ]
    return ["", "images/s", "of the bare encoder", "hours for 100 epochs, extrapolated"], rows
