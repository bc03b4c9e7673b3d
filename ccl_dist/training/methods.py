"""The methods. To add one, write its objective and name it here and in `Config.method`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.models.encoders import Encoder
from ccl_dist.training.clustering import Clustering
from ccl_dist.training.contrastive import Aligned, Contrastive
from ccl_dist.training.objectives import Objective, Supervised


@dataclass(frozen=True)
class Method:
    objective: Callable[[Encoder, Config, Manifest], Objective] | None
    """None for a method that trains nothing."""
    encoder: str | None = None
    """Replaces the configured encoder."""
    pretrained: bool = True
    """Whether `model.weights` applies."""
    uses_labels: bool = False


METHODS = {
    "ccl": Method(Contrastive),
    "simclr": Method(partial(Contrastive, conditional=False)),
    "tight-ccl": Method(partial(Contrastive, tight=True)),
    "ccl-align": Method(Aligned),
    "cluster": Method(Clustering),
    "supervised": Method(Supervised, uses_labels=True),
    "random": Method(None),
    "raw": Method(None, encoder="identity", pretrained=False),
}
