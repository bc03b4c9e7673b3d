"""The entry points for training and for packing. They import torch late, so that they listen for signals at once."""

import os
from collections.abc import Sequence

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import load_config
from ccl_dist.core.console import exit_on_error, show_log
from ccl_dist.core.machine import spare_the_collector
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.runs.stopping import stoppable


def run(config: Config) -> RunFolder:
    """Do whatever the run in `config.folder` still lacks. Under a launcher, every rank calls this."""
    folder = RunFolder(config.folder)
    with stoppable(config.train.max_requeues, lambda: f"at step {folder.status().get('step', 0):,}") as stop:
        from ccl_dist.runs.execution import execute  # torch takes seconds, in which a signal may come

        execute(config, stop)
    return folder


def pack(configs: Sequence[Config], job: str | None = None) -> None:
    """Fill the cache for these runs. Any number of processes may do so at once, such as the tasks of an array `job`."""
    with stoppable(configs[0].train.max_requeues, lambda: "while packing, and the finished shards are kept") as stop:
        from ccl_dist.runs.packing import pack_all

        pack_all(configs, stop, job)


def run_point(config_path: str) -> None:
    """Run one point of a sweep. It uses our signal handlers, since submitit's would save in the middle of a step."""
    spare_the_collector()
    show_log()
    with exit_on_error():
        run(load_config(config_path))


def pack_points(config_paths: list[str]) -> None:
    """Fill the cache for these points of a sweep, as one task of the SLURM array that packs their images."""
    spare_the_collector()
    show_log()
    with exit_on_error():
        pack([load_config(path) for path in config_paths], os.environ.get("SLURM_ARRAY_JOB_ID"))
