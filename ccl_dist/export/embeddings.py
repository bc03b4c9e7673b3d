"""A stream of embeddings as a .npy file, with lists of the images that it holds and lacks."""

from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

from ccl_dist.console import log
from ccl_dist.data.image_names import listing_of
from ccl_dist.stages.stage import Stream
from ccl_dist.storage import atomic, write_csv


def write_embeddings(stream: Stream, dim: int, out: Path) -> None:
    """Each batch goes straight to the disk. A skipped image keeps its row, as NaN."""
    with atomic(out) as scratch, scratch.open("wb") as file:
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (stream.count, dim)})
        start = file.tell()

        def put(position: int, values: np.ndarray) -> None:
            file.seek(start + 4 * dim * position)
            file.write(values.astype("<f4").tobytes())

        for positions, x in stream.batches:
            if isinstance(positions, slice):
                put(positions.start, x)
            else:
                for position, row in zip(positions, x, strict=True):
                    put(position, row)
        for position in stream.skipped:
            put(position, np.full(dim, np.nan))
    log.info("Wrote %s embeddings of size %d to %s", f"{len(stream.names) - len(stream.skipped):,}", dim, out)

    listing, faults = listing_of(out), out.with_suffix(".skipped.csv")
    for earlier in (listing, faults):
        earlier.unlink(missing_ok=True)  # it would describe an earlier array
    if stream.key == "file":
        write_csv(listing, ["row", "file"], enumerate(stream.names))
        log.info("%s names the image of each row", listing)
    if stream.skipped:
        rows = ((row, stream.names[row], error) for row, error in sorted(stream.skipped.items()))
        write_csv(faults, ["row", "file", "error"], rows)
        log.warning("%s image(s) were skipped. Their rows are NaN, and %s lists them.", len(stream.skipped), faults)
