"""Build a run's parts from its config. Every mistake in the input surfaces here, before the long work."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ccl_dist.config import Config, DataConfig
from ccl_dist.data.images import Images
from ccl_dist.data.loaders import ArrayLoader
from ccl_dist.data.manifest import Features, Manifest, build_manifest
from ccl_dist.data.pack import Pack, ensure_pack
from ccl_dist.data.plan import BatchPlan, Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.views.images import ImageViews
from ccl_dist.data.views.tables import TableViews
from ccl_dist.evaluation.assessment import refuse_unassessable
from ccl_dist.models.encoders import Encoder, encoder_spec
from ccl_dist.models.weights import fetch_weights, load_weights
from ccl_dist.runs import RunFolder
from ccl_dist.storage import sha256
from ccl_dist.training.feed import Feed
from ccl_dist.training.loop import total_steps
from ccl_dist.training.methods import METHODS
from ccl_dist.training.objectives import Objective

MAX_DONORS = 50_000


@dataclass(frozen=True)
class Parts:
    manifest: Manifest
    encoder: Encoder
    objective: Objective | None
    plan: BatchPlan
    steps: int
    fingerprints: dict[str, str]
    """Of the data and of any pretrained weights."""


def assemble(config: Config, manifest: Manifest | None = None) -> Parts:
    """Pass a `manifest` that was built from the same `config.data`, to save reading it again."""
    manifest = manifest or build_manifest(config.data)
    refuse_unassessable(manifest, config)

    method, fingerprints = METHODS[config.method], dict(manifest.fingerprints)
    model = config.model.model_copy(update={"encoder": method.encoder or config.model.encoder})
    torch.manual_seed(config.seed)
    encoder = Encoder(encoder_spec(model, manifest.input_shape))
    if model.weights and method.pretrained:
        load_weights(encoder, path := fetch_weights(model.weights))
        fingerprints["pretrained weights"] = sha256(path)
    objective = method.objective(encoder, config, manifest) if method.objective else None
    plan = batch_plan(config, manifest)
    return Parts(manifest, encoder, objective, plan, total_steps(config, plan) if objective else 0, fingerprints)


def batch_plan(config: Config, manifest: Manifest, mixed: bool = False) -> BatchPlan:
    rows, train = manifest.rows(Split.TRAIN), config.train
    return BatchPlan(
        rows, manifest.groups.codes[rows], train.batch_size, config.seed, "mixed" if mixed else train.batches
    )


def open_feed(config: Config, manifest: Manifest, device: torch.device) -> Feed:
    """Images are packed here, if they have not been."""
    if isinstance(manifest.inputs, Features):
        return Feed(
            ArrayLoader(manifest.inputs.matrix),
            _table_views(config, manifest, manifest.inputs, device),
            config.seed,
            device,
        )
    loader = ensure_pack(manifest.inputs, config.data).loader()
    return Feed(loader, ImageViews(config.views, config.data.image_size), config.seed, device)


def _table_views(config: Config, manifest: Manifest, features: Features, device: torch.device) -> TableViews:
    if not config.views.corruption:
        return TableViews(config.views)
    rows = generator(config.seed, Stream.SAMPLE).permutation(manifest.rows(Split.TRAIN))[:MAX_DONORS]
    widths = torch.tensor([feature.width for feature in features.preprocessing.features])
    return TableViews(
        config.views, torch.from_numpy(features.matrix[rows]).to(device), torch.repeat_interleave(widths).to(device)
    )


def check_runs(configs: Sequence[Config]) -> list[tuple[Images, DataConfig]]:
    """Refuse now whatever would stop any of these runs from starting. Returns the images that they need."""
    by_data: dict[str, list[Config]] = defaultdict(list)
    for config in configs:
        RunFolder(config.folder).check(config)
        by_data[config.data.model_dump_json()].append(config)
    needed = []
    for alike in by_data.values():
        manifest = build_manifest(alike[0].data)
        for config in alike:
            parts = assemble(config, manifest)
            RunFolder(config.folder).check(config, parts.fingerprints)
        if not isinstance(manifest.inputs, Features):
            needed.append((manifest.inputs, alike[0].data))
    return needed


def prefetch(configs: Sequence[Config]) -> list[Pack]:
    """Check the runs, and only then fill the caches, so that they need no network and start at once."""
    return [ensure_pack(images, data) for images, data in check_runs(configs)]
