"""Pretrained networks: a backbone whose features an encoder takes, and the weights that an encoder starts from."""

import sys
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ccl_dist.core.config import ModelConfig
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.storage import fingerprint, sha256
from ccl_dist.nn.encoders import BUILT_IN, FOR_ROWS, Encoder, EncoderSpec, encoder_spec
from ccl_dist.nn.weights import Weights, fetch_from_hub, fetch_weights, hub_normalisation, is_hub_name, seeded, storable


class Backbone(nn.Module):
    """[n, 3, size, size] in [0, 1] -> [n, dim], centred and of unit variance on average."""

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.encoder = Encoder(spec).eval().requires_grad_(False)
        self.register_buffer("centre", torch.zeros(self.encoder.dim))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        return self.standardised(self.encoder(images))

    def train(self, mode: bool = True) -> Self:
        """Even while it is fine-tuned, it keeps the statistics that it was pretrained with, and drops nothing out."""
        return super().train(False)

    def unfreeze(self) -> None:
        """Only the weights that the output depends on, since DDP waits for the gradient of each."""
        self.requires_grad_(True)
        with torch.enable_grad():
            self(torch.zeros(1, *self.encoder.spec.input_shape)).sum().backward()
        for weight in self.parameters():
            weight.requires_grad_(weight.grad is not None)
        self.zero_grad()

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def fit(self, features: Tensor) -> None:
        """One scale for all features [n, dim]: one for each would blow the rarely active ones up into noise."""
        variance, mean = torch.var_mean(features.double(), dim=0)
        self.centre.copy_(mean)
        self.scale.copy_(variance.mean().sqrt().clamp(min=1e-12))


def pretrained_backbone(model: ModelConfig, input_shape: tuple[int, ...]) -> tuple[Backbone, str]:
    """`model.backbone`, and the checksum of its weights."""
    name = model.backbone or ""
    if len(input_shape) == 1 or name in BUILT_IN:
        raise UserError("A backbone or teacher is a pretrained model for images, like facebook/dinov2-small. Unset it.")
    if model.encoder not in FOR_ROWS and not is_import_path(model.encoder):
        raise UserError("With model.backbone, the encoder works on its features. Set model.encoder=mlp.")
    with seeded():
        backbone, checksum = (_from_transformers if is_hub_name(name) else _from_timm)(model, name, input_shape)
        image = torch.rand(1, *input_shape)
        if not torch.allclose(backbone(image), backbone(image), rtol=1e-3, atol=1e-4):
            raise UserError(f"{name} gives one image other features at each call. Choose another backbone.")
    return backbone, checksum


def _from_timm(model: ModelConfig, name: str, input_shape: tuple[int, ...]) -> tuple[Backbone, str]:
    name = name.removeprefix("timm/")
    settings = ModelConfig(encoder=name, weights=model.weights or f"timm/{name}", mean=model.mean, std=model.std)
    backbone = Backbone(encoder_spec(settings, input_shape))
    load_weights(backbone.encoder, path := fetch_weights(settings.weights or ""))
    return backbone, sha256(path)


def _from_transformers(model: ModelConfig, name: str, input_shape: tuple[int, ...]) -> tuple[Backbone, str]:
    if model.weights:
        raise UserError(f"model.backbone={name} brings its own weights. Unset model.weights.")
    config, weights = fetch_from_hub(name)
    mean, std = (model.mean, model.std) if model.mean and model.std else hub_normalisation(name)
    registers = config.get("num_register_tokens", 0) + (config["model_type"] == "deit")  # its second is for distilling
    normalisation = model.mean or mean, model.std or std
    spec = EncoderSpec(config["model_type"], input_shape, 0, 0, *normalisation, hub_config=config, registers=registers)
    (backbone := Backbone(spec)).encoder.network.get_submodule("model").load_state_dict(weights)
    tokens = [[registers, config.get("mask_ratio")]] if registers or "mask_ratio" in config else []
    return backbone, fingerprint(*(storable(weight).float().numpy() for weight in weights.values()), *tokens)


def load_weights(encoder: Encoder, path: Path) -> None:
    """Fill every weight of `encoder` from the file. Only a classifier's weights may be left over."""
    try:
        stored = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}). Fetch or export it again.") from error
    stored = _within("model.encoder.network.", stored)  # a checkpoint
    if not _misfits(stored, encoder.network):  # our own, with whatever follows the body
        encoder.network.load_state_dict(stored)
        return
    network, spec, stored = encoder.body, encoder.spec, _within("body.", stored)
    published = getattr(network, "pretrained_cfg", {})
    if _misfits(_without_extras(stored, network), network):
        stored = _adapted(stored, network)
    stored = _without_extras(stored, network)
    if misfits := _misfits(stored, network):
        side = published.get("input_size", spec.input_shape)[-1]
        is_resized = published.get("fixed_input_size") and side != spec.input_shape[-1]
        remedy = (
            f"Its weights may need data.image_size={side}." if is_resized else "Set model.encoder to its architecture."
        )
        raise UserError(f"{path} does not fit a {spec.name}: see {some(misfits, 3)}. {remedy}")
    network.load_state_dict(stored)


def _within(prefix: str, stored: Weights) -> Weights:
    """Those below `prefix`, if there are any."""
    return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)} or stored


def _adapted(stored: Weights, network: nn.Module) -> Weights:
    """timm's own conversion for this architecture, if it has one. It resamples position tables for another size."""
    convert = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(stored, network) if convert else stored
    except (KeyError, AttributeError, AssertionError, RuntimeError, ValueError):  # the weights of another network
        return stored


def _without_extras(stored: Weights, network: nn.Module) -> Weights:
    """A classifier may be left over, and BatchNorm's counters may be absent."""
    wanted = network.state_dict()
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    counters = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")}
    return counters | {key: value for key, value in stored.items() if key in wanted or not key.startswith(classifier)}


def _misfits(stored: Weights, network: nn.Module) -> list[str]:
    wanted = network.state_dict()
    return [
        key
        for key in wanted | stored
        if key not in stored or key not in wanted or stored[key].shape != wanted[key].shape
    ]
