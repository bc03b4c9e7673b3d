"""What makes a step fit in memory: chunks, activation checkpoints, and the message when it does not."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from ccl_dist.core.errors import RunError
from ccl_dist.nn import distributed
from ccl_dist.nn.batch_norm import global_statistics
from ccl_dist.nn.recompute import in_chunks, recomputed, training_pass
from tests.helpers import refused, train, trainer_of, weights
from tools.fake_gpu import Watch, rank_among

RESNET = ["model.encoder=test_resnet", "data.image_size=32"]


def one_step(*arguments):
    """The gradients and buffers after it, and the bytes that its forward pass kept."""
    kept = {}

    def keep(tensor):
        if not isinstance(tensor, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with trainer_of(*arguments, "train.precision=fp32") as trainer:
        batch = next(trainer.batches())
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.take_step(batch)
    gradients = {name: weight.grad for name, weight in trainer.objective.named_parameters() if weight.requires_grad}
    buffers = {name: buffer for name, buffer in trainer.objective.named_buffers() if buffer.is_floating_point()}
    return gradients | buffers, sum(kept.values())


def test_chunks_give_the_gradient_of_the_whole_batch(table_run, device):
    whole = [*table_run, "method=ccl-align", f"train.device={device}"]
    torch.testing.assert_close(one_step(*whole, "train.chunk_size=10")[0], one_step(*whole)[0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", ["ccl", "byol"])
def test_with_batch_norm_chunks_of_any_size_give_the_step_of_its_groups(method, image_run, device):
    arguments = [*image_run, f"method={method}", "train.batch_size=64", f"train.device={device}"]
    expected, _ = one_step(*arguments, "train.norm_rows=64")
    for rows in (4, 20):
        torch.testing.assert_close(one_step(*arguments, f"train.chunk_size={rows}")[0], expected, rtol=1e-3, atol=1e-5)


def test_dropout_sees_each_chunk_once(device):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 2)).to(device).double()
    slow, x = copy.deepcopy(ours), torch.randn(22, 4).to(device).double()
    for encode in (lambda x: in_chunks(ours, x, 8), lambda x: torch.cat([slow(part) for part in x.split(8)])):
        torch.manual_seed(1)
        z = encode(x)
        (z @ z.T).logsumexp(dim=1).sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (ours, slow)))


def test_chunks_keep_no_activations():
    network, x, kept = nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 2)), torch.ones(400, 4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()), lambda _: None):
        in_chunks(network, x, 50)
        chunked = sum(kept)
        network(x)
    assert chunked < sum(kept) / 100


def test_what_another_thread_computes_again_stays_alone():
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def backward(loss):
        with Watch() as watch:
            loss.backward()
        return watch.collectives

    with rank_among(2), distributed.alone(), ThreadPoolExecutor(1) as thread:
        with training_pass(global_statistics()):
            loss = recomputed(network, network, torch.randn(8, 2)).square().sum()
        assert not thread.submit(backward, loss).result()
    assert network[1].num_batches_tracked == 1


def test_byols_teacher_sees_one_chunk_at_a_time_in_the_students_precision(table_run):
    seen = []
    with trainer_of(*table_run, "method=byol", "train.chunk_size=10", "train.precision=bf16") as trainer:
        trainer.objective.terms["byol"].teacher[0].register_forward_hook(lambda _, __, output: seen.append(output))
        trainer.take_step(batch := next(trainer.batches()))
    assert max(map(len, seen)) == 20
    assert sum(map(len, seen)) == 2 * len(batch.rows)
    assert {output.dtype for output in seen} == {torch.bfloat16}


def test_a_chunked_run_resumes_exactly_and_its_chunks_may_change(image_run):
    whole = train(*image_run, "train.chunk_size=8", "out=whole")
    train(*image_run, "train.chunk_size=8", "out=parts", "train.max_steps=3")
    assert weights(train(*image_run, "train.chunk_size=8", "out=parts")) == weights(whole)
    train(*image_run, "out=changed", "train.max_steps=3")
    log = (train(*image_run, "train.chunk_size=4", "out=changed") / "log.txt").read_text()
    assert log.index("from the whole batch") < log.index("since a chunk cannot see") < log.index("Resuming from step 3")


@pytest.mark.parametrize("change", ["method=ccl", "train.norm_rows=16", "train.chunk_size=8", "adapt"])
def test_activation_checkpoints_change_nothing_but_what_is_kept(change, image_run, adapting, device):
    arguments = [*adapting, "model.lora_rank=2"] if change == "adapt" else [*image_run, *RESNET, change]
    arguments.append(f"train.device={device}")
    expected, all_kept = one_step(*arguments)
    found, kept = one_step(*arguments, "train.activation_checkpoints=true")
    torch.testing.assert_close(found, expected)
    assert kept < 0.8 * all_kept or "chunk" in change


def test_a_run_with_activation_checkpoints_stores_the_same_model(adapting):
    runs = [train(*adapting, f"train.activation_checkpoints={on}", f"out={on}") for on in (True, False)]
    assert weights(runs[0]) == weights(runs[1])


@pytest.mark.parametrize(
    ("network", "code"),
    [([], "no-blocks"), ([*RESNET, "train.compile=true"], "cannot-compile")],
    ids=["no blocks", "compiled BatchNorm"],
)
def test_activation_checkpoints_are_refused_where_they_cannot_work(network, code, image_run):
    with refused(code, "train.chunk_size"):
        train(*image_run, *network, "train.activation_checkpoints=true")


GREEDY = """
import torch

class Encoder(torch.nn.Linear):
    def __init__(self, input_shape):
        super().__init__(input_shape[0], 8)

    def forward(self, x):
        if self.training and len(x) > 70:
            x.new_empty(1 << 55)
        return super().forward(x)
"""


def test_running_out_of_memory_names_a_setting_that_helps(table_run, device):
    Path("mine.py").write_text(GREEDY)
    arguments = [*table_run, "model.encoder=mine.py:Encoder", f"train.device={device}", "out=run"]
    with refused("out-of-memory", "train.chunk_size=32", kind=RunError):
        train(*arguments)
    assert weights(train(*arguments, "train.chunk_size=32"))
