"""Loads a run's data, builds and checks its components, and fills the cache, before any long work starts.

A run's components are all that `fit` needs: its data, settings, networks and loss. If its initial weights come from
another run, the rows that those have trained on are held back: they are made training rows. See `ancestry.py`.
A run's folder "has work" once it holds a checkpoint or results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import Config, DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import Dataset, ImageInputs
from ccl_dist.data.index import FEW_IMAGES, FirstRead
from ccl_dist.data.sources import load_dataset
from ccl_dist.data.store import ImageStore
from ccl_dist.nn.naming import stored_spec
from ccl_dist.runs.ancestry import Ancestry, ancestry_of
from ccl_dist.runs.seen import Seen, held_back_by
from ccl_dist.runs.trackers import refuse_absent_trackers
from ccl_dist.training.components import Components, assemble
from ccl_dist.training.networks import ancestors_of
from ccl_dist.training.startup import products_of


@dataclass(frozen=True)
class Start:
    """A run's components, and the rows that its initial weights have already trained on."""

    components: Components
    ancestry: Ancestry

    def seen(self) -> Seen:
        """Return the record of the rows that this run's model will have learnt from."""
        trains = self.components.objective is not None
        return Seen.of(self.components.data, trains, self.ancestry.trained, self.ancestry.held_back)


def start_of(config: Config, first_read: FirstRead | None = None) -> Start:
    """Load the run's data, and build its components. `first_read` says what to do with images that are new."""
    data, ancestry = dataset_of(config, first_read)
    return Start(components_for(data, config), ancestry)


def components_of(config: Config) -> Components:
    """Load the run's data, and build its components."""
    return start_of(config).components


def dataset_of(config: Config, first_read: FirstRead | None = None) -> tuple[Dataset, Ancestry]:
    """Load the run's data, with any rows that its initial weights have trained on kept out of validation and test."""
    _refuse_early(config)
    folder = RunFolder(config.folder)
    settings = _data_of(config)

    def load(held_back: Ints | None) -> Dataset:
        return load_dataset(settings, seen=held_back, first_read=first_read)

    if folder.has_work():  # the run that it started from may since have changed or gone
        ancestry = Ancestry.stored_in(folder)
        return _holding_back(ancestry.held_back, load), ancestry
    data = load(None)
    ancestry = ancestry_of(config, data)
    if len(ancestry.held_back):
        data = _holding_back(ancestry.held_back, load)
    return data, ancestry


def _holding_back(rows: Ints, load: Callable[[Ints | None], Dataset]) -> Dataset:
    """Load the data with these `rows` among the training rows, and say so in its notes or in the error.

    `rows` are places in the source. `load` takes them, or None if there are none.
    """
    if not len(rows):
        return load(None)
    note = f"the first weights have trained on {len(rows):,} validation or test row(s), which now train instead"
    try:
        data = load(rows)
    except UserError as error:
        advice = f"Note that {note}. Their run's data.split_seed and shares avoid that."
        raise UserError(f"{error.message} {advice}", error.code) from error
    return replace(data, notes=(*data.notes, note))


def components_for(data: Dataset, config: Config) -> Components:
    """Build the run's components on data that is loaded already."""
    _refuse_early(config)
    return assemble(data, config, RunFolder(config.folder).first_format())


def checked(configs: Sequence[Config]) -> Iterator[Components]:
    """Yield each run's components, and refuse whatever would stop any of the runs from starting.

    Images that the cache does not know are read only if they are few and one of the runs has work, since they may show
    that its data has changed. While any are left unread, no run's data is compared with what it was trained on.
    """
    for config in configs:
        _refuse_early(config)
        RunFolder(config.folder).check(config)
    for alike in on_the_same_data(configs):
        has_work = any(RunFolder(config.folder).has_work() for config in alike)
        data, _ = dataset_of(alike[0], FirstRead(most=FEW_IMAGES if has_work else 0))
        for config in alike:
            components = components_for(data, config)
            if not data.unread:
                folder = RunFolder(config.folder)
                folder.check(config, components.fingerprints)
                if not folder.is_done(config):
                    refuse_unless_continuable(components)
            yield components


def on_the_same_data(configs: Sequence[Config]) -> list[list[Config]]:
    """Sort the runs into groups, each of which needs its data read only once."""
    groups: dict[object, list[Config]] = defaultdict(list)
    for config in configs:
        folder = RunFolder(config.folder)
        settings = _data_of(config)
        # The split also depends on the rows that are held back: a begun run has stored them, and a new one inherits.
        ancestry = held_back_by(folder).tobytes() if folder.has_work() else tuple(ancestors_of(config))
        # `former` is what screening found in a run of an earlier format. The dump leaves it out.
        groups[settings.model_dump_json(), settings.former, ancestry or None].append(config)
    return list(groups.values())


def fill_cache(components: Components, device: torch.device, store: ImageStore) -> None:
    """Read the images that are new to the cache, and cache the pixels and features that the run needs of each image."""
    inputs = components.data.inputs
    if isinstance(inputs, ImageInputs):
        store.fill(inputs.images, list(products_of(components, device, store).values()))


def refuse_unless_continuable(components: Components) -> None:
    """Refuse an unfinished run whose checkpoint is past its last step, or whose pixels had another mean or std."""
    folder = RunFolder(components.config.folder)
    saved = folder.saved_step()
    if saved > components.steps:
        raise UserError(
            f"{folder.path} is already at step {saved:,}, past {components.steps:,}. Choose another `out`.",
            code="past-the-end",
        )
    if not saved:
        return
    spec = components.networks.first.spec
    stored = stored_spec(folder.path, "backbone" if components.networks.backbone else "encoder")
    if stored and not np.allclose((stored.mean, stored.std), (spec.mean, spec.std), atol=1e-4):
        raise UserError(
            f"{folder.path} was trained on images that were normalised otherwise. Choose another `out`, or ask it "
            "another question with `ccl eval`.",
            code="other-normalisation",
        )


def _refuse_early(config: Config) -> None:
    """Refuse what is wrong with the config alone, before any data is read."""
    refuse_absent_trackers(config)
    if not config.data.sensitive and (config.recipe.hides or config.clusters):
        raise UserError(
            "data.sensitive is not set. Name the column that holds the groups, as in data.sensitive=sex.",
            code="no-attribute",
        )


def _data_of(config: Config) -> DataConfig:
    """Return the data settings, amended so that a run that has work reads its files as it first read them."""
    return RunFolder(config.folder).data_as_read(config.data)
