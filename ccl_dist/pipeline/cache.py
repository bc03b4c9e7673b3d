"""Packs of images and a backbone's features, made once and kept on disk under their content."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from ccl_dist import distributed
from ccl_dist.config import DataConfig
from ccl_dist.console import log
from ccl_dist.data.images import DECODING_VERSION, Images, identity
from ccl_dist.data.inputs import ImageInputs
from ccl_dist.data.loaders import Loader
from ccl_dist.data.pack import ensure_pack
from ccl_dist.fitting.feeding import ImageStore
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.layers import Matrix
from ccl_dist.storage import atomic, fingerprint

FORMAT = 1


@dataclass(frozen=True)
class DiskCache(ImageStore):
    """Any number of processes may use it at once."""

    settings: DataConfig

    def loader(self, inputs: ImageInputs) -> Loader:
        return ensure_pack(inputs.images, self.settings).loader()

    def features(self, backbone: Backbone, checksum: str | None, images: Images, device: torch.device) -> Matrix:
        spec = {key: value for key, value in asdict(backbone.encoder.spec).items() if value}
        path = (
            self.settings.cache
            / "features"
            / f"{fingerprint(FORMAT, DECODING_VERSION, checksum, spec, identity(images))}.npy"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        # A lone process waits for another job that is at the same work. Ranks cannot, since they would time out.
        with (
            FileLock(path.with_suffix(".lock"))
            if distributed.world_size() == 1 and not path.exists()
            else nullcontext()
        ):
            features = _read(path)
            if any(distributed.all_objects(features is None)) or features is None:
                log.info("Computing the backbone's features into %s", path)
                features = super().features(backbone, checksum, images, device)
                if distributed.is_main():
                    with atomic(path) as scratch, scratch.open("wb") as file:
                        np.save(file, features)
        return features


def _read(path: Path) -> Matrix | None:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None
