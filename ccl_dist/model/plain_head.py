"""What follows a model's image network, as linear layers and ReLUs that plain PyTorch can load.

This head is no classifier: it ends at the embedding. The image network is the body of the backbone if the model has
one, and otherwise the encoder's. A body is a network without any projector (`spec.head`) or bottleneck after it.
"""

import torch
from torch import nn

from ccl_dist.core.layers import Eraser
from ccl_dist.model.heads import Codes, EraserStage
from ccl_dist.model.model import Model

HEAD_FILE = "head.safetensors"


def plain_head(model: Model) -> nn.Sequential | None:
    """Return the layers that lead from the image network's features to `embed`'s output.

    There are none if the two are the same. The result is None if a stage cannot be computed by such layers.
    """
    encoder = model.encoder
    backbone = model.backbone
    # A bottleneck and codes both round their outputs, which no linear layer can do.
    if encoder.spec.bottleneck or model.find(Codes) or (backbone and encoder.spec.name not in ("mlp", "identity")):
        return None
    layers: list[nn.Module] = []
    if backbone:
        if backbone.encoder.body is not backbone.encoder.network:  # the backbone has a projector or bottleneck itself
            return None
        # This layer computes (features - centre) / scale.
        standardising = _linear(torch.eye(backbone.encoder.dim) / backbone.scale, -backbone.centre / backbone.scale)
        layers.append(standardising)
        layers += [layer for layer in encoder.body.children() if isinstance(layer, nn.Linear | nn.ReLU)]
    if encoder.spec.head:
        first, norm, activation, last = encoder.network.get_submodule("head").children()
        layers += [nn.utils.fuse_linear_bn_eval(first, norm), activation, last]  # type: ignore[arg-type, type-var]
    eraser = model.find(EraserStage)
    if eraser:
        layers.append(_eraser_as_linear(eraser.eraser))
    return nn.Sequential(*layers)


def source_code(head: nn.Sequential) -> str:
    """Return the Python expression that builds a head of this shape, for the model card."""
    layers = (
        f"nn.Linear({layer.in_features}, {layer.out_features})" if isinstance(layer, nn.Linear) else "nn.ReLU()"
        for layer in head
    )
    return f"nn.Sequential({', '.join(layers)})"


def _eraser_as_linear(eraser: Eraser) -> nn.Linear:
    """Turn the eraser's x - (x - mean) @ removed into the layer x @ (I - removed) + mean @ removed."""
    removed = torch.from_numpy(eraser.read @ eraser.write)  # [dim, dim]; `nn.Linear` holds its weight transposed
    return _linear(torch.eye(len(removed)) - removed.T, torch.from_numpy(eraser.mean) @ removed)


def _linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    """Return a layer with this weight [out, in] and bias [out]. Building it on `meta` draws no random numbers."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = nn.Parameter(weight)
    layer.bias = nn.Parameter(bias)
    return layer
