"""Two one-thread ranks beside one, with 128 rows on each. Two unconnected processes show what the cores allow."""

import multiprocessing
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

from tools.benchmark.ours import image_settings, take_steps, trainer_of
from tools.benchmark.timing import Bench, Table, spread

MODELS = {"ResNet-18 at 64 px": ("resnet18", 64, 2), "the small conv net at 32 px": ("convnet", 32, 12)}
"""Each model's encoder, the side of its images, and its steps in a round."""


def serve(pipe: Connection, settings: list[str], environment: dict[str, str]) -> None:
    """In a child process: take as many steps as each message asks for, until one asks for none."""
    os.environ.update(environment)
    with trainer_of("images", settings) as trainer:
        while steps := pipe.recv():
            pipe.send(take_steps(trainer, steps))


@contextmanager
def processes(settings: list[str], environments: list[dict[str, str]]) -> Iterator[Callable[[int, int], None]]:
    """Start a trainer under each environment. Yield a function that makes the first few take steps, and waits."""
    context = multiprocessing.get_context("spawn")
    pipes = []
    started = []
    for environment in environments:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, settings, environment), daemon=True)
        process.start()
        started.append(process)
        theirs.close()
        pipes.append(ours)

    def work(count: int, steps: int) -> None:
        for pipe in pipes[:count]:
            pipe.send(steps)
        for pipe in pipes[:count]:
            pipe.recv()

    yield work
    for pipe in pipes:
        pipe.send(0)
    for process in started:
        process.join()


def job(ranks: int) -> list[dict[str, str]]:
    """Return each rank's environment variables, for one job on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def measure(bench: Bench, encoder: str, size: int, steps: int) -> list[str]:
    batch = bench.size(128, 4)
    settings = [*image_settings(bench, 8 * batch, size), f"model.encoder={encoder}", "train.threads=1"]
    settings += ["train.device=cpu", "data.loader=memmap", f"train.norm_rows={max(batch, 16)}"]
    with ExitStack() as stack:
        apart = stack.enter_context(processes([*settings, f"train.batch_size={batch}"], [{}, {}]))
        joined = stack.enter_context(processes([*settings, f"train.batch_size={2 * batch}"], job(2)))
        contenders = {"one": lambda: apart(1, steps), "ranks": lambda: joined(2, steps), "two": lambda: apart(2, steps)}
        one, as_ranks, unconnected = bench.interleaved(contenders).values()
    speed = batch * steps / one
    return [spread(speed, ",.0f"), spread(2 * one / as_ranks, ".2f"), spread(2 * one / unconnected, ".2f")]


def run(bench: Bench) -> Table:
    names = list(MODELS)[1:] if bench.smoke else list(MODELS)
    rows = []
    for name in names:
        encoder, size, steps = MODELS[name]
        rows.append([name, *measure(bench, encoder, size, steps)])
    return ["encoder", "one rank, images/s", "two ranks, ratio", "two unconnected processes, ratio"], rows
