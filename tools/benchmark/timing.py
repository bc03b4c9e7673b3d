"""Time contenders in turns, so that a busy moment of the machine hits all of them."""

import time
from collections.abc import Callable, Mapping

import numpy as np

Table = tuple[list[str], list[list[str]]]


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, np.ndarray]:
    """Each contender's seconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - start)
    return {name: np.array(times[warm_up:]) for name, times in seconds.items()}


def spread(values: np.ndarray, form: str) -> str:
    """The median, and the range over rounds."""
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"
