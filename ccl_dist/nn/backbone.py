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
    """A pretrained network that turns images [n, 3, size, size] in [0, 1] into features [n, dim].

    After `fit`, the features are centred, and their variance is 1 on average.
    """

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
        """Stay in evaluation mode: even in fine-tuning, BatchNorm keeps its statistics and nothing drops out."""
        return super().train(False)

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def fit(self, features: Tensor) -> None:
        """Set the centre and the scale from the network's features [n, dim].

        All features share one scale. With a scale for each, the rarely active ones would be blown up into noise.
        """
        variance, mean = torch.var_mean(features.double(), dim=0)
        self.centre.copy_(mean)
        self.scale.copy_(variance.mean().sqrt().clamp(min=1e-12))


def pretrained_backbone(
    model: ModelConfig, input_shape: tuple[int, ...], as_published: bool = True
) -> tuple[Backbone, str]:
    """Build the network that `model.backbone` names, and return it with the checksum of its weights.

    A network that has no pretrained weights, or whose features are random, is refused. `as_published` is false only for
    runs that an older release began: see `naming.Finder`.
    """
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
