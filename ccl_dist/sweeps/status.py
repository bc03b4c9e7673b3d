"""The state of each point of a sweep, from its run folder and from SLURM's queue."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ccl_dist.errors import UserError
from ccl_dist.runs import RunFolder, find_runs
from ccl_dist.sweeps import slurm
from ccl_dist.sweeps.ledger import Ledger
from ccl_dist.training.stopping import STOPPED_MESSAGE

WAITING_IN_SLURM = ("PENDING", "CONFIGURING", "REQUEUED")
ATTEMPT_BEGINS = "Starting with JobEnvironment"  # submitit logs this; a requeued job appends to its log
PYTHONS_ERROR = re.compile(r"^(?:error: |[\w.]+(?:Error|Exception)\b).*", re.MULTILINE)
ANY_COMPLAINT = re.compile(r"^.*(?:error|killed|not found|no such).*", re.MULTILINE | re.IGNORECASE)


class State(StrEnum):
    MISSING = "missing"
    QUEUED = "queued"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"
    FINISHED = "finished"
    OUTDATED = "outdated"
    """Finished, but the sweep now asks for more epochs, say, or another probe."""

    @property
    def is_active(self) -> bool:
        return self in (State.QUEUED, State.RUNNING)

    @property
    def is_due(self) -> bool:
        """Whether running the sweep again starts such a point."""
        return not self.is_active and self is not State.FINISHED


@dataclass(frozen=True)
class PointStatus:
    name: str
    state: State
    step: int
    total: int | None
    job: str | None
    error: str | None
    log: str | None


def read_status(folder: Path, names: list[str] | None = None) -> list[PointStatus]:
    """For a sweep, or for any run or folder of runs: of the points with these `names`, or else of all."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the `out` of a run, a comparison or a sweep.")
    ledger = Ledger.read(folder)
    # The queue is read first: a job that ends in between then shows as finished, not as vanished.
    queue = slurm.queued(folder) if any(ledger.jobs.values()) and slurm.is_available() else {}
    names = names or list(ledger.jobs) or [str(run.path.relative_to(folder)) for run in find_runs(folder)]
    return [_point(name, ledger, queue) for name in names]


def _point(name: str, ledger: Ledger, queue: dict[str, str]) -> PointStatus:
    run, job = RunFolder(ledger.folder / name), ledger.jobs.get(name)
    is_held = run.exists() and run.is_locked()  # asked first: a run that ends in between then shows as finished
    status = run.status()
    log = next((path for path in (ledger.log_path(name), run.path / "log.txt") if path.exists()), None)
    error = None
    if job in queue:
        state = State.QUEUED if queue[job] in WAITING_IN_SLURM else State.RUNNING
    elif run.is_finished():
        state = State.FINISHED
    elif is_held:
        state = State.RUNNING
    elif status or log or job:
        error = _why_it_failed(status, log if log == ledger.log_path(name) else None, has_started=log is not None)
        state = State.FAILED if error else State.STOPPED
    else:
        state = State.MISSING
    return PointStatus(name, state, status.get("step", 0), status.get("total"), job, error, str(log) if log else None)


def _why_it_failed(status: dict[str, Any], sweep_log: Path | None, has_started: bool) -> str | None:
    """Of an unfinished run that is not going on. None if it did not fail, but stopped when it was asked to."""
    # A sweep's log also covers an attempt that died before it could open the run folder.
    if error := _last_error(sweep_log) if sweep_log else status.get("error"):
        return None if STOPPED_MESSAGE in error else error
    if status.get("state") == State.STOPPED:
        return None
    if has_started:
        return "the process was killed, perhaps for lack of memory"
    return "the job was cancelled before it started"


def _last_error(log: Path) -> str | None:
    """Of the last attempt: the run's own last words on any rank, else what the shell or SLURM said."""
    logs = sorted(log.parent.glob(log.name.replace("_0_log", "_*_log"))) if log.suffix == ".out" else [log]
    attempts = [path.read_text(errors="replace").rpartition(ATTEMPT_BEGINS)[2] for path in logs]
    for pattern in (PYTHONS_ERROR, ANY_COMPLAINT):
        for attempt in attempts:
            if found := pattern.findall(attempt):
                return found[-1].strip()
    return None
