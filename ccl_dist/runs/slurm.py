"""Submit points as SLURM arrays through submitit, and ask SLURM about them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from ccl_dist.core.errors import RunError, UserError
from ccl_dist.core.storage import fingerprint
from ccl_dist.runs.grid import Slurm, Sweep
from ccl_dist.runs.run import pack_points, run_point

DEFAULT_MAX_ARRAY = 1001
SWITCHES = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)
"""The values in `slurm.extra` that turn on or off an option that takes no value, such as `exclusive`."""


def job_name(folder: Path) -> str:
    """Return the name that all jobs of the sweep in `folder` share, by which the queue is searched for them."""
    return f"ccl-{re.sub(r'[^A-Za-z0-9_.-]', '_', folder.name)}-{fingerprint(str(folder.resolve()))[:6]}"


def batch_script(sweep: Sweep, n_points: int) -> str:
    """Return the script that `submit` would hand to sbatch."""
    from submitit.slurm.slurm import _make_sbatch_string

    logs = sweep.folder / "slurm"
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(logs)])
    return _make_sbatch_string(command, logs, map_count=max(n_points, 1), **_parameters(sweep.folder, sweep.slurm))


def submit(sweep: Sweep, configs: list[Path], after: str | None = None) -> list[str]:
    """Submit an array with a job for each config, and return their ids. It waits for the array `after` to succeed."""
    slurm = sweep.slurm
    if after:
        conditions = ",".join(filter(None, [slurm.extra.get("dependency"), f"afterok:{after}"]))
        slurm = slurm.model_copy(update={"extra": slurm.extra | {"dependency": conditions}})
    paths = [str(path) for path in configs]
    return _submit_array(run_point, paths, sweep.folder / "slurm", _parameters(sweep.folder, slurm))


def submit_packing(folder: Path, slurm: Slurm, configs: list[Path], needs_gpu: bool) -> str:
    """Submit the array that packs for these runs, unless it is in the queue, and return its id. It logs to `folder`."""
    waiting = queued(folder)
    if waiting:  # a task's id is <array>_<task>
        return min(waiting).partition("_")[0]
    gpus = int(needs_gpu and bool(slurm.gpus_per_node or slurm.gpus_per_task))
    one_task = slurm.model_copy(update={"nodes": 1, "tasks_per_node": 1, "gpus_per_node": gpus, "gpus_per_task": 0})
    paths = [str(path) for path in configs]
    tasks = min(slurm.pack_jobs, max_array_size())  # all get the same configs, and share the work
    jobs = _submit_array(pack_points, [paths] * tasks, folder, _parameters(folder, one_task))
    return jobs[0].partition("_")[0]


def _submit_array(
    task: Callable[[Any], None], arguments: list[Any], logs: Path, parameters: dict[str, Any]
) -> list[str]:
    """Submit a job that calls `task` for each of the `arguments`, and return their ids, such as 123_0 and 123_1."""
    executor = submitit.SlurmExecutor(logs, python=shlex.quote(sys.executable))
    executor.update_parameters(**parameters)
    try:
        with _outside_any_job():
            return [job.job_id for job in executor.map_array(task, arguments)]
    except FailedJobError as error:
        raise UserError(
            f"SLURM refused the jobs: {str(error).strip()} Check the slurm settings.", code="slurm-refused"
        ) from error


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of any job or launcher that we run in, or a new job would take them for its own."""
    # The exceptions among the SLURM_ variables say how to reach the cluster, which sbatch needs to know.
    inherited = re.compile(
        r"(SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_|SUBMITIT_|TORCHELASTIC_)|(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
    )
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if inherited.match(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def max_array_size() -> int:
    stated = re.search(r"MaxArraySize\s*=\s*(\d+)", ask("scontrol", "show", "config"))
    return max(1, int(stated[1])) if stated else DEFAULT_MAX_ARRAY


def queued(folder: Path) -> dict[str, str]:
    """Return the state of each job for `folder` that SLURM still holds, by id. This needs no accounting database."""
    lines = ask("squeue", "--noheader", "--array", "--all", f"--name={job_name(folder)}", "--format=%i %T")
    return dict(line.split() for line in lines.splitlines())


def is_available() -> bool:
    return shutil.which("sbatch") is not None


def ask(*command: str) -> str:
    """Run one of SLURM's commands, and return its output."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        # Taking silence for an empty queue would submit everything twice.
        detail = (getattr(error, "stderr", None) or str(error)).strip()
        raise RunError(
            f"{command[0]} does not answer ({detail}), so the jobs' states are unknown. Try again.", code="slurm-silent"
        ) from error


def _parameters(folder: Path, slurm: Slurm) -> dict[str, Any]:
    """Translate the settings into submitit's parameters, for the jobs whose logs go below `folder`."""
    bad_character = re.search(r"[%\\\x00-\x1f]", str(folder))
    if bad_character:
        raise UserError(
            f"SLURM cannot write logs below {str(folder)!r}, for its {bad_character[0]!r}. Choose another `out`.",
            code="slurm-path",
        )
    extra = {key.replace("_", "-"): SWITCHES.get(value.lower(), value) for key, value in slurm.extra.items()}
    if "afterok:" in str(extra.get("dependency")):  # or a job whose packing has failed would wait for ever
        extra["kill-on-invalid-dep"] = "yes"
    cpus = None if "cpus-per-gpu" in extra else slurm.cpus_per_task  # sbatch refuses the two together
    srun_args = ["--kill-on-bad-exit=1", "--wait=0"]  # srun must wait while rank 0 evaluates alone
    if cpus:  # since SLURM 22.05, srun does not inherit this from the job
        srun_args.append(f"--cpus-per-task={cpus}")
    if slurm.gpus_per_task:  # NCCL fails between the tasks of one node if each sees only its own GPU
        srun_args.append("--gpu-bind=none")
    parameters = {
        "job_name": job_name(folder),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "nodes": slurm.nodes,
        "ntasks_per_node": slurm.tasks_per_node or slurm.gpus_per_node or 1,
        "cpus_per_task": cpus,
        "gpus_per_node": slurm.gpus_per_node or None,
        "gpus_per_task": slurm.gpus_per_task or None,
        "time": slurm.time,
        "mem": slurm.memory,
        "signal_delay_s": slurm.warning_seconds,
        "array_parallelism": slurm.max_parallel,
        "setup": slurm.setup,
        "stderr_to_stdout": True,
        "additional_parameters": {key: value for key, value in ({"requeue": True} | extra).items() if value},
        "srun_args": srun_args,
    }
    return {key: value for key, value in parameters.items() if value is not None}
