"""A pretrained network is what it claims to be."""

import json
import shutil
import socket
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from ccl_dist import load
from ccl_dist.core.config import ModelConfig
from ccl_dist.nn import naming
from ccl_dist.nn.backbone import pretrained_backbone
from ccl_dist.nn.naming import Finder
from ccl_dist.nn.weights import frozen, seeded
from ccl_dist.runs.preparation import components_of
from tests.helpers import ccl, config, refused, train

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
    with refused("weights-missing", "backbone."):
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
    save_file({}, "local.safetensors")
    spec = Finder(ModelConfig(encoder=name, weights="local.safetensors"), (3, 32, 32)).find().spec
    assert spec.mean == timm.models.get_pretrained_cfg(name).mean != timm.models.get_pretrained_cfg(name[:-5]).mean


@pytest.mark.parametrize("method", ["ccl", "hide"])
def test_a_run_an_export_or_a_checkpoint_is_a_start(method, image_run):
    run = train(*image_run, f"method={method}", "model.mean=[0.1,0.2,0.3]")
    assert ccl("export", run, "--out", "export") == 0
    trained = load(run).encoder
    shutil.copytree(run, "unfinished", ignore=shutil.ignore_patterns("model.json"))
    for start in (run, "export", max(Path("unfinished").glob("checkpoints/*"))):
        encoder = components_of(
            config(*image_run, f"method={method}", f"model.weights={start}", "out=new")
        ).networks.encoder
        torch.testing.assert_close(encoder.state_dict(), trained.state_dict())
        assert encoder.spec.mean == (0.1, 0.2, 0.3)
    other = components_of(
        config(*image_run, "method=adversarial", "hide.dim=3", f"model.weights={run}", "out=new")
    ).networks.encoder
    torch.testing.assert_close(other.body.state_dict(), trained.body.state_dict())


def clip(kind):
    vision = SMALL | {"image_size": 32}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(vision_config=vision, text_config=text)
    )


def pooled(network, pixels):
    return network(pixel_values=pixels).pooler_output.flatten(1)


PUBLISHED = {
    "clip": (lambda: clip("CLIP"), lambda network, pixels: network.get_image_features(pixels).pooler_output),
    "siglip": (lambda: clip("Siglip"), lambda network, pixels: network.get_image_features(pixels).pooler_output),
    "clip tower": (lambda: transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**SMALL, image_size=32)), pooled),
    "projected clip tower": (
        lambda: transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**SMALL, image_size=32)),
        lambda network, pixels: network(pixels).image_embeds,
    ),
    "convnext": (
        lambda: transformers.ConvNextModel(transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4)),
        pooled,
    ),
    "resnet": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8] * 2, depths=[2] * 2)),
        pooled,
    ),
    "swin": (
        lambda: transformers.SwinModel(
            transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)
        ),
        pooled,
    ),
    "beit": (lambda: transformers.BeitModel(transformers.BeitConfig(**SMALL, image_size=32)), pooled),
    "ijepa": (
        lambda: transformers.IJepaModel(transformers.IJepaConfig(**SMALL, image_size=32)),
        lambda network, pixels: network(pixels).last_hidden_state.mean(dim=1),
    ),
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_the_features_are_those_that_the_makers_publish(kind):
    build, published = PUBLISHED[kind]
    network = build().eval()
    network.save_pretrained("hub")
    ours = backbone(mean=[0.5] * 3, std=[0.5] * 3)(IMAGES)
    torch.testing.assert_close(ours, published(network, 2 * IMAGES - 1))


@pytest.mark.parametrize("name", ["./hub", "test_vit", "test_convnext"])
def test_every_pixel_counts_at_any_size(name):
    stored("Dinov2")
    encoder = Finder(ModelConfig(encoder=name), (3, 37, 37)).find().build()
    side = encoder.spec.input_shape[-1]
    images = torch.rand(1, 3, side, side, requires_grad=True)
    (encoder.eval()(images) * torch.randn(encoder.dim)).sum().backward()
    assert side >= 37
    assert images.grad.abs().sum(dim=1).min() > 0


