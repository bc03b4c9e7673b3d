"""The state of each point of a sweep, from its run folder and from SLURM's queue."""

import re
from dataclasses import dataclass
from pathlib import Path

from ccl_dist.errors import UserError
from ccl_dist.runs import RunFolder, find_runs
from ccl_dist.sweeps import slurm
from ccl_dist.sweeps.ledger import Ledger

ACTIVE = ("queued", "running")


@dataclass(frozen=True)
class PointStatus:
    name: str
    state: str
    """`missing`, `queued`, `running`, `stopped`, `failed` or `finished`."""
    step: int
    total: int | None
    job: str | None
    error: str | None
    log: str | None


def read_status(folder: Path) -> list[PointStatus]:
    """For a sweep, or for any run or folder of runs."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the `out` of a run, a comparison or a sweep.")
    ledger = Ledger.read(folder)
    # The queue is read first: a job that ends in between then shows as finished, not as vanished.
    queue = slurm.queued(folder) if any(ledger.jobs.values()) and slurm.is_available() else {}
    names = list(ledger.jobs) or [str(run.path.relative_to(folder)) for run in find_runs(folder)]
    return [_point(name, ledger, queue) for name in names]


def _point(name: str, ledger: Ledger, queue: dict[str, str]) -> PointStatus:
    run, job = RunFolder(ledger.folder / name), ledger.jobs.get(name)
    is_held = run.exists() and run.is_locked()
    status = run.status()
    log = next((path for path in (ledger.log_path(name), run.path / "log.txt") if path.exists()), None)
    error = None
    if job in queue:
        state = "queued" if queue[job] in ("PENDING", "CONFIGURING", "REQUEUED") else "running"
    elif run.is_finished():
        state = "finished"
    elif is_held:
        state = "running"
    elif status.get("state") == "stopped":
        state = "stopped"
    elif status or log or job:
        state, error = "failed", _error(status.get("error"), log)
    else:
        state = "missing"
    return PointStatus(name, state, status.get("step", 0), status.get("total"), job, error, str(log) if log else None)


def _error(recorded: str | None, log: Path | None) -> str:
    """The run's own last words, else the last error in any rank's log, since a killed run has none."""
    if recorded:
        return recorded
    if log is None:
        return "the job left the queue without starting; it was probably cancelled"
    others = sorted(log.parent.glob(log.name.replace("_0_log", "_*_log"))) if log.suffix == ".out" else [log]
    for path in others:
        lines = path.read_text(errors="replace").splitlines()
        ours = [line for line in lines if re.match(r"error: |[\w.]+(Error|Exception)\b", line)]
        if found := ours or [
            line for line in lines if re.search(r"error|killed|not found|no such", line, re.IGNORECASE)
        ]:
            return found[-1].strip()
    return "the process was killed, perhaps for lack of memory"
