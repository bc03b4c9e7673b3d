"""What the attackers find in the inputs themselves, which an embedding's leakage is set against."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist import distributed
from ccl_dist.data.splits import Split
from ccl_dist.evaluation.leakage import MAX_ROWS, leakage
from ccl_dist.fitting.embedded import Embedded
from ccl_dist.fitting.parts import Parts
from ccl_dist.storage import fingerprint, write_text
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Feed

VERSION = 1  # part of the cache's key; raise it when an attacker changes
PIXELS = 16


class InputLeakage:
    """All ranks build it, which fetches the rows. Rank 0 then asks for the figures. Runs on equal data share them."""

    def __init__(self, parts: Parts, feed: Feed, cache: Path) -> None:
        self._data, model = parts.data, parts.recipe.model
        features = parts.weights_checksum if model.backbone and not model.fine_tune else None
        key = fingerprint(VERSION, self._data.fingerprints, self._data.units, self._data.inputs.shape, features)
        self._path = cache / "leakage" / f"{key}.json"
        self._known = distributed.on_main(self._read)
        self._rows: list[Embedded] = []
        for split in () if self._known else Split:
            rows = self._data.rows(split)
            rows = rows if split is Split.TEST else np.sort(np.random.default_rng(0).permutation(rows)[:MAX_ROWS])
            self._rows.append(Embedded(rows, embed(_Flattened(), feed, rows, rows_at_a_time(parts.recipe.train))))

    def figures(self) -> dict[str, Any]:
        if self._known:
            return self._known
        groups, (train, val, test) = self._data.groups, self._rows
        labelled = train.with_labels(groups), val.with_labels(groups), test.with_labels(groups)
        found = {
            name: each.to_dict() for name, each in leakage(*labelled, groups.names, self._data.units[test.rows]).items()
        }
        with suppress(OSError):  # a read-only cache only costs time
            write_text(self._path, json.dumps(found))
        return found

    def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None


class _Flattened(nn.Module):
    """Rows as they are, and images averaged down to a size at which eight attackers are affordable."""

    def forward(self, x: Tensor) -> Tensor:
        return (F.adaptive_avg_pool2d(x, min(PIXELS, x.shape[-1])) if x.ndim == 4 else x).flatten(1)