def test_the_checksum_covers_no_weight_that_was_drawn_at_random(monkeypatch):
    stored("ViT")
    weights = load_file("hub/model.safetensors")
    save_file({key: each for key, each in weights.items() if "pooler" not in key}, "hub/model.safetensors")
    checksums = []
    for seed in (1, 2):
        monkeypatch.setattr(naming, "seeded", partial(seeded, seed))  # as another processor draws otherwise
        checksums.append(Finder(ModelConfig(encoder="./hub"), (3, 32, 32)).find().checksum)
    assert checksums[0] == checksums[1]


def cache_as(repository, source):
    """Put a folder into the hub's cache, as a download leaves it."""
    home = Path("hf", "models--" + repository.replace("/", "--"))
    shutil.copytree(source, home / "snapshots" / ("a" * 40))
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("a" * 40)


@pytest.fixture
def silent_hub(monkeypatch):
    """An empty cache, and a hub that must not be asked."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hf").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the hub was asked"))


def test_a_cached_network_loads_with_no_hub(dinov2, silent_hub):
    cache_as("own/tiny", dinov2)
    spec = backbone("own/tiny").encoder.spec
    assert (spec.base.name, spec.base.licence) == ("own/tiny", "mit")


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "timm/test_resnet.r160_in1k", "hf-hub:own/resnet"])
def test_a_name_that_means_weights_loads_them(name, silent_hub):
    theirs = timm.create_model("test_resnet.r160_in1k")
    timm.models.save_for_hf(theirs, "saved", safe_serialization=True)
    for repository in ("timm/test_resnet.r160_in1k", "own/resnet"):
        cache_as(repository, "saved")
    encoder = Finder(ModelConfig(encoder=name), (3, 32, 32)).find().build()
    torch.testing.assert_close(encoder.network.conv1.state_dict(), theirs.conv1.state_dict())
    assert Finder(ModelConfig(encoder="test_resnet"), (3, 32, 32)).find().weights is None


def test_a_tags_weights_come_from_the_repository_that_timm_names(silent_hub):
    elsewhere = next(
        each
        for each in timm.list_pretrained()
        if not (timm.get_pretrained_cfg(each).hf_hub_id or "timm/").startswith("timm/")
        and not timm.get_pretrained_cfg(each).hf_hub_filename
    )
    Path("saved").mkdir()
    save_file({"weight": torch.ones(1)}, "saved/model.safetensors")
    cache_as(timm.get_pretrained_cfg(elsewhere).hf_hub_id, "saved")
    assert Finder(ModelConfig(encoder=elsewhere), (3, 32, 32)).find().weights.keys() == {"weight"}


@pytest.mark.parametrize("kind", ["run", "export", "drop-in"])
@pytest.mark.parametrize("key", ["model.encoder", "model.backbone", "distill.teacher"])
def test_our_own_outputs_name_a_network_in_every_role(kind, key, adapted, image_run):
    if kind != "run":
        assert ccl("export", adapted, "--out", "named", *["--format=transformers"] * (kind == "drop-in")) == 0
    role = {
        "model.encoder": ["method=adapt"],
        "model.backbone": ["model.encoder=mlp"],
        "distill.teacher": ["method=distill", "distill.teacher_size=16", "hide.dim=4"],
    }
    name = adapted if kind == "run" else "named"
    networks = components_of(config(*image_run, *role[key], f"{key}={name}")).networks
    found, images = (networks.teacher or networks.untouched).encoder, IMAGES[:, :, :16, :16]
    torch.testing.assert_close(found.eval()(images), load(adapted).encoder(images))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18.a2_in2k", ["unknown-network", "'resnet18.a2_in1k'?"]),
        ("resnte18", ["unknown-network", "'resnet18'?"]),
        ("./absent", ["no-folder", "absent"]),
        ("./empty", ["no-model", "config.json"]),
        ("own/absent", ["download-failed", "ccl pack"]),
    ],
)
def test_a_name_that_leads_nowhere_is_refused(name, expected):
    Path("empty").mkdir()
    with refused(*expected):
        Finder(ModelConfig(encoder=name), (3, 32, 32)).find()


def test_the_fast_linear_layer_is_torchs():
    layer, x = torch.nn.Linear(384, 384), torch.randn(5, 2, 384).transpose(0, 1)
    with frozen(layer), torch.profiler.profile() as profile:
        fast = layer(x)
    torch.testing.assert_close(fast, layer(x))
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}
