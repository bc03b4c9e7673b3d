"""One 32 px image through a loaded model of the `images` preset, beside its bare network."""

from functools import partial

import numpy as np
import torch
from PIL import Image

from ccl_dist import load
from ccl_dist.core.config_files import load_config
from ccl_dist.runs.run import run as run_config
from tools import synthetic
from tools.benchmark.serving import CALLS, many_times
from tools.benchmark.timing import Bench, Table, spread


def run(bench: Bench) -> Table:
    sheet = synthetic.image_folder(bench.scratch / "served", 150, 32)
    data = [f"data.path={sheet.parent}", f"data.sheet={sheet}", "data.sensitive=site", "data.label=bright"]
    data += ["data.image_size=32", "data.loader=memmap", f"data.cache_dir={bench.scratch / 'cache'}"]
    quick = ["train.max_steps=1", "train.device=cpu", "eval.leakage=false", "eval.report=false"]
    config = load_config("images", [*data, *quick, f"out={bench.scratch}/latency"])
    model = load(run_config(config).path)
    path = next(sheet.parent.rglob("*.png"))
    image = Image.open(path).convert("RGB")
    contenders = {
        "the bare network": partial(torch.no_grad()(model.encoder), torch.rand(1, 3, 32, 32)),
        "embed, an array": partial(model.embed, np.array(image)),
        "embed, a PIL image": partial(model.embed, image),
        "embed, a PNG file": partial(model.embed, path),
        "predict, an array": partial(model.predict, np.array(image)),
    }
    seconds = bench.interleaved({name: partial(many_times, call) for name, call in contenders.items()})
    bare = seconds["the bare network"]
    rows = [[name, spread(1000 * times / CALLS, ".2f"), spread(times / bare, ".1f")] for name, times in seconds.items()]
    return ["", "ms", "times the bare network"], rows
