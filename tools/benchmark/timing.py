"""Time contenders in turns, so that a busy moment of the machine hits all of them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

Table = tuple[list[str], list[list[str]]]
Contenders = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Bench:
    device: str
    rounds: int
    images: Path | None
    scratch: Path
    smoke: bool

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.smoke else full

    def interleaved(self, contenders: Contenders, warm_up: bool = True) -> dict[str, np.ndarray]:
        """Each contender's seconds in each round."""
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.rounds + warm_up):
            for name, contender in contenders.items():
                start = time.perf_counter()
                contender()
                if self.device == "cuda":
                    torch.cuda.synchronize()
                seconds[name].append(time.perf_counter() - start)
        return {name: np.array(times[warm_up:]) for name, times in seconds.items()}

    def race(self, contenders: Contenders, items: int, unit: str = "images") -> Table:
        """Each call handles `items`. The ratio is the speed over the first contender's in the same round."""
        seconds = self.interleaved(contenders)
        peer = next(iter(seconds.values()))
        rows = [[name, spread(items / times, ",.0f"), spread(peer / times, ".2f")] for name, times in seconds.items()]
        return ["", f"{unit}/s", "ratio"], rows


def spread(values: np.ndarray, form: str) -> str:
    """The median, and the range over rounds."""
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"
