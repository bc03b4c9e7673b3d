"""A finished model, which applies its stages to new rows or images.

The `first` stage turns the inputs into numbers, the `middle` ones turn those into embeddings, and the `last` one turns
those into predictions. `stage.py` defines them, and also `Reading`, which holds the options for reading inputs.
"""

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
    """Load the model in an export, or in the folder of a finished run.

    Args:
        path: The folder that `ccl export` or `Model.save` wrote, or the `out` of a run.
        trust_code: A model with a user's own encoder names the code to import. That is refused unless this is true.
        device: Where the networks compute, unless a call names another device: `cpu`, `cuda`, `cuda:1` and so on, or
            `auto` for a GPU if there is one.

    Returns:
        The model, with its preprocessing and any classifiers.

    Raises:
        UserError: If the folder holds no model, a damaged one or an unfinished run.

    Example:
        With the files of `python -m tools.synthetic`, and after
        `ccl train table data.path=loans.csv data.sensitive=sex data.label=repaid out=run`::

            from ccl_dist import load

            model = load("run")
            embeddings = model.embed("new.csv")
    """
    run = RunFolder(Path(path))
    if run.exists():
        # Refuse an unfinished run, whose model files may be an earlier command's, under other settings.
        RunFolder.finished_at(run.path)
    return Model(read_stages(Path(path), trust_code), usable_device(device))


