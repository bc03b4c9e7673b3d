"""A pretrained network is what it claims to be."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from ccl_dist import load
from ccl_dist.core.config import ModelConfig
from ccl_dist.core.errors import UserError
from ccl_dist.nn.backbone import pretrained_backbone
from ccl_dist.nn.encoders import encoder_spec
from ccl_dist.runs.preparation import components_of
from tests.helpers import ccl, config, train

SMALL = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "patch_size": 8}
IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def stored(kind, processor=None, **settings):
    network = getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(**SMALL, image_size=32, **settings)
    )
    network.save_pretrained("hub")
    Path("hub/preprocessor_config.json").write_text(
        json.dumps(processor or {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    return network.eval()


def backbone(name="./hub", **settings):
    return pretrained_backbone(ModelConfig(backbone=name, **settings), (3, 32, 32))[0]


def test_weights_that_do_not_load_are_refused():
    stored("ViT")
    save_file(
        {f"backbone.{key}": value for key, value in load_file("hub/model.safetensors").items()}, "hub/model.safetensors"
    )
    with pytest.raises(UserError, match=r"lacks \d+ of its network's weights.*backbone\."):
        backbone()


def test_a_masked_autoencoder_sees_every_patch():
    network = stored("ViTMAE")
    network.config.mask_ratio = 0.0
    tokens = network(2 * IMAGES - 1).last_hidden_state
    assert tokens.shape[1] == 17
    torch.testing.assert_close(backbone()(IMAGES), torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))


def test_register_tokens_are_no_patches():
    tokens = stored("Dinov2WithRegisters", num_register_tokens=4)(2 * IMAGES - 1).last_hidden_state
    torch.testing.assert_close(backbone()(IMAGES)[:, 12:], tokens[:, 5:].mean(dim=1))


@pytest.mark.parametrize(
    ("processor", "settings", "mean", "std"),
    [
        ({"image_processor_type": "CLIPImageProcessor"}, {}, 0.48145, 0.26863),
        ({"do_normalize": False}, {}, 0, 1),
        ({"do_normalize": False, "do_rescale": False}, {}, 0, 1 / 255),
        ({"do_normalize": False}, {"mean": [0.1] * 3, "std": [2] * 3}, 0.1, 2),
    ],
)
def test_the_normalisation_is_the_processors_or_the_users(processor, settings, mean, std):
    stored("ViT", processor)
    spec = backbone(**settings).encoder.spec
    assert (spec.mean[0], spec.std[0]) == pytest.approx((mean, std), abs=1e-5)


def test_a_tag_keeps_its_normalisation_with_a_local_file():
    name = "vit_small_patch16_224.dino"
    spec = encoder_spec(ModelConfig(encoder=name, weights="local.safetensors"), (3, 32, 32))
    assert spec.mean == timm.models.get_pretrained_cfg(name).mean != timm.models.get_pretrained_cfg(name[:-5]).mean


@pytest.mark.parametrize("method", ["ccl", "hide"])
def test_a_run_an_export_or_a_checkpoint_is_a_start(method, image_run):
    run = train(*image_run, f"method={method}", "model.mean=[0.1,0.2,0.3]")
    assert ccl("export", run, "--out", "export") == 0
    trained = load(run).encoder
    shutil.copytree(run, "unfinished", ignore=shutil.ignore_patterns("model.json"))
    for start in (run, "export", max(Path("unfinished").glob("checkpoints/*"))):
        encoder = components_of(config(*image_run, f"method={method}", f"model.weights={start}", "out=new")).encoder
        torch.testing.assert_close(encoder.state_dict(), trained.state_dict())
        assert encoder.spec.mean == (0.1, 0.2, 0.3)
    other = components_of(
        config(*image_run, "method=adversarial", "hide.dim=3", f"model.weights={run}", "out=new")
    ).encoder
    torch.testing.assert_close(other.body.state_dict(), trained.body.state_dict())
