"""A frozen pretrained network in front of the encoder, which then trains on its features as on a table."""

import torch
from torch import Tensor, nn

from ccl_dist.config import ModelConfig
from ccl_dist.errors import UserError
from ccl_dist.models.encoders import BUILT_IN, Encoder, EncoderSpec, encoder_spec
from ccl_dist.models.weights import fetch_weights, load_weights
from ccl_dist.plugins import is_import_path
from ccl_dist.storage import sha256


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

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def fit(self, features: Tensor) -> None:
        """One scale for all features [n, dim]: one for each would blow the rarely active ones up into noise."""
        variance, mean = torch.var_mean(features.double(), dim=0)
        self.centre.copy_(mean)
        self.scale.copy_(variance.mean().sqrt().clamp(min=1e-12))


def pretrained_backbone(model: ModelConfig, input_shape: tuple[int, ...]) -> tuple[Backbone, str]:
    """`model.backbone`, and the checksum of its weights."""
    name = (model.backbone or "").removeprefix("timm/")
    if len(input_shape) == 1 or name in BUILT_IN:
        raise UserError("model.backbone is a pretrained timm model for images, such as resnet50.a1_in1k. Unset it.")
    if model.encoder != "mlp" and not is_import_path(model.encoder):
        raise UserError("With model.backbone, the encoder works on its features. Set model.encoder=mlp.")
    weights = model.weights or f"timm/{name}"
    backbone = Backbone(encoder_spec(ModelConfig(encoder=name, weights=weights), input_shape))
    load_weights(backbone.encoder, path := fetch_weights(weights))
    return backbone, sha256(path)
