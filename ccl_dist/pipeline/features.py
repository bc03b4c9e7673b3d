"""A frozen backbone's features of all images. They are computed once, and cached under their content."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from ccl_dist.console import log, progress
from ccl_dist.data.images import DECODING_VERSION, Images
from ccl_dist.data.tables.features import Matrix
from ccl_dist.data.views.images import resized
from ccl_dist.models.backbone import Backbone
from ccl_dist.storage import atomic, fingerprint
from ccl_dist.training.embedding import frozen

FORMAT = 1


def backbone_features(backbone: Backbone, checksum: str, images: Images, cache: Path, device: torch.device) -> Matrix:
    """[images, dim], before standardisation. Any number of processes may call it."""
    key = fingerprint(FORMAT, DECODING_VERSION, checksum, asdict(backbone.encoder.spec), images.digests)
    return _cached(cache / "features" / f"{key}.npy", lambda: _compute(backbone, images, device))


def _cached(path: Path, compute: Callable[[], Matrix]) -> Matrix:
    def read() -> Matrix | None:
        try:
            return np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError):
            return None

    if (features := read()) is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (features := read()) is None:
                log.info("Computing the backbone's features into %s", path)
                with atomic(path) as scratch, scratch.open("wb") as file:
                    np.save(file, features := compute())
    return features


def _compute(backbone: Backbone, images: Images, device: torch.device) -> Matrix:
    encoder, size = backbone.encoder.to(device), backbone.encoder.spec.input_shape[-1]
    features, decoded = np.empty((len(images.digests), encoder.dim), np.float32), images.decoded(size)
    with frozen(encoder), progress("Features", len(features)) as advance:
        while batch := list(islice(decoded, 8 if device.type == "cpu" else 256)):
            positions, pixels = zip(*batch, strict=True)
            x = resized(torch.from_numpy(np.stack(pixels)).to(device), size)
            features[list(positions)] = encoder(x).cpu().numpy()
            for _ in batch:
                advance()
    backbone.cpu()
    return features
