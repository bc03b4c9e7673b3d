"""`ccl embed` and `ccl predict`: the ranks answer a part of the inputs each, and rank 0 puts the parts in order.

An input's answers are its embedding or its predictions. Each part's answers go to a file of their own, as
`answer_parts.py` describes. The inputs are "opened" once they are listed or parsed, but not yet encoded. Their `key` is
the heading of the output's column that names them: `file` for images, and `row` for the positions in a table.

The output is a table, or else an array in a .npy file. An array has no names, so tables beside it, its companions, say
what each row is.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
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
from ccl_dist.model.stage import BatchStream, Opened, Reading
from ccl_dist.model.table_files import as_arrow, refuse_too_many_rows, write_table
from ccl_dist.nn import distributed
from ccl_dist.runs.answer_parts import Parts, folder_of_parts, holding
from ccl_dist.runs.ranks import default_threads, joined, leave, local_gpu
from ccl_dist.runs.stopping import StopRequest, stoppable

TIMEOUT = 4 * 3600
"""The seconds that a collective may take. They are many, because the ranks wait while rank 0 lists the inputs."""
EMBEDDING = "embedding"


@dataclass
class Job:
    """One `ccl embed` or `ccl predict` command. If it is cut short, the same command resumes it."""

    kind: Literal["embeddings", "predictions"]
    model: Path
    inputs: Path
    out: Path
    reading: Reading
    """The options for reading the inputs, such as the batch size and whether to skip bad images."""
    keep: list[str]
    """The columns of the input to copy to the output."""
    device: str
    trust_code: bool

    def run(self) -> None:
        """Answer the inputs, and write the output. Under a launcher, every rank calls this."""
        with (
            stoppable(TrainConfig().max_requeues, lambda: f"before {self.out} was whole") as stop,
            joined(self.out.absolute().parent, use_cuda=False, timeout=TIMEOUT) as ranks,
            ExitStack() as held,
        ):
            if ranks > 1:
                self._take_a_share_of_the_node()
            self._loaded = distributed.together(self._load)
            opened, parts, lacking = distributed.on_main(lambda: self._plan(held))
            self._answer(opened, parts, lacking, stop)
            is_main = distributed.is_main()
            if ranks > 1:
                leave()
            if is_main:
                self._write(parts)

    def _take_a_share_of_the_node(self) -> None:
        """Check that all ranks have the same command, and take this rank's threads and GPU."""
        commands = distributed.all_objects((self.kind, self.model, self.inputs, self.out))
        distributed.together(lambda: _refuse_unlike(commands))
        torch.set_num_threads(default_threads())
        if self.device in ("cuda", "auto") and torch.cuda.is_available():
            self.device = str(local_gpu())

    def _load(self) -> Model:
        """Load the model. Refuse an output that must not be written, and predictions from a model that makes none."""
        answer_files.refuse_as_output(self.out, may_be_array=self.kind == "embeddings", sources=self._sources())
        model = load(self.model, trust_code=self.trust_code, device=self.device)
        if self.kind == "predictions":
            model.refuse_without_probe()
        return model

    def _plan(self, held: ExitStack) -> tuple[Opened, Parts, list[int]]:
        """On rank 0, read or list the inputs, and refuse whatever would stop the output from being written.

        It also locks the folder of parts until `held` is closed, and deletes any files there that are not this job's.

        Returns what all ranks need: the inputs without their table, the parts, and the numbers of those still to do.
        """
        opened = self._loaded.open(self.inputs, replace(self.reading, wants_columns=bool(self.keep)))
        self._opened = opened
        output_columns = ["row", opened.key] if self._writes_array else [opened.key, *self._columns]
        kept = kept_columns(opened.table, self.keep, output_columns)
        self._kept = {name: as_arrow(cells) for name, cells in kept.items()}
        refuse_too_many_rows(self.out, len(opened))
        for path in [*self._companions, *self._inherited_names.values()]:
            answer_files.refuse_as_companion(path, self.out, self._sources())

        folder = folder_of_parts(self.out)
        held.enter_context(holding(folder))
        identity = f"{self.kind} {sha256(self.model / DESCRIPTION)}"  # that file has the checksums of the weights
        parts = Parts.of(opened, self.reading.batch_size, folder, model=identity)
        for stale in {*folder.glob("*.arrow"), *folder.glob(".*.partial")} - set(parts.paths):
            stale.unlink()
        lacking = parts.lacking()
        if len(lacking) < len(parts.paths):
            log.info("Resuming, with %d of %d parts done", len(parts.paths) - len(lacking), len(parts.paths))
        return replace(opened, table=None), parts, lacking  # type: ignore[type-var]

    def _answer(self, opened: Opened, parts: Parts, lacking: list[int], stop: StopRequest) -> None:
        """Write the `lacking` parts, one on each rank at a time. The ranks meet in between, so a failure ends all."""
        ranks = distributed.world_size()
        done = len(opened) - parts.count_inputs(lacking)

        def answer_own_part(numbers: list[int]) -> None:
            """Of the parts with these `numbers`, rank r takes the rth. In the last round, some ranks may get none."""
            if distributed.rank() < len(numbers):
                number = numbers[distributed.rank()]
                write_arrow(parts.paths[number], self._answers(opened.take(parts.positions[number]), files))

        with FileReader() as files, progress("Encoding", len(opened), done) as advance:
            for start in range(0, len(lacking), ranks):
                numbers = lacking[start : start + ranks]
                distributed.together(partial(answer_own_part, numbers))
                advance(count=parts.count_inputs(numbers))
                stop.note_progress()

    def _answers(self, part: Opened, files: FileReader) -> pa.Table:
        """Return a row for each input of the part: its answers, and why it was skipped if it was."""
        model = self._loaded
        stream = model.stream(part, replace(self.reading, files=files))
        if self.kind == "embeddings":
            columns = {EMBEDDING: answer_files.as_column(in_order(stream, (model.dim,)))}
        else:
            columns = _predictions(model, stream)
        errors = pa.array([stream.skipped.get(position) for position in range(len(part))], pa.string())
        return pa.table(columns | {ERROR: errors})

    def _write(self, parts: Parts) -> None:
        """Join the parts into the output file. Refuse if they lack any image, unless bad ones are to be skipped."""
        skipped = _skipped_in(parts)
        if skipped and not self.reading.skip_bad:  # they were skipped before the command was cut short
            raise UserError(f"{skipped[min(skipped)]} To go on without bad images, pass --skip-bad.", code="bad-image")
        if self._writes_array:
            self._write_array(parts, skipped)
        else:
            tables = (self._named(rows, self._in_columns(answers)) for rows, answers in parts.in_input_order())
            write_table(tables, self.out)
        size = f" of size {self._loaded.dim}" if self.kind == "embeddings" else ""
        log.info("Wrote %s %s%s to %s", f"{len(self._opened) - len(skipped):,}", self.kind, size, self.out)
        if skipped and self.kind == "predictions":
            log.warning(
                "%s image(s) were skipped. Their rows have no answers, and `error` says why.", f"{len(skipped):,}"
            )

    def _write_array(self, parts: Parts, skipped: dict[int, str]) -> None:
        """Write the .npy file, and beside it the tables that name its rows and the skipped images."""
        opened = self._opened
        embeddings = (answer_files.as_matrix(answers[EMBEDDING]) for _, answers in parts.in_input_order())
        answer_files.write_array(embeddings, (len(opened), self._loaded.dim), self.out)
        for source, copy in self._inherited_names.items():  # the rows are the input array's, and so are their names
            write_bytes(copy, source.read_bytes())
        if self._companions:
            names_path = answer_files.names_beside(self.out, opened.key)
            write_table(self._listing(parts), names_path)
            log.info("%s says what each row is", names_path)
        if skipped:
            skipped_path = answer_files.skipped_beside(self.out)
            lines = ((row, opened.names(slice(row, row + 1))[0].as_py(), error) for row, error in skipped.items())
            write_csv(skipped_path, ["row", "file", ERROR], lines)
            log.warning("%s image(s) were skipped. Their rows are NaN, and %s lists them.", len(skipped), skipped_path)

    def _listing(self, parts: Parts) -> Iterator[pa.Table]:
        """Yield the table that says what each row of the array is, a slice at a time."""
        for rows, _ in parts.in_input_order([ERROR]):
            named = self._named(rows, {})
            yield named if self._opened.key == "row" else named.add_column(0, "row", [np.arange(rows.start, rows.stop)])

    def _named(self, rows: slice, answers: dict[str, Any]) -> pa.Table:
        """Put the names of these `rows` and their kept columns in front of their `answers`."""
        kept = {name: cells[rows] for name, cells in self._kept.items()}
        return pa.table({self._opened.key: self._opened.names(rows)} | kept | answers)

    def _in_columns(self, answers: pa.Table) -> dict[str, Any]:
        """Turn stored answers into the output's columns. An embedding gets a column for each dimension."""
        if self.kind == "predictions":
            return {name: answers[name] for name in self._columns}
        columns = zip(self._columns, answer_files.as_matrix(answers[EMBEDDING]).T, strict=True)
        return {name: pa.array(values, from_pandas=True) for name, values in columns}

    @property
    def _columns(self) -> list[str]:
        """The names of the output's columns that hold answers."""
        if self.kind == "embeddings":
            return [f"{EMBEDDING}{number}" for number in range(self._loaded.dim)]
        columns = self._loaded.last.columns
        return [*columns, ERROR] if self.reading.skip_bad else columns

    @property
    def _writes_array(self) -> bool:
        return answer_files.is_array(self.out)

    @property
    def _companions(self) -> list[Path]:
        """The files that may be written beside an array. A table's rows need none, unless columns are kept."""
        key = self._opened.key
        if not self._writes_array or (key == "row" and not self.keep):
            return []
        paths = [answer_files.names_beside(self.out, key)]
        if key == "file":
            paths.append(answer_files.skipped_beside(self.out))
        return paths

    @property
    def _inherited_names(self) -> dict[Path, Path]:
        """If the input and the output are both arrays, the input's companions, each with the path to copy it to."""
        if not (self._writes_array and answer_files.is_array(self.inputs)):
            return {}
        copies = {}
        for key in ("file", "row"):
            source = answer_files.names_beside(self.inputs, key)
            if source.is_file():
                copies[source] = answer_files.names_beside(self.out, key)
        return copies

    def _sources(self) -> list[Path | None]:
        """List the files that must not be overwritten: the inputs and, if the model is a run, its data and results."""
        run = RunFolder(self.model)
        if not run.exists():
            return [self.inputs]
        data = run.config().data
        return [self.inputs, data.path, *data.sheet, *(self.model / name for name in CONTENTS)]


