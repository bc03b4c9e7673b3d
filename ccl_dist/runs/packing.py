"""Filling the cache for several runs: a glance at what it lacks, where the user types, and the work, in a job."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ccl_dist.core.config import Config
from ccl_dist.core.console import log
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import ImageInputs
from ccl_dist.data.features import Extraction
from ccl_dist.data.index import FirstRead
from ccl_dist.data.listing import is_quick_to_list
from ccl_dist.data.sources import roots_of
from ccl_dist.data.store import ImageStore
from ccl_dist.nn import distributed
from ccl_dist.nn.norm_policy import NormPolicy
from ccl_dist.nn.weights import seeded
from ccl_dist.runs.preparation import checked, components_for, dataset_of, fill_cache
from ccl_dist.runs.replicas import start_runtime
from ccl_dist.runs.stopping import StopRequest
from ccl_dist.training.networks import Networks, build_networks
from ccl_dist.training.startup import products_of

MAX_GLANCED_FILES = 250_000
MAX_GLANCED_BYTES = 2 << 30
"""Of archives, which must be read to be listed."""


@dataclass
class Needs:
    """What the cache lacks."""

    configs: list[Config] = field(default_factory=list)
    """Packing for these serves all runs."""
    has_networks: bool = False
    """Whether any of it is a pretrained network's features."""


def glance(configs: Sequence[Config], ranks: int = 1) -> Needs:
    """Check the runs and fetch their weights, so that a job needs no network. This is light enough for a login node.

    No new image is read, and a collection that would take long to list is left for the job to check.
    It warns of a batch or a BatchNorm policy that does not suit a job of so many `ranks`.
    """
    roots = {config.folder: tuple(roots_of(config.data)) for config in configs}
    is_quick = {each: is_quick_to_list(each, MAX_GLANCED_FILES, MAX_GLANCED_BYTES) for each in set(roots.values())}
    needs, known, warnings = Needs(), set[object](), dict[str, None]()
    for components in checked([config for config in configs if is_quick[roots[config.folder]]]):
        config, inputs, store = components.config, components.data.inputs, ImageStore(components.config.data)
        warnings |= dict.fromkeys(components.data.findings.warnings)
        if components.objective and (advice := components.objective.norm.advice(ranks)):
            warnings[advice] = None
        products = list(products_of(components, torch.device("cpu"), store).values())
        key = (config.data.model_dump_json(), *(product.shards.folder for product in products))
        if not isinstance(inputs, ImageInputs) or key in known or RunFolder(config.folder).is_done(config):
            continue
        known.add(key)
        unread, lacking = store.lacking(inputs.images, products)
        if components.data.unread or unread.any() or any(each.any() for each in lacking):
            needs.configs.append(config)
            needs.has_networks |= any(isinstance(product, Extraction) for product in products)

    for config in (config for config in configs if not is_quick[roots[config.folder]]):
        RunFolder(config.folder).check(config)
        key = (
            config.data.model_dump_json(),
            config.method,
            config.model.model_dump_json(),
            config.distill.teacher,
            config.distill.teacher_size,
        )
        if key not in known:
            known.add(key)
            needs.configs.append(config)
            networks = _fetch_networks(config)
            needs.has_networks |= bool(networks.untouched or networks.teacher)
            if advice := NormPolicy.choose(config.train, networks.live, projector=None, views=2).advice(ranks):
                warnings[advice] = None
    for line in warnings:
        log.warning("%s", line)
    if not all(is_quick.values()):
        log.info("The images are too many to list here, so the data is checked when it is packed.")
    return needs


def _fetch_networks(config: Config) -> Networks:
    with seeded(config.seed):
        return build_networks(config, (3, config.data.image_size, config.data.image_size), 1, as_published=True)


def pack_all(configs: Sequence[Config], stop: StopRequest, job: str | None) -> None:
    """Under a launcher, every rank calls this."""
    train = configs[0].train
    if train.device == "cuda":  # that is for training, and packing may well be done where there is no GPU
        train = train.model_copy(update={"device": "auto"})
    with start_runtime(train, configs[0].data.cache / "plans" / "ranks") as runtime:
        for config in configs:
            store = ImageStore(config.data.model_copy(update={"local_cache": None}), stop.note_progress)
            distributed.together(lambda: _pack(config, runtime.device, store, job))  # noqa: B023
        runtime.leave()


def _pack(config: Config, device: torch.device, store: ImageStore, job: str | None) -> None:
    first_read = FirstRead(lambda draft: fill_cache(components_for(draft, config), device, store), store=store, job=job)
    data, _ = dataset_of(config, first_read)
    components = components_for(data, config)
    for line in data.findings.warnings:
        log.warning("%s", line)
    if isinstance(inputs := components.data.inputs, ImageInputs):
        store.open(inputs.images, list(products_of(components, device, store).values()))
