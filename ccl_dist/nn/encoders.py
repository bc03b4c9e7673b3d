"""Encoders: [n, features] or [n, 3, size, size] in [0, 1] -> [n, dim]."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from ccl_dist.core import plugins
from ccl_dist.core.config import ModelConfig
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.metrics.heads import Layers
from ccl_dist.nn.transport import COMPONENTS, Transport
from ccl_dist.nn.weights import HubNetwork, fetch_weights, stored_normalisation

FOR_ROWS = ("mlp", "residual", "transport")
GRID = 0.75  # in standard deviations


@dataclass(frozen=True)
class EncoderSpec:
    """All that it takes to build an encoder's architecture again."""

    name: str
    input_shape: tuple[int, ...]
    width: int
    depth: int
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of a user's own network."""
    hub_config: dict[str, Any] | None = None
    """Of a model from transformers."""
    bottleneck: int | None = None
    """The outputs of a `Bottleneck` that follows the network."""
    groups: int = 0
    """How many a `transport` tells apart."""
    registers: int = 0
    """Of a model from transformers: its tokens that are neither the first nor a patch."""
    head: tuple[int, int] | None = None
    """The hidden units and the outputs of a projector that follows the network, and is handed on with it."""


class Encoder(nn.Module):
    """A network behind its input normalisation. Weights files hold `network`, under its own key names."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.network = _build(spec)
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        try:
            with torch.no_grad():
                output = self.eval()(torch.zeros(1, *spec.input_shape))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{spec.name} cannot take inputs of shape {list(spec.input_shape)} ({str(error).splitlines()[0]}). For "
                "images, set data.image_size to the size that it was made for."
            ) from error
        if not isinstance(output, Tensor) or output.ndim != 2:
            raise UserError(
                f"model.encoder={spec.name} must return one tensor [rows, dim]. Flatten or pool its output."
            )
        self.dim: int = output.shape[1]
        if spec.bottleneck:
            bottleneck = Bottleneck(self.dim, spec.bottleneck, keeps_leading=isinstance(self.network, Transport))
            self.network = nn.Sequential(OrderedDict(body=self.network, bottleneck=bottleneck))
            self.dim = spec.bottleneck
        elif spec.head:
            self.network = nn.Sequential(OrderedDict(body=self.network, head=projector(self.dim, *spec.head)))
            self.dim = spec.head[1]
        self.train()

    @property
    def body(self) -> nn.Module:
        """The part that pretrained weights are for."""
        return self.network.get_submodule("body") if self.spec.bottleneck or self.spec.head else self.network

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            x = ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return self.network(x)


def encoder_spec(model: ModelConfig, input_shape: tuple[int, ...]) -> EncoderSpec:
    """Check the configured encoder against the data, and look up how it wants its input normalised."""
    name, is_table = model.encoder, len(input_shape) == 1
    if plugins.is_import_path(name):
        return _normalised(EncoderSpec(name, input_shape, model.width, model.depth, options=model.options), model)
    if model.options and name != "identity":
        raise UserError(f"model.options are for your own encoder, and {name} takes none. Set model.options=null.")
    if name != "identity" and is_table != (name in FOR_ROWS):
        kind, use = ("a table", "mlp") if is_table else ("images", "convnet, resnet18 or a timm model")
        raise UserError(f"model.encoder={name} cannot encode {kind}. Use {use}.")
    if name in ("convnet", "layoutnet") and input_shape[-1] < 2**model.depth:
        raise UserError(f"model.depth={model.depth} halves the image to nothing. Lower it, or raise data.image_size.")
    mean, std = [0.5] * 3, [0.25] * 3
    if name not in BUILT_IN:
        import timm

        if not timm.is_model(name):
            raise UserError(f"Unknown model.encoder {name!r}. {did_you_mean(name, [*BUILT_IN, *timm.list_models()])}")
        tagged = (model.weights or "").removeprefix("timm/")
        known = next((each for each in (tagged, name) if each in timm.list_pretrained()), name.partition(".")[0])
        if published := timm.models.get_pretrained_cfg(known):
            mean, std = list(published.mean), list(published.std)
    return _normalised(EncoderSpec(name, input_shape, model.width, model.depth, tuple(mean), tuple(std)), model)


def _normalised(spec: EncoderSpec, model: ModelConfig) -> EncoderSpec:
    """The user's own mean and deviation come first, and then those of a run whose weights it starts from."""
    mean, std = spec.mean, spec.std
    if model.weights and (path := Path(model.weights).expanduser()).exists():
        if path.parent.name == "checkpoints" and (run := RunFolder(path.parents[1])).exists():
            earlier = encoder_spec(run.config().model, spec.input_shape)
            mean, std = stored_normalisation(run.path) or (earlier.mean, earlier.std)
        elif (file := fetch_weights(model.weights)).name == "encoder.safetensors":
            mean, std = stored_normalisation(file.parent) or (mean, std)
    return replace(spec, mean=model.mean or mean, std=model.std or std)


