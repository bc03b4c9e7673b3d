"""`ccl embed` and `ccl predict`: the ranks answer a part of the inputs each, and rank 0 puts the parts in order."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

from ccl_dist.core.archives import FileReader
from ccl_dist.core.config import TrainConfig
from ccl_dist.core.console import log, progress
from ccl_dist.core.errors import UserError
from ccl_dist.core.run_folder import CONTENTS, RunFolder
from ccl_dist.core.storage import sha256, write_bytes, write_csv
from ccl_dist.data.listing import write_arrow
from ccl_dist.model import answer_files
from ccl_dist.model.answers import ERROR, frame_of_answers, in_order, kept_columns
from ccl_dist.model.files import DESCRIPTION
from ccl_dist.model.model import Model, load
from ccl_dist.model.stage import Opened, Reading
from ccl_dist.model.table_files import as_arrow, refuse_too_many_rows, write_table
from ccl_dist.nn import distributed
from ccl_dist.runs.answer_parts import Parts, folder_of_parts, holding
from ccl_dist.runs.ranks import default_threads, joined, leave, local_gpu
from ccl_dist.runs.stopping import StopRequest, stoppable

TIMEOUT = 4 * 3600
"""The ranks wait while rank 0 lists the inputs."""
EMBEDDING = "embedding"


@dataclass
class Job:
    kind: Literal["embeddings", "predictions"]
    model: Path
    inputs: Path
    out: Path
    reading: Reading
    keep: list[str]
    device: str
    trust_code: bool

    def run(self) -> None:
        """Under a launcher, every rank calls it."""
        with (
            stoppable(TrainConfig().max_requeues, lambda: f"before {self.out} was whole") as stop,
            joined(self.out.absolute().parent, use_cuda=False, timeout=TIMEOUT) as ranks,
            ExitStack() as held,
        ):
            if ranks > 1:
                self._take_a_share_of_the_node()
            self._loaded = distributed.together(self._load)
            shared, parts, lacking = distributed.on_main(lambda: self._plan(held))
            self._answer(shared, parts, lacking, stop)
            is_main = distributed.is_main()
            if ranks > 1:
                leave()
            if is_main:
                self._write(parts)

    def _take_a_share_of_the_node(self) -> None:
        commands = distributed.all_objects((self.kind, self.model, self.inputs, self.out))
        distributed.together(lambda: _refuse_unlike(commands))
        torch.set_num_threads(default_threads())
        if self.device in ("cuda", "auto") and torch.cuda.is_available():
            self.device = str(local_gpu())

    def _load(self) -> Model:
        answer_files.refuse_as_output(self.out, self.kind == "embeddings", self._sources())
        model = load(self.model, trust_code=self.trust_code, device=self.device)
        if self.kind == "predictions":
            model.refuse_without_probe()
        return model

    def _plan(self, held: ExitStack) -> tuple[Opened, Parts, list[int]]:
        """On rank 0: read or list the inputs, and refuse whatever would stop the output from being written."""
        self._opened = opened = self._loaded.open(self.inputs, replace(self.reading, wants_columns=bool(self.keep)))
        own = ["row", opened.key] if self._writes_array else [opened.key, *self._columns]
        self._kept = {name: as_arrow(cells) for name, cells in kept_columns(opened.table, self.keep, own).items()}
        refuse_too_many_rows(self.out, len(opened))
        for path in [*self._companions, *self._inherited_names.values()]:
            answer_files.refuse_as_companion(path, self.out, self._sources())

        held.enter_context(holding(folder := folder_of_parts(self.out)))
        parts = Parts.of(opened, self.reading.batch_size, folder, f"{self.kind} {sha256(self.model / DESCRIPTION)}")
        for stale in {*folder.glob("*.arrow"), *folder.glob(".*.partial")} - set(parts.paths):
            stale.unlink()
        lacking = parts.lacking()
        if len(lacking) < len(parts.paths):
            log.info("Resuming, with %d of %d parts done", len(parts.paths) - len(lacking), len(parts.paths))
        return replace(opened, table=None), parts, lacking  # type: ignore[type-var]

    def _answer(self, opened: Opened, parts: Parts, lacking: list[int], stop: StopRequest) -> None:
        """The ranks meet after each part, so that a failure on one ends all."""
        ranks, left = distributed.world_size(), sum(len(parts.positions[number]) for number in lacking)

        def answer(numbers: list[int]) -> None:
            for number in numbers[distributed.rank() :: ranks]:
                write_arrow(parts.paths[number], self._answers(opened.take(parts.positions[number]), files))

        with FileReader() as files, progress("Encoding", len(opened), len(opened) - left) as advance:
            for start in range(0, len(lacking), ranks):
                numbers = lacking[start : start + ranks]
                distributed.together(lambda: answer(numbers))  # noqa: B023
                advance(count=sum(len(parts.positions[number]) for number in numbers))
                stop.note_progress()

    def _answers(self, part: Opened, files: FileReader) -> pa.Table:
        model = self._loaded
        stream = model.stream(part, replace(self.reading, files=files))
        if self.kind == "embeddings":
            columns = {EMBEDDING: answer_files.as_column(in_order(stream, (model.dim,)))}
        else:
            frame = frame_of_answers(stream, model.last, keep=(), lists_errors=True)
            examples = model.last.answers(np.zeros((1, model.dim), np.float32))  # a part may have no answer to tell by
            kinds = {name: pa.array(each).type for name, each in zip(model.last.columns, examples, strict=True)}
            columns = {
                name: pa.array(frame[name].astype(object), kind, from_pandas=True) for name, kind in kinds.items()
            }
        errors = pa.array([stream.skipped.get(position) for position in range(len(part))], pa.string())
        return pa.table(columns | {ERROR: errors})

    def _write(self, parts: Parts) -> None:
        skipped = {
            rows.start + int(row): answers[ERROR][row].as_py()
            for rows, answers in parts.in_input_order([ERROR])
            for row in np.flatnonzero(answers[ERROR].is_valid())
        }
        if skipped and not self.reading.skip_bad:  # they were skipped before the command was cut short
            raise UserError(f"{skipped[min(skipped)]} To go on without bad images, pass --skip-bad.", code="bad-image")
        if self._writes_array:
            self._write_array(parts, skipped)
        else:
            write_table(
                (self._named(rows, self._in_columns(answers)) for rows, answers in parts.in_input_order()), self.out
            )
        size = f" of size {self._loaded.dim}" * (self.kind == "embeddings")
        log.info("Wrote %s %s%s to %s", f"{len(self._opened) - len(skipped):,}", self.kind, size, self.out)
        if skipped and self.kind == "predictions":
            log.warning(
                "%s image(s) were skipped. Their rows have no answers, and `error` says why.", f"{len(skipped):,}"
            )

    def _write_array(self, parts: Parts, skipped: dict[int, str]) -> None:
        opened, out = self._opened, self.out
        embeddings = (answer_files.as_matrix(answers[EMBEDDING]) for _, answers in parts.in_input_order())
        answer_files.write_array(embeddings, (len(opened), self._loaded.dim), out)
        for source, copy in self._inherited_names.items():
            write_bytes(copy, source.read_bytes())
        if self._companions:
            write_table(self._listing(parts), listing := answer_files.names_beside(out, opened.key))
            log.info("%s says what each row is", listing)
        if skipped:
            lines = ((row, opened.names(slice(row, row + 1))[0].as_py(), error) for row, error in skipped.items())
            write_csv(faults := answer_files.skipped_beside(out), ["row", "file", ERROR], lines)
            log.warning("%s image(s) were skipped. Their rows are NaN, and %s lists them.", len(skipped), faults)

    def _listing(self, parts: Parts) -> Iterator[pa.Table]:
        for rows, _ in parts.in_input_order([ERROR]):
            named = self._named(rows, {})
            yield named if self._opened.key == "row" else named.add_column(0, "row", [np.arange(rows.start, rows.stop)])

    def _named(self, rows: slice, answers: dict[str, Any]) -> pa.Table:
        kept = {name: cells[rows] for name, cells in self._kept.items()}
        return pa.table({self._opened.key: self._opened.names(rows)} | kept | answers)

    def _in_columns(self, answers: pa.Table) -> dict[str, Any]:
        if self.kind == "predictions":
            return {name: answers[name] for name in self._columns}
        columns = zip(self._columns, answer_files.as_matrix(answers[EMBEDDING]).T, strict=True)
        return {name: pa.array(values, from_pandas=True) for name, values in columns}

    @property
    def _columns(self) -> list[str]:
        if self.kind == "embeddings":
            return [f"{EMBEDDING}{number}" for number in range(self._loaded.dim)]
        return [*self._loaded.last.columns, *[ERROR] * self.reading.skip_bad]

    @property
    def _writes_array(self) -> bool:
        return answer_files.is_array(self.out)

    @property
    def _companions(self) -> list[Path]:
        """The files that may be written beside an array."""
        key = self._opened.key
        if not self._writes_array or (key == "row" and not self.keep):
            return []
        return [answer_files.names_beside(self.out, key), *[answer_files.skipped_beside(self.out)] * (key == "file")]

    @property
    def _inherited_names(self) -> dict[Path, Path]:
        """Embeddings of embeddings have the same rows. These are the files that name those, and their copies."""
        if not (self._writes_array and answer_files.is_array(self.inputs)):
            return {}
        pairs = (
            [answer_files.names_beside(array, key) for array in (self.inputs, self.out)] for key in ("file", "row")
        )
        return {source: copy for source, copy in pairs if source.is_file()}

    def _sources(self) -> list[Path | None]:
        """The files that the command reads, and those of a run: what it was trained on, and its own answers."""
        if not (run := RunFolder(self.model)).exists():
            return [self.inputs]
        data = run.config().data
        return [self.inputs, data.path, *data.sheet, *(self.model / name for name in CONTENTS)]


def _refuse_unlike(commands: list[Any]) -> None:
    if len(set(commands)) > 1:
        raise UserError(
            "The processes of this job have different models, inputs or outputs, so they cannot share one command. "
            "Give them the same, or start each with an srun of its own.",
            code="ranks-differ",
        )
