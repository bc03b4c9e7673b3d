"""The stages that are torch networks: a frozen backbone, and the encoder."""

from dataclasses import asdict, dataclass
from typing import Self

import torch
from pydantic import TypeAdapter
from torch import nn

from ccl_dist import plugins
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.encoders import Encoder, EncoderSpec
from ccl_dist.models.layers import Matrix
from ccl_dist.models.modes import seeded
from ccl_dist.models.weights import storable
from ccl_dist.stages.stage import Arrays, State, Transform


@dataclass(frozen=True)
class BackboneStage(Transform):
    kind = "backbone"

    module: Backbone

    @property
    def dim(self) -> int:
        return self.module.encoder.dim

    def __call__(self, x: Matrix) -> Matrix:
        return _apply(self.module, x)

    def describe(self) -> str:
        return f"Backbone: {_describe(self.module.encoder)}"

    def state(self) -> State:
        return State(self.kind, asdict(self.module.encoder.spec), _arrays(self.module))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        with seeded():
            backbone = Backbone(_spec(state, trust_code))
        _fill(backbone, state.arrays)
        return cls(backbone.eval())


@dataclass(frozen=True)
class EncoderStage(Transform):
    kind = "encoder"

    module: Encoder

    @property
    def dim(self) -> int:
        return self.module.dim

    def __call__(self, x: Matrix) -> Matrix:
        return _apply(self.module, x)

    def describe(self) -> str:
        return f"Encoder: {_describe(self.module)}"

    def state(self) -> State:
        """The weights keep the network's own names, so that timm and torchvision can load them."""
        return State(self.kind, asdict(self.module.spec), _arrays(self.module.network))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        with seeded():
            encoder = Encoder(_spec(state, trust_code))
        _fill(encoder.network, state.arrays)
        return cls(encoder.eval())


@torch.no_grad()
def _apply(module: nn.Module, x: Matrix) -> Matrix:
    return module(torch.from_numpy(x)).numpy()


def _describe(encoder: Encoder) -> str:
    spec = encoder.spec
    normalised = f", on pixels less {spec.mean}, over {spec.std}" if len(spec.input_shape) == 3 else ""
    return f"{spec.name}, with {encoder.dim} outputs{normalised}"


def _spec(state: State, trust_code: bool) -> EncoderSpec:
    spec = TypeAdapter(EncoderSpec).validate_python(state.settings)
    plugins.refuse_untrusted(spec.name, trust_code)
    return spec


def _arrays(module: nn.Module) -> Arrays:
    return {name: storable(tensor).numpy() for name, tensor in module.state_dict().items()}


def _fill(module: nn.Module, arrays: Arrays) -> None:
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
