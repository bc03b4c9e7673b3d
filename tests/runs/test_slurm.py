"""Against a real slurmctld and two real slurmd."""

import os
import sys
from pathlib import Path

import pytest

from ccl_dist.core.run_folder import RunFolder
from ccl_dist.runs.status import read_status
from tests.helpers import ROOT, assert_reported, ccl, curve, execute, read, train, weights
from tools import synthetic
from tools.local_slurm import local_slurm, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]
SWEEP = Path("runs/s")


@pytest.fixture(scope="module")
def cluster():
    with local_slurm() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        yield


@pytest.fixture
def submit(table_run):
    def submit(*overrides):
        Path("s.yaml").write_text("config: table\nslurm: {cpus_per_task: 1, memory: 2G}")
        assert ccl("sweep", "s.yaml", *table_run[1:], *overrides) == 0
        return read_status(SWEEP)

    return submit


def settled():
    wait_for(lambda: not execute("squeue", "--noheader"), "the queue to empty", 240)
    return read_status(SWEEP)


def trained_past(run, step):
    wait_for(lambda: RunFolder(run).saved_step() > step, f"step {step}", 120)


def test_an_array_runs_each_point_once(submit):
    grid = ["grid.method=[ccl, simclr]", "seeds=2", "slurm.max_parallel=2"]
    first = submit(*grid)
    assert len({point.job.partition("_")[0] for point in first}) == 1
    assert all(point.state.is_active for point in first)
    assert [point.job for point in submit(*grid)] == [point.job for point in first]

    execute("scancel", first[3].job)
    assert [point.state for point in settled()] == ["finished"] * 3 + ["failed"]
    second = {point.name: point.job for point in submit(*grid)}
    assert [second[point.name] == point.job for point in first] == [True] * 3 + [False]
    assert [(point.state, point.step) for point in settled()] == [("finished", 21)] * 4


def test_jobs_of_two_tasks_form_their_own_groups_on_one_node_and_on_two(submit, table_run):
    on_one_node = ["slurm.tasks_per_node=2", "slurm.gpus_per_task=1", "slurm.extra={nodelist: node1}"]
    submit(*on_one_node)
    flags = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=0", "--cpus-per-task=1", "--mem=2G"]
    execute("sbatch", *flags, ROOT / "launch/multi_node.sbatch", *table_run, "out=by-hand")
    (point,) = settled()
    assert point.state == "finished", point.error
    assert "--gpu-bind=none" in next(SWEEP.glob("slurm/*.sh")).read_text()
    assert read(SWEEP / point.name)["world_size"] == read("by-hand")["world_size"] == 2
    assert weights(SWEEP / point.name) == weights("by-hand")


def test_a_job_that_is_warned_and_then_preempted_ends_with_the_unbroken_weights(submit, table_run):
    long = ["train.epochs=300", "train.checkpoint_every=100", "train.log_every=1"]
    (point,) = submit(*long)
    run = SWEEP / point.name
    trained_past(run, 0)
    execute("scancel", "--signal=USR2", point.job)
    wait_for(lambda: read(run, "run.json")["state"] == "stopped", "the run to stop")
    trained_past(run, RunFolder(run).saved_step())
    execute("scontrol", "requeue", point.job)
    whole = train(*table_run, *long)
    (point,) = settled()
    assert point.state == "finished", point.error
    log = Path(point.log).read_text()
    assert (log.count("Resuming from step"), log.count("is requeued"), log.count("stopped by SIGTERM")) == (2, 1, 1)
    assert weights(run) == weights(whole)
    assert curve(run) == curve(whole)


