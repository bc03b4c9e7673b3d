"""Where the loader gets images and a backbone's features from: each is made once, and kept under its content."""

from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log, progress
from ccl_dist.core.storage import atomic, fingerprint, one_at_a_time
from ccl_dist.data.image_cache import VERSION, cached_images
from ccl_dist.data.image_views import resized
from ccl_dist.data.images import DECODING_VERSION
from ccl_dist.data.loader import Reader
from ccl_dist.data.sampler import shares
from ccl_dist.nn import distributed
from ccl_dist.nn.encoders import Encoder
from ccl_dist.nn.weights import frozen
from ccl_dist.tables.dataset import ImageInputs, Images, identity


@dataclass
class ImageStore:
    """Any number of processes may use it at once."""

    settings: DataConfig

    def reader(self, inputs: ImageInputs) -> Reader:
        return cached_images(inputs.images, self.settings, inputs.stored_size).reader()

    def features(self, encoder: Encoder, checksum: str | None, images: Images, device: torch.device) -> Matrix:
        """[images, dim]: the output of a pretrained network, whose weights have this `checksum`."""
        spec = {key: value for key, value in asdict(encoder.spec).items() if key not in ("base", "groups")}
        key = fingerprint(VERSION, DECODING_VERSION, checksum, spec, identity(images), images.library)
        path, features = self.settings.cache / "features" / f"{key}.npy", None
        # A lone process waits for another job that is at the same work. Ranks cannot, since they would time out.
        with one_at_a_time(path.with_suffix(".lock")) if distributed.world_size() == 1 else nullcontext():
            with suppress(OSError, ValueError, EOFError):
                features = np.load(path, allow_pickle=False)
            if any(distributed.all_objects(features is None)) or features is None:
                log.info("Computing the pretrained network's features into %s", path)
                features = extract_features(encoder, images, device)
                if distributed.is_main():
                    with atomic(path) as scratch, scratch.open("wb") as file:
                        np.save(file, features)
        return features


def extract_features(encoder: Encoder, images: Images, device: torch.device) -> Matrix:
    """Each rank computes its share, and all get the whole."""
    counts = shares(len(images.digests), distributed.world_size())
    local = images.take(np.arange(sum(counts))[distributed.local_rows(counts)])
    features = distributed.together(lambda: _extract(encoder, local, device))
    return distributed.gather_rows(features, counts).cpu().numpy()


def _extract(encoder: Encoder, images: Images, device: torch.device) -> Tensor:
    encoder.to(device)
    size = encoder.spec.input_shape[-1]
    features, decoded = torch.empty(len(images.digests), encoder.dim, device=device), images.decoded(size)
    with frozen(encoder), progress("Features", len(features)) as advance:
        while batch := list(islice(decoded, 16 if device.type == "cpu" else 256)):
            positions, pixels = zip(*batch, strict=True)
            features[list(positions)] = encoder(resized(torch.from_numpy(np.stack(pixels)).to(device), size))
            advance(count=len(batch))
    encoder.cpu()
    return features
