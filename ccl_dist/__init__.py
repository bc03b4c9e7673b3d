"""Fair self-supervised learning with Conditional Contrastive Learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ccl_dist.auditing.api import audit
    from ccl_dist.errors import UserError
    from ccl_dist.estimators.classifier import FairClassifier
    from ccl_dist.estimators.encoder import FairEncoder
    from ccl_dist.losses.contrastive import ConditionalInfoNCE
    from ccl_dist.stages.model import load
    from ccl_dist.terms import Setup, Step, Term

__version__ = "0.1.0"
__all__ = ["ConditionalInfoNCE", "FairClassifier", "FairEncoder", "Setup", "Step", "Term", "UserError", "audit", "load"]

# Loaded on first use, so that `audit` and `ccl --help` never wait for torch.
_HOMES = {
    "ConditionalInfoNCE": "ccl_dist.losses.contrastive",
    "FairClassifier": "ccl_dist.estimators.classifier",
    "FairEncoder": "ccl_dist.estimators.encoder",
    "Setup": "ccl_dist.terms",
    "Step": "ccl_dist.terms",
    "Term": "ccl_dist.terms",
    "UserError": "ccl_dist.errors",
    "audit": "ccl_dist.auditing.api",
    "load": "ccl_dist.stages.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ccl_dist' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
