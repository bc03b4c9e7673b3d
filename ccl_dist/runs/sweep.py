"""Starts the points that a sweep still lacks, on SLURM or on this machine.

A point is due unless it is queued, running, or finished with the settings that are asked for. The registry is the
sweep's sweep.json, which has each point's SLURM job. `glance` checks the points, and returns what the cache lacks.
"""

import multiprocessing
import os
import sys
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path

from ccl_dist.constraints.variation import Uncertifiable
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import dump_config
from ccl_dist.core.console import TextTable, log, progress
from ccl_dist.core.errors import RunError, Stopped, UserError, some
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import fingerprint, locked, write_text
from ccl_dist.runs import slurm
from ccl_dist.runs.grid import CERTIFIED, Slurm, Sweep
from ccl_dist.runs.packing import Needs, glance
from ccl_dist.runs.preparation import checked
from ccl_dist.runs.run import pack, run_point
from ccl_dist.runs.status import PACKING_FOLDER, JobRegistry, PointState, read_status, state_rule
from ccl_dist.runs.stopping import StopRequest

PRELOADED = """ccl_dist.runs.execution torch._dynamo torch.utils.tensorboard sklearn.ensemble sklearn.linear_model
sklearn.neural_network""".split()
"""The slow imports, which the fork server does once for all local points."""


def dry_run(sweep: Sweep) -> str:
    """Check every point, and describe the points and the batch script. Nothing is written but the data's cache."""
    needs = glance(list(sweep.points.values()), sweep.slurm.ranks)
    states = _states(sweep)
    due = _due(states)
    rows = [[name, state, "would start" if name in due else ""] for name, state in states.items()]
    when = f", after {sweep.slurm.pack_jobs} job(s) have packed the images" if due and needs.configs else ""
    script = f"{len(due)} of {len(states)} points would start{when}, with:\n\n{slurm.batch_script(sweep, len(due))}"
    return f"{TextTable('', ['point', 'state', ''], rows)}\n\n{script}"


def submit(sweep: Sweep) -> None:
    """Submit the points that are due as SLURM arrays, after an array that packs their images if the cache lacks any."""
    if not slurm.is_available():
        raise UserError(
            "There is no sbatch on this machine. Run the sweep on a login node, or add --local.", code="no-slurm"
        )
    slurm.batch_script(sweep, n_points=1)  # called only to refuse what sbatch would misread
    needs = glance(list(sweep.points.values()), sweep.slurm.ranks)
    with _lock(sweep):
        registry = JobRegistry.read(sweep.folder)
        strays = sorted(slurm.queued(sweep.folder).keys() - set(registry.jobs.values()))
        if strays:
            raise UserError(
                f"Jobs {some(strays)} are this sweep's, but not in its sweep.json: a submission was cut short. "
                "Wait for them or scancel them, then run this again.",
                code="stray-jobs",
            )
        due = _register(sweep, registry)
        size = slurm.max_array_size()
        packing = submit_packing(needs, sweep.folder / PACKING_FOLDER, sweep.slurm) if due else None
        for start in range(0, len(due), size):
            names = due[start : start + size]
            jobs = slurm.submit(sweep, [registry.config_path(name) for name in names], after=packing)
            registry.jobs |= zip(names, jobs, strict=True)
            registry.write()
            log.info("Submitted %d point(s) as job %s", len(names), jobs[0].partition("_")[0])


def pack_on_slurm(config: Config, settings: Slurm) -> str | None:
    """Do `ccl pack --slurm`, and return the job's id, or None if the cache lacks nothing."""
    if not slurm.is_available():
        raise UserError(
            "There is no sbatch on this machine. Run this on a login node, or leave out --slurm.", code="no-slurm"
        )
    folder = Path("runs", config.name, f"{PACKING_FOLDER}-{fingerprint(dump_config(config))[:6]}").absolute()
    return submit_packing(glance([config]), folder, settings)


def submit_packing(needs: Needs, folder: Path, settings: Slurm) -> str | None:
    """Submit the array that fills the cache, if it lacks anything, and return its id."""
    if not needs.configs:
        return None
    paths = [folder / f"{fingerprint(dump_config(config))}.yaml" for config in needs.configs]
    for path, config in zip(paths, needs.configs, strict=True):
        write_text(path, dump_config(config))
    job = slurm.submit_packing(folder, settings, paths, needs.has_networks)
    log.info("The images are packed by job %s, whose logs go to %s", job, folder)
    return job


