"""Filling the cache for several runs. `glance` finds what it lacks on a login node, and `pack_all` does the work.

A product is something that the cache keeps of each image: its pixels, or a pretrained network's features, which are an
`Extraction`. An image is unread if the cache has not yet seen its file as it is now.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch

from ccl_dist.core.config import Config
from ccl_dist.core.console import log
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import Dataset, ImageInputs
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
"""The most bytes of archives that `glance` lists. An archive must be read to be listed."""


@dataclass
class Needs:
    """What the cache lacks."""

    configs: list[Config] = field(default_factory=list)
    """The runs to pack for. The other runs need nothing that these do not."""
    has_networks: bool = False
    """Whether the work includes running a pretrained network, to extract its features."""


def glance(configs: Sequence[Config], ranks: int = 1) -> Needs:
    """Check the runs, fetch their weights so that a job needs no network, and return what the cache lacks.

    This is light enough for a login node. No new image is read, and a collection that would take long to list is left
    for the job to check. It warns of a batch or a BatchNorm policy that does not suit a job of so many `ranks`.
    """
    small, large = _by_size(configs)
    needs = Needs()
    warnings = _check_in_full(small, ranks, needs)
    warnings += _check_without_data(large, ranks, needs)
    for line in dict.fromkeys(warnings):
        log.warning("%s", line)
    if large:
        log.info("The images are too many to list here, so the data is checked when it is packed.")
    return needs


def _by_size(configs: Sequence[Config]) -> tuple[list[Config], list[Config]]:
    """Divide the runs into those whose files are quick to list, and the others."""

    @cache
    def is_small(*roots: Path) -> bool:
        return is_quick_to_list(roots, MAX_GLANCED_FILES, MAX_GLANCED_BYTES)

    small = []
    large = []
    for config in configs:
        if is_small(*roots_of(config.data)):
            small.append(config)
        else:
            large.append(config)
    return small, large


def _check_in_full(configs: list[Config], ranks: int, needs: Needs) -> list[str]:
    """Check runs against their data, add to `needs` those for which the cache lacks anything, and return warnings."""
    warnings: list[str] = []
    known = set()  # runs with the same data and the same products need packing only once
    for components in checked(configs):
        config = components.config
        inputs = components.data.inputs
        warnings += components.data.findings.warnings
        advice = components.objective.norm.advice(ranks) if components.objective else None
        if advice:
            warnings.append(advice)

        store = ImageStore(config.data)
        products = list(products_of(components, torch.device("cpu"), store).values())
        key = (config.data.model_dump_json(), *(product.shards.folder for product in products))
        if not isinstance(inputs, ImageInputs) or key in known or RunFolder(config.folder).is_done(config):
            continue
        known.add(key)
        unread, lacking = store.lacking(inputs.images, products)  # masks [images]; `lacking` has one per product
        if components.data.unread or unread.any() or any(is_lacking.any() for is_lacking in lacking):
            needs.configs.append(config)
            needs.has_networks |= any(isinstance(product, Extraction) for product in products)
    return warnings


def _check_without_data(configs: list[Config], ranks: int, needs: Needs) -> list[str]:
    """Check the runs' folders and networks, add runs to `needs`, and return warnings.

    Without a listing, the cache is taken to lack everything. Of runs with the same data and networks, one is added.
    """
    warnings = []
    known = set()
    for config in configs:
        RunFolder(config.folder).check(config)
        key = (
            config.data.model_dump_json(),
            config.method,
            config.model.model_dump_json(),
            config.distill.teacher,
            config.distill.teacher_size,
        )
        if key in known:
            continue
        known.add(key)
        needs.configs.append(config)
        networks = _fetch_networks(config)
        needs.has_networks |= bool(networks.untouched or networks.teacher)
        advice = NormPolicy.choose(config.train, networks.live, projector=None, views=2).advice(ranks)
        if advice:
            warnings.append(advice)
    return warnings


def _fetch_networks(config: Config) -> Networks:
    """Build the run's networks, which downloads any weights that they need."""
    input_shape = (3, config.data.image_size, config.data.image_size)
    with seeded(config.seed):  # the groups are not known yet, and no download depends on their number
        return build_networks(config, input_shape, n_groups=1, as_published=True)


def pack_all(configs: Sequence[Config], stop: StopRequest, job: str | None) -> None:
    """Fill the cache for each of these runs. Under a launcher, every rank calls this.

    `job` is the id of the SLURM array whose tasks share the work, if there is one.
    """
    train = configs[0].train
    if train.device == "cuda":  # that is for training, and packing may well be done where there is no GPU
        train = train.model_copy(update={"device": "auto"})
    # There is no run folder. The ranks only need a place to meet, which is the parent of the one that is given.
    with start_runtime(train, run_folder=configs[0].data.cache / "plans" / "ranks") as runtime:
        for config in configs:
            store = ImageStore(config.data.model_copy(update={"local_cache": None}), stop.note_progress)
            distributed.together(partial(_pack, config, runtime.device, store, job))
        runtime.leave()


def _pack(config: Config, device: torch.device, store: ImageStore, job: str | None) -> None:
    """Make the products that one run needs, and log the warnings about its data.

    `prepare` makes those of the unread images, for a draft: the dataset as far as it is known without them. Opening the
    store then makes any that are still lacking, such as another network's features of images that were read earlier.
    """

    def prepare(draft: Dataset) -> None:
        fill_cache(components_for(draft, config), device, store)

    data, _ = dataset_of(config, FirstRead(prepare, store=store, job=job))
    components = components_for(data, config)
    for line in data.findings.warnings:
        log.warning("%s", line)
    inputs = components.data.inputs
    if isinstance(inputs, ImageInputs):
        store.open(inputs.images, list(products_of(components, device, store).values()))
