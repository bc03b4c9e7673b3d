"""From an architecture and its weights to an encoder."""

from dataclasses import dataclass, replace

from torch import nn

from ccl_dist.core.errors import UserError, some
from ccl_dist.nn.encoders import Encoder, EncoderSpec, build_body
from ccl_dist.nn.weights import Weights, fitted_to, misfits, within


@dataclass(frozen=True)
class Blueprint:
    """What a network's name stands for."""

    spec: EncoderSpec
    weights: Weights | None = None
    """None for an architecture that starts at random."""
    checksum: str | None = None
    origin: str = ""
    """Where the weights came from, for messages."""

    def with_spec(self, **changes: object) -> "Blueprint":
        return replace(self, spec=replace(self.spec, **changes))  # type: ignore[arg-type]

    def build(self, whole_patches: bool = True) -> Encoder:
        """The encoder, with every pretrained weight in place.

        A network that cuts images into patches ignores any remainder at the right and the bottom. With `whole_patches`
        it is built for the next size that leaves none, which its `spec` then gives.
        """
        body, size = build_body(self.spec), self.spec.input_shape[-1]
        missing = -size % _patch_side(body) if whole_patches and self.spec.library else 0
        if missing:
            encoder = Encoder(replace(self.spec, input_shape=(3, size + missing, size + missing)))
        else:
            encoder = Encoder(self.spec, body)
        if self.weights is not None:
            self._fill(encoder, self.weights)
        return encoder

    def _fill(self, encoder: Encoder, stored: Weights) -> None:
        """Only a classifier or one of our heads may be left over, and only a new head may stay random."""
        if not misfits(stored, encoder.network):  # our own, with whatever follows the body
            encoder.network.load_state_dict(stored)
            return
        stored = fitted_to(encoder.body, within("body.", stored))
        if unfit := misfits(stored, encoder.body):
            raise UserError(
                f"{self.origin} does not fit a {self.spec.name}: see {some(unfit, 3)}. {_remedy(encoder)}",
                code="weights-misfit",
            )
        encoder.body.load_state_dict(stored)


def _patch_side(network: nn.Module) -> int:
    """The side of the patches that the first convolution cuts. It is 1 if its windows overlap."""
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    return first.stride[0] if first and first.kernel_size == first.stride else 1


def _remedy(encoder: Encoder) -> str:
    published = getattr(encoder.body, "pretrained_cfg", {})
    side = published.get("input_size", encoder.spec.input_shape)[-1]
    if published.get("fixed_input_size") and side != encoder.spec.input_shape[-1]:
        return f"Its weights may need data.image_size={side}."
    return "Name their own architecture and data.image_size. To start from a checkpoint of a few blocks, export it."