class Model:
    """A trained model with its preprocessing, as `load` returns it. Printing it lists its stages.

    A table model takes a DataFrame, an array or a table file. An image model takes a path, bytes, a PIL image, an array
    or a tensor, or any iterable of those; a folder or archive, in the order of its names; or a sheet. Neither needs a
    label, or the attribute unless that was an input.

    The examples below use the `model` from the example of `load`.
    """

    def __init__(self, stages: Sequence[Stage], device: Device = "cpu") -> None:
        first, *middle, last = stages
        assert isinstance(first, Preprocess) and isinstance(last, Predictor)
        self.first = first
        self.last = last
        self.middle = with_erased_codes([stage for stage in middle if isinstance(stage, Transform)])
        self.stages = list(stages)
        self.device = device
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
        """Compute the embeddings of rows or images. They are the output of all stages but the classifiers.

        Args:
            inputs: The rows or images, in any of the forms that `Model` lists.
            batch_size: How many inputs are encoded at a time.
            device: Where the networks compute. By default, where `load` was told.
            progress: Whether to show a progress bar.
            skip_bad: Whether to go on when an image cannot be read. It is then named in a warning, and its row is NaN.
            folder: Where a sheet's images lie. By default, in the sheet's own folder.
            file_column: The column of a sheet that names the images. By default, the one that fits.
            decimal: `point` or `comma`, for text such as `1.234`. By default, it is read as it was in training.
            day_first: Whether a date such as `01/02/2024` starts with the day. By default, as in training.
            encoding: The encoding of a text file that is not Unicode. By default, that of the training file.

        Returns:
            A float32 array [n, dim], in the order of the inputs.

        Example:
            >>> model.embed("new.csv").shape == (4000, model.dim)
            True
        """
        reading = Reading(
            batch_size=batch_size,
            conventions=Conventions(decimal=decimal, day_first=day_first),
            skip_bad=skip_bad,
            folder=Path(folder) if folder else None,
            file_column=file_column,
            encoding=encoding,
        )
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
        """Classify or cluster rows or images. The arguments that are not listed here are those of `embed`.

        Args:
            inputs: The rows or images, in any of the forms that `Model` lists.
            keep: Columns of the input to copy to the result, such as an id.
            skip_bad: Whether to go on when an image cannot be read. This adds the column `error`, which says why a
                row has no answers.

        Returns:
            A DataFrame with one row for each input, in order. Its first column, `row` or `file`, names the input.
            The answers follow any kept columns, each prefixed `<task>.` if there are several tasks.

            - `prediction`: 0 or 1 if there are two classes, and otherwise the winning class.
            - `class`: the name of the predicted class.
            - `score`: that of class 1 if there are two classes, and otherwise the winner's.
            - `probability`: only under constraints, where the score merely ranks. It is the calibrated probability
              of the outcome.

            A clustering model gives `cluster` and `confidence` instead.

        Raises:
            UserError: If the model was made without a label, and so has no classifier.

        Example:
            >>> list(model.predict("new.csv", keep=["age"]).columns)
            ['row', 'age', 'prediction', 'class', 'score']
        """
        self.refuse_without_probe()
        reading = Reading(
            batch_size=batch_size,
            conventions=Conventions(decimal=decimal, day_first=day_first),
            skip_bad=skip_bad,
            folder=Path(folder) if folder else None,
            file_column=file_column,
            encoding=encoding,
            wants_columns=bool(keep),
        )
        stream = self.stream(inputs, reading, device, progress)
        frame = frame_of_answers(stream, self.last, [keep] if isinstance(keep, str) else keep, lists_errors=skip_bad)
        if isinstance(inputs, pd.DataFrame):
            frame.index = inputs.index
        return frame

    def stream(
        self, inputs: Inputs | Opened, reading: Reading, device: Device | None = None, progress: bool = False
    ) -> BatchStream:
        """Return the embeddings as a stream, which computes each batch when it is read."""
        stages: list[Callable[[Matrix], Matrix]] = [self.first, *self._middle_on(device or self.device)]
        with with_settings_named(lambda key: key):  # errors then name the argument `encoding`, not `data.encoding`
            stream = self.first.stream(inputs, self._with_certificate(reading))
        batches = _with_progress(stream) if progress else stream.batches
        return replace(stream, batches=((positions, _through(stages, x)) for positions, x in batches))

    def open(self, path: Path, reading: Reading) -> Opened:
        """Read or list the inputs at `path`, so that any part of them can be given to `stream`."""
        return self.first.open(path, self._with_certificate(reading))

    def to_torch(self) -> WholeModel:
        """Copy all stages into one torch module, which is on the CPU, in eval mode and frozen.

        Returns:
            A module that takes what `prepare` gives, and returns a dict of tensors: `embedding` [n, dim], and [n] for
            each numeric column of `predict`. There a class is given by its position.

        Example:
            >>> module = model.to_torch()
            >>> list(module(model.prepare("new.csv")))
            ['embedding', 'prediction', 'score']
        """
        modules = [stage.to_torch() for stage in (self.first, *self.middle, self.last)]
        return WholeModel(modules).eval().requires_grad_(False)

    def prepare(self, inputs: Inputs) -> torch.Tensor:
        """Turn rows or images into the input of the module that `to_torch` returns.

        Args:
            inputs: The rows or images, in any of the forms that `Model` lists.

        Returns:
            A float32 tensor of encoded rows [n, features], or of square images [n, 3, side, side] in [0, 1].

        Example:
            >>> len(model.prepare("new.csv"))
            4000
        """
        return torch.from_numpy(in_order(self.first.stream(inputs, Reading()), self.first.shape))

    def encode(self, x: Matrix) -> Matrix:
        """Compute the embeddings [n, dim] that `embed` gives, from the first stage's output [n, ...]."""
        return _through(self.middle, x)

    def after_encoder(self, x: Matrix) -> Matrix:
        """Compute the embeddings [n, dim] that `embed` gives, from the encoder's output [n, encoder.dim]."""
        position = [stage.kind for stage in self.middle].index(EncoderStage.kind)
        return _through(self.middle[position + 1 :], x)

    def save(self, folder: PathLike) -> None:
        """Write the files that `load` reads. The folder appears whole or not at all.

        Args:
            folder: A folder that is new, empty or an earlier export. Your own files in an earlier export are kept.

        Example:
            >>> model.save("copy")
            >>> load("copy").dim == model.dim
            True
        """
        with new_export(Path(folder)) as scratch:
            write_stages(self.stages, scratch)

    def refuse_without_probe(self) -> None:
        """Refuse to predict with a model that has neither a classifier nor clusters."""
        if not self.last.columns:
            raise UserError(
                "This model has no probe, because it had no label. Add one: ccl eval RUN data.label=COLUMN",
                code="no-label",
            )

    def find(self, kind: type[S]) -> S | None:
        """Return the first stage of this class, if there is one."""
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    @property
    def dim(self) -> int:
        """The number of dimensions of an embedding."""
        return self.middle[-1].dim

    @property
    def encoder(self) -> Encoder:
        """The encoder's torch module. It takes encoded rows [n, features], or images [n, 3, size, size] in [0, 1]."""
        return next(stage.module for stage in self.stages if isinstance(stage, EncoderStage))

    @property
    def backbone(self) -> Backbone | None:
        """If the model has one, the frozen torch module that takes the images and feeds the encoder."""
        stage = self.find(BackboneStage)
        return stage.module if stage else None

    @property
    def tasks(self) -> dict[str, tuple[str, ...]]:
        """The names of each task's classes. If there are two, the second is the positive one."""
        heads = self.find(Heads)
        return heads.classes if heads else {}

    @property
    def certificates(self) -> dict[str, Certificate]:
        """The certificates of the model's own classifiers, by task. They are about what `predict` returns.

        A task has one if its classifier was fitted within limits such as `eval.max_dp`, so the dict may be empty. They
        say nothing about other classifiers that are fitted on the embeddings: see `certificate` for those.

        Example:
            >>> for task, certificate in model.certificates.items():
            ...     print(task, certificate)
        """
        heads = self.find(Heads)
        return heads.certificates if heads else {}

    @property
    def certificate(self) -> EncoderCertificate | None:
        """The certificate of the embeddings, or None unless `hide.max_dp` was set. It is about what `embed` returns.

        The embeddings are then rounded to a few codes, and the certificate bounds the gap in demographic parity of
        every classifier that anyone fits on them. See `certificates` for those of the model's own classifiers.

        Example:
            >>> if model.certificate:
            ...     print(model.certificate.bound, model.certificate.confidence)
        """
        codes = self.find(Codes)
        return codes.certificate if codes else None

    def _with_certificate(self, reading: Reading) -> Reading:
        """Note in the options whether the model has any certificate, so that warnings can say what it leaves out."""
        return replace(reading, is_certified=bool(self.certificates or self.certificate))

    def _middle_on(self, device: Device) -> list[Transform]:
        """Return the middle stages on `device`. They are copied once, so `encoder` and `backbone` stay on the CPU."""
        if str(device) not in self._by_device:
            self._by_device[str(device)] = [stage.on(usable_device(device)) for stage in self.middle]
        return self._by_device[str(device)]

    def __repr__(self) -> str:
        return "\n".join(filter(None, (stage.describe() for stage in self.stages)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the stages' states and not their objects, so that later releases can read the pickle."""
        return _unpickle, ([vars(stage.state()) for stage in self.stages],)


def _with_progress(stream: BatchStream) -> Iterator[tuple[Any, Matrix]]:
    with console.shown_log(), console.progress("Encoding", stream.count) as advance:
        for positions, x in stream.batches:
            yield positions, x
            advance(count=len(x))


def _through(stages: Iterable[Callable[[Matrix], Matrix]], x: Matrix) -> Matrix:
    """Apply the stages to x, in order."""
    for stage in stages:
        x = stage(x)
    return x


def _unpickle(states: list[dict[str, Any]]) -> Model:
    return Model(restore([State(**state) for state in states], trust_code=True))  # a pickle can run code anyway
