"""Encoders, which turn rows [n, features] or images [n, 3, size, size] in [0, 1] into embeddings [n, dim].

An encoder is a body, which is the named architecture, and at most one small network after it: a `Bottleneck`, or an
MLP. Either is called the encoder's head. It trains with the body and is handed on with it, unlike the classifiers that
are fitted on the finished features, which are also called heads.
"""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from ccl_dist.core import plugins
from ccl_dist.core.errors import UserError
from ccl_dist.core.layers import Layers
from ccl_dist.nn.hub import HubNetwork, Readout
from ccl_dist.nn.transport import COMPONENTS, Transport

Library = Literal["timm", "transformers"] | None
"""The library whose way of decoding and resizing images a network expects, or None for ours."""
FOR_ROWS = ("mlp", "residual", "transport")
"""The built-in encoders that take rows of numbers. All others but `identity` take images."""
GRID = 0.75
"""The step to which a `Bottleneck` rounds its outputs, in standard deviations."""


@dataclass(frozen=True)
class Base:
    """The published network that an encoder descends from."""

    name: str
    """Its name on the hub, or its folder."""
    licence: str | None
    checksum: str


@dataclass(frozen=True)
class EncoderSpec:
    """All that it takes to build an encoder's architecture again."""

    name: str
    input_shape: tuple[int, ...]
    width: int
    """The units of each layer of a built-in encoder, or the channels of its first convolution."""
    depth: int
    """The number of layers of a built-in encoder."""
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    """With `std`, the normalisation of each colour of an image."""
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of a user's own network, or of a timm model."""
    hub_config: dict[str, Any] | None = None
    """The config of a model from transformers, or None for any other."""
    bottleneck: int | None = None
    """The number of outputs of a `Bottleneck` that follows the network, if one does."""
    groups: int = 0
    """How many groups a `transport` encoder tells apart."""
    registers: int = 0
    """How many tokens of a model from transformers are neither the class token nor a patch."""
    head: tuple[int, int] | None = None
    """The hidden units and the outputs of an MLP that follows the network, and is handed on with it."""
    readout: Readout = "tokens"
    """Which outputs of a model from transformers are the features."""
    base: Base | None = None

    @property
    def library(self) -> Library:
        """The library that defines the architecture, or None if the architecture is ours or the user's."""
        if self.hub_config:
            return "transformers"
        return None if self.name in BUILT_IN or plugins.is_import_path(self.name) else "timm"


class Encoder(nn.Module):
    """A network behind its input normalisation. Weights files hold `network`, under its own key names."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, body: nn.Module | None = None) -> None:
        """`body` is `build_body(spec)`, if the caller has it already."""
        super().__init__()
        self.spec = spec
        self.keeps_statistics = False
        """Whether the body stays in evaluation mode, so that BatchNorm keeps its statistics and nothing drops out."""
        self.network = build_body(spec) if body is None else body
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.dim = self._measure_dim()
        self._body_dim = self.dim
        if spec.bottleneck:
            bottleneck = Bottleneck(self.dim, spec.bottleneck, keeps_leading=isinstance(self.network, Transport))
            self.network = nn.Sequential(OrderedDict(body=self.network, bottleneck=bottleneck))
            self.dim = spec.bottleneck
        elif spec.head:
            hidden, outputs = spec.head
            self.network = nn.Sequential(OrderedDict(body=self.network, head=projector(self.dim, hidden, outputs)))
            self.dim = outputs
        self.train()

    def _measure_dim(self) -> int:
        """Return the width of the network's output, by passing one input through it. Refuse a network that fails."""
        spec = self.spec
        try:
            with torch.no_grad():
                output = self.eval()(torch.zeros(1, *spec.input_shape))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{spec.name} cannot take inputs of shape {list(spec.input_shape)} ({str(error).splitlines()[0]}). For "
                "images, set data.image_size to the size that it was made for.",
                code="input-shape",
            ) from error
        if not isinstance(output, Tensor) or output.ndim != 2:
            raise UserError(
                f"model.encoder={spec.name} must return one tensor [rows, dim]. Flatten or pool its output.",
                code="plugin-result",
            )
        return output.shape[1]

    @property
    def body(self) -> nn.Module:
        """The network without any bottleneck or head, which is the part that pretrained weights are for."""
        return self.network.get_submodule("body") if self.spec.bottleneck or self.spec.head else self.network

    def without_head(self) -> "Encoder":
        """Return an encoder that shares this one's body, and has no bottleneck or head after it."""
        bare = copy(self)
        bare._modules = {"network": self.body}
        bare._buffers = dict(self._buffers)
        bare.spec = replace(self.spec, bottleneck=None, head=None)
        bare.dim = self._body_dim
        return bare

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.keeps_statistics:
            self.body.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            x = ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return self.network(x)


