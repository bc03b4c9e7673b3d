"""What a run shows while it trains: TensorBoard, the progress bar, and its step in run.json."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Self

import torch

from ccl_dist import distributed
from ccl_dist.config import Config, dump_config
from ccl_dist.console import progress
from ccl_dist.runs import RunFolder
from ccl_dist.training.feed import Batch

GRID_IMAGES = 8
SECONDS_BETWEEN_UPDATES = 5


class Monitor(ExitStack):
    """A context manager. On ranks other than 0 it does nothing."""

    def __init__(self, config: Config, start: int, total: int, logged: dict[str, int]) -> None:
        """`logged` is what `flush` returned at the checkpoint that training starts from."""
        super().__init__()
        self._config, self._start, self._total, self._logged = config, start, total, logged
        self._run, self._active = RunFolder(config.folder), distributed.is_main()
        self._events = config.folder / "tensorboard"
        self._note, self._rows, self._waited = "", 0, 0.0

    def __enter__(self) -> Self:
        if self._active:
            from torch.utils.tensorboard import SummaryWriter

            # Steps after the checkpoint will be taken again, so forget them. `purge_step` tells an open TensorBoard.
            for path in self._events.glob("events.out.*"):
                os.truncate(path, min(path.stat().st_size, self._logged.get(path.name, 0)))
            self._writer = self.enter_context(SummaryWriter(str(self._events), purge_step=self._start + 1))
            self._advance = self.enter_context(progress("Training", self._total, self._start))
            if self._start == 0:
                indented = "".join(f"    {line}\n" for line in dump_config(self._config).splitlines())
                self._writer.add_text("config", indented, 1)
        self._since = self._updated = time.perf_counter()
        return self

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass batches on, and count the time that the loop spends waiting for them."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            self._rows += len(batch.rows)
            yield batch
            asked = time.perf_counter()

    def record(self, step: int, batch: Batch, readings: dict[str, float]) -> None:
        if not self._active:
            return
        now = time.perf_counter()
        if step == 1 and batch.views.ndim == 5:
            grid = torch.cat([torch.cat(list(view[:GRID_IMAGES]), dim=2) for view in batch.views], dim=1)
            self._writer.add_image("views", grid.cpu(), step)
        if readings:
            unit, elapsed = "images" if batch.views.ndim == 5 else "rows", now - self._since
            speed = {f"speed/{unit}_per_second": self._rows / elapsed, "speed/data_wait_share": self._waited / elapsed}
            self.scalars(step, readings | speed)
            self._note = f"loss {readings['train/loss']:.3f}, {self._rows / elapsed:,.0f} {unit}/s"
            self._since, self._rows, self._waited = now, 0, 0.0
        if now - self._updated > SECONDS_BETWEEN_UPDATES:
            self._run.update(step=step)
            self._updated = now
        self._advance(self._note)

    def scalars(self, step: int, readings: dict[str, float]) -> None:
        for name, value in readings.items() if self._active else ():
            self._writer.add_scalar(name, value, step)

    def flush(self) -> dict[str, int]:
        """Write out all events so far, and return the size of each event file."""
        self._writer.flush()
        return {path.name: path.stat().st_size for path in self._events.glob("events.out.*")}
