"""What a run attaches to the training loop, so that it can be watched, stopped and resumed."""

import datetime
import math
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from ccl_dist.core.arrays import Ints
from ccl_dist.core.console import log
from ccl_dist.core.machine import versions
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import ImageInputs
from ccl_dist.data.loader import ArrayReader, DataLoader, embed, rows_at_a_time
from ccl_dist.metrics.scored import Embedded
from ccl_dist.nn import distributed
from ccl_dist.runs import checkpoints
from ccl_dist.runs.stopping import StopRequest
from ccl_dist.runs.trackers import TensorBoard
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components
from ccl_dist.training.loop import Callback, StepOutput, Trainer
from ccl_dist.training.probing import Probing
from ccl_dist.training.runtime import Runtime

SECONDS_BETWEEN_UPDATES = 5
"""The least time between two writes of the step to run.json."""
PROBED_ROWS = 2000
"""The most training rows that the online probe takes, and also the most validation rows."""
PROBED_BYTES = 128 << 20
"""The most memory that the inputs of all those rows may take."""
PROBED_SHARE = 0.05
"""By default, the online probe takes at most this share of the time that the training steps take."""
MAX_POINTS = 100
"""By default, a curve of the online probe has about this many points at most."""


def probed_rows(components: Components) -> dict[Split, Ints]:
    """Return, by split, the rows on which `OnlineProbe` takes every point of its curves. They fit in memory."""
    inputs = components.data.inputs
    if isinstance(inputs, ImageInputs) and not components.networks.has_frozen_backbone:
        row_bytes = 3 * inputs.stored_size**2  # RGB pixels
    else:
        row_bytes = 4 * components.networks.input_shape[0]  # float32 features
    probing = cast(Probing, components.task)
    affordable_rows = PROBED_BYTES // (2 * row_bytes)  # for each of two splits: training and validation
    return probing.rows(limit=min(PROBED_ROWS, affordable_rows, probing.max_rows))


