"""Start what a sweep still lacks, on SLURM or here."""

import subprocess
import sys
from collections import Counter

from filelock import FileLock

from ccl_dist.config import dump_config
from ccl_dist.console import log, text_table
from ccl_dist.errors import RunError, UserError, some
from ccl_dist.pipeline.assembly import check_runs, prefetch
from ccl_dist.runs import RunFolder
from ccl_dist.storage import write_text
from ccl_dist.sweeps import slurm
from ccl_dist.sweeps.grid import Sweep
from ccl_dist.sweeps.ledger import Ledger, state_rule
from ccl_dist.sweeps.status import State, read_status
from ccl_dist.training.stopping import Stopped, StopRequest


def dry_run(sweep: Sweep) -> str:
    """The points and the batch script. Every point is checked, and nothing is written but the data's cache."""
    check_runs(list(sweep.points.values()))
    states = _states(sweep)
    due = _due(states)
    listing = text_table(
        ["point", "state", ""], [[name, state, "would start" * (name in due)] for name, state in states.items()]
    )
    return (
        f"{listing}\n\n{len(due)} of {len(states)} points would start, with:\n\n{slurm.batch_script(sweep, len(due))}"
    )


def submit(sweep: Sweep) -> None:
    if not slurm.is_available():
        raise UserError("There is no sbatch on this machine. Run the sweep on a login node, or add --local.")
    prefetch(list(sweep.points.values()))
    with _lock(sweep):
        ledger = Ledger.read(sweep.folder)
        if strays := sorted(slurm.queued(sweep.folder).keys() - set(ledger.jobs.values())):
            raise UserError(
                f"Jobs {some(strays)} are this sweep's, but not in its sweep.json: a submission was cut short. "
                "Wait for them or scancel them, then run this again."
            )
        due, size = _register(sweep, ledger), slurm.max_array_size()
        for names in (due[start : start + size] for start in range(0, len(due), size)):
            jobs = slurm.submit(sweep, [ledger.config_path(name) for name in names])
            ledger.jobs |= zip(names, jobs, strict=True)
            ledger.write()
            log.info("Submitted %d point(s) as job %s", len(names), jobs[0].partition("_")[0])


def run_locally(sweep: Sweep) -> None:
    """One point after another, each in a process of its own, so that one failure does not end the rest."""
    prefetch(list(sweep.points.values()))
    with _lock(sweep):
        ledger = Ledger.read(sweep.folder)
        due = _register(sweep, ledger)
    failed = []
    for number, name in enumerate(due, start=1):
        if not _states(sweep, [name])[name].is_due:  # another `ccl sweep --local` has taken it
            continue
        log.info("[%d/%d] %s", number, len(due), name)
        if _run_here(ledger, name):
            failed.append(name)
    if failed:
        raise RunError(f"{len(failed)} point(s) did not finish: {some(failed)}. See `ccl status {sweep.folder}`.")


def _run_here(ledger: Ledger, name: str) -> int:
    path, stop = ledger.log_path(name), StopRequest()
    path.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "ccl_dist", "train", str(ledger.config_path(name))]
    with path.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as process:
        try:
            with stop.listening():
                return process.wait()
        except Stopped:
            process.terminate()
            raise RunError(f"The sweep was stopped in {name}. The same command resumes it.") from None


def _lock(sweep: Sweep) -> FileLock:
    sweep.folder.mkdir(parents=True, exist_ok=True)
    return FileLock(sweep.folder / ".sweep.lock")


def _register(sweep: Sweep, ledger: Ledger) -> list[str]:
    """Record the points, and write the configs of those that are due."""
    states = _states(sweep)
    for name in (due := _due(states)):
        write_text(ledger.config_path(name), dump_config(sweep.points[name]))
    ledger.jobs = dict.fromkeys(sweep.points) | ledger.jobs | dict.fromkeys(due)
    ledger.write()
    state_rule(sweep.folder, sweep.select)
    tally = ", ".join(f"{count} {state}" for state, count in Counter(states.values()).items())
    log.info("%d point(s): %s. Starting %d.", len(states), tally, len(due))
    return due


def _states(sweep: Sweep, names: list[str] | None = None) -> dict[str, State]:
    known = {point.name: point.state for point in read_status(sweep.folder, names)} if sweep.folder.is_dir() else {}
    states = {name: known.get(name, State.MISSING) for name in names or sweep.points}
    for name in states:
        config = sweep.points[name]
        if states[name] is State.FINISHED and not RunFolder(config.folder).is_done(config):
            states[name] = State.OUTDATED
    return states


def _due(states: dict[str, State]) -> list[str]:
    return [name for name, state in states.items() if state.is_due]
