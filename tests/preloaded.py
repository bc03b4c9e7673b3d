"""What the fork server imports, so that none of its forks has to. Nothing here may compute, or start a thread."""

import gc
from importlib import import_module

from ccl_dist.core.machine import spare_the_collector
from ccl_dist.runs.sweep import PRELOADED

MODULES = [
    *PRELOADED,
    "ccl_dist.cli",
    "ccl_dist.model.export",
    "peft",
    "sklearn.isotonic",
    "tests.forks",
    "timm",
    "torch.distributed.tensor",
    "transformers.models.dinov2.modeling_dinov2",
]

spare_the_collector()
for module in MODULES:
    import_module(module)
gc.freeze()
