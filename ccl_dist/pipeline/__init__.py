"""One run, start to end: build, train, evaluate, report. Shared by train.py, the command line and sweeps."""

import os

from ccl_dist.config import Config
from ccl_dist.errors import RunError, Stopped
from ccl_dist.runs import RunFolder
from ccl_dist.training.stopping import STOPPED_MESSAGE, StopRequest, requeue


def run(config: Config) -> RunFolder:
    """Do whatever the run in `config.folder` still lacks. Under a launcher, every rank calls this."""
    folder, stop = RunFolder(config.folder), StopRequest()
    try:
        with stop.listening():
            from ccl_dist.pipeline.running import execute  # torch takes seconds, in which a signal may come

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
