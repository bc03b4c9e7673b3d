import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as theirs

from ccl_dist.core.config import ViewsConfig
from ccl_dist.data.geometry import draw_boxes, draw_warps, erased, warp
from ccl_dist.data.image_views import Draws, ImageViews, draw, render
from ccl_dist.data.sampler import local_blocks
from ccl_dist.data.table_views import TableViews, nearest

EVERYTHING = ViewsConfig(greyscale=0.2, blur=0.5)
WARPED = ViewsConfig(rotation=20, shear=0.2, zoom=(0.8, 1.2), shift=0.1, elastic=0.05, gamma=(0.5, 2), erase=0.5)


def pixels(n, side, low=0, high=256):
    return torch.randint(low, high, (n, side, side, 3), dtype=torch.uint8, generator=torch.manual_seed(0))


def flat(draws):
    return Draws(*(values.ravel() for values in draws))


@pytest.mark.parametrize(("side", "size"), [(32, 32), (40, 24), (70, 16), (128, 128)])
def test_pixels_equal_torchvisions(side, size, device):
    batch = pixels(9, side, 90, 130)  # mid-tones, since torchvision also clips between its steps
    draws = draw(EVERYTHING.model_copy(update={"hue": 0}), np.random.default_rng(0), (2, 9), side)
    views = render(batch.to(device), flat(draws), size).unflatten(0, (2, 9)).cpu()
    for index in np.ndindex(2, 9):
        d = Draws(*(values[index].item() for values in draws))
        x = theirs.resized_crop(batch[index[1]].permute(2, 0, 1) / 255, *map(int, d[:4]), [size, size], antialias=True)
        x = theirs.adjust_contrast(theirs.adjust_brightness(theirs.hflip(x) if d.flip else x, d.brightness), d.contrast)
        x = theirs.adjust_saturation(x, d.saturation) if d.saturation else theirs.rgb_to_grayscale(x, 3)
        x = theirs.gaussian_blur(x, 2 * max(1, size // 20) + 1, d.sigma) if d.sigma else x
        torch.testing.assert_close(views[index], x, rtol=0, atol=2e-4)


def test_colours_are_clipped(device):
    batch = pixels(1, 8)
    draws = Draws(*(np.full(1, value) for value in (0, 0, 8, 8, False, 1, 3, 1, 0, 0)))  # three times the contrast
    expected = theirs.adjust_contrast(batch.permute(0, 3, 1, 2) / 255, 3)
    assert (expected.min(), expected.max()) == (0, 1)
    torch.testing.assert_close(render(batch.to(device), draws, 8).cpu(), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("hue", "tolerance"), [(1 / 3, 1e-5), (-1 / 3, 1e-5), (0.05, 0.04)])
def test_hue_turns_the_way_that_torchvisions_does(hue, tolerance):
    batch = pixels(1, 8, 90, 160)
    draws = Draws(*(np.full((1, 1), value) for value in (0, 0, 8, 8, False, 1, 1, 1, hue, 0)))
    expected = theirs.adjust_hue(batch.permute(0, 3, 1, 2) / 255, hue)
    torch.testing.assert_close(render(batch, flat(draws), 8), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("scale", "ratio"), [((0.08, 1), (3 / 4, 4 / 3)), ((0.9, 1), (1.2, 2))])
def test_crops_are_distributed_as_torchvisions(scale, ratio):
    torch.manual_seed(0)
    ours = draw(ViewsConfig(crop_scale=scale, crop_ratio=ratio), np.random.default_rng(0), (2000,), 64)
    boxes = np.array(
        [transforms.RandomResizedCrop.get_params(torch.empty(3, 64, 64), scale, ratio) for _ in range(2000)]
    )
    for mine, expected in zip(
        [*ours[:4], ours.height * ours.width], [*boxes.T, boxes[:, 2] * boxes[:, 3]], strict=True
    ):
        assert ks_2samp(mine, expected, method="asymp").pvalue > 0.001


def test_colours_blur_and_chances_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    ours = draw(EVERYTHING.model_copy(update={"brightness": 1.3}), np.random.default_rng(0), (5000,), 64)
    jittered, grey, blurred = ours.brightness != 1, ours.saturation == 0, ours.sigma > 0
    assert [x.mean() for x in (ours.flip, jittered, grey, blurred)] == pytest.approx([0.5, 0.8, 0.2, 0.5], abs=0.025)
    peer = transforms.ColorJitter(1.3, 0.4, 0.4, 0.1)
    factors = np.array(
        [peer.get_params(peer.brightness, peer.contrast, peer.saturation, peer.hue)[1:] for _ in range(3000)]
    )
    for mine, expected in zip(ours[5:9], factors.T, strict=True):
        assert ks_2samp(mine[jittered & ~grey], expected, method="asymp").pvalue > 0.001
    sigmas = [transforms.GaussianBlur.get_params(0.1, 2) for _ in range(3000)]
    assert ks_2samp(ours.sigma[blurred], sigmas, method="asymp").pvalue > 0.001


@pytest.mark.parametrize(
    ("views", "row"),
    [
        *((ImageViews(each, 16), pixels(1, 16)) for each in (EVERYTHING, WARPED)),
        (TableViews(EVERYTHING), torch.zeros(1, 5)),
    ],
)
def test_every_view_has_its_own_draw_whatever_the_rank(views, row, device):
    batch = row.to(device).repeat_interleave(6, dim=0)
    whole = views(batch, np.random.default_rng(0), np.arange(6), slice(0, 6))
    assert len(whole.flatten(0, 1).unique(dim=0)) == 12
    torch.testing.assert_close(views(batch[4:], np.random.default_rng(0), np.arange(6), slice(4, 6)), whole[:, 4:])
    assert not torch.equal(views(batch, np.random.default_rng(1), np.arange(6), slice(0, 6)), whole)


@pytest.mark.parametrize("own", [slice(0, 3), slice(500, 1030), slice(1024, 1100), slice(1100, 1100), slice(512, 512)])
@pytest.mark.parametrize(
    ("views", "row"), [(ImageViews(WARPED, 4), pixels(1, 4)), (TableViews(EVERYTHING), torch.zeros(1, 5))]
)
def test_a_rank_may_hold_any_part_of_a_large_batch(views, row, own):
    batch, rows = row.repeat_interleave(1100, dim=0), np.arange(1100)
    whole = views(batch, np.random.default_rng(0), rows, slice(0, 1100))
    assert len(whole.flatten(0, 1).unique(dim=0)) == 2200
    torch.testing.assert_close(views(batch[own], np.random.default_rng(0), rows, own), whole[:, own])


def test_a_ranks_draws_do_not_grow_with_the_batch():
    assert sum(block.size for block in local_blocks(np.random.default_rng(0), 10**9, slice(10**8, 10**8 + 256))) <= 1024


@pytest.mark.slow
def test_fused_views_are_one_graph_and_equal_the_plain_ones(device):
    arguments = (pixels(6, 24).to(device), np.random.default_rng(0), np.arange(6), slice(0, 6))
    with torch._dynamo.error_on_graph_break(True):
        fused = ImageViews(EVERYTHING, 16, fused=True)(*arguments)
    torch.testing.assert_close(fused, ImageViews(EVERYTHING, 16)(*arguments), rtol=0, atol=1e-4)


def test_table_noise_has_the_configured_spread():
    views = TableViews(ViewsConfig(noise=0.3))(
        torch.ones(500, 20), np.random.default_rng(0), np.arange(500), slice(0, 500)
    )
    assert (views.mean().item(), views.std().item()) == pytest.approx((1, 0.3), abs=0.01)


def test_corruption_replaces_whole_columns_with_a_training_rows(device):
    donors = torch.arange(1.0, 51, device=device)[:, None].expand(50, 5)
    views = TableViews(ViewsConfig(noise=0, corruption=0.3), donors, torch.tensor([0, 1, 1, 1, 2], device=device))
    out = views(torch.zeros(2000, 5, device=device), np.random.default_rng(0), np.arange(2000), slice(0, 2000))
    assert (out > 0).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert (out[..., 1] == out[..., 3]).all()
    assert (out[..., 0] != out[..., 4]).float().mean() > 0.4
    torch.testing.assert_close(
        views(out[0, 5:9] * 0, np.random.default_rng(0), np.arange(2000), slice(5, 9)), out[:, 5:9]
    )


def test_a_rotation_equals_torchvisions():
    image = pixels(1, 17).permute(0, 3, 1, 2) / 255
    knots = draw_warps(ViewsConfig(rotation=40), np.random.default_rng(0), (1,))
    angle = np.random.default_rng(0).uniform(-40, 40)
    expected = theirs.rotate(image, angle, transforms.InterpolationMode.BILINEAR)
    inside = (..., slice(4, -4), slice(4, -4))  # torchvision fills the corners with black
    torch.testing.assert_close(warp(image, torch.from_numpy(knots))[inside], expected[inside], rtol=0, atol=1e-4)


def test_erasing_equals_torchvisions_with_the_corners_colour_and_is_as_frequent_as_asked():
    image = pixels(1, 20).permute(0, 3, 1, 2) / 255
    expected = theirs.erase(image, 2, 7, 8, 6, image[0, :, :1, :1])
    assert torch.equal(erased(image, torch.tensor([[[0.3, 0.5], [0.4, 0.3]]])), expected)
    images, boxes = image.expand(500, -1, -1, -1), draw_boxes(0.3, np.random.default_rng(0), (500,))
    changed = (erased(images, torch.from_numpy(boxes)) != images).flatten(1).any(dim=1)
    assert changed.float().mean().item() == pytest.approx(0.3, abs=0.05)


def test_neighbours_are_other_training_rows_and_may_cross_groups():
    x = torch.randn(20, 6, generator=torch.manual_seed(0))
    matrix, groups, donors = torch.cat([x, x + 50]), np.arange(40) // 20, np.random.default_rng(0).permutation(40)
    np.testing.assert_array_equal(donors[nearest(matrix.numpy(), groups, donors, 3)[:, 0]], (np.arange(40) + 20) % 40)
    assert nearest(matrix.numpy(), groups, donors[:5], 9).shape == (40, 4)


def test_the_first_view_can_be_the_image_itself():
    images = torch.randint(256, (5, 12, 12, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    both, second_only = (
        ImageViews(ViewsConfig(plain_first=plain), 12)(images, np.random.default_rng(0), np.arange(5), slice(0, 5))
        for plain in (False, True)
    )
    torch.testing.assert_close(second_only[0], images.permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(second_only[1], both[1])
    assert not torch.allclose(both[0], second_only[0])
