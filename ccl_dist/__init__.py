"""Fair self-supervised learning with Conditional Contrastive Learning.

The names in `__all__` are the public Python interface. docs/python.rst describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ccl_dist.core.migrations import PickledModules

if TYPE_CHECKING:
    from ccl_dist.constraints.classifier import FairClassifier
    from ccl_dist.core.errors import UserError
    from ccl_dist.methods.term import Setup, Step, Term
    from ccl_dist.metrics.audit import audit
    from ccl_dist.model.model import load
    from ccl_dist.nn.public_loss import ConditionalInfoNCE
    from ccl_dist.report.audit import write_audit
    from ccl_dist.training.encoder import FairEncoder

__version__ = "0.3.0"
__all__ = [
    "ConditionalInfoNCE",
    "FairClassifier",
    "FairEncoder",
    "Setup",
    "Step",
    "Term",
    "UserError",
    "audit",
    "load",
    "write_audit",
]

# Each name's module is imported on first use, so that `audit` and `ccl --help` never wait for torch.
_HOMES = {
    "ConditionalInfoNCE": "nn.public_loss",
    "FairClassifier": "constraints.classifier",
    "FairEncoder": "training.encoder",
    "Setup": "methods.term",
    "Step": "methods.term",
    "Term": "methods.term",
    "UserError": "core.errors",
    "audit": "metrics.audit",
    "load": "model.model",
    "write_audit": "report.audit",
}

# This must happen before `pickle` looks for the modules that an estimator of an earlier release names.
PickledModules.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ccl_dist' has no attribute {name!r}")
    return getattr(import_module(f"ccl_dist.{_HOMES[name]}"), name)
