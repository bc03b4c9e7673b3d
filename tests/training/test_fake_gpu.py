"""A step of every method on a fake GPU, alone and as one of 256 ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ccl_dist.core.methods import METHODS
from ccl_dist.nn.batch_norm import global_statistics
from ccl_dist.runs.preparation import components_of
from ccl_dist.training.runtime import Runtime
from ccl_dist.training.startup import start
from tests.helpers import config
from tools.benchmark.world import plan_of
from tools.fake_gpu import GPU, Watch, fake_gpu, rank_among

CLUSTER = "method=cluster cluster.k=3 cluster.start=0"
POLL = 1  # whether to stop. A first step takes it, and later ones every half second.
SINKHORN = 22  # gathers of the potentials, and one more of the points
# The collectives of the terms. Each BatchNorm layer over the whole batch adds two.
CASES = {
    "method=ccl": 2,
    "method=simclr views.blur=0.5 views.rotation=10 views.erase=0.5": 2,
    "method=tight-ccl data.known_fraction=0.6": 2,
    "method=supervised": 0,
    "method=byol": -3,  # its teacher's three BatchNorm layers have no backward pass
    "method=vicreg": 2,
    "method=fscl train.clip_norm=1": 2,
    "method=distill": 0,
    "method=adapt model.encoder={dinov2} model.train_blocks=1 model.lora_rank=2": 2 + 2 + 2,
    "method=ccl data.sensitive=bright data.continuous=true": 2,
    "method=ccl-align": 2 + 2 + 2,
    "method=ccl-align loss.align=sinkhorn": 2 + 2 + 2 * (SINKHORN + 2),
    "method=hide": 4,
    "method=adversarial": 1,
    "method=custom loss.terms.ccl.weight=1": 2,
    CLUSTER: 2 + SINKHORN + 2,
    f"{CLUSTER} cluster.regulariser=kl": 2 + SINKHORN + 2 + 1,
    "loss.objective=donsker-varadhan": 2 + 2,
    "loss.objective=jensen-shannon": 2,
    "loss.objective=wasserstein": 2,
}


def watched_step(arguments, ranks, rows_each=8, phase=-1):
    """What a step does, and the objective's number of BatchNorm layers."""
    components = components_of(config(*arguments))
    loader = start(components, torch.device("cpu"))[0]
    views = loader.views
    if getattr(views, "donors", None) is not None:
        views = replace(views, donors=views.donors.to(GPU), columns=views.columns.to(GPU))
    with rank_among(ranks), fake_gpu():
        trainer = components.trainer(replace(loader, device=GPU, views=views), Runtime(GPU))
        trainer.objective.phase = phase
        plan = plan_of(components.sampler, ranks * rows_each - 1)  # one rank has a row less
        with Watch() as watch:
            trainer.take_step(next(trainer.loader.batches(plan, 0, 1)))
    assert all(weight.grad is not None for weight in trainer.parameters if weight.requires_grad)
    return watch, sum("BatchNorm" in type(module).__name__ for module in trainer.objective.modules())


def test_every_method_that_trains_is_covered():
    covered = {case.split()[0].removeprefix("method=") for case in CASES}
    assert {name for name, method in METHODS.items() if method.trains} <= covered


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 256])
@pytest.mark.parametrize("case", CASES)
def test_a_step_never_waits_and_makes_few_collectives(case, ranks, image_run, taught, dinov2):
    watch, layers = watched_step([*image_run, *taught[1:], *case.format(dinov2=dinov2).split()], ranks)
    assert watch.waits == 0
    assert watch.collectives.total() == (CASES[case] + 2 * layers + POLL if ranks > 1 else 0), watch.collectives


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "model.encoder=resnet50 data.image_size=32",
        "train.chunk_size=3",
        "method=cluster cluster.k=3 cluster.self_labelling=1",
    ],
)
def test_deep_networks_chunks_and_self_labels_add_no_wait(case, image_run):
    assert watched_step([*image_run, *case.split()], 256, phase=-2 if "self" in case else -1)[0].waits == 0


@pytest.mark.parametrize("ranks", [1, 256])
def test_a_tables_views_add_no_wait(ranks, table_run):
    views = ["views.corruption=0.3", "views.neighbours=3", "loss.reconstruction=1"]
    assert watched_step([*table_run, *views], ranks)[0].waits == 0


@pytest.mark.slow
@pytest.mark.parametrize("case", ["method=ccl-align", "method=ccl-align loss.align=sinkhorn", "method=hide", CLUSTER])
def test_no_tensor_is_rows_by_rows_at_a_batch_of_65536(case, table_run):
    assert watched_step([*table_run, *case.split()], 256, rows_each=256)[0].largest < 100e6


@pytest.mark.slow
def test_a_resnet_in_whole_groups_makes_a_handful_of_collectives_and_alignment_sends_little(image_run):
    arguments = [
        *image_run,
        "model.encoder=resnet50",
        "data.image_size=32",
        "train.norm_rows=64",
        "train.batch_size=16384",
    ]
    plain, aligned = (watched_step([*arguments, f"method={name}"], 256, 64)[0] for name in ("ccl", "ccl-align"))
    assert (plain.collectives.total(), aligned.collectives.total(), aligned.waits) == (3 + POLL, 5 + POLL, 0)
    assert 0 < aligned.sent - plain.sent < 200_000


def test_the_watch_sees_each_kind_of_wait():
    x = torch.zeros(3, device=GPU)
    with Watch() as watch:
        x.sum().item(), x.tolist(), x.cpu(), torch.from_numpy(np.zeros(3)).to(GPU)
        with pytest.raises(RuntimeError, match="both the host and the device"):
            x + torch.zeros(3)
    assert watch.waits == 4


@pytest.mark.slow
def test_global_batch_norm_compiles_to_one_graph_with_the_same_gradients(device):
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Tanh(), torch.nn.Flatten()]
    network, x = torch.nn.Sequential(*layers).to(device), torch.randn(5, 3, 6, 6, device=device)
    found = []
    with rank_among(2):
        for forward in (network, torch.compile(network, fullgraph=True, dynamic=False)):
            network[1].reset_running_stats()
            with global_statistics():
                loss = forward(x).sum()
            found.append([*torch.autograd.grad(loss, list(network.parameters())), network[1].running_var.clone()])
    torch.testing.assert_close(*found, rtol=1e-2, atol=1e-3)