def _build(spec: EncoderSpec) -> nn.Module:
    if plugins.is_import_path(spec.name):
        return _users(spec)
    return HubNetwork(spec.hub_config, spec.registers) if spec.hub_config else BUILT_IN.get(spec.name, _timm)(spec)


def _mlp(spec: EncoderSpec) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([spec.input_shape[0], *[spec.width] * spec.depth]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class _Residual(nn.Module):
    """The row, plus an `mlp`'s change to it. What need not be hidden then passes without having to be learnt."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.change = nn.Sequential(_mlp(spec), nn.ReLU(), nn.Linear(spec.width, spec.input_shape[0], bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change(x)


def _transport(spec: EncoderSpec) -> nn.Module:
    fan_in = spec.input_shape[0]
    return Transport(fan_in, min(fan_in, max(COMPONENTS, spec.bottleneck or 0)), spec.groups, spec.width)


def _convnet(spec: EncoderSpec) -> nn.Module:
    """For CPUs: each layer halves the side and doubles the channels. A 2 x 2 map is kept, for the layout."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([3, *(spec.width << i for i in range(spec.depth))]):
        conv = nn.Conv2d(fan_in, fan_out, 3, stride=2, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(fan_out), nn.ReLU(inplace=True)]
    side = spec.input_shape[-1] / 2**spec.depth
    pool = nn.Identity() if side in (1, 2) else nn.AdaptiveAvgPool2d(min(2, int(side)))
    return nn.Sequential(*layers, pool, nn.Flatten())


def _layoutnet(spec: EncoderSpec) -> nn.Module:
    """For aligned faces on CPUs. Its last map is kept whole, so a probe can tell the mouth from the hair."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([3, *(spec.width << i for i in range(spec.depth))]):
        conv = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False)
        layers += [conv, nn.MaxPool2d(2), nn.BatchNorm2d(fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten())


def _identity(spec: EncoderSpec) -> nn.Module:
    """The input itself, with large images averaged down to a size that a probe can take."""
    is_large = len(spec.input_shape) == 3 and spec.input_shape[-1] > 32
    return nn.Sequential(nn.AdaptiveAvgPool2d(32) if is_large else nn.Identity(), nn.Flatten())


def _users(spec: EncoderSpec) -> nn.Module:
    build = plugins.resolve(spec.name, "model.encoder")
    network = plugins.call(build, spec.options, "model.options", input_shape=spec.input_shape)
    if not isinstance(network, nn.Module):
        raise UserError(f"model.encoder={spec.name} must give a torch.nn.Module, not a {type(network).__name__}.")
    return network


def _timm(spec: EncoderSpec) -> nn.Module:
    import timm

    name = spec.name.partition(".")[0]
    published = timm.models.get_pretrained_cfg(name)
    size = {"img_size": spec.input_shape[-1]} if published and published.fixed_input_size else {}
    try:
        return timm.create_model(name, num_classes=0, **size)  # type: ignore[arg-type]
    except (AssertionError, RuntimeError, ValueError, TypeError, ZeroDivisionError) as error:
        if not (size and published):
            raise
        raise UserError(
            f"{name} cannot be built for images of {spec.input_shape[-1]} px. Set "
            f"data.image_size={published.input_size[-1]}."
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
    """[n, fan_in] -> [n, dim]: a few standardised outputs, rounded to a grid.

    Without the rounding, what training has merely shrunk is still there in the last digits, where trees find it.
    """

    def __init__(self, fan_in: int, dim: int, keeps_leading: bool = False) -> None:
        """With `keeps_leading` it starts by passing on the first inputs, for those that come in order of importance."""
        super().__init__()
        self.linear = nn.Linear(fan_in, dim, bias=False)
        if keeps_leading and dim <= fan_in:
            nn.init.eye_(self.linear.weight)
        self.standardise = nn.BatchNorm1d(dim, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        z = self.standardise(self.linear(x))
        rounded = (z.detach() / GRID).round() * GRID + 0.0  # adding zero takes the sign off -0.0, which would tell
        return rounded + (z - z.detach())  # the gradient passes as if nothing were rounded


def projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """[n, fan_in] -> [n, fan_out], as in SimCLR."""
    return nn.Sequential(
        nn.Linear(fan_in, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True), nn.Linear(hidden, fan_out)
    )


def lipschitz_projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """For the Wasserstein dual: spectrally normalised, and without BatchNorm, which would undo that."""
    first, second = (spectral_norm(nn.Linear(*shape)) for shape in ((fan_in, hidden), (hidden, fan_out)))
    return nn.Sequential(first, nn.ReLU(inplace=True), second)


def as_layers(projector: nn.Sequential) -> Layers:
    """A projector at rest, with each BatchNorm merged into the layer before."""
    layers: list[nn.Linear] = []
    for module in projector.eval():
        if isinstance(module, nn.Linear):
            layers.append(module)
        elif isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
            layers[-1] = nn.utils.fuse_linear_bn_eval(layers[-1], module)
    weights = tuple(layer.weight.detach().cpu().numpy().T for layer in layers)
    return Layers(weights, tuple(layer.bias.detach().cpu().numpy() for layer in layers))
