"""What keeps a GPU busy."""

import threading
import warnings

import pytest
import torch
from torch import nn

from ccl_dist.data.loader import one_ahead, to_device
from ccl_dist.training.optimizers import build_optimizer
from tests.helpers import config, curve, train, trainer_of


def test_sgd_starts_from_no_momentum_after_a_skipped_first_step():
    layer = nn.Linear(300, 300)
    optimizer = build_optimizer(layer, config("demo", "train.optimizer=sgd", "train.weight_decay=0").train)
    before = layer.weight.clone()
    layer.weight.grad = torch.zeros_like(before)
    torch.full_like(before, torch.nan)  # freed at once, for the next allocation to find
    for overflowed in (1.0, 0.0):
        optimizer.found_inf = torch.tensor(overflowed)
        optimizer.step()
    assert torch.equal(layer.weight, before)


def test_one_item_is_made_ahead_on_another_thread_and_its_error_arrives():
    second_made = threading.Event()

    def items():
        yield threading.get_ident()
        second_made.set()
        yield 2
        raise OSError("the disk is gone")

    ahead = one_ahead(items())
    assert next(ahead) != threading.get_ident()
    assert second_made.wait(30)
    assert next(ahead) == 2
    with pytest.raises(OSError, match="disk is gone"):
        next(ahead)


def test_batches_reach_the_device_whole_and_in_order(device):
    batches = [torch.full((64, 64, 64, 3), i, dtype=torch.uint8) for i in range(20)]
    assert [x.float().mean().item() for x in to_device(iter(batches), torch.device(device))] == list(range(20))


@pytest.mark.cuda
@pytest.mark.parametrize("change", ["method=ccl", "method=ccl-align", "train.chunk_size=8", "views.blur=0.5"])
def test_a_step_that_is_not_logged_never_waits_for_the_gpu(change, image_run):
    with trainer_of(*image_run, change, "train.device=cuda") as trainer:
        trainer.take_step(next(batches := trainer.batches()))
        with warnings.catch_warnings(record=True, action="always") as waits:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.take_step(next(batches))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 0


@pytest.mark.cuda
@pytest.mark.parametrize("chunks", ["train.chunk_size=null", "train.chunk_size=7"])
def test_a_compiled_encoder_gives_the_same_loss(chunks, image_run):
    runs = (train(*image_run, chunks, "train.device=cuda", f"train.compile={on}", f"out={on}") for on in (True, False))
    compiled, eager = (curve(run)[0][1] for run in runs)
    assert compiled == pytest.approx(eager, rel=0.02)
