"""How an architecture and its weights become an encoder. encoders.py says what its "body" and its "head" are."""

from dataclasses import dataclass, replace

from torch import nn

from ccl_dist.core.errors import UserError, some
from ccl_dist.nn.encoders import Encoder, EncoderSpec, build_body
from ccl_dist.nn.weights import Weights, fitted_to, misfits, within


@dataclass(frozen=True)
class Blueprint:
    """What a network's name stands for: an architecture, and any pretrained weights for it."""

    spec: EncoderSpec
    weights: Weights | None = None
    """The pretrained weights, or None for an architecture that starts at random."""
    checksum: str | None = None
    """The checksum of the pretrained weights, if there are any."""
    origin: str = ""
    """The file or repository that the weights came from, which messages name."""

    def with_spec(self, **changes: object) -> "Blueprint":
        return replace(self, spec=replace(self.spec, **changes))  # type: ignore[arg-type]

    def build(self, whole_patches: bool = True) -> Encoder:
        """Build the encoder, with every pretrained weight in place.

        A network that cuts images into patches ignores any remainder at the right and the bottom. With `whole_patches`
        it is built for the next size that leaves none, which its `spec` then gives.
        """
        body = build_body(self.spec)
        size = self.spec.input_shape[-1]
        # The pixels up to the next multiple of a patch's side. Only timm's and transformers' networks are enlarged.
        missing = -size % _patch_side(body) if whole_patches and self.spec.library else 0
        if missing:
            encoder = Encoder(replace(self.spec, input_shape=(3, size + missing, size + missing)))
        else:
            encoder = Encoder(self.spec, body)
        if self.weights is not None:
            self._fill(encoder, self.weights)
        return encoder

    def _fill(self, encoder: Encoder, stored: Weights) -> None:
        """Load the stored weights into the encoder, or refuse them.

        Only a classifier or one of our heads may be left over, and only a new head may stay random.
        """
        if not misfits(stored, encoder.network):  # one of our own files, which holds any head too
            encoder.network.load_state_dict(stored)
            return
        stored = fitted_to(encoder.body, within("body.", stored))
        unfit = misfits(stored, encoder.body)
        if unfit:
            raise UserError(
                f"{self.origin} does not fit a {self.spec.name}: see {some(unfit, 3)}. {_remedy(encoder)}",
                code="weights-misfit",
            )
        encoder.body.load_state_dict(stored)


def _patch_side(network: nn.Module) -> int:
    """Return the side of the patches that the first convolution cuts, or 1 if its windows overlap."""
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    return first.stride[0] if first and first.kernel_size == first.stride else 1


def _remedy(encoder: Encoder) -> str:
    """Return the advice that ends the message about weights that do not fit."""
    published = getattr(encoder.body, "pretrained_cfg", {})
    side = published.get("input_size", encoder.spec.input_shape)[-1]
    if published.get("fixed_input_size") and side != encoder.spec.input_shape[-1]:
        return f"Its weights may need data.image_size={side}."
    return "Name their own architecture and data.image_size. To start from a checkpoint of a few blocks, export it."
