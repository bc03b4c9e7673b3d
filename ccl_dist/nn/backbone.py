"""A pretrained network whose features an encoder takes."""

from typing import Self

import torch
from torch import Tensor, nn

from ccl_dist.core.config import ModelConfig
from ccl_dist.core.errors import UserError
from ccl_dist.nn.encoders import BUILT_IN, Encoder
from ccl_dist.nn.naming import Finder
from ccl_dist.nn.weights import seeded


class Backbone(nn.Module):
    """[n, 3, size, size] in [0, 1] -> [n, dim], centred and of unit variance on average."""

    centre: Tensor
    scale: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder.eval().requires_grad_(False)
        self.register_buffer("centre", torch.zeros(self.encoder.dim))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        return self.standardised(self.encoder(images))

    def train(self, mode: bool = True) -> Self:
        """Even while it is fine-tuned, it keeps the statistics that it was pretrained with, and drops nothing out."""
        return super().train(False)

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def fit(self, features: Tensor) -> None:
        """One scale for all features [n, dim]: one for each would blow the rarely active ones up into noise."""
        variance, mean = torch.var_mean(features.double(), dim=0)
        self.centre.copy_(mean)
        self.scale.copy_(variance.mean().sqrt().clamp(min=1e-12))


def pretrained_backbone(
    model: ModelConfig, input_shape: tuple[int, ...], as_published: bool = True
) -> tuple[Backbone, str]:
    """The network that `model.backbone` names, and the checksum of its weights."""
    name = model.backbone or ""
    if len(input_shape) == 1 or name in BUILT_IN:
        raise UserError(
            "A backbone or teacher is a pretrained model for images, like facebook/dinov2-small. Unset it.",
            code="images-only",
        )
    named = ModelConfig(encoder=name, weights=model.weights, mean=model.mean, std=model.std)
    blueprint = Finder(named, input_shape, as_published, wants_weights=True).find()
    if blueprint.checksum is None:
        raise UserError(
            f"{name} names no pretrained weights, which a backbone or teacher needs. Choose another.",
            code="not-pretrained",
        )
    with seeded():
        backbone = Backbone(blueprint.build(whole_patches=as_published))
        image = torch.rand(1, *backbone.encoder.spec.input_shape)
        if not torch.allclose(backbone(image), backbone(image), rtol=1e-3, atol=1e-4):
            raise UserError(
                f"{name} gives one image other features at each call. Choose another backbone.", code="random-features"
            )
    return backbone, blueprint.checksum
