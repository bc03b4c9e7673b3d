"""What is handed to sbatch, and what a task makes of its variables."""

import os
import re
from pathlib import Path

import pytest

from ccl_dist.runs import slurm
from ccl_dist.runs.grid import Slurm, Sweep
from ccl_dist.runs.ranks import is_srun_task


@pytest.mark.parametrize(("value", "count"), [("True", 1), ("yes", 1), ("false", 0), ("no", 0)])
def test_a_switch_is_any_of_yamls_booleans(value, count):
    script = slurm.batch_script(Sweep(Path("out").absolute(), Slurm(extra={"exclusive": value}), {}), 1)
    assert [line for line in script.splitlines() if "exclusive" in line] == ["#SBATCH --exclusive"] * count


def test_srun_waits_for_rank_0_and_cpus_are_asked_for_in_one_way():
    settings = Slurm(gpus_per_node=2, extra={"cpus_per_gpu": "6"})
    script = slurm.batch_script(Sweep(Path("out").absolute(), settings, {}), 1)
    assert ("--wait=0" in script, "--cpus-per-gpu=6" in script, "cpus-per-task" in script) == (True, True, False)


def test_a_submitting_jobs_variables_stay_behind(monkeypatch):
    Path("sbatch").write_text("#!/bin/sh\nenv >seen\necho Submitted batch job 7\n")
    Path("sbatch").chmod(0o755)
    Path("srun").symlink_to("sbatch")
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    for name in ("SLURM_CONF", "SLURM_STEP_NUM_TASKS", "SLURM_PTY_PORT", "RANK"):
        monkeypatch.setenv(name, "2")
    slurm.submit(Sweep(Path("out").absolute(), Slurm(), {}), [Path("config.yaml")])
    assert re.findall(r"(?m)^(SLURM_\w+|RANK)=", Path("seen").read_text()) == ["SLURM_CONF"]
    assert os.environ["RANK"] == "2"


def test_an_interactive_shell_is_no_rank(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert is_srun_task()
    monkeypatch.setenv("SLURM_PTY_PORT", "40000")
    assert not is_srun_task()
