"""Runs that are stopped, damaged, changed or contended for."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from ccl_dist.core.run_folder import RunFolder
from tests.forks import Command, limit_files_to
from tests.helpers import TRAIN, assert_reported, ccl, curve, launcher, read, refused, train, weights
from tools import fault_campaign, synthetic
from tools.local_slurm import wait_for

LONG = ["train.epochs=100000", "train.checkpoint_every=20", "out=run"]


@contextmanager
def training(*command):
    """A real job, once it has saved a checkpoint. Yields it and its ranks, and checks that none outlives it."""
    with Path("output.txt").open("w") as output:
        job = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    family = [job]
    try:
        wait_for(lambda: RunFolder(Path("run")).saved_step() or job.poll() is not None, "a checkpoint", 120)
        family += job.children(recursive=True)
        yield job, family[1:]
    finally:
        fault_campaign.wait_until_gone(family, 60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_and_the_run_goes_on_exactly(number, table_run):
    arguments = [*table_run, *LONG, "train.log_every=1"]
    command = Command("train", *arguments)
    try:
        wait_for(lambda: RunFolder(Path("run")).saved_step() or not command.process.is_alive(), "a checkpoint", 120)
        with refused("busy"):
            train(*arguments)
    finally:
        os.kill(command.process.pid, number)
    assert command.status(60) == 1, command.output
    status = read("run", "run.json")
    assert status["state"] == "stopped"
    assert_reported(command.output, "stopped", number.name, f"at step {status['step']:,}")
    end = f"train.max_steps={status['step'] + 10}"
    resumed, whole = (train(*arguments, end), train(*arguments, end, "out=whole", "train.checkpoint_every=9999"))
    assert weights(resumed) == weights(whole)
    assert curve(resumed) == curve(whole)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_at_one_step(table_run):
    with training(*launcher(2), TRAIN, *table_run, *LONG, "train.checkpoint_every=50") as (job, ranks):
        ranks[-1].send_signal(signal.SIGUSR2)
        job.wait(60)
    status = read("run", "run.json")
    assert (status["state"], status["step"]) == ("stopped", RunFolder(Path("run")).saved_step())
    assert "[rank-lost]" not in Path("output.txt").read_text()


@pytest.mark.slow
def test_a_stuck_rank_ends_the_job_with_a_message(table_run, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    with training(*launcher(2), TRAIN, *table_run, *LONG, "train.timeout=8") as (job, ranks):
        ranks[-1].suspend()
        assert job.wait(90) == 1
    assert_reported(Path("output.txt").read_text(), "rank-lost", "train.timeout=8")


@pytest.mark.parametrize("victim", ["launcher", "rank"])
@pytest.mark.slow
def test_a_killed_process_ends_the_job_and_leaves_no_lock(victim, table_run):
    with training(*launcher(2), TRAIN, *table_run, *LONG) as (job, ranks):
        assert len(ranks) == 2
        (job if victim == "launcher" else ranks[-1]).kill()
        assert job.wait(60) != 0
    wait_for(lambda: not RunFolder(Path("run")).is_locked(), "the lock to be released", 20)


@pytest.mark.slow
def test_killed_runs_finish_bit_identical(tmp_path):
    rounds = [(1, ["packing", "saving", "evaluation"]), (2, ["training"])]
    kills = fault_campaign.campaign(tmp_path, rounds, loader="memmap")
    assert kills.total() >= 3


@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied"])
def test_a_broken_checkpoint_falls_back_to_the_one_before(damage, table_run, capsys):
    arguments = [*table_run, "train.checkpoint_every=5", "train.log_every=1"]
    whole = train(*arguments, "out=whole")
    newest = train(*arguments, "out=run", "train.max_steps=12") / "checkpoints/step-000000012.safetensors"
    content = newest.read_bytes()
    newest.write_bytes(
        {"cut": content[:-9], "flipped": content[:-1] + bytes([content[-1] ^ 1]), "emptied": b""}[damage]
    )
    assert ccl("train", *arguments, "out=run") == 0
    output = capsys.readouterr()
    assert "is broken" in output.err
    assert "Resuming from step 10 of 21" in output.out
    assert weights("run") == weights(whole)
    assert curve("run") == curve(whole)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_good_checkpoint(table_run):
    arguments = [*table_run, "train.checkpoint_every=5", "out=run"]
    train(*arguments, "train.max_steps=5")
    full = Command("train", *arguments, hooks=[partial(limit_files_to, 20_000)])
    assert full.status() == 1, full.output
    assert_reported(full.output, "disk-full", "checkpoints")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000000005.safetensors"]
    assert weights(train(*arguments)) == weights(train(*arguments, "out=whole"))


def test_changes_are_refused_with_the_difference(table_run, people_csv):
    arguments = [*table_run, "out=run"]
    before = weights(train(*arguments))
    with refused("other-run", "train.lr: 0.001 -> 0.01"):
        train(*arguments, "train.lr=0.01")
    with refused("past-the-end", "step 21"):
        train(*arguments, "train.epochs=2")
    synthetic.people(600).assign(age=lambda frame: frame.age[::-1].to_numpy()).to_csv("other.csv", index=False)
    with refused("other-run", "inputs"):
        train(*arguments, "data.path=other.csv")
    assert weights("run") == before
    assert RunFolder(Path("run")).is_finished()


def test_harmless_changes_pass(table_run, people_csv):
    shutil.move(train(*table_run), "moved")
    shutil.copy(people_csv, "copy.csv")
    longer = train(*table_run, "out=moved", "data.path=copy.csv", "train.log_every=3", "train.epochs=5")
    assert "Resuming from step 21" in (longer / "log.txt").read_text()
    assert weights(longer) == weights(train(*table_run, "train.epochs=5"))


def test_more_epochs_are_refused_under_a_cosine(image_run):
    train(*image_run)
    with refused("other-run", "train.epochs: 2 -> 3"):
        train(*image_run, "train.epochs=3")


def test_a_finished_run_is_left_alone(table_run):
    written = (train(*table_run) / "metrics.json").stat().st_mtime_ns
    assert (train(*table_run) / "metrics.json").stat().st_mtime_ns == written


def test_a_users_own_files_are_not_overwritten(table_run):
    Path("config.yaml").write_text("mine")
    with refused("output-exists", "config.yaml"):
        train(*table_run, "out=.")
