"""Embed the rows that a run is evaluated on, in parts, so that a job that is cut short goes on where it was.

Passing a large sample of images through a network can take longer than a job has left. Rank 0 therefore keeps each
finished part in the cache, until the run's results are written.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ccl_dist.core.arrays import Ints, Matrix, open_array
from ccl_dist.core.config_files import result_settings
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import atomic, fingerprint
from ccl_dist.data.loader import DataLoader, embed, rows_at_a_time
from ccl_dist.data.store import ImageStore
from ccl_dist.metrics.scored import Embedded, Embeddings
from ccl_dist.nn import distributed
from ccl_dist.nn.weights import storable
from ccl_dist.training.components import Components

BATCHES_IN_A_PART = 32


@dataclass(frozen=True)
class KeptParts:
    """The finished parts of one run's embeddings. Only rank 0 reads and writes them."""

    folder: Path
    on_progress: Callable[[], None]
    """This is called whenever a new part has been kept."""

    @classmethod
    def of(cls, components: Components, store: ImageStore) -> "KeptParts":
        """Name the folder after all that the embeddings depend on, and after the run, so that no two runs share it."""
        config = components.config
        weights = (storable(weight).numpy() for weight in components.networks.live.state_dict().values())
        name = fingerprint(config.folder.absolute(), result_settings(config), components.fingerprints, *weights)
        return cls(store.settings.cache / "plans" / name, store.on_progress)

    def read(self, rows: Ints) -> Matrix | None:
        """Return the embeddings [n, dim] of the part with these `rows` [n], or None if it is missing or cut off."""
        try:
            return open_array(self._path(rows))
        except UserError:
            return None

    def write(self, rows: Ints, x: Matrix) -> None:
        with suppress(OSError):  # a full or read-only cache only costs time
            with atomic(self._path(rows)) as scratch, scratch.open("wb") as file:
                np.save(file, x)
            self.on_progress()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, rows: Ints) -> Path:
        return self.folder / f"{fingerprint(rows)}.npy"


def embed_splits(components: Components, loader: DataLoader, kept: KeptParts | None) -> Embeddings:
    """Pass the rows that the task type asks for through the trained networks.

    Every rank calls this. Only rank 0 passes `kept`, and only rank 0 gets the embeddings.
    """
    network = components.networks.live.to(loader.device)
    batch_size = rows_at_a_time(components.config.train)
    part_size = BATCHES_IN_A_PART * batch_size

    def embed_part(rows: Ints) -> Matrix | None:
        x = kept.read(rows) if kept else None
        if distributed.on_main(lambda: x is None):
            x = embed(network, loader, rows, batch_size)
            if kept:
                kept.write(rows, x)
        return x

    embedded = {}
    for split, rows in components.task.rows().items():
        x = np.empty((len(rows) if distributed.is_main() else 0, components.networks.encoder.dim), np.float32)
        for start in range(0, len(rows), part_size):
            part = embed_part(rows[start : start + part_size])
            if distributed.is_main():
                x[start : start + part_size] = part
        embedded[split] = Embedded(rows, x)
    return embedded
