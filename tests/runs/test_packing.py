"""Real processes share the reading of images, and lose little when they are killed."""

import random
import shutil
import signal
import threading
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from ccl_dist import load
from ccl_dist.data import local_cache, store
from ccl_dist.runs.preparation import components_of
from ccl_dist.training import embedding
from ccl_dist.training.startup import start
from tests import forks
from tests.forks import Command, on_ranks, reads_in
from tests.helpers import assert_reported, ccl, config, read, train, weights

SHARD = 10
SMALL_SHARDS = partial(forks.small_shards, SHARD)
SHARING = [SMALL_SHARDS, partial(forks.meet_at_first_read, "reads", 2)]
LOADERS = ["memmap", pytest.param("ffcv", marks=pytest.mark.ffcv)]


def loader_of(*arguments):
    components = components_of(config(*arguments))
    loader, _ = start(components, torch.device("cpu"))

    def an_epoch():
        batches = loader.batches(components.sampler, 0, components.sampler.steps_per_epoch)
        return [(batch.views, dict(batch.targets)) for batch in batches]

    return an_epoch


def assert_each_image_was_read_once_and_by_both():
    first, second = reads_in("reads")
    assert first and second
    assert Counter(Counter(first + second).values()) == {1: 150}


@pytest.mark.slow
def test_separate_commands_share_the_packing(image_run, taught):
    commands = [Command("pack", *image_run, *taught, "data.cache_dir=cache", hooks=SHARING) for _ in range(2)]
    assert [each.status() for each in commands] == [0, 0], commands[0].output
    assert_each_image_was_read_once_and_by_both()


