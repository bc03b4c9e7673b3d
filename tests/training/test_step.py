"""What makes a step fit in memory, and keeps a GPU busy."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn

from ccl_dist.data.loader import one_ahead, to_device
from ccl_dist.methods.objective import chunk_order, encode_in_chunks
from ccl_dist.training.optimizers import build_optimizer
from tests.helpers import config, curve, train, trainer_of, weights


def gradients(*arguments):
    with trainer_of(*arguments) as trainer:
        trainer.take_step(next(trainer.batches()))
    return {name: weight.grad for name, weight in trainer.objective.named_parameters()}


def test_chunks_give_the_gradient_of_the_whole_batch(table_run, device):
    whole = [*table_run, "method=ccl-align", f"train.device={device}", "train.precision=fp32"]
    torch.testing.assert_close(gradients(*whole, "train.chunk_size=10"), gradients(*whole), rtol=1e-4, atol=1e-6)


def test_batch_norm_and_dropout_see_each_chunk_once(device):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2)).to(device).double()
    slow, x, order = copy.deepcopy(ours), torch.randn(22, 4).to(device).double(), chunk_order(22)

    def plainly(x):
        return torch.cat([slow(x[rows]) for rows in order.tensor_split(3)])[order.argsort()]

    for encode in (lambda x: encode_in_chunks(ours, ours, x, 3), plainly):
        torch.manual_seed(1)
        z = encode(x)
        (z @ z.T).logsumexp(dim=1).sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (ours, slow)))
    torch.testing.assert_close(ours.state_dict(), slow.state_dict())


def test_chunks_keep_no_activations():
    network, x, kept = nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 2)), torch.ones(400, 4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()), lambda _: None):
        encode_in_chunks(network, network, x, 8)
        chunked = sum(kept)
        network(x)
    assert chunked < sum(kept) / 100


def test_a_chunked_run_resumes_exactly(image_run):
    chunked = [*image_run, "train.chunk_size=8"]
    train(*chunked, "out=parts", "train.max_steps=3")
    assert weights(train(*chunked, "out=parts")) == weights(train(*chunked, "out=whole"))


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
def test_a_step_waits_for_the_gpu_once(change, image_run):
    with trainer_of(*image_run, change, "train.device=cuda") as trainer:
        trainer.take_step(next(batches := trainer.batches()))
        with warnings.catch_warnings(record=True, action="always") as waits:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.take_step(next(batches))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("chunks", ["train.chunk_size=null", "train.chunk_size=7"])
def test_a_compiled_encoder_gives_the_same_loss(chunks, image_run):
    runs = (train(*image_run, chunks, "train.device=cuda", f"train.compile={on}", f"out={on}") for on in (True, False))
    compiled, eager = (curve(run)[0][1] for run in runs)
    assert compiled == pytest.approx(eager, rel=0.02)
