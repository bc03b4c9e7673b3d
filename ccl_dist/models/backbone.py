"""A pretrained network in front of the encoder. While it is frozen, its features serve as a table."""

from typing import Self

import torch
from torch import Tensor, nn

from ccl_dist.config import ModelConfig
from ccl_dist.errors import UserError
from ccl_dist.models import hub
from ccl_dist.models.encoders import BUILT_IN, FOR_ROWS, Encoder, EncoderSpec, encoder_spec
from ccl_dist.models.weights import fetch_weights, load_weights, storable
from ccl_dist.plugins import is_import_path
from ccl_dist.storage import fingerprint, sha256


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
        raise UserError("model.backbone is a pretrained model for images, such as facebook/dinov2-small. Unset it.")
    if model.encoder not in FOR_ROWS and not is_import_path(model.encoder):
        raise UserError("With model.backbone, the encoder works on its features. Set model.encoder=mlp.")
    if not hub.is_hub_name(name):
        return _from_timm(name.removeprefix("timm/"), model.weights, input_shape)
    if model.weights:
        raise UserError(f"model.backbone={name} brings its own weights. Unset model.weights.")
    return _from_transformers(name, input_shape)


def _from_timm(name: str, weights: str | None, input_shape: tuple[int, ...]) -> tuple[Backbone, str]:
    weights = weights or f"timm/{name}"
    backbone = Backbone(encoder_spec(ModelConfig(encoder=name, weights=weights), input_shape))
    load_weights(backbone.encoder, path := fetch_weights(weights))
    return backbone, sha256(path)


def _from_transformers(name: str, input_shape: tuple[int, ...]) -> tuple[Backbone, str]:
    config, weights, preprocessor = hub.fetch(name)
    mean, std = (tuple(preprocessor.get(key, [0.5] * 3)) for key in ("image_mean", "image_std"))
    backbone = Backbone(EncoderSpec(config["model_type"], input_shape, 0, 0, mean, std, hub_config=config))
    backbone.encoder.network.get_submodule("model").load_state_dict(weights)
    return backbone, fingerprint(*(storable(weight).float().numpy() for weight in weights.values()))
