"""A finished model, which applies its stages to new rows or images on the CPU."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from ccl_dist.budgets.certificate import Certificate
from ccl_dist.data.tables.table import Conventions
from ccl_dist.errors import UserError, with_settings_named
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.networks import BackboneStage, EncoderStage
from ccl_dist.stages.stage import Decide, Preprocess, Stage, State, Stream, Transform
from ccl_dist.stages.stored import read_stages, restore, write_stages

PathLike: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = pd.DataFrame | np.ndarray | PathLike | Sequence[PathLike]
Mark: TypeAlias = Literal["point", "comma"] | None
S = TypeVar("S", bound=Stage)


def load(path: PathLike, *, trust_code: bool = False) -> "Model":
    """The model in an export or in the folder of a finished run.

    A model with a user's own encoder names the code to import. That is refused unless you `trust_code`.
    """
    return Model(read_stages(Path(path), trust_code))


class Model:
    """A list of stages. It needs no label, and no attribute unless that was an input.

    A table model takes a DataFrame or a table file. An image model takes a list of paths, or a folder or
    archive, whose images are taken in the order of their names.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        first, *middle, last = stages
        assert isinstance(first, Preprocess) and isinstance(last, Decide)
        self.first, self.last = first, last
        self.middle = [stage for stage in middle if isinstance(stage, Transform)]
        self.stages = list(stages)

    def embed(
        self, inputs: Inputs, batch_size: int = 256, *, decimal: Mark = None, day_first: bool | None = None
    ) -> Matrix:
        """[n, dim], in input order: the output of all stages but the last.

        Text such as `1.234` or `01/02/2024` is read as it was in training, unless `decimal` or `day_first` is given.
        """
        stream = self.stream(inputs, batch_size, Conventions(decimal=decimal, day_first=day_first))
        out = np.empty((len(stream.names), self.dim), np.float32)
        for positions, x in stream.batches:
            out[positions] = x
        return out

    def predict(
        self,
        inputs: Inputs,
        batch_size: int = 256,
        *,
        keep: Sequence[str] = (),
        decimal: Mark = None,
        day_first: bool | None = None,
    ) -> pd.DataFrame:
        """One row for each input: `prediction`, `class` and `score`, each prefixed `<task>.` if there are several.

        Of two classes, `prediction` is 0 or 1 and `score` is that of 1. Of more, they are the likeliest class and
        its probability. A clustering model gives `cluster` and `confidence` instead. A head with a certificate adds
        `probability`, the outcome's calibrated one. `keep` names columns of a table to copy, such as an id.
        """
        if not self.last.columns:
            raise UserError("This model has no probe, because it had no label. Add one: ccl eval RUN data.label=COLUMN")
        stream = self.stream(inputs, batch_size, Conventions(decimal=decimal, day_first=day_first))
        kept = self._kept(stream, [keep] if isinstance(keep, str) else keep)
        columns: list[Any] = [np.empty(0) for _ in self.last.columns]
        for positions, x in stream.batches:
            for number, answers in enumerate(self.last(x)):
                if not len(columns[number]):
                    columns[number] = np.empty(len(stream.names), answers.dtype)
                columns[number][positions] = answers
        named = {stream.key: stream.names} | kept | dict(zip(self.last.columns, columns, strict=True))
        return pd.DataFrame(named, index=inputs.index if isinstance(inputs, pd.DataFrame) else None)

    def stream(self, inputs: Inputs, batch_size: int = 256, conventions: Conventions | None = None) -> Stream:
        """`embed`, a batch at a time."""
        if batch_size < 1:
            raise UserError(f"The batch size cannot be {batch_size}. Use 1 or more.")
        with with_settings_named(lambda key: key):
            stream = self.first.stream(inputs, batch_size, conventions or Conventions())
        return replace(stream, batches=((positions, _through(self.middle, x)) for positions, x in stream.batches))

    def after_encoder(self, x: Matrix) -> Matrix:
        """The embeddings that `embed` gives, from the encoder's output [n, dim]."""
        return _through(self.middle[[stage.kind for stage in self.middle].index(EncoderStage.kind) + 1 :], x)

    def save(self, folder: PathLike) -> None:
        """Write the files that `load` reads."""
        write_stages(self.stages, Path(folder))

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

    def _kept(self, stream: Stream, names: Sequence[str]) -> dict[str, Any]:
        kept = {}
        for name in names:
            if stream.table is None:
                raise UserError(f"Images have no column {name!r} to keep. Join your own table on the column `file`.")
            if name in (stream.key, *self.last.columns):
                raise UserError(f"The output has a column {name!r} of its own. Rename yours to keep it.")
            kept[name] = stream.table[stream.table.require(name, "to keep")].array
        return kept

    def __repr__(self) -> str:
        return "\n".join(filter(None, (stage.describe() for stage in self.stages)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the stages' states and not their objects, so that later releases can read it."""
        return _unpickle, ([vars(stage.state()) for stage in self.stages],)


def _through(stages: Iterable[Transform], x: Matrix) -> Matrix:
    for stage in stages:
        x = stage(x)
    return x


def _unpickle(states: list[dict[str, Any]]) -> Model:
    return Model(restore([State(**state) for state in states], trust_code=True))  # a pickle can run code anyway
