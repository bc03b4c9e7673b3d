"""How the ranks learn that one of them wants to stop, while no host waits for its GPU."""

import time

import torch
from torch import Tensor

from ccl_dist.nn import distributed

SECONDS = 0.5
"""The time between two polls. A wish to stop is known within twice this time, or two steps if those take longer."""


class StopPoll:
    """A poll of the ranks, every so often, on whether any of them wants to stop.

    Each poll is read only when the next is taken. By then the GPU has long since added up the answers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._due = 0
        """The step at which the next poll is taken."""
        self._last: tuple[int, float] | None = None
        """The step and the time of the last poll."""
        self._sums: Tensor | None = None
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None

    def has_passed(self, step: int, wants_stop: bool) -> bool:
        """Tell whether the vote to stop has passed, which takes one rank's wish. All ranks get the same answer.

        All ranks ask at the same steps. If a poll is due, this reads the last one and starts the next, with this rank's
        `wants_stop`. Between polls the answer is no. A single rank needs no poll, and gets its own wish back.
        """
        if distributed.world_size() == 1:
            return wants_stop
        if step < self._due:
            return False
        stops, summed_step_seconds = self._read()
        # The clocks differ, so the ranks take the next step to poll at from the sum that they all have.
        steps_between = int(SECONDS * distributed.world_size() / summed_step_seconds) if summed_step_seconds else 1
        self._due = step + steps_between
        self._take(step, wants_stop)
        return stops > 0

    def _read(self) -> list[float]:
        """Return the last poll's sums over the ranks: of their wishes to stop, and of their seconds for a step."""
        if self._sums is None:
            return [0, 0]
        if self._arrived:
            self._arrived.synchronize()
        return self._sums.tolist()

    def _take(self, step: int, wants_stop: bool) -> None:
        """Start a poll, without waiting for its result."""
        now = time.monotonic()
        seconds_per_step = 0.0
        if self._last:
            last_step, last_time = self._last
            seconds_per_step = (now - last_time) / (step - last_step)
        answers = distributed.send(torch.tensor([wants_stop, seconds_per_step]), self._device)
        self._sums = distributed.add_up(answers).to("cpu", non_blocking=True)
        self._last = step, now
        if self._arrived:
            self._arrived.record()