def _predictions(model: Model, stream: BatchStream) -> dict[str, pa.Array]:
    """Return the model's answers to the stream as Arrow columns, whose types are the same in every part."""
    frame = frame_of_answers(stream, model.last, keep=(), lists_errors=True)
    # The types come from a made-up row, since all inputs of this part may have been skipped.
    examples = model.last.answers(np.zeros((1, model.dim), np.float32))
    return {
        name: pa.array(frame[name].astype(object), pa.array(example).type, from_pandas=True)
        for name, example in zip(model.last.columns, examples, strict=True)
    }


def _skipped_in(parts: Parts) -> dict[int, str]:
    """Return the error of each skipped input, by its position."""
    skipped = {}
    for rows, answers in parts.in_input_order([ERROR]):
        for row in np.flatnonzero(answers[ERROR].is_valid()):
            skipped[rows.start + int(row)] = answers[ERROR][row].as_py()
    return skipped


def _refuse_unlike(commands: list[Any]) -> None:
    """Refuse to go on unless the `commands`, one from each rank, are all the same."""
    if len(set(commands)) > 1:
        raise UserError(
            "The processes of this job have different models, inputs or outputs, so they cannot share one command. "
            "Give them the same, or start each with an srun of its own.",
            code="ranks-differ",
        )
