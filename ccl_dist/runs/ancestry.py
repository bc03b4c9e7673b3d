"""A run that starts from our own weights: which of its rows those have trained on."""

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
from ccl_dist.runs.seen import SEEN_FILE, Seen, row_keys
from ccl_dist.tables.splits import Split
from ccl_dist.training.networks import ancestors_of

WEIGHT_FILES = ("encoder.safetensors", "backbone.safetensors", "model.safetensors")


class Ancestry(NamedTuple):
    trained: Keys = np.empty(0, np.uint64)
    """The keys of the rows that the first weights have trained on."""
    held_back: Ints = np.empty(0, np.int64)
    """Those of the source's rows that would else validate or test."""

    @classmethod
    def stored_in(cls, folder: RunFolder) -> "Ancestry":
        seen = Seen.stored_in(folder)
        return cls(seen.inherited, seen.held_back) if seen else cls()


def ancestry_of(config: Config, data: Dataset) -> Ancestry:
    """A clustering holds no rows out, and a draft's rows are not known yet."""
    trained, held_back = Ancestry()
    for folder in () if data.unread else ancestors_of(config):
        seen = _seen_by(folder, config)
        if seen is None or (seen.preprocessing is None) == isinstance(data.inputs, TableInputs):
            continue
        try:
            as_it_saw_them = load_dataset(data.settings, seen.preprocessing) if seen.preprocessing else data
        except UserError:  # it lacks their columns, so it is another table
            continue
        is_trained = np.isin(row_keys(as_it_saw_them), seen.trained)
        # A table's keys change with its encoding, so only those of the rows that are here can be passed on.
        trained = np.union1d(trained, row_keys(data)[is_trained] if seen.preprocessing else seen.trained)
        held_back = np.union1d(held_back, data.source_rows[is_trained & (data.split != Split.TRAIN)])
    return Ancestry(trained, held_back if config.data.holds_rows_out else held_back[:0])


def remember_export(run: RunFolder, export: Path, cache: Path) -> None:
    """An export holds no trace of any row. So the cache keeps the run's record, under the checksums of its weights."""
    if Seen.stored_in(run) is None:
        return
    with suppress(OSError):  # a run that starts from the export then says that it has no record
        for file in (file for name in WEIGHT_FILES for file in export.rglob(name)):
            write_bytes(_record_of(file, cache), (run.path / SEEN_FILE).read_bytes())


def _record_of(weights: Path, cache: Path) -> Path:
    return cache / "seen" / f"{sha256(weights)}.safetensors"


def _seen_by(folder: Path, config: Config) -> Seen | None:
    run = RunFolder(folder)
    seen = (Seen.stored_in(run) or _read_again(run, config)) if run.exists() else _of_export(folder, config.data.cache)
    if seen is None and config.data.holds_rows_out:
        text = (
            f"There is no record of the rows that {folder} trained on. If this data has any of them, keep them out of "
            "validation and test with data.split_column, or start from the run itself."
        )
        log.warning("%s", warning("unknown-rows", text))
    return seen


def _of_export(folder: Path, cache: Path) -> Seen | None:
    for file in (folder / name for name in WEIGHT_FILES):
        with suppress(OSError, SafetensorError):
            return Seen.from_arrays(load_file(_record_of(file, cache)))
    return None


def _read_again(run: RunFolder, config: Config) -> Seen | None:
    """An old run has no record, but its own data tells as long as that is unchanged."""
    old, stored = run.config(), run.status()["fingerprints"]
    with suppress(UserError):
        refuse_untrusted(old.data.source, trust_code=old.data.source == config.data.source)
        data = load_dataset(run.data_as_read(old.data).model_copy(update={"cache_dir": config.data.cache_dir}))
        if not run.status().get("other_data") and all(
            data.fingerprints[part] == stored[part] for part in ("inputs", "split")
        ):
            return Seen.of(data, old.recipe.trains, *Ancestry())
    is_same_place = (old.data.source, old.data.path) == (config.data.source, config.data.path)
    if is_same_place and old.recipe.trains and config.data.holds_rows_out and not config.data.split_column:
        raise UserError(
            f"{run.path} kept no record of the rows that it trained on, and its data has changed since, so this run "
            "might be tested on them. Name the rows that are new as val and test in a data.split_column.",
            code="unknown-trained-rows",
        )
    return None
