"""From configs to checked parts and filled caches, before any long work starts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ccl_dist.config import Config, DataConfig
from ccl_dist.data.inputs import ImageInputs
from ccl_dist.data.manifest import build_manifest
from ccl_dist.fitting import feeding, parts
from ccl_dist.fitting.parts import Parts
from ccl_dist.pipeline.cache import DiskCache
from ccl_dist.pipeline.trackers import refuse_absent_trackers
from ccl_dist.runs import RunFolder
from ccl_dist.training.feed import Feed

WEIGHTS = "pretrained weights"


def assemble(config: Config) -> Parts:
    refuse_absent_trackers(config)
    return parts.assemble(build_manifest(_data_of(config)), config.recipe)


def open_feed(config: Config, assembled: Parts, device: torch.device) -> Feed:
    """Images are packed here, or passed through the backbone, unless the cache holds them already."""
    return feeding.open_feed(assembled, device, DiskCache(config.data))


def fingerprints(assembled: Parts) -> dict[str, str]:
    """Of the data, and of any pretrained weights."""
    checksum = assembled.weights_checksum
    return assembled.data.fingerprints | ({WEIGHTS: checksum} if checksum else {})


def check_runs(configs: Sequence[Config]) -> None:
    """Refuse now whatever would stop any of these runs from starting."""
    for _ in _checked(configs):
        pass


def prefetch(configs: Sequence[Config]) -> None:
    """Check the runs, and only then fill the caches, so that they need no network and start at once."""
    needs = {
        (config.data.model_dump_json(), assembled.backbone and assembled.weights_checksum, config.model.fine_tune): (
            config,
            assembled,
        )
        for config, assembled in _checked(configs)
        if isinstance(assembled.data.inputs, ImageInputs)
    }
    for config, assembled in needs.values():
        has_gpu = config.train.device != "cpu" and torch.cuda.is_available()  # a login node may have none
        open_feed(config, assembled, torch.device("cuda" if has_gpu else "cpu"))


def _data_of(config: Config) -> DataConfig:
    return RunFolder(config.folder).as_first_read(config.data)


def _checked(configs: Sequence[Config]) -> Iterator[tuple[Config, Parts]]:
    by_data: dict[str, list[Config]] = defaultdict(list)
    for config in configs:
        refuse_absent_trackers(config)
        RunFolder(config.folder).check(config)
        by_data[_data_of(config).model_dump_json()].append(config)
    for alike in by_data.values():
        data = build_manifest(_data_of(alike[0]))
        for config in alike:
            assembled = parts.assemble(data, config.recipe)
            RunFolder(config.folder).check(config, fingerprints(assembled))
            yield config, assembled
