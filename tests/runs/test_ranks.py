"""Real processes: any number of ranks computes what one does."""

import multiprocessing
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from ccl_dist.runs.preparation import components_of
from ccl_dist.runs.replicas import refuse_empty_ranks
from tests.forks import FORKED, Call, environments_of, on_ranks
from tests.helpers import assert_reported, config, curve, execute, read, refused, train, weights
from tests.runs.rank_worker import CASES, one_rank
from tools.fake_gpu import rank_among

pytestmark = pytest.mark.slow
shares_results = pytest.mark.xdist_group("ranks")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def results(request, image_run, taught, dinov2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "dinov2").symlink_to(dinov2)
    context = FORKED if request.param == "cpu" else multiprocessing.get_context("spawn")  # CUDA survives no fork
    arguments = [str(folder), request.param, *image_run, *taught[1:]]
    for ranks in (1, 2, 3):
        calls = [Call(one_rank, *arguments, environment=each, context=context) for each in environments_of(ranks)]
        assert [call.status() for call in calls] == [0] * ranks, "".join(call.output for call in calls)
    return {ranks: torch.load(folder / str(ranks), weights_only=True) for ranks in (1, 2, 3)}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", [*CASES, "chunks"])
@shares_results
def test_a_step_is_the_same_on_any_number_of_ranks(results, case, ranks):
    one, many = results[1][case], results[ranks][case]
    assert all(gradient.abs().max() > 0 for gradient in one["gradients"].values())
    # The views are float32, and round differently in batches of other sizes.
    torch.testing.assert_close(many, one, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
@shares_results
def test_the_loss_alone_takes_uneven_shards(results, ranks):
    for key in ("loss", "gradient"):
        torch.testing.assert_close(results[ranks]["alone"][key], results[1]["alone"][key], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("ranks", [2, 3])
@shares_results
def test_a_row_on_another_rank_moves_only_its_own_groups_anchors(results, ranks):
    before, after = results[ranks]["alone"]["same group"]
    assert abs(before - after) > 1e-4
    before, after = results[ranks]["alone"]["other group"]
    assert before == after


@shares_results
def test_gradients_are_summed_across_ranks_in_full_precision(results):
    assert results[3]["half"] == [2, 2, 2]


@shares_results
def test_a_last_batch_may_leave_ranks_without_rows(results):
    torch.testing.assert_close(results[3]["one row"], results[1]["one row"])


SIGNALLING = """
import os, signal, torch
from ccl_dist.nn import distributed

class Encoder(torch.nn.Linear):
    def __init__(self, input_shape):
        super().__init__(input_shape[0], 8)

    def forward(self, x):
        if not self.training and len(x) > 1 and distributed.rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR2)
        return super().forward(x)
"""


def test_a_signal_to_one_rank_while_embedding_stops_all_of_them_in_order(table_run):
    Path("mine.py").write_text(SIGNALLING)
    output = on_ranks(2, "train", *table_run, "model.encoder=mine.py:Encoder", "out=run", status=1)
    assert_reported(output, "stopped", "at step 21")
    assert read("run", "run.json")["state"] == "stopped"


def test_three_ranks_resume_exactly_and_one_process_continues_closely(image_run):
    arguments = [*image_run, "train.optimizer=sgd", "train.lr=0.05", "train.epochs=3", "train.checkpoint_every=7"]
    output = on_ranks(3, "train", *arguments, "out=whole")
    assert output.count("on 3 rank(s), device cpu") == 1
    assert read("whole")["world_size"] == 3
    assert pd.read_csv("whole/predictions.csv")["row"].nunique() == read("whole")["rows"]["test"] > 20

    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("step-*12.*", "metrics.json", "encoder.*"))
    shutil.copytree("resumed", "continued")
    assert "Resuming from step 7 of 12" in on_ranks(3, "train", *arguments, "out=resumed")
    assert weights("resumed") == weights("whole")

    continued = train(*arguments, "out=continued")
    torch.testing.assert_close(
        *(load_file(f"{run}/encoder.safetensors") for run in (continued, "whole")), rtol=0, atol=1e-4
    )


SPARE_HEAD = """
import torch

class Encoder(torch.nn.Module):
    def __init__(self, input_shape):
        super().__init__()
        self.used, self.spare = torch.nn.Linear(input_shape[0], 8), torch.nn.Linear(8, 2)

    def forward(self, x):
        return self.used(x)
"""


def test_a_table_trains_under_torchrun_even_with_weights_that_get_no_gradient(table_run):
    Path("mine.py").write_text(SPARE_HEAD)
    execute(
        *TORCHRUN,
        "--nproc-per-node=2",
        "-m",
        "ccl_dist.train",
        *table_run,
        "model.encoder=mine.py:Encoder",
        "out=run",
        "eval.every=null",
    )
    assert read("run")["world_size"] == 2
    assert read("run")["tasks"]["repaid"]["accuracy"]["value"] > 0.7


def test_a_signal_to_one_rank_at_the_start_stops_all_of_them_in_order(table_run):
    Path("mine.py").write_text(SIGNALLING.replace("len(x) > 1", "len(x) == 1"))
    output = on_ranks(2, "train", *table_run, "model.encoder=mine.py:Encoder", "out=run", status=1)
    assert_reported(output, "stopped", "at step 0")


def test_an_encoder_that_needs_rows_is_refused_if_a_rank_would_get_none(image_run):
    Path("mine.py").write_text("from tests.runs.rank_worker import NeedsRows")
    parts = components_of(config(*image_run, "model.encoder=mine.py:NeedsRows", "train.batch_size=4"))
    with rank_among(3):
        refuse_empty_ranks(parts)
    with rank_among(5), refused("empty-rank"):
        refuse_empty_ranks(parts)


def test_compiled_ranks_in_half_precision_follow_one_plain_process(image_run):
    arguments = [*image_run, "train.batch_size=35", "train.max_steps=3", "train.optimizer=sgd", "train.lr=0.05"]
    on_ranks(2, "train", *arguments, "train.compile=true", "train.precision=bf16", "out=run")
    compiled, plain = ([loss for _, loss in curve(run)] for run in ("run", train(*arguments, "out=plain")))
    assert compiled == pytest.approx(plain, rel=0.01)
