"""What an operator relies on: stopping, overflows, the gauges, and the disk."""

import errno
import fcntl
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ccl_dist.core.errors import RunError
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.runs.gauges import training_flops
from ccl_dist.runs.ranks import adopt_srun_ranks
from ccl_dist.training.loop import Trainer
from ccl_dist.training.runtime import Runtime
from tests.forks import on_ranks, read_as_seldom_as_on_a_gpu, start_ranks
from tests.helpers import ccl, curve, read, refused, train, trainer_of
from tools.local_slurm import wait_for


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_is_obeyed_though_no_step_is_logged_or_saved(ranks, table_run):
    never = ["train.epochs=10000000", "train.log_every=10000000", "train.checkpoint_every=10000000", "out=run"]
    commands = start_ranks(ranks, "train", *table_run, *never, hooks=[read_as_seldom_as_on_a_gpu])
    wait_for(lambda: RunFolder(Path("run")).status().get("step"), "some steps")
    os.kill(commands[-1].process.pid, signal.SIGUSR2)
    assert [command.status(60) for command in commands] == [1, 0][:ranks], commands[0].output
    assert read("run", "run.json")["step"] == RunFolder(Path("run")).saved_step() > 1


def in_fp16(trainer):
    return Trainer(
        trainer.objective, trainer.loader, trainer.sampler, trainer.settings, Runtime(trainer.device), "fp16"
    )


@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize("change", ["method=ccl", "method=byol", "train.norm_rows=16"])
def test_a_step_that_overflows_in_fp16_leaves_no_trace(change, is_logged, image_run, device):
    with trainer_of(*image_run, change, f"train.device={device}") as plain:
        trainer, (first, second, third) = in_fp16(plain), plain.loader.batches(plain.sampler, 0, 3)
        trainer.take_step(first)
        before = {name: each.clone() for name, each in trainer.objective.named_buffers() if "running" in name}
        trainer.take_step(replace(second, views=second.views * 1e7), is_logged)
        assert all(torch.equal(trainer.objective.get_buffer(name), each) for name, each in before.items())
        assert 0 < trainer.take_step(third, is_logged=True).logs["train/loss"] < 10
    assert not any(torch.equal(trainer.objective.get_buffer(name), each) for name, each in before.items())


def test_a_run_that_overflows_at_every_scale_is_stopped(image_run):
    with trainer_of(*image_run) as plain:
        trainer, batch = in_fp16(plain), next(plain.batches())
        with refused("diverged", "step 18", kind=RunError):
            for _ in range(20):
                trainer.take_step(replace(batch, views=batch.views * 1e7))


SLOW_ON_RANK_1 = """
import time, torch
from ccl_dist.nn import distributed

class Encoder(torch.nn.Linear):
    def __init__(self, input_shape):
        super().__init__(input_shape[0], 8)

    def forward(self, x):
        time.sleep(0.2 * (self.training and distributed.rank() == 1))
        return super().forward(x)
"""


@pytest.mark.slow
def test_the_slowest_rank_is_named_though_all_wait_for_it(table_run):
    Path("mine.py").write_text(SLOW_ON_RANK_1)
    output = on_ranks(3, "train", *table_run, "model.encoder=mine.py:Encoder", "train.epochs=1", "out=run")
    assert "The slowest was rank 1 on" in output
    assert [rank for _, rank in curve("run", "speed/slowest_rank")].count(1) >= 5


def test_memory_and_utilisation_are_logged(image_run, device):
    run = train(*image_run, f"train.device={device}")
    (_, speed), (_, teraflops) = (curve(run, f"speed/{tag}")[-1] for tag in ("images_per_second", "teraflops_per_rank"))
    first_layer, second_layer = 2 * 8 * 8 * 8 * 27, 2 * 4 * 4 * 16 * 72
    assert teraflops * 1e12 / speed == pytest.approx(2 * (2 * first_layer + 3 * second_layer), rel=1e-3)
    assert all(0 < share < 1 for _, share in curve(run, "speed/model_flops_utilisation"))
    assert 0 < curve(run, "memory/peak_gigabytes")[-1][1] < 100
    assert "Peak memory" in (run / "log.txt").read_text()


def test_frozen_layers_count_only_their_forward_pass():
    network = nn.Sequential(nn.Linear(10, 20).requires_grad_(False), nn.BatchNorm1d(20, affine=False), nn.Linear(20, 5))
    assert training_flops(network, torch.ones(1, 10)) == 2 * 10 * 20 + 2 * (2 * 20 * 5)
    assert network[1].training and network[2].weight.grad is None


def test_check_and_the_dry_run_name_a_batch_that_suits_the_ranks(image_run, capsys):
    arguments = [*image_run, "train.norm_rows=16"]
    assert ccl("check", *arguments, "--ranks", 4) == 0
    assert "trade views. train.batch_size=64 avoids that" in capsys.readouterr().out
    Path("mine.yaml").write_text("config: images\nslurm: {nodes: 2, gpus_per_node: 4}\n")
    assert ccl("sweep", "mine.yaml", *arguments[1:], "--dry-run") == 0
    assert "train.batch_size=128 avoids that" in capsys.readouterr().err


@pytest.mark.parametrize("run", ["table_run", "image_run"])
def test_a_disk_without_locks_is_refused_and_nothing_blocks_it_later(run, request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    arguments = [*request.getfixturevalue(run), "data.cache_dir=cache"]
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", refuse)
        with refused("no-locks"):
            train(*arguments)
    assert RunFolder(train(*arguments)).is_finished()


@pytest.mark.parametrize("name", ["try#2", "why?", "50%25 [a]"])
def test_sruns_tasks_meet_in_the_folder_whatever_its_name(name, monkeypatch):
    slurm = {
        "STEP_TASKS_PER_NODE": "1",
        "PROCID": "0",
        "STEP_NUM_TASKS": "1",
        "LOCALID": "0",
        "NODEID": "0",
        "JOB_ID": "7",
    }
    monkeypatch.setattr(os, "environ", os.environ | {f"SLURM_{key}": value for key, value in slurm.items()})
    store, *_ = next(dist.rendezvous(adopt_srun_ranks(Path(name).absolute()), 0, 1))
    store.set("key", "value")
    assert [str(path) for path in Path().rglob("*") if path.is_file()] == [f"{name}/.rendezvous-7-0-0"]
