"""The kinds of input. A source decides which one its rows are, and the type carries that from there on."""

from dataclasses import dataclass

from ccl_dist.data.images import Images, identity
from ccl_dist.data.tables.features import Matrix, Preprocessing
from ccl_dist.storage import fingerprint


@dataclass(frozen=True)
class TableInputs:
    matrix: Matrix
    """[rows, features]."""
    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row, as a network sees it."""
        return self.matrix.shape[1:]

    def fingerprint(self) -> str:
        return fingerprint(self.matrix)


@dataclass(frozen=True)
class ImageInputs:
    images: Images
    size: int
    """The side that a network sees."""
    stored_size: int
    """The side of the squares that views are cut from."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.size, self.size)

    def fingerprint(self) -> str:
        return fingerprint(identity(self.images))


Inputs = TableInputs | ImageInputs
