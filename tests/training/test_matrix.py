"""The ordinary cases on a fake GPU: four kinds of run, on 1 to 256 ranks, eager and compiled, in bf16 and fp16."""

import json
import sys

import pytest

from tests.helpers import ROOT, execute
from tools.fake_gpu.trace import on_made_up_data, tracing

pytestmark = pytest.mark.slow

RANKS = (1, 2, 8, 32, 256)
# Tracing takes as long as a network is deep, and whether it breaks does not depend on that.
SHALLOW = "model.encoder=mine.py:resnet"
RESNET_OF_ONE_BLOCK = """
from timm.layers import BatchNormAct2d
from timm.models.resnet import Bottleneck
from torch import nn

def resnet():
    stem = nn.Conv2d(3, 8, 7, 2), BatchNormAct2d(8)
    return nn.Sequential(*stem, Bottleneck(8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
CASES = {
    "celeba": ("celeba", "", SHALLOW),
    "utkface-distill": ("utkface-distill", "train.batch_size=256", ""),
    "images-adapt": ("images-adapt", "model.encoder={dinov2} train.batch_size=256", ""),
    "byol": ("celeba", "method=byol", SHALLOW),
}


@pytest.fixture
def traced(tmp_path, dinov2):
    (tmp_path / "mine.py").write_text(RESNET_OF_ONE_BLOCK)

    def trace(preset, *settings, **options):
        overrides = " ".join(settings).format(dinov2=dinov2).split()
        return tracing(on_made_up_data(preset, overrides, tmp_path), **options)

    return trace


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_no_step_waits_or_breaks_its_graph(case, is_compiled, traced):
    preset, settings, when_compiled = CASES[case]
    with traced(preset, settings, f"train.compile=true {when_compiled}" * is_compiled, backend="eager") as tracer:
        counts = {(ranks, half): tracer.counts(ranks, half) for ranks in RANKS for half in ("bf16", "fp16")}
    for (ranks, _), each in counts.items():
        assert (each.waits, each.graph_breaks) == (0, 0), counts
        assert (each.graphs > 0, each.collectives > 0) == (is_compiled, ranks > 1), counts


def test_the_default_step_is_cheap_for_the_host(traced):
    with traced("celeba") as tracer:
        for ranks in (1, 8):
            assert tracer.counts(ranks).operations <= 1.3 * tracer.plain_operations(ranks)


def test_groups_are_cheap_for_the_host_and_the_network(traced):
    with traced("celeba", "train.norm_rows=64 train.batch_size=2048") as tracer:
        whole_blocks, trading = tracer.counts(32), tracer.counts(64)
        assert whole_blocks.operations <= 1.5 * tracer.plain_operations(32)
    assert (whole_blocks.collectives, trading.collectives) == (4, 11)
    assert (whole_blocks.waits, trading.waits) == (0, 0)


def test_byols_teacher_and_predictor_keep_to_the_groups(traced):
    with traced("celeba", SHALLOW, "method=byol train.norm_rows=64") as tracer:
        assert tracer.counts(4).collectives == 2  # the running statistics, and the poll


@pytest.mark.parametrize(
    "settings",
    [
        f"celeba {SHALLOW} train.norm_rows=64",
        f"celeba {SHALLOW} train.chunk_size=8",
        f"celeba {SHALLOW} method=byol",
        "images-adapt model.encoder={dinov2} train.activation_checkpoints=true model.lora_rank=2",
    ],
)
def test_groups_chunks_and_checkpoints_compile_whole(settings, traced):
    with traced(*settings.split(), "train.compile=true") as tracer:
        counts = tracer.counts(8, rows=tracer.components.config.train.batch_size - 1)
    assert (counts.waits, counts.graph_breaks) == (0, 0)
    assert counts.graphs >= 2  # the views and the encoder


def test_the_command_prints_one_cases_counts():
    printed = execute(
        sys.executable, "-m", "tools.fake_gpu", "adult", "train.batch_size=64", "--ranks", 8, "--json", cwd=ROOT
    )
    counts = json.loads(printed)
    assert counts["sent"] > 0
    assert counts["operations"] > counts["plain_operations"] > counts["collectives"] > counts["waits"] == 0
