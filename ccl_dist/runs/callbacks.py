"""What a run attaches to the training loop, so that it can be watched, stopped and resumed."""

import datetime
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import versions
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.loader import ArrayReader, DataLoader, embed, rows_at_a_time
from ccl_dist.methods.term import Logs
from ccl_dist.metrics.registry import HEADLINE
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
PROBED_ROWS = 2000


@dataclass
class OnlineProbe(Callback):
    """The cheap probe of `eval.every`. Every rank embeds, and rank 0 scores."""

    components: Components
    board: TensorBoard

    @contextmanager
    def fitting(self, loader: DataLoader) -> Iterator[None]:
        self._probing = cast(Probing, self.components.task)  # a clustering refuses eval.every
        chosen = self._probing.rows(PROBED_ROWS)
        self._rows = [chosen[Split.TRAIN], chosen[Split.VAL]]
        # Kept in memory, since the reader will be in the middle of an epoch.
        self._loader = replace(loader, reader=ArrayReader(torch.cat(list(loader.reader.batches(self._rows))).numpy()))
        yield

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        if trainer.is_due(self._probing.settings.every or 1):
            (train, val), size = self._rows, rows_at_a_time(trainer.settings)
            x = embed(self.components.network, self._loader, np.arange(len(train) + len(val)), size)
            if distributed.is_main():
                self.board.write(
                    trainer.step, self._logs(Embedded(train, x[: len(train)]), Embedded(val, x[len(train) :]))
                )

    def _logs(self, train: Embedded, val: Embedded) -> Logs:
        logs: dict[str, float | None] = {}
        for task in self._probing.tasks:
            metrics = task.score(val.rows, task.probe("linear", train, val).probabilities(val.x)).metrics
            logs |= {f"validation/{task.name}/{name}": metrics[name].value for name in HEADLINE}
        return {name: value for name, value in logs.items() if value is not None}


@dataclass
class Provenance(Callback):
    """Says, and keeps in `made`, where and with what a run is made."""

    components: Components
    runtime: Runtime

    @contextmanager
    def fitting(self, loader: DataLoader) -> Iterator[None]:
        config, started = self.components.config, time.monotonic()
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
        where = (
            "{world_size} rank(s), device {device} ({hardware}, {threads} thread(s) each), {precision}, loader {loader}"
        )
        steps = f"{config.train.batches} batches, {self.components.steps:,} steps"
        log.info("%s on %s, %s", config.method, where.format(**self.made), steps)
        yield
        log.info("Trained and embedded in %.1f s; evaluating", time.monotonic() - started)


class Status(Callback):
    """Keeps the step in run.json current. For rank 0."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._updated = run, time.monotonic()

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
        self._run, self._folder, self._board, self._stop = run, run.path / "checkpoints", board, stop

    def restore(self, trainer: Trainer) -> None:
        path = distributed.on_main(lambda: checkpoints.newest_intact(self._folder))
        if path is None:
            return
        checkpoint = checkpoints.read_checkpoint(path)
        try:
            checkpoint.restore(trainer.objective, trainer.optimizer)
        except RuntimeError as error:
            raise UserError(
                f"{path} holds other weights than this run's networks have. If your own term or encoder has changed, "
                "undo that, or choose another `out`."
            ) from error
        if checkpoint.extras["scaler"]:
            trainer.scaler.load_state_dict(checkpoint.extras["scaler"])
        trainer.step, self._board.kept_bytes = checkpoint.step, checkpoint.extras["logged"]
        log.info("Resuming from step %s of %s", f"{trainer.step:,}", f"{trainer.total:,}")

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        with checkpoints.Writer(self._folder) as self._writer:
            yield

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        if output.stopping or trainer.is_due(trainer.settings.checkpoint_every):
            distributed.on_main(lambda: self._save(trainer, is_last=output.stopping or trainer.step == trainer.total))
            self._stop.progressed = True

    def _save(self, trainer: Trainer, is_last: bool) -> None:
        extras = {"scaler": trainer.scaler.state_dict(), "logged": self._board.flush()}
        self._writer.start(checkpoints.Checkpoint.capture(trainer.step, trainer.objective, trainer.optimizer, **extras))
        if is_last:
            self._writer.wait()
        self._run.update(step=trainer.step)