@pytest.mark.slow
def test_ranks_share_the_packing_of_the_run_that_they_train(image_run, taught):
    arguments = [*image_run, *taught, "train.max_steps=2"]
    on_ranks(2, "train", *arguments, "data.cache_dir=cache", "out=run", hooks=SHARING)
    assert_each_image_was_read_once_and_by_both()
    torch.testing.assert_close(
        loader_of(*arguments, "data.cache_dir=cache")(), loader_of(*arguments)(), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_a_rank_that_fails_before_the_files_are_compared_is_heard(image_run):
    commands = forks.start_ranks(2, "train", *image_run, hooks=[partial(forks.without_on_rank_1, "train.trackers")])
    assert [each.status() for each in commands] == [2, 0]
    assert_reported(commands[0].output, "not-installed", "rank 1 lacks train.trackers")


@pytest.mark.slow
def test_each_of_many_kills_loses_one_shard_at_most(image_run, taught):
    arguments, rng, kills = [*image_run, *taught, "data.cache_dir=cache"], random.Random(0), 0
    hooks = [SMALL_SHARDS, partial(forks.log_reads, "reads")]
    while status := Command("pack", *arguments, hooks=[*hooks, partial(forks.signal_at, rng.randrange(60))]).status():
        assert status == -signal.SIGKILL
        kills += 1
        assert kills < 100
    assert kills >= 10
    read_so_far = set()
    for path in sorted(Path("reads").iterdir(), key=lambda each: each.stat().st_mtime_ns):
        files = set(path.read_text().splitlines())
        assert len(files & read_so_far) <= SHARD
        read_so_far |= files
    assert not list(Path("cache/plans").rglob("*.partial"))
    torch.testing.assert_close(loader_of(*arguments)(), loader_of(*image_run, *taught)(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("loader", LOADERS)
def test_a_full_disk_is_named_and_leaves_no_false_shard(image_run, loader):
    arguments = [*image_run, "data.cache_dir=cache", f"data.loader={loader}", "data.pack_size=200"]
    full = Command("pack", *arguments, hooks=[SMALL_SHARDS, partial(forks.limit_files_to, 1_000_000)])
    assert full.status() == 1
    assert_reported(full.output, "disk-full", "ccl cache --prune")
    assert not list(Path("cache").glob("shards/pixels*/*.seal"))
    assert ccl("pack", *arguments) == 0


@pytest.mark.slow
def test_a_signal_while_packing_counts_a_finished_shard_as_progress(image_run, monkeypatch):
    """Outside a real job, so squeue and scontrol only say yes. test_slurm.py has the real ones."""
    for name in ("squeue", "scontrol"):
        Path(name).write_text("#!/bin/sh\necho RUNNING\n")
        Path(name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "PATH": str(Path.cwd())}
    for events, outcome in ((3, "made no progress"), (60, "is requeued")):
        hooks = [SMALL_SHARDS, partial(forks.signal_at, events, signal.SIGUSR2)]
        command = Command("train", *image_run, "data.cache_dir=cache", hooks=hooks, environment=job)
        assert command.status() == 1, command.output
        assert_reported(command.output, "stopped", outcome)


@pytest.mark.slow
def test_ranks_share_embed_and_predict_in_input_order(image_run):
    run, sheet = train(*image_run, "train.max_steps=1"), image_run[2].partition("=")[2]
    on_ranks(2, "embed", run, sheet, "--batch-size", 5, "--out", "x.npy", hooks=SHARING)
    assert_each_image_was_read_once_and_by_both()
    np.testing.assert_array_equal(np.load("x.npy"), load(run).embed(sheet, 5))
    output = on_ranks(
        3, "predict", run, sheet, "--batch-size", 5, "--keep", "site", "--out", "p.parquet", hooks=[SMALL_SHARDS]
    )
    assert output.count("Wrote 150") == 1
    pd.testing.assert_frame_equal(
        pd.read_parquet("p.parquet"), load(run).predict(sheet, keep="site"), check_dtype=False, atol=1e-5
    )
    assert on_ranks(2, "embed", run, "nowhere", "--out", "y.npy", status=2).count("error:") == 1


@pytest.mark.slow
def test_ranks_evaluate_as_one_process_does(adapted):
    question = ["eval.label_fraction=0.5", "eval.report=false"]
    assert ccl("eval", adapted, *question, "out=one") == 0
    on_ranks(2, "eval", adapted, *question, "data.cache_dir=cache", "out=two", hooks=SHARING)
    assert_each_image_was_read_once_and_by_both()
    pd.testing.assert_frame_equal(pd.read_csv("two/predictions.csv"), pd.read_csv("one/predictions.csv"), atol=1e-3)


def stopping_at_part(number, which):
    """Make each batch a part, and list the rows of each part that is computed. Send a signal before the nth."""
    embed, parts = embedding.embed, count()

    def logged(network, loader, rows, batch_size):
        if next(parts) == number:
            signal.raise_signal(which)
        x = embed(network, loader, rows, batch_size)
        if len(x):  # on rank 0
            with Path("embedded").open("a") as file:
                print(*rows, file=file)
        return x

    embedding.embed, embedding.BATCHES_IN_A_PART = logged, 1


def without_learning():
    """Give a run other weights under the same settings."""
    torch.Tensor.backward = lambda *_: None


def rows_embedded():
    rows = Path("embedded").read_text().split()
    Path("embedded").unlink()
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("which", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("command", ["train", "eval"])
def test_an_evaluation_that_is_cut_short_goes_on_with_the_rows_that_are_left(image_run, command, which):
    training = [*image_run, "train.max_steps=2", "eval.report=false"]
    arguments = [*(training if command == "train" else [train(*training)]), "data.cache_dir=cache"]
    to_the_end = [partial(stopping_at_part, None, which)]
    assert Command(command, *arguments, "out=whole", hooks=to_the_end).status() == 0
    all_rows = rows_embedded()

    assert Command(command, *arguments, "out=cut", hooks=[partial(stopping_at_part, 2, which)]).status() != 0
    first_rows = rows_embedded()
    on_ranks(2, command, *arguments, "out=cut", hooks=to_the_end)
    assert first_rows + rows_embedded() == all_rows
    pd.testing.assert_frame_equal(pd.read_csv("cut/predictions.csv"), pd.read_csv("whole/predictions.csv"), atol=1e-3)
    assert not list(Path("cache/plans").rglob("*.npy"))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["cut off", "other weights"])
def test_embeddings_that_were_kept_serve_only_if_they_are_whole_and_the_network_s_own(image_run, change):
    training = [*image_run, "train.max_steps=2", "eval.report=false", "data.cache_dir=cache", "out=run"]
    assert ccl("train", *training) == 0
    assert Command("eval", "run", "out=cut", hooks=[partial(stopping_at_part, 2, signal.SIGKILL)]).status() != 0
    first_rows = rows_embedded()
    if change == "cut off":
        for path in Path("cache/plans").rglob("*.npy"):
            path.write_bytes(path.read_bytes()[:-4])
    else:
        shutil.rmtree("run")
        assert Command("train", *training, hooks=[without_learning]).status() == 0
    assert Command("eval", "run", "out=cut", hooks=[partial(stopping_at_part, None, None)]).status() == 0
    assert rows_embedded()[: len(first_rows)] == first_rows


def copied():
    for thread in threading.enumerate():
        if thread.name == "local cache":
            thread.join()


@pytest.mark.parametrize("loader", LOADERS)
def test_batches_come_from_the_local_copies_once_those_are_made_and_stay_the_same(
    image_run, taught, loader, monkeypatch
):
    monkeypatch.setattr(store, "shard_images", lambda _: 40)
    monkeypatch.setenv("NODE", "node1")
    may_copy, copy, copies = threading.Event(), local_cache.shutil.copyfile, []
    monkeypatch.setattr(local_cache.shutil, "copyfile", lambda *paths: (may_copy.wait(), copies.append(copy(*paths))))
    arguments = [*image_run, *taught, f"data.loader={loader}", "data.cache_dir=cache", "data.local_cache=$NODE/disk"]
    an_epoch, another_ranks = loader_of(*arguments), loader_of(*arguments)
    before = an_epoch()
    may_copy.set()
    copied()
    shared = [path.with_suffix("") for path in Path("cache/shards").glob("*px-*/*.seal")]
    assert len(copies) == len(shared) == len(list(Path("node1/disk").rglob("*.seal"))) == 8
    for path in shared:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    torch.testing.assert_close([an_epoch(), another_ranks()], [before, before], atol=0, rtol=0)


@pytest.mark.parametrize("fault", ["full", "unset"])
def test_a_local_cache_that_takes_nothing_stops_nothing(image_run, fault, monkeypatch, capsys):
    monkeypatch.setattr(local_cache, "SPARE_BYTES", 10**18)
    arguments = [*image_run, "train.max_steps=2"]
    assert (
        ccl("train", *arguments, f"data.local_cache={'disk' if fault == 'full' else '$NO_SUCH/disk'}", "out=run") == 0
    )
    copied()
    assert "takes no more shards" in capsys.readouterr().err
    assert (weights("run"), read("run")["steps"]) == (weights(train(*arguments)), 2)
