"""Fair self-supervised learning with Conditional Contrastive Learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ccl_dist.errors import UserError
    from ccl_dist.evaluation.audit import audit
    from ccl_dist.export.model import load
    from ccl_dist.losses.contrastive import ConditionalInfoNCE

__version__ = "0.1.0"
__all__ = ["ConditionalInfoNCE", "UserError", "audit", "load"]

# Loaded on first use, so that `audit` and `ccl --help` never wait for torch.
_HOMES = {
    "ConditionalInfoNCE": "ccl_dist.losses.contrastive",
    "UserError": "ccl_dist.errors",
    "audit": "ccl_dist.evaluation.audit",
    "load": "ccl_dist.export.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ccl_dist' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