def build_body(spec: EncoderSpec) -> nn.Module:
    """Build the architecture that `spec` names, with random weights and no head."""
    if plugins.is_import_path(spec.name):
        return _users_network(spec)
    if spec.hub_config:
        return HubNetwork(spec.hub_config, spec.registers, spec.readout)
    return BUILT_IN.get(spec.name, _timm)(spec)


def _mlp(spec: EncoderSpec) -> nn.Module:
    """Build `depth` linear layers of `width` units, with a ReLU between each two."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([spec.input_shape[0], *[spec.width] * spec.depth]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class _Residual(nn.Module):
    """A network that adds an MLP's output to the row. What need not be hidden then passes without being learnt."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.change = nn.Sequential(_mlp(spec), nn.ReLU(), nn.Linear(spec.width, spec.input_shape[0], bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change(x)


def _transport(spec: EncoderSpec) -> nn.Module:
    """Build a `Transport` with as many components as any bottleneck needs, but no more than it has inputs."""
    fan_in = spec.input_shape[0]
    components = min(fan_in, max(COMPONENTS, spec.bottleneck or 0))
    return Transport(fan_in, components, spec.groups, spec.width)


def _channels(spec: EncoderSpec) -> list[int]:
    """Return the channels of an image, and then those after each layer, which start at `width` and double."""
    return [3, *(spec.width * 2**layer for layer in range(spec.depth))]


def _convnet(spec: EncoderSpec) -> nn.Module:
    """Build a small network for CPUs, in which each layer halves the side and doubles the channels.

    The last map is pooled to 2 x 2, not to one pixel, so that some of the image's layout is kept.
    """
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(_channels(spec)):
        conv = nn.Conv2d(fan_in, fan_out, 3, stride=2, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(fan_out), nn.ReLU(inplace=True)]
    side = spec.input_shape[-1] / 2**spec.depth  # of the last map
    pool = nn.Identity() if side in (1, 2) else nn.AdaptiveAvgPool2d(min(2, int(side)))
    return nn.Sequential(*layers, pool, nn.Flatten())


def _layoutnet(spec: EncoderSpec) -> nn.Module:
    """Build a network for aligned faces on CPUs. Its last map is kept whole, so a probe can tell mouth from hair."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(_channels(spec)):
        conv = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False)
        layers += [conv, nn.MaxPool2d(2), nn.BatchNorm2d(fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten())


def _identity(spec: EncoderSpec) -> nn.Module:
    """Build a network that hands on its input, with large images averaged down to a size that a probe can take."""
    is_large = len(spec.input_shape) == 3 and spec.input_shape[-1] > 32
    return nn.Sequential(nn.AdaptiveAvgPool2d(32) if is_large else nn.Identity(), nn.Flatten())


def _users_network(spec: EncoderSpec) -> nn.Module:
    """Build the user's own network, from the import path that `spec` names."""
    build = plugins.resolve(spec.name, "model.encoder")
    network = plugins.call(build, spec.options, "model.options", input_shape=spec.input_shape)
    if not isinstance(network, nn.Module):
        raise UserError(
            f"model.encoder={spec.name} must give a torch.nn.Module, not a {type(network).__name__}.",
            code="plugin-result",
        )
    return network


