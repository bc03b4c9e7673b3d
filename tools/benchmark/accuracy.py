"""The time to the probe accuracy for sex at which lightly's SimCLR ends, with the small conv net on UTKFace at 32 px.

Every contender is probed after each epoch, and its time is that of the first epoch that reaches the mark. Neither the
probes nor preparing the images count. Each round has a seed of its own.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from ccl_dist.core.config import DataConfig
from ccl_dist.data.loader import embed
from ccl_dist.data.sources import load_dataset
from ccl_dist.training.loop import Trainer
from tools.benchmark.ours import SIMCLR_VIEWS, take_steps, trainer_of
from tools.benchmark.peers import lightly_loader, lightly_script
from tools.benchmark.timing import Bench, Table, spread

IMAGES = 8192
TEST_IMAGES = 4000
EPOCHS = 8
AS_THE_PEER = ["method=simclr", *SIMCLR_VIEWS, "train.lr=1e-3", "train.schedule=constant"]
OURS = {"ours, with the same settings": AS_THE_PEER, "ours, with the views and rate of utkface-small": []}
SMALL = ["views.crop_scale=[0.4,1]", "views.greyscale=0.1", "views.hue=0.05", "train.batch_size=256"]


def write_faces(folder: Path) -> np.ndarray:
    """Write train/ and test/ at the final size, so that the peer need not shrink them. Returns the labels, in order."""
    data = load_dataset(DataConfig(source="utkface", sensitive=["white"], label=["gender"]))
    one_of_each_file = np.unique(data.ids, return_index=True)[1]
    rows = np.random.default_rng(0).permutation(one_of_each_file)[: IMAGES + TEST_IMAGES]
    parts = ["train"] * IMAGES + ["test"] * TEST_IMAGES
    for position, pixels in data.inputs.images.take(rows).decoded(32):
        (folder / parts[position]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / parts[position] / f"{position}.jpg", quality=95)
    lines = (f"{position}.jpg,{data.groups.codes[row]},{parts[position]}\n" for position, row in enumerate(rows))
    (folder / "sheet.csv").write_text("file,white,part\n" + "".join(lines))
    return data.tasks["gender"].codes[rows]


def curve(take_epoch: Callable[[], None], probe: Callable[[], float]) -> Iterator[tuple[float, float]]:
    """Train without end. After each epoch, yield the seconds of training so far and the accuracy."""
    seconds = 0.0
    while True:
        started = time.perf_counter()
        take_epoch()
        seconds += time.perf_counter() - started
        yield seconds, probe()


def accuracy_of(encoder: nn.Module, trainer: Trainer, labels: np.ndarray) -> float:
    x = embed(encoder, trainer.loader, np.arange(len(labels)), 512)
    probe = make_pipeline(StandardScaler(), RidgeClassifier(100)).fit(x[:IMAGES], labels[:IMAGES])
    return float(probe.score(x[IMAGES:], labels[IMAGES:]))


def one_round(folder: Path, settings: list[str], labels: np.ndarray) -> list[float]:
    """Return the peer's last accuracy, and each contender's seconds to reach it, or NaN if twice the epochs did not."""
    with trainer_of("images", [*settings, *AS_THE_PEER]) as trainer:
        loader = lightly_loader(folder / "train", size=32, batch_size=256, blur=0)
        take_epoch, encoder = lightly_script(trainer, loader)
        probe = partial(accuracy_of, encoder, trainer, labels)
        theirs = list(islice(curve(take_epoch, probe), EPOCHS))
    _, mark = theirs[-1]
    times = [seconds_to_reach(mark, theirs)]
    for changes in OURS.values():
        with trainer_of("images", [*settings, *changes]) as trainer:
            next(trainer.batches())  # FFCV compiles its loader
            take_epoch = partial(take_steps, trainer, trainer.sampler.steps_per_epoch)
            probe = partial(accuracy_of, trainer.objective.encoder, trainer, labels)
            times.append(seconds_to_reach(mark, islice(curve(take_epoch, probe), 2 * EPOCHS)))
    return [mark, *times]


def seconds_to_reach(mark: float, points: Iterable[tuple[float, float]]) -> float:
    return next((seconds for seconds, accuracy in points if accuracy >= mark), np.nan)


def run(bench: Bench) -> Table:
    folder = bench.scratch / "faces"
    labels = write_faces(folder)
    settings = [f"data.path={folder}", f"data.sheet={folder / 'sheet.csv'}", "data.sensitive=white", *SMALL]
    settings += ["data.split_column=part", "data.val_fraction=0.001", "data.image_size=32", "train.device=cpu"]
    settings.append(f"data.cache_dir={bench.scratch / 'cache'}")
    rounds = [one_round(folder, [*settings, f"seed={seed}"], labels) for seed in range(bench.rounds)]
    marks, *seconds = np.transpose(rounds)
    names = [f"lightly, which ends at {spread(100 * marks, '.1f')}%", *OURS]
    rows = []
    for name, times in zip(names, seconds, strict=True):
        rows.append([name, spread(times, ".0f"), spread(seconds[0] / times, ".1f")])
    return ["", "seconds", "ratio"], rows
