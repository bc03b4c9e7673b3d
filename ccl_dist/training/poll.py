"""How the ranks learn that one of them wants to stop, while no host waits for its GPU."""

import time

import torch
from torch import Tensor

from ccl_dist.nn import distributed

SECONDS = 0.5
"""Between two polls. A wish to stop is known within two of these, or two steps."""


class StopPoll:
    """Each poll is read only when the next is taken. By then the GPU has long since added up the answers."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._due = device, 0
        self._last: tuple[int, float] | None = None
        """The step and the time of the last poll."""
        self._sums: Tensor | None = None
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None

    def has_passed(self, step: int, wants_stop: bool) -> bool:
        """Whether any rank wanted to stop at the last poll. All ranks ask at every step, and get the same answer."""
        if distributed.world_size() == 1:
            return wants_stop
        if step < self._due:
            return False
        stops, seconds = self._read()
        # The clocks differ, so the ranks take the next step to poll at from the sum that they all have.
        self._due = step + (int(SECONDS * distributed.world_size() / seconds) if seconds else 1)
        self._take(step, wants_stop)
        return stops > 0

    def _read(self) -> list[float]:
        if self._sums is None:
            return [0, 0]
        if self._arrived:
            self._arrived.synchronize()
        return self._sums.tolist()

    def _take(self, step: int, wants_stop: bool) -> None:
        now = time.monotonic()
        seconds_each = (now - self._last[1]) / (step - self._last[0]) if self._last else 0.0
        answers = distributed.send(torch.tensor([wants_stop, seconds_each]), self._device)
        self._last, self._sums = (step, now), distributed.add_up(answers).to("cpu", non_blocking=True)
        if self._arrived:
            self._arrived.record()
