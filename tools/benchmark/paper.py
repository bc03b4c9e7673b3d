"""The paper's setting: ResNet-50 at 128 px and batch 256 with blur, and the time for its 100 CelebA epochs."""

from tools.benchmark.ours import image_settings, jpeg_folder, take_steps, trainer_of
from tools.benchmark.peers import bare_encoder, lightly_loader, lightly_script
from tools.benchmark.timing import Bench, Table, spread

CELEBA_IMAGES = 100 * 162_770


def run(bench: Bench) -> Table:
    batch, steps, size = bench.size(256, 8), bench.size(64, 4), bench.size(128, 16)
    settings = [*image_settings(bench, batch * steps, size), f"train.batch_size={batch}", "views.blur=0.5"]
    settings += ["model.encoder=resnet50", "model.projector_hidden=2048", *["data.loader=memmap"] * bench.smoke]
    with trainer_of("images", settings) as trainer:
        loader = lightly_loader(jpeg_folder(bench, batch * steps, size), size, batch, 0.5, bench.device)
        contenders = {
            "the bare encoder": bare_encoder(trainer, steps),
            "lightly": lightly_script(trainer, loader),
            "ours": lambda: take_steps(trainer, steps),
        }
        seconds = bench.interleaved(contenders)
    rows = [
        [
            name,
            spread(batch * steps / times, ",.0f"),
            *(spread(seconds[peer] / times, ".2f") for peer in ("the bare encoder", "lightly")),
            spread(times / (batch * steps) * CELEBA_IMAGES / 3600, ".2f"),
        ]
        for name, times in seconds.items()
    ]
    return ["", "images/s", "of the bare encoder", "of lightly", "hours for 100 epochs, extrapolated"], rows
