"""Commands in real processes that start at once: each is a fork of one that has imported torch and computed nothing."""

import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
from contextlib import chdir
from itertools import count
from multiprocessing import forkserver
from pathlib import Path

from ccl_dist.cli import main

FORKED = multiprocessing.get_context("forkserver")


def start_server():
    """Start the process that all others are forked from, unless it is running. Local sweeps then use it too."""
    FORKED.set_forkserver_preload(["tests.preloaded"])
    with chdir(Path(__file__).parents[1]):  # where it finds that module
        forkserver.ensure_running()


class Call:
    """`function(*arguments)`, under way in a process of its own. `hooks` are called in that process first."""

    def __init__(self, function, *arguments, hooks=(), environment=None, context=FORKED):
        if context is FORKED:
            start_server()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        variables = dict(os.environ) | (environment or {})
        self.process = context.Process(target=_run, args=(function, arguments, hooks, variables, self._log.name))
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def status(self, seconds=400):
        """Negative for a signal."""
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode


class Command(Call):
    """`ccl ARGUMENTS`, under way."""

    def __init__(self, *arguments, hooks=(), environment=None):
        super().__init__(main, [str(argument) for argument in arguments], hooks=hooks, environment=environment)


def _run(function, arguments, hooks, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    _print_to(log)
    for hook in hooks:
        hook()
    function(*arguments)


def _print_to(path):
    with Path(path).open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())


def environments_of(ranks):
    """For each rank of a job, the variables that a launcher would give it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return [
        {name: str(value) for name, value in (job | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        for rank in range(ranks)
    ]


def start_ranks(ranks, *arguments, hooks=()):
    return [Command(*arguments, hooks=hooks, environment=variables) for variables in environments_of(ranks)]


def on_ranks(ranks, *arguments, hooks=(), status=0):
    """Run a command on so many ranks, and return all that they printed. `status` is rank 0's, and the others' is 0."""
    commands = start_ranks(ranks, *arguments, hooks=hooks)
    statuses, output = [each.status() for each in commands], "".join(each.output for each in commands)
    assert statuses == [status] + [0] * (ranks - 1), output
    return output


def small_shards(images):
    from ccl_dist.data import store
    from ccl_dist.runs import answer_parts

    store.shard_images = answer_parts.shard_images = lambda _: images


def log_reads(folder):
    """Each process lists the PNG files that it opens, in a file of its own."""
    Path(folder).mkdir(exist_ok=True)
    log = os.open(Path(folder, str(os.getpid())), os.O_WRONLY | os.O_CREAT)
    sys.addaudithook(
        lambda event, arguments: _is_image(event, arguments) and os.write(log, os.fsencode(arguments[0]) + b"\n")
    )


def reads_in(folder):
    """For each process, the files that it has read."""
    return [path.read_text().splitlines() for path in Path(folder).iterdir()]


def meet_at_first_read(folder, processes):
    """No process reads a second image before all have read one, so none can do all the work alone."""
    from tools.local_slurm import wait_for

    def hook(event, arguments):
        if _is_image(event, arguments) and not waited:
            waited.append(True)
            wait_for(lambda: sum(map(bool, reads_in(folder))) >= processes, "the other processes")

    waited = []
    log_reads(folder)
    sys.addaudithook(hook)


def signal_at(number, which=signal.SIGKILL, events=("open", "os.rename", "os.remove", "os.mkdir")):
    """Send this process a signal at the nth such event after its first read of an image."""
    seen, has_begun = count(), []

    def hook(event, arguments):
        if _is_image(event, arguments):
            has_begun.append(True)
        if has_begun and event in events and next(seen) == number:
            os.kill(os.getpid(), which)

    sys.addaudithook(hook)


def kill_at_write(number):
    """Kill this process just before its nth change to the disk. Two folders are exchanged through ctypes."""
    writes = count()

    def hook(event, arguments):
        is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.remove", "os.mkdir", "ctypes.dlopen")) and next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def print_nothing():
    """Keep the command's own output from being the file that meets a limit on size."""
    _print_to(os.devnull)


def without_on_rank_1(what):
    from ccl_dist import UserError
    from ccl_dist.runs import preparation

    def refuse(_):
        raise UserError(f"rank 1 lacks {what}", code="not-installed")

    if os.environ["RANK"] == "1":
        preparation.refuse_absent_trackers = refuse


def read_as_seldom_as_on_a_gpu():
    from ccl_dist.training.loop import Trainer

    Trainer._reads_every_step = lambda _: False


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _is_image(event, arguments):
    return event == "open" and not isinstance(arguments[0], int) and os.fsencode(arguments[0]).endswith(b".png")
