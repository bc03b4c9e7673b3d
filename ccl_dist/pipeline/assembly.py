"""Build a run's parts from its config. Every mistake in the input surfaces here, before the long work."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name

import torch

from ccl_dist.config import Config
from ccl_dist.config.methods import METHODS
from ccl_dist.data.loaders import ArrayLoader
from ccl_dist.data.manifest import Features, Manifest, build_manifest
from ccl_dist.data.pack import ensure_pack
from ccl_dist.data.plan import BatchPlan, Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.views.images import ImageViews
from ccl_dist.data.views.tables import TableViews
from ccl_dist.evaluation.assessment import refuse_unassessable
from ccl_dist.models.backbone import Backbone, pretrained_backbone
from ccl_dist.models.encoders import Encoder, encoder_spec
from ccl_dist.models.weights import fetch_weights, load_weights
from ccl_dist.pipeline.features import backbone_features
from ccl_dist.runs import RunFolder
from ccl_dist.storage import sha256
from ccl_dist.training.feed import Feed
from ccl_dist.training.loop import total_steps
from ccl_dist.training.objectives import Objective

WEIGHTS = "pretrained weights"


@dataclass(frozen=True)
class Parts:
    manifest: Manifest
    encoder: Encoder
    objective: Objective | None
    plan: BatchPlan
    steps: int
    fingerprints: dict[str, str]
    """Of the data and of any pretrained weights."""
    backbone: Backbone | None


def assemble(config: Config, manifest: Manifest | None = None) -> Parts:
    """Pass a `manifest` that was built from the same `config.data`, to save reading it again."""
    manifest = manifest or build_manifest(config.data)
    refuse_unassessable(manifest, config)

    method, fingerprints = METHODS[config.method], dict(manifest.fingerprints)
    model = config.model.model_copy(update={"encoder": method.encoder or config.model.encoder})
    backbone = None
    if model.backbone:
        backbone, fingerprints[WEIGHTS] = pretrained_backbone(config.model, manifest.input_shape)
        manifest = replace(manifest, input_shape=(backbone.encoder.dim,))
    torch.manual_seed(config.seed)
    encoder = Encoder(encoder_spec(model, manifest.input_shape))
    if model.weights and not (method.encoder or backbone):
        load_weights(encoder, path := fetch_weights(model.weights))
        fingerprints[WEIGHTS] = sha256(path)
    objective = None
    if method.objective:
        objective = resolve_name(f"ccl_dist.training.{method.objective}")(encoder, config, manifest)
    plan = batch_plan(config, manifest)
    steps = total_steps(config, plan) if objective else 0
    return Parts(manifest, encoder, objective, plan, steps, fingerprints, backbone)


def batch_plan(config: Config, manifest: Manifest, mixed: bool = False) -> BatchPlan:
    rows, train = manifest.rows(Split.TRAIN), config.train
    return BatchPlan(
        rows, manifest.groups.codes[rows], train.batch_size, config.seed, "mixed" if mixed else train.batches
    )


def open_feed(config: Config, parts: Parts, device: torch.device) -> Feed:
    """Images are packed here, or passed through the backbone, unless the cache holds them already."""
    inputs, train = parts.manifest.inputs, parts.manifest.rows(Split.TRAIN)
    if isinstance(inputs, Features):
        matrix, widths = inputs.matrix, [feature.width for feature in inputs.preprocessing.features]
    elif parts.backbone:
        features = backbone_features(parts.backbone, parts.fingerprints[WEIGHTS], inputs, config.data.cache, device)
        if not parts.backbone.centre.any():  # a finished model keeps its own standardisation
            parts.backbone.fit(torch.from_numpy(features[train]))
        matrix, widths = parts.backbone.standardised(torch.from_numpy(features)).numpy(), [1] * features.shape[1]
    else:
        loader = ensure_pack(inputs, config.data).loader()
        return Feed(loader, ImageViews(config.views, config.data.image_size), config.seed, device)
    views = TableViews(config.views)
    if parts.objective:  # only training needs donors and neighbours
        shuffled, groups = generator(config.seed, Stream.SAMPLE).permutation(train), parts.objective.conditions
        views = TableViews.of(config.views, torch.from_numpy(matrix), widths, groups, shuffled, device)
    return Feed(ArrayLoader(matrix), views, config.seed, device)


def check_runs(configs: Sequence[Config]) -> None:
    """Refuse now whatever would stop any of these runs from starting."""
    deque(_checked(configs), 0)


def prefetch(configs: Sequence[Config]) -> None:
    """Check the runs, and only then fill the caches, so that they need no network and start at once."""
    needs = {
        (config.data.model_dump_json(), config.model.backbone and parts.fingerprints[WEIGHTS]): (config, parts)
        for config, parts in _checked(configs)
        if not isinstance(parts.manifest.inputs, Features)
    }
    for config, parts in needs.values():
        open_feed(config, parts, torch.device("cpu"))


def _checked(configs: Sequence[Config]) -> Iterator[tuple[Config, Parts]]:
    by_data: dict[str, list[Config]] = defaultdict(list)
    for config in configs:
        RunFolder(config.folder).check(config)
        by_data[config.data.model_dump_json()].append(config)
    for alike in by_data.values():
        manifest = build_manifest(alike[0].data)
        for config in alike:
            parts = assemble(config, manifest)
            RunFolder(config.folder).check(config, parts.fingerprints)
            yield config, parts
