"""What a sweep's folder records, and the state of each point, from its run folder and from SLURM's queue.

sweep.json has the points that were asked for, and the SLURM job that each was last given to. selection.json has the
rule for selecting among them, if the sweep states one.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ccl_dist.core import migrations
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.run_folder import RunFolder, find_runs
from ccl_dist.core.storage import read_json, write_json
from ccl_dist.runs import slurm
from ccl_dist.runs.stopping import STOPPED_MESSAGE

RULE_FILE = "selection.json"
PACKING_FOLDER = "packing"
"""The folder with the configs and logs of the array that packs a sweep's images."""
WAITING_IN_SLURM = ("PENDING", "CONFIGURING", "REQUEUED")
ATTEMPT_BEGINS = "Starting with JobEnvironment"  # submitit logs this; a requeued job appends to its log
PYTHONS_ERROR = re.compile(r"^(?:error: |[\w.]+(?:Error|Exception)\b).*", re.MULTILINE)
ANY_COMPLAINT = re.compile(r"^.*(?:error|killed|not found|no such).*", re.MULTILINE | re.IGNORECASE)


@dataclass
class JobRegistry:
    """A sweep's sweep.json, and where its points' configs and logs lie."""

    folder: Path
    jobs: dict[str, str | None]
    """For each point, the SLURM job that it was last given to, if any."""

    @classmethod
    def read(cls, folder: Path) -> "JobRegistry":
        path = folder / "sweep.json"
        return cls(folder, read_json(path)["jobs"] if path.exists() else {})

    def write(self) -> None:
        write_json(self.folder / "sweep.json", {"jobs": self.jobs})

    def config_path(self, name: str) -> Path:
        return self.folder / "configs" / f"{name}.yaml"

    def log_path(self, name: str) -> Path:
        """Where the point's output goes: rank 0's under SLURM, else that of the local process."""
        job = self.jobs.get(name)
        return self.folder / "slurm" / f"{job}_0_log.out" if job else self.folder / "local" / f"{name}.log"


def state_rule(folder: Path, rule: str | None) -> None:
    """Store the sweep's selection rule, such as `dp<=0.05`, or withdraw it if `rule` is empty."""
    if rule:
        write_json(folder / RULE_FILE, {"rule": rule})
    else:
        (folder / RULE_FILE).unlink(missing_ok=True)


def stated_rule(folders: Iterable[Path]) -> str | None:
    """Return the selection rule of the sweeps at or below these folders, if any has one. They must not disagree."""
    paths = [path for folder in folders for path in folder.rglob(RULE_FILE)]
    rules = sorted({migrations.selection_rule(read_json(path)["rule"]) for path in paths})
    if len(rules) > 1:
        raise UserError(
            f"These sweeps select by different rules: {some(rules)}. Give one with --select.", code="different-rules"
        )
    return rules[0] if rules else None


class PointState(StrEnum):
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
        return self in (PointState.QUEUED, PointState.RUNNING)

    @property
    def is_due(self) -> bool:
        """Whether running the sweep again starts such a point."""
        return not self.is_active and self is not PointState.FINISHED


@dataclass(frozen=True)
class PointStatus:
    """One line of `ccl status`."""

    name: str
    state: PointState
    step: int
    total: int | None
    """The step at which training ends, or None if the run has not begun."""
    job: str | None
    error: str | None
    log: str | None
    """The path of the log that tells most, if there is one."""


def read_status(folder: Path, names: list[str] | None = None) -> list[PointStatus]:
    """Return the status of the points with these `names`, or else of all, in a sweep, a run or any folder of runs."""
    if not folder.is_dir():
        raise UserError(
            f"{folder} is not a folder. Give the `out` of a run, a comparison or a sweep.", code="no-folder"
        )
    registry = JobRegistry.read(folder)
    # The queue is read first: a job that ends in between then shows as finished, not as vanished.
    queue = slurm.queued(folder) if any(registry.jobs.values()) and slurm.is_available() else {}
    if not names:
        on_disk = [str(run.path.relative_to(folder)) for run in find_runs(folder)]
        names = list(dict.fromkeys([*registry.jobs, *on_disk]))
    return [_status_of(name, registry, queue) for name in names]


