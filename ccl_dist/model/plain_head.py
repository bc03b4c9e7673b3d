"""What follows a model's image network, as linear layers and ReLUs that plain PyTorch can load."""

import torch
from torch import nn

from ccl_dist.core.layers import Eraser
from ccl_dist.model.heads import Codes, EraserStage
from ccl_dist.model.model import Model

HEAD_FILE = "head.safetensors"


def plain_head(model: Model) -> nn.Sequential | None:
    """From the image network's features to `embed`'s output. It is empty if those are the same.

    None if the model has a stage that such layers cannot compute.
    """
    encoder, backbone, eraser = model.encoder, model.backbone, model.find(EraserStage)
    if encoder.spec.bottleneck or model.find(Codes) or (backbone and encoder.spec.name not in ("mlp", "identity")):
        return None
    layers: list[nn.Module] = []
    if backbone:
        if backbone.encoder.body is not backbone.encoder.network:
            return None
        layers.append(_linear(torch.eye(backbone.encoder.dim) / backbone.scale, -backbone.centre / backbone.scale))
        layers += [layer for layer in encoder.body.children() if isinstance(layer, nn.Linear | nn.ReLU)]
    if encoder.spec.head:
        first, norm, activation, last = encoder.network.get_submodule("head").children()
        layers += [nn.utils.fuse_linear_bn_eval(first, norm), activation, last]  # type: ignore[arg-type, type-var]
    if eraser:
        layers.append(_of_eraser(eraser.eraser))
    return nn.Sequential(*layers)


def source_code(head: nn.Sequential) -> str:
    """The Python expression that builds a head of this shape."""
    layers = (
        f"nn.Linear({layer.in_features}, {layer.out_features})" if isinstance(layer, nn.Linear) else "nn.ReLU()"
        for layer in head
    )
    return f"nn.Sequential({', '.join(layers)})"


def _of_eraser(eraser: Eraser) -> nn.Linear:
    removed = torch.from_numpy(eraser.read @ eraser.write)
    return _linear(torch.eye(len(removed)) - removed.T, torch.from_numpy(eraser.mean) @ removed)


def _linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return layer
