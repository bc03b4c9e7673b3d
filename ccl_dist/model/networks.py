"""The stages that are torch networks: a frozen backbone, and the encoder."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch
from pydantic import TypeAdapter
from torch import nn

from ccl_dist.core import plugins
from ccl_dist.core.arrays import Arrays, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.model.stage import State, Transform
from ccl_dist.nn.backbone import Backbone
from ccl_dist.nn.encoders import Encoder, EncoderSpec
from ccl_dist.nn.fast_linear import OneDnnLinear
from ccl_dist.nn.weights import frozen, seeded, storable

CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Network(Transform):
    """A stage that runs a torch module on numpy arrays."""

    module: nn.Module
    device: torch.device = CPU

    def __call__(self, x: Matrix) -> Matrix:
        if self.device == CPU:
            faster_for_images = OneDnnLinear() if x.ndim == 4 else nullcontext()
            with torch.inference_mode(), faster_for_images:
                return self.module(torch.from_numpy(x)).numpy()
        with frozen(self.module):
            return self.module(torch.from_numpy(x).to(self.device)).cpu().numpy()

    def on(self, device: torch.device) -> Self:
        return self if device == self.device else replace(self, module=self.to_torch().to(device), device=device)

    def to_torch(self) -> nn.Module:
        return deepcopy(self.module)


@dataclass(frozen=True)
class BackboneStage(_Network):
    """The pretrained image network in front of the encoder."""

    kind = "backbone"

    module: Backbone

    @property
    def dim(self) -> int:
        return self.module.encoder.dim

    def describe(self) -> str:
        return f"Backbone: {_describe(self.module.encoder)}"

    def state(self) -> State:
        return State(self.kind, asdict(self.module.encoder.spec), _arrays(self.module))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        with seeded():  # drawing the initial weights must not move the caller's random generator
            backbone = Backbone(Encoder(_spec(state, trust_code)))
        _fill(backbone, state.arrays)
        return cls(backbone.eval())


@dataclass(frozen=True)
class EncoderStage(_Network):
    """The network that was trained."""

    kind = "encoder"

    module: Encoder

    @property
    def dim(self) -> int:
        return self.module.dim

    def describe(self) -> str:
        return f"Encoder: {_describe(self.module)}"

    def state(self) -> State:
        """Return the state. The weights keep the network's own names, so that timm and torchvision can load them."""
        return State(self.kind, asdict(self.module.spec), _arrays(self.module.network))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        with seeded():  # drawing the initial weights must not move the caller's random generator
            encoder = Encoder(_spec(state, trust_code))
        _fill(encoder.network, state.arrays)
        return cls(encoder.eval())


def _describe(encoder: Encoder) -> str:
    spec = encoder.spec
    normalised = f", on pixels less {spec.mean}, over {spec.std}" if len(spec.input_shape) == 3 else ""
    return f"{spec.name}, with {encoder.dim} outputs{normalised}"


def _spec(state: State, trust_code: bool) -> EncoderSpec:
    """Read the architecture from a stage's settings. Refuse one that names code to import, unless that is trusted."""
    spec = TypeAdapter(EncoderSpec).validate_python(state.settings)
    plugins.refuse_untrusted(spec.name, trust_code)
    return spec


def _arrays(module: nn.Module) -> Arrays:
    return {name: storable(tensor).numpy() for name, tensor in module.state_dict().items()}


def _fill(module: nn.Module, arrays: Arrays) -> None:
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def usable_device(wanted: str | torch.device) -> torch.device:
    """Resolve the name of a device, and refuse one that cannot be used. `auto` is a GPU if there is one."""
    try:
        if wanted == "auto":
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        else:
            device = torch.device(wanted)
        return torch.zeros(1, device=device).device  # this tries the device, and turns `cuda` into, say, `cuda:0`
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0][:200]
        raise UserError(
            f"The device {str(wanted)!r} cannot be used ({reason}). Try cpu or auto.", code="bad-device"
        ) from error
