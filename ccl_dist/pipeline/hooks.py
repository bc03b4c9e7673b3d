"""What a run attaches to the training loop, so that it can be watched, stopped and resumed."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent

import torch

from ccl_dist import distributed
from ccl_dist.console import log
from ccl_dist.errors import Stopped, UserError
from ccl_dist.pipeline import checkpoints
from ccl_dist.pipeline.trackers import Trackers
from ccl_dist.runs import RunFolder
from ccl_dist.training.hooks import Hook, Outcome, Readings
from ccl_dist.training.loop import Trainer
from ccl_dist.training.stopping import StopRequest

GRID_IMAGES = 8
SECONDS_BETWEEN_UPDATES = 5


class TensorBoard(Hook):
    """For rank 0. The `trackers` get the same readings."""

    def __init__(self, folder: Path, config_text: str, trackers: Trackers) -> None:
        self._folder, self._config_text, self._trackers = folder, config_text, trackers
        self.kept_bytes: dict[str, int] = {}
        """How much of each event file was written up to the checkpoint that training starts from."""

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint will be taken again, so forget them. `purge_step` tells an open TensorBoard.
        for path in self._folder.glob("events.out.*"):
            os.truncate(path, min(path.stat().st_size, self.kept_bytes.get(path.name, 0)))
        with SummaryWriter(str(self._folder), purge_step=trainer.step + 1) as self._writer:
            if trainer.step == 0:
                self._writer.add_text("config", indent(self._config_text, "    "), 1)
            self._start_timing(trainer)
            yield

    def after_step(self, trainer: Trainer, outcome: Outcome) -> None:
        batch = outcome.batch
        self._rows += len(batch.rows)
        if trainer.step == 1 and batch.unit == "images":
            grid = torch.cat([torch.cat(list(view[:GRID_IMAGES]), dim=2) for view in batch.views], dim=1)
            self._writer.add_image("views", grid.cpu(), 1)
        if outcome.readings:
            elapsed, waited = time.perf_counter() - self._since, trainer.seconds_waited - self._waited_before
            speed = {f"speed/{batch.unit}_per_second": self._rows / elapsed, "speed/data_wait_share": waited / elapsed}
            self.write(trainer.step, outcome.readings | speed)
            self._start_timing(trainer)

    def write(self, step: int, readings: Readings) -> None:
        for name, value in readings.items():
            self._writer.add_scalar(name, value, step)
        self._trackers.write(step, readings)

    def flush(self) -> dict[str, int]:
        """Write out all events so far, and return the size of each event file."""
        self._writer.flush()
        return {path.name: path.stat().st_size for path in self._folder.glob("events.out.*")}

    def _start_timing(self, trainer: Trainer) -> None:
        self._since, self._rows, self._waited_before = time.perf_counter(), 0, trainer.seconds_waited


class Validation(Hook):
    """Every rank takes part in `validate`, and rank 0 gets its readings."""

    def __init__(self, validate: Callable[[], Readings], every: int, board: TensorBoard) -> None:
        self._validate, self._every, self._board = validate, every, board

    def after_step(self, trainer: Trainer, outcome: Outcome) -> None:
        if trainer.is_due(self._every):
            self._board.write(trainer.step, self._validate())


class Status(Hook):
    """Keeps the step in run.json current. For rank 0."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._updated = run, time.monotonic()

    def after_step(self, trainer: Trainer, outcome: Outcome) -> None:
        if time.monotonic() - self._updated > SECONDS_BETWEEN_UPDATES:
            self._run.update(step=trainer.step)
            self._updated = time.monotonic()


class Signals(Hook):
    """Holds a signal back until all ranks can stop at one step."""

    def __init__(self, stop: StopRequest) -> None:
        self._stop = stop

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        with self._stop.deferred():
            yield
        self.stop_if_asked()  # it may have come during the last step

    def stop_if_asked(self) -> None:
        """Every rank calls it, and all stop if any has had a signal."""
        if any(distributed.all_objects(self._stop.received)):
            raise Stopped

    def wants_stop(self) -> bool:
        return self._stop.received is not None


class Checkpoints(Hook):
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

    def after_step(self, trainer: Trainer, outcome: Outcome) -> None:
        if outcome.stopping or trainer.is_due(trainer.settings.checkpoint_every):
            distributed.on_main(lambda: self._save(trainer, is_last=outcome.stopping or trainer.step == trainer.total))
            self._stop.progressed = True

    def _save(self, trainer: Trainer, is_last: bool) -> None:
        extras = {"scaler": trainer.scaler.state_dict(), "logged": self._board.flush()}
        self._writer.start(checkpoints.Checkpoint.capture(trainer.step, trainer.objective, trainer.optimizer, **extras))
        if is_last:
            self._writer.wait()
        self._run.update(step=trainer.step)
