"""How anything outside attaches to the training loop: checkpoints, TensorBoard, a progress bar, signals."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ccl_dist.console import progress
from ccl_dist.training.feed import Batch

if TYPE_CHECKING:
    from ccl_dist.training.loop import Trainer

Readings = dict[str, float]


@dataclass(frozen=True)
class Outcome:
    """Of one step."""

    batch: Batch
    readings: Readings
    """Empty unless the step is logged."""
    stopping: bool
    """Whether a hook on any rank has asked to stop."""


class Hook:
    """Every rank calls its hooks in the order in which they were given."""

    def restore(self, trainer: "Trainer") -> None:
        """Called on all hooks before any is attached. It may move the trainer to a later step."""

    @contextmanager
    def attached(self, trainer: "Trainer") -> Iterator[None]:
        """Lasts as long as the loop."""
        yield

    def wants_stop(self) -> bool:
        return False

    def after_step(self, trainer: "Trainer", outcome: Outcome) -> None:
        pass


class ProgressBar(Hook):
    @contextmanager
    def attached(self, trainer: "Trainer") -> Iterator[None]:
        self._note, self._rows, self._started = "", 0, time.perf_counter()
        with progress("Training", trainer.total, trainer.step) as self._advance:
            yield

    def after_step(self, trainer: "Trainer", outcome: Outcome) -> None:
        self._rows += len(outcome.batch.rows)
        if outcome.readings:
            speed = self._rows / (time.perf_counter() - self._started)
            self._note = f"loss {outcome.readings['train/loss']:.3f}, {speed:,.0f} {outcome.batch.unit}/s"
        self._advance(self._note)