@dataclass
class OnlineProbe(Callback):
    """Fits a probe now and then during training, and logs its validation metrics as the points of curves.

    The probe is a plain one, without fairness limits, and takes a sample of rows. Every rank embeds, and rank 0 scores.
    """

    components: Components
    board: TensorBoard

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        self._probing = cast(Probing, self.components.task)
        chosen = probed_rows(self.components)
        self._rows = [chosen[Split.TRAIN], chosen[Split.VAL]]
        # Kept in memory, since the reader will be in the middle of an epoch.
        kept = ArrayReader(torch.cat(list(trainer.loader.reader.batches(self._rows))).numpy())
        self._loader = replace(trainer.loader, reader=kept)
        self._due_step = trainer.step + 1
        self._probing_seconds = 0.0
        self._points = 0
        self._start_time = time.monotonic()
        self._start_step = trainer.step
        if trainer.step == 0:
            self._probe(trainer)
        yield

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        """Probe every `eval.every` steps, or else as often as `PROBED_SHARE` of the time allows."""
        if trainer.step == trainer.total:  # this point is taken from the final embeddings, once the run finishes
            return
        every = self._probing.settings.every
        if every:
            if trainer.step % every == 0:
                self._probe(trainer)
        elif trainer.step >= self._due_step:
            wait = distributed.on_main(lambda: self._steps_to_wait(trainer))  # the ranks' clocks differ
            if not wait:
                self._probe(trainer)
            self._due_step = trainer.step + max(wait, trainer.scheduled // MAX_POINTS, 1)

    def _steps_to_wait(self, trainer: Trainer) -> int:
        """Estimate the steps to go until one more probe keeps all probes within their share of the time.

        The wait is at most the steps taken so far, so that a rough early estimate is soon made again.
        """
        training_seconds = time.monotonic() - self._start_time - self._probing_seconds
        steps = trainer.step - self._start_step
        seconds_with_one_more = self._probing_seconds * (1 + 1 / max(1, self._points))  # if it takes the mean time
        needed_seconds = seconds_with_one_more / PROBED_SHARE  # of training, for the probes to be within their share
        steps_to_go = math.ceil((needed_seconds - training_seconds) * steps / training_seconds)
        return max(0, min(steps, steps_to_go))

    def _probe(self, trainer: Trainer) -> None:
        started = time.monotonic()
        train, val = self._rows
        batch_size = rows_at_a_time(trainer.settings)
        # `_loader` holds just the sample, numbered from 0: the training rows, and then the validation rows.
        positions = np.arange(len(train) + len(val))
        x = embed(self.components.networks.live, self._loader, positions, batch_size)  # [sample, dim] on rank 0
        if distributed.is_main() and np.isfinite(x).all():  # the loop itself reports a run that has diverged
            curves = self._probing.curves(Embedded(train, x[: len(train)]), Embedded(val, x[len(train) :]))
            self.board.write(trainer.step, curves)
        self._probing_seconds += time.monotonic() - started
        self._points += 1


@dataclass
class Provenance(Callback):
    """Records in `made` the hardware, versions and command that a run is made with, and logs a summary."""

    components: Components
    runtime: Runtime
    is_quiet: bool = False

    @contextmanager
    def fitting(self, loader: DataLoader) -> Iterator[None]:
        config = self.components.config
        started = time.monotonic()
        self.made = {
            "world_size": distributed.world_size(),
            "loader": loader.reader.name,
            "device": self.runtime.device.type,
            "hardware": self.runtime.hardware,
            "threads": torch.get_num_threads(),
            "precision": self.components.precision(self.runtime.device),
            "versions": versions(),
            "command": shlex.join(sys.argv),
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        }
        if self.is_quiet:
            yield
            return
        where = (
            "{world_size} rank(s), device {device} ({hardware}, {threads} thread(s) each), {precision}, loader {loader}"
        )
        steps = f"{config.train.batches} batches, {self.components.steps:,} steps"
        log.info("%s on %s, %s", config.method, where.format(**self.made), steps)
        policy = self.components.describe_norm(distributed.world_size())
        if policy:
            log.info("%s", policy)
        yield
        log.info("Trained and embedded in %.1f s; evaluating", time.monotonic() - started)


class Status(Callback):
    """Keeps the step in run.json current. Only rank 0 has this callback."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._updated = time.monotonic()

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        if time.monotonic() - self._updated > SECONDS_BETWEEN_UPDATES:
            self._run.update(step=trainer.step)
            self._updated = time.monotonic()


@dataclass
class Signals(Callback):
    """Holds a signal back until all ranks can stop together. One that stopped alone would leave the others waiting."""

    stop: StopRequest

    @contextmanager
    def fitting(self, loader: DataLoader) -> Iterator[None]:
        with self.stop.deferred():
            yield

    def wants_stop(self) -> bool:
        return self.stop.received is not None


class Checkpoints(Callback):
    """Resumes from the newest checkpoint, and saves every few steps, at the end and before a stop."""

    def __init__(self, run: RunFolder, board: TensorBoard, stop: StopRequest) -> None:
        self._run = run
        self._folder = run.path / "checkpoints"
        self._board = board
        self._stop = stop

    def restore(self, trainer: Trainer) -> None:
        path = distributed.on_main(lambda: checkpoints.newest_intact(self._folder))
        if path is None:
            return
        checkpoint = checkpoints.restore(path, trainer.objective, trainer.optimizer)
        if checkpoint.extras["scaler"]:  # it is empty unless the run trains in fp16
            trainer.scaler.load_state_dict(checkpoint.extras["scaler"])
        trainer.step = checkpoint.step
        self._board.kept_bytes = checkpoint.extras["logged"]
        log.info("Resuming from step %s of %s", f"{trainer.step:,}", f"{trainer.total:,}")

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        with checkpoints.Writer(self._folder) as self._writer:
            yield

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        if output.stopping or trainer.is_due(trainer.settings.checkpoint_every):
            is_last = output.stopping or trainer.step == trainer.total
            distributed.on_main(lambda: self._save(trainer, is_last))
            self._stop.note_progress()

    def _save(self, trainer: Trainer, is_last: bool) -> None:
        """Start to write a checkpoint, and wait for it if training ends here.

        Its extras are the state of fp16's loss scaler, and under `logged` the size of each TensorBoard file.
        """
        extras = {"scaler": trainer.scaler.state_dict(), "logged": self._board.flush()}
        self._writer.start(checkpoints.Checkpoint.capture(trainer.step, trainer.objective, trainer.optimizer, **extras))
        if is_last:
            self._writer.wait()
        self._run.update(step=trainer.step)
