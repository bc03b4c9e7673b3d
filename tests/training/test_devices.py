"""A job that has GPUs never trains on the CPU unnoticed."""

import pytest
import torch

from tests.helpers import assert_reported, ccl


@pytest.fixture(autouse=True)
def _unusable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


def test_gpus_from_the_scheduler_must_be_usable_unless_the_cpu_is_asked_for(table_run, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    assert ccl("train", *table_run, "train.device=auto") == 2
    assert_reported(capsys.readouterr().err, "no-gpu", "driver", torch.__version__, "train.device=cpu")
    assert ccl("train", *table_run, "train.max_steps=1") == 0


def test_elsewhere_it_is_a_warning_if_the_machine_has_one(table_run, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("ccl_dist.training.runtime.DEVICES", tmp_path)
    assert ccl("train", *table_run, "train.device=auto", "train.max_steps=1") == 0
    assert "so this runs on the CPU" not in capsys.readouterr().err
    (tmp_path / "nvidia3").touch()
    assert ccl("train", *table_run, "train.device=auto", "train.max_steps=1") == 0
    assert "so this runs on the CPU" in capsys.readouterr().err