def timm_arguments(spec: EncoderSpec) -> dict[str, Any]:
    """Return the arguments with which timm builds this architecture.

    An architecture with a table of positions must be told the images' size.
    """
    import timm

    published = timm.models.get_pretrained_cfg(spec.name.partition(".")[0])
    size = {"img_size": spec.input_shape[-1]} if published and published.fixed_input_size else {}
    return spec.options | size | {"num_classes": 0}


def _timm(spec: EncoderSpec) -> nn.Module:
    import timm

    name = spec.name.partition(".")[0]
    try:
        # Not `create_model`, whose own arguments would let a stored config name a pickle to load.
        return timm.models.model_entrypoint(name)(pretrained=False, **timm_arguments(spec))
    except (AssertionError, RuntimeError, ValueError, TypeError, ZeroDivisionError) as error:
        published = timm.models.get_pretrained_cfg(name)
        if not (published and published.fixed_input_size):
            raise UserError(
                f"timm cannot build {name} ({error}). Upgrade timm, or choose another.", code="cannot-build"
            ) from error
        raise UserError(
            f"{name} cannot be built for images of {spec.input_shape[-1]} px. Set "
            f"data.image_size={published.input_size[-1]}.",
            code="input-shape",
        ) from error


BUILT_IN: dict[str, Callable[[EncoderSpec], nn.Module]] = {
    "mlp": _mlp,
    "residual": _Residual,
    "transport": _transport,
    "convnet": _convnet,
    "layoutnet": _layoutnet,
    "identity": _identity,
}


class Bottleneck(nn.Module):
    """A head that turns [n, fan_in] into a few standardised outputs [n, dim], rounded to a grid.

    Without the rounding, what training has merely shrunk is still there in the last digits, where trees find it.
    """

    def __init__(self, fan_in: int, dim: int, keeps_leading: bool = False) -> None:
        """With `keeps_leading` it starts by passing on the first inputs, which suits inputs in order of importance."""
        super().__init__()
        self.linear = nn.Linear(fan_in, dim, bias=False)
        if keeps_leading and dim <= fan_in:
            nn.init.eye_(self.linear.weight)
        self.standardise = nn.BatchNorm1d(dim, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        z = self.standardise(self.linear(x))
        # Adding zero turns -0.0 into 0.0. The sign would give away which side of zero the value lay on.
        rounded = (z.detach() / GRID).round() * GRID + 0.0
        return rounded + (z - z.detach())  # the gradient passes as if nothing were rounded


def projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """Build SimCLR's projector, an MLP with BatchNorm from [n, fan_in] to [n, fan_out]."""
    return nn.Sequential(
        nn.Linear(fan_in, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True), nn.Linear(hidden, fan_out)
    )


def lipschitz_projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """Build a projector for the Wasserstein dual: spectrally normalised, and without BatchNorm, which undoes that."""
    first = spectral_norm(nn.Linear(fan_in, hidden))
    second = spectral_norm(nn.Linear(hidden, fan_out))
    return nn.Sequential(first, nn.ReLU(inplace=True), second)


def as_layers(projector: nn.Sequential) -> Layers:
    """Return a projector's layers as arrays, with each BatchNorm merged into the layer before it.

    The projector is left in evaluation mode.
    """
    layers: list[nn.Linear] = []
    for module in projector.eval():
        if isinstance(module, nn.Linear):
            layers.append(module)
        elif isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
            layers[-1] = nn.utils.fuse_linear_bn_eval(layers[-1], module)
    weights = tuple(layer.weight.detach().cpu().numpy().T for layer in layers)
    biases = tuple(layer.bias.detach().cpu().numpy() for layer in layers)
    return Layers(weights, biases)
