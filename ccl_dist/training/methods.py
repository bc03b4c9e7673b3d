"""The methods. To add one, write its objective and name it here and in `Config.method`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.models.encoders import Encoder
from ccl_dist.training.objectives import Contrastive, Objective, Supervised


@dataclass(frozen=True)
class Method:
    objective: Callable[[Encoder, Config, Manifest], Objective] | None
    """None for a method that trains nothing."""
    encoder: str | None = None
    """Replaces the configured encoder."""
    pretrained: bool = True
    """Whether `model.weights` applies."""


METHODS = {
    "ccl": Method(Contrastive),
    "simclr": Method(partial(Contrastive, conditional=False)),
    "supervised": Method(Supervised),
    "random": Method(None),
    "raw": Method(None, encoder="identity", pretrained=False),
}