def _status_of(name: str, registry: JobRegistry, queue: dict[str, str]) -> PointStatus:
    """Work out one point's status. `queue` has the state of each job that SLURM still holds, by id."""
    run = RunFolder(registry.folder / name)
    job = registry.jobs.get(name)
    is_held = run.exists() and run.is_locked()  # asked first: a run that ends in between then shows as finished
    status = run.status()
    log = next((path for path in (registry.log_path(name), run.path / "log.txt") if path.exists()), None)
    error = None
    if job in queue:
        state = PointState.QUEUED if queue[job] in WAITING_IN_SLURM else PointState.RUNNING
    elif run.is_finished():
        state = PointState.FINISHED
    elif is_held:
        state = PointState.RUNNING
    elif status or log or job:  # it was started or submitted, and has ended without finishing
        sweep_log = log if log == registry.log_path(name) else None
        error = _why_it_failed(status, sweep_log, has_started=log is not None)
        packing_failure = _why_packing_failed(registry.folder / PACKING_FOLDER) if log is None else None
        if packing_failure:
            cause, log = packing_failure
            error = f"packing its images failed: {cause}"
        state = PointState.FAILED if error else PointState.STOPPED
    else:
        state = PointState.MISSING
    return PointStatus(
        name=name,
        state=state,
        step=status.get("step", 0),
        total=status.get("total"),
        job=job,
        error=error,
        log=str(log) if log else None,
    )


def _why_it_failed(status: dict[str, Any], sweep_log: Path | None, has_started: bool) -> str | None:
    """Explain why a run has ended unfinished. Return None if it did not fail, but stopped when it was asked to.

    `status` is the run's run.json. `sweep_log` has the output of its process, if a sweep started it.
    """
    # A sweep's log also covers an attempt that died before it could open the run folder.
    error = _last_error(sweep_log) if sweep_log else status.get("error")
    if error:
        if "oom_kill" in error.replace("-", "_"):  # SLURM's words
            return f"it ran out of memory. Raise slurm.memory, or set train.chunk_size. ({error})"
        return None if STOPPED_MESSAGE in error else error
    if status.get("state") == PointState.STOPPED:
        return None
    if has_started:
        return "the process was killed, perhaps for lack of memory: train.chunk_size or a larger slurm.memory helps"
    return "the job was cancelled before it started"


def _why_packing_failed(folder: Path) -> tuple[str, Path] | None:
    """Return the error and the log of any task that failed in the latest array that packed."""
    # A log is named <array>_<task>_<rank>_log.out, and a later array has a higher id.
    job_by_log = {path: int(path.name.partition("_")[0]) for path in sorted(folder.glob("[0-9]*_0_log.out"))}
    latest = max(job_by_log.values(), default=None)
    for path, job in job_by_log.items():
        error = _last_error(path) if job == latest else None
        if error:
            return error, path
    return None


def _last_error(log: Path) -> str | None:
    """Find the error of the last attempt: the run's own on any rank, or else what the shell or SLURM said."""
    # Under SLURM, `log` is rank 0's <job>_0_log.out, and each other rank has such a file beside it.
    logs = sorted(log.parent.glob(log.name.replace("_0_log", "_*_log"))) if log.suffix == ".out" else [log]
    last_attempts = [path.read_text(errors="replace").rpartition(ATTEMPT_BEGINS)[2] for path in logs]
    for pattern in (PYTHONS_ERROR, ANY_COMPLAINT):
        for attempt in last_attempts:
            lines = pattern.findall(attempt)
            if lines:
                return lines[-1].strip()
    return None
