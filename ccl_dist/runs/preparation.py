"""From configs to checked components and filled caches, before any long work starts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ccl_dist.core import migrations
from ccl_dist.core.config import Config, DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.sources import load_dataset
from ccl_dist.nn.naming import stored_spec
from ccl_dist.runs.ranks import keep_freed_memory
from ccl_dist.runs.trackers import refuse_absent_trackers
from ccl_dist.tables.dataset import Dataset, ImageInputs
from ccl_dist.training.components import Components, assemble
from ccl_dist.training.startup import prepare_data


def checked(configs: Sequence[Config]) -> Iterator[Components]:
    """Refuse whatever would stop any of these runs from starting. Runs on the same data read it once."""
    by_data: dict[str, list[Config]] = defaultdict(list)
    for config in configs:
        _refuse_early(config)
        RunFolder(config.folder).check(config)
        by_data[_data_of(config).model_dump_json()].append(config)
    for alike in by_data.values():
        data = load_dataset(_data_of(alike[0]))
        for config in alike:
            components = components_for(data, config)
            RunFolder(config.folder).check(config, components.fingerprints)
            if not RunFolder(config.folder).is_done(config):
                refuse_unless_continuable(components)
            yield components


def prefetch(configs: Sequence[Config]) -> None:
    """Check the runs, and only then fill the caches, so that they need no network and start at once."""
    needs, warnings = {}, dict[str, None]()
    for each in checked(configs):
        warnings |= dict.fromkeys(each.data.findings.warnings)
        if isinstance(each.data.inputs, ImageInputs):
            needs[_cached_under(each)] = each
    for line in warnings:
        log.warning("%s", line)
    if needs:
        keep_freed_memory()
    for each in needs.values():
        has_gpu = each.config.train.device != "cpu" and torch.cuda.is_available()  # a login node may have none
        prepare_data(each, torch.device("cuda" if has_gpu else "cpu"))


def _cached_under(components: Components) -> str:
    """Equal for runs that need the same of the cache."""
    networks, spec = components.networks, components.networks.first.spec
    pretrained = [each and (each.checksum, each.encoder.spec) for each in (networks.untouched, networks.teacher)]
    return repr((components.config.data, spec.input_shape, spec.library, networks.has_frozen_backbone, pretrained))


def components_of(config: Config) -> Components:
    _refuse_early(config)
    return components_for(load_dataset(_data_of(config)), config)


def components_for(data: Dataset, config: Config) -> Components:
    """A run with work to keep reads its networks as the release that began it did."""
    _refuse_early(config)
    return assemble(data, config, migrations.reads_networks_as_published(RunFolder(config.folder).first_format()))


def refuse_unless_continuable(components: Components) -> None:
    """For a run that has more to do. Its saved steps must lie on the way, and have seen what it would see."""
    folder = RunFolder(components.config.folder)
    if (saved := folder.saved_step()) > components.steps:
        raise UserError(f"{folder.path} is already at step {saved:,}, past {components.steps:,}. Choose another `out`.")
    spec = components.networks.first.spec
    stored = stored_spec(folder.path, "backbone" if components.networks.backbone else "encoder") if saved else None
    if stored and not np.allclose((stored.mean, stored.std), (spec.mean, spec.std), atol=1e-4):
        raise UserError(
            f"{folder.path} was trained on images that were normalised otherwise. Choose another `out`, or ask it "
            "another question with `ccl eval`."
        )


def _refuse_early(config: Config) -> None:
    refuse_absent_trackers(config)
    if not config.data.sensitive and (config.recipe.hides or config.clusters):
        raise UserError("data.sensitive is not set. Name the column that holds the groups, as in data.sensitive=sex.")


def _data_of(config: Config) -> DataConfig:
    return RunFolder(config.folder).data_as_read(config.data)
