from contextlib import nullcontext

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file

from ccl_dist import load
from ccl_dist.core.config import ModelConfig
from ccl_dist.nn.batch_norm import GlobalBatchNorm
from ccl_dist.nn.naming import Finder
from tests.helpers import refused, train


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_global_batch_norm_in_one_process_is_torchs(layout, dtype):
    torch.manual_seed(0)
    x = (3 + torch.randn(6, 4, 5, 5)).to(dtype, memory_format=layout).requires_grad_()
    upstream, results = torch.randn_like(x), []
    for context in (GlobalBatchNorm(), torch.enable_grad()):
        layer = timm.layers.BatchNormAct2d(4).to(torch.promote_types(dtype, torch.float32))
        layer.weight.data += torch.arange(4)
        with context:
            y = layer(x)
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream), *layer.buffers()])
    torch.testing.assert_close(*results, **({"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.slow
def test_a_resnet_starts_from_torchvisions_weights_and_loads_back_into_it(name, image_run):
    theirs = getattr(torchvision.models, name)()
    save_file(theirs.state_dict(), "start.safetensors")
    one_step = ["train.max_steps=1", "data.label=null"]  # without a label, no probe is fitted
    run = train(*image_run, f"model.encoder={name}", "model.weights=start.safetensors", *one_step)
    trained = load_file(run / "encoder.safetensors")
    assert 0 < (trained["conv1.weight"] - theirs.conv1.weight).abs().max() < 0.003

    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(trained, strict=True)
    timm.create_model(name, num_classes=0).load_state_dict(trained, strict=True)
    x = torch.rand(2, 3, 16, 16)
    normalised = torchvision.transforms.functional.normalize(x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(load(run).encoder(x), theirs.eval()(normalised), rtol=1e-3, atol=1e-3)


def test_a_vision_transformer_takes_weights_of_another_image_size(image_run):
    save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
    run = train(*image_run, "model.encoder=test_vit", "model.weights=vit.safetensors", "data.image_size=32")
    assert load_file(run / "encoder.safetensors")["pos_embed"].shape[1] == 1 + 2 * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("w.pth", ["pickle", "w.pth"]),
        ("no.safetensors", ["no-file", "no.safetensors"]),
        ("w.safetensors", ["weights-misfit", "w.safetensors"]),
        ("timm/x", ["download-failed", "ccl pack"]),
    ],
)
def test_unusable_weights_are_refused(name, expected, image_run):
    save_file({"0.weight": torch.zeros(1)}, "w.safetensors")
    with refused(*expected):
        train(*image_run, f"model.weights={name}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("swin_tiny_patch4_window7_224", 128, None),
        ("beit_base_patch16_224", 64, None),
        ("cait_xxs24_224", 64, ["weights-misfit", "data.image_size=224"]),
        ("maxvit_pico_rw_256", 72, ["input-shape", "data.image_size"]),
        ("inception_v3", 64, ["input-shape", "data.image_size"]),
    ],
)
def test_pretrained_weights_take_another_size_or_name_their_own(name, size, expected):
    save_file({key: each.contiguous() for key, each in timm.create_model(name).state_dict().items()}, "w.safetensors")
    with refused(*expected) if expected else nullcontext():
        encoder = Finder(ModelConfig(encoder=name, weights="w.safetensors"), (3, size, size)).find().build()
        assert encoder(torch.rand(2, 3, size, size)).isfinite().all()
