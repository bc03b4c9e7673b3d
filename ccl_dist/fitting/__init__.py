"""The core: from data in memory to a model in memory. It touches no file and leaves no global state changed."""

from collections.abc import Sequence

from ccl_dist.config import Recipe
from ccl_dist.data.manifest import Manifest
from ccl_dist.fitting.feeding import ImageStore, open_feed
from ccl_dist.fitting.parts import assemble
from ccl_dist.stages.model import Model
from ccl_dist.training.hooks import Hook
from ccl_dist.training.runtime import local_runtime


def fit(data: Manifest, settings: Recipe, hooks: Sequence[Hook] = ()) -> Model:
    """Fit a model in this process. The pipeline takes the same steps on any number of ranks, around a run folder."""
    with local_runtime(settings.train) as runtime:
        parts = assemble(data, settings)
        feed = open_feed(parts, runtime.device, ImageStore())
        parts.train(feed, runtime, hooks)
        return parts.model(parts.embed(feed))
