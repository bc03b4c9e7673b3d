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


def serve(pipe: Connection, settings: list[str], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    with trainer_of("images", settings) as trainer:
        while steps := pipe.recv():
            pipe.send(take_steps(trainer, steps))


@contextmanager
def processes(settings: list[str], environments: list[dict[str, str]]) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that makes the first few of them take steps, and waits for that."""
    context, pipes, started = multiprocessing.get_context("spawn"), [], []
    for environment in environments:
        ours, theirs = context.Pipe()
        started.append(context.Process(target=serve, args=(theirs, settings, environment), daemon=True))
        started[-1].start()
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
        one, *twos = bench.interleaved(contenders).values()
    return [spread(batch * steps / one, ",.0f"), *(spread(2 * one / two, ".2f") for two in twos)]


def run(bench: Bench) -> Table:
    rows = [[name, *measure(bench, *model)] for name, model in list(MODELS.items())[bench.smoke :]]
    return ["encoder", "one rank, images/s", "two ranks, ratio", "two unconnected processes, ratio"], rows
