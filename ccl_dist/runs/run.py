"""One run, start to end. This module imports no torch, so that it listens for signals at once."""

import os

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import load_config
from ccl_dist.core.console import exit_on_error, show_log
from ccl_dist.core.errors import RunError, Stopped
from ccl_dist.core.machine import spare_the_collector
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.runs.stopping import STOPPED_MESSAGE, StopRequest, requeue


def run(config: Config) -> RunFolder:
    """Do whatever the run in `config.folder` still lacks. Under a launcher, every rank calls this."""
    folder, stop = RunFolder(config.folder), StopRequest()
    try:
        with stop.listening():
            from ccl_dist.runs.execution import execute  # torch takes seconds, in which a signal may come

            execute(config, stop)
    except Stopped:
        if int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))):
            raise SystemExit(0) from None
        cause = f" by {stop.received.name}" if stop.received else ""
        step = folder.status().get("step", 0)
        raise RunError(
            f"{STOPPED_MESSAGE}{cause} at step {step:,}. {requeue(stop, config.train.max_requeues)}"
        ) from None
    return folder


def run_point(config_path: str) -> None:
    """One point of a sweep. It has its own signal handlers, since submitit's would save in the middle of a step."""
    spare_the_collector()
    show_log()
    with exit_on_error():
        run(load_config(config_path))
