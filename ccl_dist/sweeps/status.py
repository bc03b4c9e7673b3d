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
    elif status or log or job:
        # A sweep's log also covers an attempt that died before it could open the run folder.
        error = _last_error(log) if log and log.parent != run.path else status.get("error")
        stopped = "was stopped" in error if error else status.get("state") == "stopped"
        unexplained = (
            "the process was killed, perhaps for lack of memory" if log else "the job was cancelled before it started"
        )
        state, error = ("stopped", None) if stopped else ("failed", error or unexplained)
    else:
        state = "missing"
    return PointStatus(name, state, status.get("step", 0), status.get("total"), job, error, str(log) if log else None)


def _last_error(log: Path) -> str | None:
    """Of the last attempt: the run's own last words on any rank, else what the shell or SLURM said."""
    logs = sorted(log.parent.glob(log.name.replace("_0_log", "_*_log"))) if log.suffix == ".out" else [log]
    attempts = [path.read_text(errors="replace").rpartition("Starting with JobEnvironment")[2] for path in logs]
    for pattern in (r"(?:error: |[\w.]+(?:Error|Exception)\b).*", r"(?i:.*(?:error|killed|not found|no such).*)"):
        for attempt in attempts:
            if found := re.findall(f"(?m)^{pattern}", attempt):
                return found[-1].strip()
    return None
