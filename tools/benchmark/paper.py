"""The paper's setting: ResNet-50 at 128 px and batch 256 with blur, and the time for its 100 CelebA epochs."""

from importlib.util import find_spec

from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import image_settings, jpeg_folder, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table, spread

CELEBA_IMAGES = 100 * 162_770  # in 100 epochs


def run(bench: Bench, compiled: bool = False) -> Table:
    batch = bench.size(256, 8)
    steps = bench.size(32, 2)
    size = bench.size(128, 16)
    count = batch * steps
    encoder = "resnet10t" if bench.smoke else "resnet50"
    settings = [*image_settings(bench, count, size), f"train.batch_size={batch}", "views.blur=0.5"]
    settings += [f"model.encoder={encoder}", "model.projector_hidden=2048", "data.loader=memmap"]
    with trainer_of("images", [*settings, f"train.compile={compiled and not bench.smoke}"]) as trainer:
        contenders = {"the bare encoder": bare_encoder(trainer, steps), "ours": lambda: take_steps(trainer, steps)}
        if find_spec("lightly") and not compiled:
            from tools.benchmark.peers import lightly_loader, lightly_script

            loader = lightly_loader(jpeg_folder(bench, count, size), size, batch, blur=0.5, device=bench.device)
            contenders["lightly"], _ = lightly_script(trainer, loader)
        seconds = bench.interleaved(contenders)
    rows = []
    for name, times in seconds.items():
        share_of_bare = seconds["the bare encoder"] / times
        hours = times / count * CELEBA_IMAGES / 3600
        rows.append([name, spread(count / times, ",.0f"), spread(share_of_bare, ".2f"), spread(hours, ".2f")])
    return ["", "images/s", "of the bare encoder", "hours for 100 epochs, extrapolated"], rows
