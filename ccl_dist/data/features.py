"""A pretrained network's features of each image, in shards. They stay on the disk, and rows are read as needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.storage import fingerprint
from ccl_dist.data.dataset import Images
from ccl_dist.data.image_views import resized
from ccl_dist.data.images import DECODING_VERSION, Pixels
from ccl_dist.data.shards import Mapped, Shards
from ccl_dist.nn.encoders import Encoder
from ccl_dist.nn.weights import frozen


@dataclass(frozen=True)
class Features:
    """A matrix [images, dim] that stays on the disk. `features[rows]` reads some of its rows."""

    records: Mapped
    """The record of each image in the shards, which is the bytes of its `dim` float32 features."""
    dim: int

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Ints) -> Matrix:
        return self.records.gather(rows, np.float32, self.dim)


class Extraction:
    """The `store.Product` that holds an encoder's features. `checksum` is the checksum of the encoder's weights."""

    def __init__(self, images: Images, data: DataConfig, encoder: Encoder, checksum: str, device: torch.device) -> None:
        self._encoder = encoder
        self._device = device
        self.size = encoder.spec.input_shape[-1]
        self.bytes_each = 4.0 * encoder.dim
        self.title = f"features of {encoder.spec.name}"
        # The folder is named after all that changes the features. `base` only says where the network came from.
        spec = {key: value for key, value in asdict(encoder.spec).items() if key not in ("base", "groups")}
        key = fingerprint(DECODING_VERSION, checksum, spec, images.bits, images.crop, images.library)
        self.shards = Shards(data.cache / "shards" / f"features-{self.size}px-{encoder.dim}-{key}")

    def encode(self, pixels: Pixels) -> Pixels:
        """Pass the pixels on as they are. The encoder runs in `adding`, on whole batches and in the main process."""
        return pixels

    @contextmanager
    def adding(self, scratch: Path, most: int) -> Iterator[Callable[[int, Pixels], None]]:
        """Yield a function that takes an image's key and pixels. The features of those images become one shard.

        The shard is written in the folder `scratch` first. `most`, a limit on the number of images, is not needed here.
        """
        waiting: dict[int, Pixels] = {}
        batch_size = 16 if self._device.type == "cpu" else 256

        def flush() -> None:
            """Run the encoder on the waiting images, and add their features to the shard."""
            pixels = torch.from_numpy(np.stack(list(waiting.values()))).to(self._device)
            features = self._encoder(resized(pixels, self.size)).cpu().numpy()
            for key, row in zip(waiting, features, strict=True):
                add_record(key, row.tobytes())
            waiting.clear()

        def add(key: int, pixels: Pixels) -> None:
            waiting[key] = pixels
            if len(waiting) == batch_size:
                flush()

        with self.shards.adding(scratch) as add_record, frozen(self._encoder.to(self._device)):
            yield add
            if waiting:
                flush()
        self._encoder.cpu()

    def open(self, records: Mapped) -> Features:
        return Features(records, self._encoder.dim)
