"""What each task of a sweep's SLURM job runs."""

from ccl_dist import pipeline
from ccl_dist.config import load_config
from ccl_dist.console import exit_on_error, show_log
from ccl_dist.machine import spare_the_collector


def run_point(config_path: str) -> None:
    """Train one point. It installs its own signal handlers, since submitit's would save in the middle of a step."""
    spare_the_collector()
    show_log()
    with exit_on_error():
        pipeline.run(load_config(config_path))