def test_requeues_are_bounded_and_a_cancelled_job_stays_cancelled(submit):
    limited, cancelled = submit("train.epochs=100000", "train.checkpoint_every=50", "grid.train.max_requeues=[0, 20]")
    for point, flags in ((limited, ["--signal=USR2"]), (cancelled, [])):
        trained_past(SWEEP / point.name, 0)
        execute("scancel", *flags, point.job)
    limited, cancelled = settled()
    assert (limited.state, cancelled.state) == ("stopped", "stopped")
    assert_reported(Path(limited.log).read_text(), "stopped", "train.max_requeues=0")


def test_a_job_that_saved_nothing_is_not_requeued(submit):
    script = "from ccl_dist.runs.stopping import *; print(requeue(StopRequest(signal.SIGUSR2), 5))"
    execute("sbatch", "--wait", "--mem=1G", "--output=out.txt", f"--wrap=python -c '{script}'")
    assert "made no progress" in Path("out.txt").read_text()


@pytest.fixture
def submit_images(image_run, taught):
    def submit(*overrides):
        Path("s.yaml").write_text("config: images\nslurm: {cpus_per_task: 1, memory: 2G, pack_jobs: 2}")
        assert ccl("sweep", "s.yaml", *image_run[1:], *taught, "data.cache_dir=cache", *overrides) == 0

    return submit


def test_a_sweep_packs_in_an_array_first_and_each_node_then_copies_the_shards(submit_images):
    hold = "slurm.setup=[until test -e go; do sleep 0.2; done]"
    submit_images("slurm.nodes=2", "data.local_cache=$SLURMD_NODENAME", "train.epochs=20", hold)
    assert not list(Path("cache").rglob("*.seal")), "nothing was read where the user typed"
    wait_for(lambda: execute("squeue", "--noheader", "--format=%r").count("Dependency") == 1, "the point to wait")
    Path("go").touch()
    (point,) = settled()
    assert point.state == "finished", point.error
    assert "Packing" not in Path(point.log).read_text()
    assert len(list(SWEEP.glob("packing/*_0_log.out"))) == 2
    shards = [{path.name for path in Path(each).glob("shards/*px-*/*.seal")} for each in ("cache", "node1", "node2")]
    assert len(shards[0]) == 2
    assert shards[0] == shards[1] == shards[2]


def test_a_bad_image_fails_the_packing_and_shows_in_the_status(submit_images):
    sheet = synthetic.image_folder(Path("photos"), 60)
    Path("photos/0/000000.png").write_text("broken")
    submit_images("data.path=photos", f"data.sheet={sheet}", "slurm.pack_jobs=1", "slurm.setup=sleep 1")
    (point,) = settled()
    assert point.state == "failed"
    assert_reported(point.error, "bad-image", "000000.png")


def test_packing_that_is_warned_of_its_time_limit_is_requeued_and_goes_on(image_run):
    sheet = synthetic.image_folder(Path("photos"), 600)
    (last := Path("photos/2/000599.png")).rename("last.png")
    os.mkfifo(last)  # the last shard waits for this
    settings = ["data.path=photos", f"data.sheet={sheet}", "data.cache_dir=cache"]
    job = ["slurm.pack_jobs=1", "slurm.cpus_per_task=1", "slurm.memory=2G"]
    assert ccl("pack", *image_run, *settings, *job, "--slurm") == 0
    wait_for(lambda: len(list(Path("cache").glob("plans/*/*/*.done"))) == 2, "two shards", 120)
    done = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.memmap")}
    execute("scancel", "--signal=USR2", "--partition=debug")
    Path("last.png").rename(last)
    wait_for(lambda: not execute("squeue", "--noheader"), "the queue to empty", 240)
    log = next(Path("runs").glob("images/packing-*/*_0_log.out")).read_text()
    assert ("is requeued" in log, "Packing 88 images" in log) == (True, True), log
    assert {path: path.stat().st_mtime_ns for path in done} == done


def test_a_failed_set_up_line_shows_in_the_status(submit):
    submit("slurm.setup=no-such-module || exit 1")
    (point,) = settled()
    assert point.state == "failed"
    assert "no-such-module: command not found" in point.error
