"""Time contenders in turns, so that a busy moment of the machine hits all of them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

Table = tuple[list[str], list[list[str]]]
"""A header and rows. Each case's `run` returns one."""
Contenders = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Bench:
    """The options that every case gets, and the means to time its contenders."""

    device: str
    rounds: int
    images: Path | None
    """A folder or archive of real JPEG files to use in place of made-up ones."""
    scratch: Path
    smoke: bool
    """Whether to use tiny sizes, which show only that a case runs."""

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.smoke else full

    def interleaved(self, contenders: Contenders, warm_up: bool = True) -> dict[str, np.ndarray]:
        """Call the contenders in turns, and return each one's seconds in each round."""
        uncounted = 1 if warm_up else 0
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(uncounted + self.rounds):
            for name, contender in contenders.items():
                start = time.perf_counter()
                contender()
                if self.device == "cuda":
                    torch.cuda.synchronize()
                seconds[name].append(time.perf_counter() - start)
        return {name: np.array(times[uncounted:]) for name, times in seconds.items()}

    def race(self, contenders: Contenders, items: int, unit: str = "images") -> Table:
        """Tabulate each contender's speed, and its ratio to the first's in the same round. A call handles `items`."""
        seconds = self.interleaved(contenders)
        peer = next(iter(seconds.values()))
        rows = [[name, spread(items / times, ",.0f"), spread(peer / times, ".2f")] for name, times in seconds.items()]
        return ["", f"{unit}/s", "ratio"], rows


def spread(values: np.ndarray, form: str) -> str:
    """Write the median of the rounds and their range, in the format `form`."""
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"
