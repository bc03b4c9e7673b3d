"""How this process was started: alone, by accelerate or torchrun, or as one of srun's tasks."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil

from ccl_dist.errors import UserError
from ccl_dist.machine import usable_cores


def is_srun_task() -> bool:
    """Whether srun started this process as one of several, with no other launcher in between."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "RANK" not in os.environ


def adopt_srun_ranks(run_folder: Path) -> str:
    """Make srun's tasks ranks, and return where they meet.

    They meet in a file beside the run folder. That needs no port, so jobs on one node cannot clash.
    """
    env = os.environ
    per_node = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks = [count for count, repeats in per_node for _ in range(int(repeats or 1))]
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=tasks[int(env["SLURM_NODEID"])],
    )
    env["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given the local rank, a GPU that a bound task lacks
    env.setdefault("MASTER_ADDR", "unused")  # accelerate insists on one, even for a group that exists
    run_folder.parent.mkdir(parents=True, exist_ok=True)
    attempt = "-".join(env.get(f"SLURM_{key}", "0") for key in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    return f"file://{run_folder.parent / f'.rendezvous-{attempt}'}"


def refuse_lost_ranks(world_size: int) -> None:
    """Without a multi-process config, `accelerate launch --num_processes 2` quietly starts one."""
    if world_size > 1 or "ACCELERATE_USE_CPU" not in os.environ:
        return
    command = " ".join(psutil.Process(os.getppid()).cmdline())
    asked = re.search(r"accelerate\S* (?:launch )?.*--num[_-]processes[ =](\d+)", command)
    if asked and int(asked[1]) > 1:
        raise UserError(
            f"accelerate was asked for {asked[1]} processes and started one. Add --config_file launch/cpu.yaml or "
            "launch/multi_gpu.yaml, or add --multi_gpu, which works on CPUs too."
        )


def default_threads() -> int:
    """This process's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and not (asked == "1" and _has_launcher()):  # launchers set 1 when nobody asked
        return max(1, int(asked))
    cores = usable_cores()
    if "SLURM_CPUS_PER_TASK" in os.environ and not _has_launcher():
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    physical = psutil.cpu_count(logical=False) or cores
    return max(1, min(cores, physical) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def end_with_launcher() -> None:
    """A killed launcher leaves its ranks running unseen, holding their GPUs and the run folder."""
    if not _has_launcher():
        return
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _has_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ
