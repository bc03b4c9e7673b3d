"""Which weights of a pretrained network train."""

import pytest
import timm
import torch
import transformers

from ccl_dist.core.config import ModelConfig
from ccl_dist.nn.naming import Finder
from ccl_dist.nn.tuning import blocks_of, choose_trained, merge_adapters

STAGES = {"hidden_sizes": [8, 8], "depths": [1, 2]}


@pytest.mark.parametrize(
    ("build", "count", "last"),
    [
        (lambda: timm.create_model("resnet18"), 8, "layer4.1"),
        (lambda: timm.create_model("test_vit"), 6, "blocks.5"),
        (lambda: timm.create_model("test_convnext"), 9, "stages.3.blocks.1"),
        (lambda: timm.create_model("test_efficientnet"), 5, "blocks.4.0"),
        (lambda: transformers.ResNetModel(transformers.ResNetConfig(**STAGES)), 3, "encoder.stages.1.layers.1"),
        (
            lambda: transformers.ConvNextModel(transformers.ConvNextConfig(**STAGES, num_stages=2)),
            3,
            "encoder.stages.1.layers.1",
        ),
        (lambda: Finder(ModelConfig(encoder="convnet"), (3, 16, 16)).find().build().network, 3, "6"),
    ],
)
def test_blocks_are_the_units_that_an_architecture_repeats(build, count, last):
    blocks = blocks_of(build())
    assert (len(blocks), blocks[-1]) == (count, last)


def trained(encoder):
    return {name for name, weight in encoder.named_parameters() if weight.requires_grad}


def test_the_last_blocks_train_with_what_follows_and_adapters_go_on_the_others():
    encoder = Finder(ModelConfig(encoder="test_vit"), (3, 32, 32)).find().build()
    choose_trained(encoder, train_blocks=2, lora_rank=3)
    adapters = {name for name in trained(encoder) if "lora_" in name}
    assert {name.split(".")[2] for name in adapters} == {"0", "1", "2", "3"}
    whole = {".".join(name.split(".")[1:3]) for name in trained(encoder) - adapters}
    assert whole == {"blocks.4", "blocks.5", "norm.weight", "norm.bias"}


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_merged_adapters_leave_the_architecture_and_the_outputs(name):
    torch.manual_seed(0)
    encoder = Finder(ModelConfig(encoder=name), (3, 32, 32)).find().build().eval().double()
    for weight in encoder.parameters():
        weight.data += 0.05  # a new ResNet's blocks are switched off by a zero
    images = torch.rand(2, 3, 32, 32).double()
    keys, untouched = list(encoder.state_dict()), encoder(images)
    choose_trained(encoder, train_blocks=None, lora_rank=2)
    assert trained(encoder)
    assert all("lora_" in name for name in trained(encoder))
    torch.testing.assert_close(encoder(images), untouched)

    for name in trained(encoder):
        encoder.get_parameter(name).data.normal_(std=0.1)
    with_adapters = encoder(images)
    merge_adapters(encoder)
    assert list(encoder.state_dict()) == keys
    assert not torch.allclose(with_adapters, untouched, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(encoder(images), with_adapters)
