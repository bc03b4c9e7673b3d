import math

import numpy as np
import pytest
import torch

from ccl_dist import ConditionalInfoNCE
from ccl_dist.nn import tiles
from ccl_dist.nn.contrastive import MIN_SYMMETRIC_TEMPERATURE, mutual_information
from ccl_dist.nn.tiles import Layout
from tests.nn import reference


def embeddings(n, device="cpu", dtype=torch.float64):
    return torch.randn(2, n, 12, generator=torch.manual_seed(n), dtype=torch.float64).to(device, dtype).requires_grad_()


@pytest.fixture
def small_tiles(monkeypatch):
    for name, value in {"MIN_TILE_ROWS": 7, "CPU_TILE_LOGITS": 50, "GPU_TILE_LOGITS": 50, "KEPT_LOGITS": 200}.items():
        monkeypatch.setattr(tiles, name, value)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("temperature", [0.001, 0.25, 5])
@pytest.mark.parametrize(("n", "n_groups", "unknown"), [(2, 1, None), (40, 2, None), (41, 25, None), (30, 4, -1)])
def test_loss_and_gradient_equal_the_dense_reference(n, n_groups, unknown, temperature, device):
    z = embeddings(n, device)
    groups = torch.randint(n_groups, (n,), generator=torch.manual_seed(0)).to(device) * 3 - 1
    ours = ConditionalInfoNCE(temperature, unknown=unknown)(*z, groups)
    theirs = reference.info_nce(*z, groups, temperature, unknown)
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, z) for loss in (ours, theirs)), rtol=1e-8, atol=1e-10)


def test_one_group_is_lightlys_nt_xent(device, monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it calls home
    peer = pytest.importorskip("lightly.loss") if device == "cuda" else __import__("lightly.loss").loss
    z = embeddings(300, device)
    ours = ConditionalInfoNCE(0.2)(*z, torch.zeros(300, dtype=torch.long))
    theirs = peer.NTXentLoss(0.2)(*z)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z) for loss in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_finite_and_right_at_a_tiny_temperature(dtype, device):
    z, groups = embeddings(64, device, dtype), torch.arange(64) % 2
    with torch.autocast(device, dtype):
        loss = ConditionalInfoNCE(0.001)(*z, groups)
    loss.backward()
    assert z.grad.isfinite().all()
    assert loss.item() == pytest.approx(reference.info_nce(*z, groups, 0.001).item(), rel=1e-4)


@pytest.mark.parametrize("second", [1, -1], ids=["equal views", "opposite views"])
def test_extreme_cosines_fit_float32_at_the_lowest_temperature_that_takes_no_shift(second, device):
    z = embeddings(40, device, torch.float32)[0, :1].expand(40, -1) + 1e-3 * embeddings(40, device, torch.float32)[0]
    groups, temperature = torch.arange(40) // 20, MIN_SYMMETRIC_TEMPERATURE
    ours = ConditionalInfoNCE(temperature)(z, second * z, groups)
    assert ours.item() == pytest.approx(reference.info_nce(z, second * z, groups, temperature).item(), rel=1e-5)
    assert torch.autograd.grad(ours, z)[0].isfinite().all()


def test_a_batch_without_negatives_has_zero_loss_and_gradient():
    z = embeddings(3)
    loss = ConditionalInfoNCE()(*z, torch.arange(3))
    loss.backward()
    assert loss == 0
    assert (z.grad == 0).all()


def test_what_is_kept_for_the_backward_pass_is_linear_in_the_batch():
    def kept(n):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            ConditionalInfoNCE()(*embeddings(n), torch.arange(n) % 2)
        return sum(sizes)

    assert kept(1024) == 8 * kept(128)


@pytest.mark.usefixtures("small_tiles")
def test_the_information_estimate_is_equation_3():
    z, groups = embeddings(20).detach(), np.arange(20) % 3
    layout = Layout.of(groups, slice(0, 20))
    s, terms = reference.similarities(*z, 0.5)[:20, 20:], []
    for i in range(20):
        same = torch.from_numpy(groups == groups[i])
        terms += [s[i, i] - side[same].logsumexp(0) + math.log(same.sum()) for side in (s[i], s[:, i])]
    estimate = mutual_information(layout.arrange(z.transpose(0, 1)), layout, 0.5)
    torch.testing.assert_close(estimate, torch.stack(terms).mean())


def test_bad_arguments_are_refused():
    z = embeddings(4)
    with pytest.raises(ValueError, match="positive"):
        ConditionalInfoNCE(0)
    with pytest.raises(ValueError, match=r"not \[4, 12\], \[4, 12\], \[3\]"):
        ConditionalInfoNCE()(*z, torch.arange(3))
    with pytest.raises(ValueError, match="integers"):
        ConditionalInfoNCE()(*z, torch.rand(4))


@pytest.mark.parametrize("shape", [(40,), (40, 3)])
def test_a_continuous_attribute_weighs_the_negatives_by_a_kernel(shape, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_TILE_ROWS", 7)
    monkeypatch.setattr(tiles, "CPU_TILE_LOGITS", 1)
    z = torch.randn(2, 40, 6, dtype=torch.float64, generator=torch.manual_seed(0)).requires_grad_()
    values = 1e6 + torch.randn(shape, dtype=torch.float64)
    values[3] = torch.nan
    places = values.view(40, -1).repeat(2, 1)
    s = reference.similarities(*z, 0.2) - (places[:, None] - places).square().sum(dim=2).nan_to_num() / (2 * 0.7**2)
    expected = torch.nn.functional.cross_entropy(s - 1e9 * torch.eye(80), torch.arange(80).roll(40))
    ours = ConditionalInfoNCE(0.2, bandwidth=0.7)(*z, values)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, z) for each in (ours, expected)))


def test_a_narrow_kernel_is_the_mask_and_a_wide_one_is_simclr():
    z, groups = torch.randn(2, 30, 6, generator=torch.manual_seed(0)), torch.arange(30) % 3
    for bandwidth, conditions in ((0.01, groups), (1e5, 0 * groups)):
        kernel = ConditionalInfoNCE(bandwidth=bandwidth)(*z, groups.float())
        torch.testing.assert_close(kernel, ConditionalInfoNCE()(*z, conditions))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"unknown": 0}, {"bandwidth": 0.5}])
def test_the_loss_compiles_into_a_users_step_without_a_break(options, device):
    layer, loss = torch.nn.Linear(12, 6).to(device), ConditionalInfoNCE(0.2, **options)

    def step(z, groups):
        return 3 * loss(*layer(z), groups)

    compiled = torch.compile(step, fullgraph=True)
    for n in (20, 31):
        z, groups = embeddings(n, device, torch.float32), torch.arange(n, device=device) % 3
        found, expected = (each(z, groups) for each in (compiled, step))
        torch.testing.assert_close(*([each, *torch.autograd.grad(each, z)] for each in (found, expected)))
