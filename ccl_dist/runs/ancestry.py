"""For a run that starts from another run's weights or export: which of its rows those weights have trained on.

Those runs and exports are its ancestors. Each has a record, a `Seen`, which knows rows by their keys: see `seen.py`.
A row that an ancestor trained on is held back: it is made a training row, so that the run is not scored on it.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ccl_dist.core.arrays import Ints, Keys
from ccl_dist.core.config import Config
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, warning
from ccl_dist.core.plugins import refuse_untrusted
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import sha256, write_bytes
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.data.sources import load_dataset
from ccl_dist.runs.seen import SEEN_FILE, Seen, row_keys, union
from ccl_dist.tables.splits import Split
from ccl_dist.training.networks import ancestors_of

WEIGHT_FILES = ("encoder.safetensors", "backbone.safetensors", "model.safetensors")


class Ancestry(NamedTuple):
    """What a run's initial weights have already trained on."""

    trained: Keys = np.empty(0, np.uint64)
    """The `row_keys` of the rows that the initial weights have trained on."""
    held_back: Ints = np.empty(0, np.int64)
    """The places in the source of would-be validation or test rows that the weights have trained on."""

    @classmethod
    def stored_in(cls, folder: RunFolder) -> "Ancestry":
        seen = Seen.stored_in(folder)
        return cls(seen.inherited, seen.held_back) if seen else cls()


def ancestry_of(config: Config, data: Dataset) -> Ancestry:
    """Find the rows of `data` that the runs and exports from which this run starts have trained on.

    Nothing is held back for a clustering, which has no held-out rows.
    """
    if data.unread:  # until all images are read, their keys and the split are not known
        return Ancestry()
    trained, held_back = Ancestry()  # both start empty
    for ancestor in ancestors_of(config):
        seen = _seen_by(ancestor, config)
        if seen is None:
            continue
        was_a_table = seen.preprocessing is not None
        if was_a_table != isinstance(data.inputs, TableInputs):
            continue
        try:
            as_ancestor_encoded = load_dataset(data.settings, seen.preprocessing) if was_a_table else data
        except UserError:  # this table lacks the ancestor's columns, so it is another table
            continue
        is_trained = seen.has_trained_on(as_ancestor_encoded)  # [rows of `data`]
        # A table's keys change with its encoding, so this run can record only the rows that `data` has, by its own
        # keys. An image's key never changes, so all of the ancestor's are recorded.
        trained = union(trained, row_keys(data)[is_trained] if was_a_table else seen.trained)
        held_back = np.union1d(held_back, data.source_rows[is_trained & (data.split != Split.TRAIN)])
    return Ancestry(trained, held_back if config.data.holds_rows_out else held_back[:0])


def remember_export(run: RunFolder, export: Path, cache: Path) -> None:
    """Copy the run's record of seen rows into the cache, under the checksums of the exported weights.

    The export itself holds no trace of any row.
    """
    if Seen.stored_in(run) is None:
        return
    with suppress(OSError):  # a run that starts from the export then says that it has no record
        for name in WEIGHT_FILES:
            for weights in export.rglob(name):
                write_bytes(_record_of(weights, cache), (run.path / SEEN_FILE).read_bytes())


def _record_of(weights: Path, cache: Path) -> Path:
    """Return where the cache keeps the record of seen rows for this file of exported weights."""
    return cache / "seen" / f"{sha256(weights)}.safetensors"


def _seen_by(ancestor: Path, config: Config) -> Seen | None:
    """Return the record of the rows that a run, an export or a lone file of weights has seen.

    If there is none, warn of that.
    """
    run = RunFolder(ancestor)
    if run.exists():
        seen = Seen.stored_in(run) or _read_again(run, config)
    else:
        seen = _seen_by_export(ancestor, config.data.cache)
    if seen is None and config.data.holds_rows_out:
        text = (
            f"There is no record of the rows that {ancestor} trained on. If this data has any of them, keep them out "
            "of validation and test with data.split_column, or start from the run itself."
        )
        log.warning("%s", warning("unknown-rows", text))
    return seen


def _seen_by_export(export: Path, cache: Path) -> Seen | None:
    """Return the record that `remember_export` left in this cache for an export or its file of weights, if any."""
    for weights in [export] if export.is_file() else [export / name for name in WEIGHT_FILES]:
        with suppress(OSError, SafetensorError):
            return Seen.from_arrays(load_file(_record_of(weights, cache)))
    return None


def _read_again(run: RunFolder, config: Config) -> Seen | None:
    """Rebuild the record of an old run, which kept none, from its data. That works while the data is unchanged.

    Otherwise return None, or refuse if the new run, whose settings are `config`, would split the same files anew.
    """
    old = run.config()
    stored = run.status()["fingerprints"]
    with suppress(UserError):
        refuse_untrusted(old.data.source, trust_code=old.data.source == config.data.source)
        data = load_dataset(run.data_as_read(old.data).model_copy(update={"cache_dir": config.data.cache_dir}))
        is_own_data = not run.status().get("other_data")  # `ccl eval` sets that when it is given another dataset
        if is_own_data and all(data.fingerprints[part] == stored[part] for part in ("inputs", "split")):
            nothing = Ancestry()
            return Seen.of(data, old.recipe.trains, nothing.trained, nothing.held_back)
    is_same_place = (old.data.source, old.data.path) == (config.data.source, config.data.path)
    if is_same_place and old.recipe.trains and config.data.holds_rows_out and not config.data.split_column:
        raise UserError(
            f"{run.path} kept no record of the rows that it trained on, and its data has changed since, so this run "
            "might be tested on them. Name the rows that are new as val and test in a data.split_column.",
            code="unknown-trained-rows",
        )
    return None