def run_locally(sweep: Sweep) -> None:
    """Run the points that are due one after another, each in its own process, so that a failure does not end the rest.

    The processes are forks of one that has imported torch and done nothing with it.
    """
    if _due(_states(sweep)):
        forkserver.set_forkserver_preload(PRELOADED)
        forkserver.ensure_running()  # it imports while this process checks
    configs = list(sweep.points.values())
    needs = glance(configs)
    if needs.configs:
        pack(needs.configs)
        list(checked(configs))  # check the points once more, with all images known
    with _lock(sweep):
        registry = JobRegistry.read(sweep.folder)
        due = _register(sweep, registry)
    for number, name in enumerate(due, start=1):
        if _states(sweep, [name])[name].is_due:  # if not, another command has taken it meanwhile
            log.info("[%d/%d] %s", number, len(due), name)
            _run_here(registry, name)


def without_uncertifiable(sweep: Sweep) -> Sweep:
    """Leave out the points of a trade-off whose limits cannot be certified on so few rows."""
    points = dict(sweep.points)
    for name in [name for name in points if name.startswith(CERTIFIED)]:
        try:
            next(checked([points[name]]))
        except Uncertifiable as reason:
            log.warning("%s is left out. %s", name, reason)
            del points[name]
    return replace(sweep, points=points)


def refuse_failures(sweep: Sweep) -> None:
    """After the sweep has run, raise an error that names any points that did not finish."""
    due = _due(_states(sweep))
    if not due:
        return
    failed = read_status(sweep.folder, due)
    lines = "".join(f"\n  {point.name}: {point.error or f'see {point.log}'}" for point in failed[:5])
    raise RunError(
        f"{len(failed)} point(s) did not finish. See `ccl status {sweep.folder}`.{lines}", code="points-failed"
    )


def _run_here(registry: JobRegistry, name: str) -> None:
    """Run one point in a process of its own, and show its progress until it ends."""
    arguments = registry.config_path(name), registry.log_path(name), dict(os.environ)
    process = multiprocessing.get_context("forkserver").Process(target=_run_in_fork, args=arguments)
    try:
        with StopRequest().listening():
            process.start()
            _show_progress(process, RunFolder(registry.folder / name))
    except Stopped:
        process.terminate()
        process.join()
        raise RunError(f"The sweep was stopped in {name}. The same command resumes it.", code="stopped") from None


def _run_in_fork(config_path: Path, log_path: Path, environment: dict[str, str]) -> None:
    """Run a point with its output in `log_path`, and with the runner's environment in place of the fork server's."""
    os.environ.clear()
    os.environ.update(environment)
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    run_point(str(config_path))


def _show_progress(process: BaseProcess, run: RunFolder) -> None:
    """Follow the step in the run's run.json until the process ends."""
    while process.is_alive() and run.status().get("state") != "running":
        process.join(timeout=1)
    done = run.status().get("step", 0)
    with progress("Training", run.status().get("total"), done) as advance:
        while process.is_alive():
            process.join(timeout=1)
            step = run.status().get("step", 0)
            if step > done:
                advance(count=step - done)
                done = step


def _lock(sweep: Sweep) -> AbstractContextManager[None]:
    sweep.folder.mkdir(parents=True, exist_ok=True)
    return locked(sweep.folder / ".sweep.lock")


def _register(sweep: Sweep, registry: JobRegistry) -> list[str]:
    """Record the points in sweep.json, write the configs of those that are due, and return their names.

    The sweep's selection rule is stored too.
    """
    states = _states(sweep)
    due = _due(states)
    for name in due:
        write_text(registry.config_path(name), dump_config(sweep.points[name]))
    # Every point is listed, and one that is due loses its earlier job.
    registry.jobs = dict.fromkeys(sweep.points) | registry.jobs | dict.fromkeys(due)
    registry.write()
    if sweep.select is not None:
        state_rule(sweep.folder, sweep.select)
    tally = ", ".join(f"{count} {state}" for state, count in Counter(states.values()).items())
    log.info("%d point(s): %s. Starting %d.", len(states), tally, len(due))
    return due


def _states(sweep: Sweep, names: list[str] | None = None) -> dict[str, PointState]:
    """Return the state of each point, or of those with these `names`."""
    known = {point.name: point.state for point in read_status(sweep.folder, names)} if sweep.folder.is_dir() else {}
    states = {name: known.get(name, PointState.MISSING) for name in names or sweep.points}
    for name in states:
        config = sweep.points[name]
        if states[name] is PointState.FINISHED and not RunFolder(config.folder).is_done(config):
            states[name] = PointState.OUTDATED
    return states


def _due(states: dict[str, PointState]) -> list[str]:
    return [name for name, state in states.items() if state.is_due]
