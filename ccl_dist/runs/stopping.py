"""Stopping on a signal, and going back into SLURM's queue. This module imports no torch, so it is ready early."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ccl_dist.core.errors import RunError, Stopped

# SIGUSR2 is the time-limit warning that our jobs ask for. SIGUSR1 is left to NCCL.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
STOPPED_MESSAGE = "The run was stopped"


@dataclass
class StopRequest:
    """A signal stops the run at once, unless it is deferred to a point that all ranks reach together."""

    received: signal.Signals | None = None
    progressed: bool = False
    """Whether this attempt has saved a step, a shard or a part of the embeddings that the last one had not."""
    _deferred: bool = False

    def note_progress(self) -> None:
        self.progressed = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle `SIGNALS` within the block. Only the main thread may do that, so elsewhere this does nothing."""
        previous = {}
        if threading.current_thread() is threading.main_thread():
            previous = {number: signal.signal(number, self._handle) for number in SIGNALS}
        try:
            yield
        finally:
            if self.received is None:  # otherwise a repeat of the signal must not cut the clean-up short
                for number, handler in previous.items():
                    signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within the block, a signal is only noted in `received`, and raises nothing."""
        before = self._deferred
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = before

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
            if not self._deferred:
                raise Stopped


@contextmanager
def stoppable(max_requeues: int, what_is_kept: Callable[[], str]) -> Iterator[StopRequest]:
    """Listen for signals. If the work is stopped, rank 0 requeues it where that is right, and says so in an error.

    The other ranks exit quietly. `what_is_kept` gives the words that follow "The run was stopped", as in "at step 100".
    """
    stop = StopRequest()
    try:
        with stop.listening():
            yield stop
    except Stopped:
        rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
        if rank != 0:
            raise SystemExit(0) from None
        cause = f" by {stop.received.name}" if stop.received else ""
        raise RunError(
            f"{STOPPED_MESSAGE}{cause} {what_is_kept()}. {requeue(stop, max_requeues)}", code="stopped"
        ) from None


def requeue(stop: StopRequest, limit: int) -> str:
    """Put a stopped SLURM job back in the queue, if it made progress and has been requeued under `limit` times.

    Returns what happens next, in words.
    """
    again = "The same command resumes it."
    job = os.environ.get("SLURM_JOB_ID")
    # Ctrl-C in a shell or notebook that happens to run inside a job must not restart that job.
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    if job is None or not (is_the_task or stop.received == signal.SIGUSR2):
        return again
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last task's SLURM_JOB_ID would stand for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if _slurm("squeue", "--noheader", "--format=%T", f"--jobs={job}") != "RUNNING":
        return f"SLURM has already cancelled or requeued the job. {again}"
    if not stop.progressed:
        return f"It is not requeued, because it made no progress; raise the time limit. {again}"
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= limit:
        return f"It is not requeued, because it has reached train.max_requeues={limit}. {again}"
    if _slurm("scontrol", "requeue", job) is None:
        return f"SLURM would not requeue it. {again}"
    return f"Job {job} is requeued."


def _slurm(*command: str) -> str | None:
    """Run one of SLURM's commands, and return its output, or None if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
