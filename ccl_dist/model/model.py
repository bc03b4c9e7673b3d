"""A finished model, which applies its stages to new rows or images."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import pandas as pd
import torch

from ccl_dist.constraints.certificate import Certificate
from ccl_dist.constraints.variation import EncoderCertificate
from ccl_dist.core import console
from ccl_dist.core.arrays import Matrix
from ccl_dist.core.errors import UserError, with_settings_named
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.model.answers import frame_of_answers, in_order
from ccl_dist.model.files import new_export, read_stages, restore, write_stages
from ccl_dist.model.given_images import OneImage
from ccl_dist.model.heads import Codes, Heads, with_erased_codes
from ccl_dist.model.modules import WholeModel
from ccl_dist.model.networks import BackboneStage, EncoderStage, usable_device
from ccl_dist.model.stage import BatchStream, Opened, Predictor, Preprocess, Reading, Stage, State, Transform
from ccl_dist.nn.backbone import Backbone
from ccl_dist.nn.encoders import Encoder
from ccl_dist.tables.table import Conventions

PathLike: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = pd.DataFrame | OneImage | Iterable[OneImage]
Mark: TypeAlias = Literal["point", "comma"] | None
Device: TypeAlias = str | torch.device
S = TypeVar("S", bound=Stage)


def load(path: PathLike, *, trust_code: bool = False, device: Device = "cpu") -> "Model":
    """The model in an export or in the folder of a finished run. It computes on `device`, unless a call names another.

    A model with a user's own encoder names the code to import. That is refused unless you `trust_code`.
    """
    if (run := RunFolder(Path(path))).exists():
        RunFolder.finished_at(run.path)  # its files may be an earlier command's, under other settings
    return Model(read_stages(Path(path), trust_code), usable_device(device))


class Model:
    """A list of stages. It needs no label, and no attribute unless that was an input.

    A table model takes a DataFrame, an array or a table file. An image model takes a path, bytes, a PIL image, an
    array or a tensor, or any iterable of those; a folder or archive, in the order of its names; or a sheet.
    """

    def __init__(self, stages: Sequence[Stage], device: Device = "cpu") -> None:
        first, *middle, last = stages
        assert isinstance(first, Preprocess) and isinstance(last, Predictor)
        self.first, self.last = first, last
        self.middle = with_erased_codes([stage for stage in middle if isinstance(stage, Transform)])
        self.stages, self.device = list(stages), device
        self._by_device: dict[str, list[Transform]] = {}

    def embed(
        self,
        inputs: Inputs,
        batch_size: int = 256,
        *,
        device: Device | None = None,
        progress: bool = False,
        skip_bad: bool = False,
        folder: PathLike | None = None,
        file_column: str | None = None,
        decimal: Mark = None,
        day_first: bool | None = None,
        encoding: str | None = None,
    ) -> Matrix:
        """[n, dim], in input order: the output of all stages but the last.

        With `skip_bad`, an image that cannot be read is named in a warning, and its row is NaN. A sheet's images lie in
        `folder`, by default its own, and are named in `file_column`, by default the one that fits. Text such as `1.234`
        or `01/02/2024` is read as it was in training, unless `decimal` or `day_first` is given. A text file that
        is not Unicode has the training file's `encoding`, unless another is given.
        """
        conventions = Conventions(decimal=decimal, day_first=day_first)
        reading = Reading(batch_size, conventions, skip_bad, Path(folder) if folder else None, file_column, encoding)
        return in_order(self.stream(inputs, reading, device, progress), (self.dim,))

    def predict(
        self,
        inputs: Inputs,
        batch_size: int = 256,
        *,
        keep: Sequence[str] = (),
        device: Device | None = None,
        progress: bool = False,
        skip_bad: bool = False,
        folder: PathLike | None = None,
        file_column: str | None = None,
        decimal: Mark = None,
        day_first: bool | None = None,
        encoding: str | None = None,
    ) -> pd.DataFrame:
        """One row for each input: `prediction`, `class` and `score`, each prefixed `<task>.` if there are several.

        Of two classes, `prediction` is 0 or 1 and `score` is that of 1. Of more, both are the winner's. Under
        constraints the score only ranks, and `probability` is the outcome's calibrated one. A
        clustering model gives `cluster` and `confidence` instead. `keep` names columns to copy, such as an id.
        `skip_bad` adds `error`, which says why a row has no answers. The other arguments are those of `embed`.
        """
        self.refuse_without_probe()
        conventions = Conventions(decimal=decimal, day_first=day_first)
        reading = Reading(batch_size, conventions, skip_bad, Path(folder) if folder else None, file_column, encoding)
        stream = self.stream(inputs, replace(reading, wants_columns=bool(keep)), device, progress)
        frame = frame_of_answers(stream, self.last, [keep] if isinstance(keep, str) else keep, skip_bad)
        if isinstance(inputs, pd.DataFrame):
            frame.index = inputs.index
        return frame

    def stream(
        self, inputs: Inputs | Opened, reading: Reading, device: Device | None = None, progress: bool = False
    ) -> BatchStream:
        """`embed`, a batch at a time."""
        stages: list[Callable[[Matrix], Matrix]] = [self.first, *self._middle_on(device or self.device)]
        with with_settings_named(lambda key: key):
            stream = self.first.stream(inputs, self._with_certificate(reading))
        batches = _with_progress(stream) if progress else stream.batches
        return replace(stream, batches=((positions, _through(stages, x)) for positions, x in batches))

    def open(self, path: Path, reading: Reading) -> Opened:
        """The inputs at `path`, of which `stream` takes any part."""
        return self.first.open(path, self._with_certificate(reading))

    def to_torch(self) -> WholeModel:
        """All stages as one module of its own, at rest, on the CPU. It takes what `prepare` gives.

        It returns a dict: `embedding`, and the numeric columns of `predict`, with a class given by its position.
        """
        return (
            WholeModel([stage.to_torch() for stage in (self.first, *self.middle, self.last)])
            .eval()
            .requires_grad_(False)
        )

    def prepare(self, inputs: Inputs) -> torch.Tensor:
        """The input of `to_torch`: encoded rows [n, features], or squares [n, 3, side, side] in [0, 1]."""
        return torch.from_numpy(in_order(self.first.stream(inputs, Reading()), self.first.shape))

    def encode(self, x: Matrix) -> Matrix:
        """The embeddings that `embed` gives, from the first stage's output."""
        return _through(self.middle, x)

    def after_encoder(self, x: Matrix) -> Matrix:
        """The embeddings that `embed` gives, from the encoder's output [n, dim]."""
        return _through(self.middle[[stage.kind for stage in self.middle].index(EncoderStage.kind) + 1 :], x)

    def save(self, folder: PathLike) -> None:
        """Write the files that `load` reads."""
        with new_export(Path(folder)) as scratch:
            write_stages(self.stages, scratch)

    def refuse_without_probe(self) -> None:
        if not self.last.columns:
            raise UserError(
                "This model has no probe, because it had no label. Add one: ccl eval RUN data.label=COLUMN",
                code="no-label",
            )

    def find(self, kind: type[S]) -> S | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    @property
    def dim(self) -> int:
        return self.middle[-1].dim

    @property
    def encoder(self) -> Encoder:
        """The torch module. It takes encoded rows [n, features], or images [n, 3, size, size] in [0, 1]."""
        return next(stage.module for stage in self.stages if isinstance(stage, EncoderStage))

    @property
    def backbone(self) -> Backbone | None:
        """If the model has one, the frozen torch module that takes the images and feeds the encoder."""
        return stage.module if (stage := self.find(BackboneStage)) else None

    @property
    def tasks(self) -> dict[str, tuple[str, ...]]:
        """Each task's classes. Of two, the second is the positive one."""
        return heads.classes if (heads := self.find(Heads)) else {}

    @property
    def certificates(self) -> dict[str, Certificate]:
        """Of the tasks whose heads have one."""
        return heads.certificates if (heads := self.find(Heads)) else {}

    @property
    def certificate(self) -> EncoderCertificate | None:
        """For every classifier on the embeddings, if `hide.max_dp` was set."""
        return codes.certificate if (codes := self.find(Codes)) else None

    def _with_certificate(self, reading: Reading) -> Reading:
        return replace(reading, is_certified=bool(self.certificates or self.certificate))

    def _middle_on(self, device: Device) -> list[Transform]:
        """The networks are copied to each other device once, so `encoder` and `backbone` stay on the CPU."""
        if str(device) not in self._by_device:
            self._by_device[str(device)] = [stage.on(usable_device(device)) for stage in self.middle]
        return self._by_device[str(device)]

    def __repr__(self) -> str:
        return "\n".join(filter(None, (stage.describe() for stage in self.stages)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the stages' states and not their objects, so that later releases can read it."""
        return _unpickle, ([vars(stage.state()) for stage in self.stages],)


def _with_progress(stream: BatchStream) -> Iterator[tuple[Any, Matrix]]:
    with console.shown_log(), console.progress("Encoding", stream.count) as advance:
        for positions, x in stream.batches:
            yield positions, x
            advance(count=len(x))


def _through(stages: Iterable[Callable[[Matrix], Matrix]], x: Matrix) -> Matrix:
    for stage in stages:
        x = stage(x)
    return x


def _unpickle(states: list[dict[str, Any]]) -> Model:
    return Model(restore([State(**state) for state in states], trust_code=True))  # a pickle can run code anyway
