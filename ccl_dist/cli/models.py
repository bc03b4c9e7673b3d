"""Commands that hand a model over and apply it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from ccl_dist.cli.arguments import DayFirst, Decimal, Encoding, Run, TrustCode, keys_as_flags
from ccl_dist.core.console import log
from ccl_dist.core.outputs import refuse_overwriting, starts_with
from ccl_dist.core.run_folder import CONTENTS, RunFolder

commands = Typer()
ModelFolder = Annotated[Path, Argument(metavar="RUN_OR_EXPORT", help="A finished run, or an export.")]
Input = Annotated[Path, Argument(metavar="INPUT", help="A table; or an image, or a folder, archive or sheet of them.")]
BatchSize = Annotated[int, Option(min=1, help="Rows or images encoded at a time.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 and so on, or auto.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Go on without images that cannot be read, and list them.")]
Folder = Annotated[Path | None, Option(help="Where a sheet's images lie, if not beside it.")]
FileColumn = Annotated[str | None, Option(help="The column of a sheet that names the images, if it is unclear.")]


@commands.command()
def export(
    run: Run,
    out: Annotated[Path, Option(help="The folder to write.")],
    library: Annotated[
        Literal["transformers", "timm"] | None,
        Option("--format", help="Write the network as its own library opens it. Default: ccl-dist's format."),
    ] = None,
    trust_code: TrustCode = False,
    onnx: Annotated[bool, Option("--onnx", help="Add model.onnx, which needs neither torch nor ccl-dist.")] = False,
) -> None:
    """Write a run's weights, preprocessing and model card to a folder of their own."""
    from ccl_dist.runs.exporting import export_run

    export_run(run, out, library, trust_code, onnx)
    log.info("Exported to %s; see its README.md", out)


@commands.command()
def embed(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="A .npy file to write, or a table.")],
    batch_size: BatchSize = 256,
    device: Device = "cpu",
    skip_bad: SkipBad = False,
    folder: Folder = None,
    file_column: FileColumn = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
) -> None:
    """Encode new rows or images, in input order."""
    from ccl_dist.model.answers import NPY_START, companions, frame_of_embeddings, write_embeddings
    from ccl_dist.model.model import load
    from ccl_dist.model.stage import Reading
    from ccl_dist.tables.table import Conventions
    from ccl_dist.tables.writing import write_table

    if is_array := out.suffix.lower() == ".npy":
        refuse_overwriting(out, starts_with(NPY_START), _sources(model, inputs))
    else:
        _refuse_as_table(out, _sources(model, inputs), ".npy")
    loaded = load(model, trust_code=trust_code, device=device)
    for path, is_ours in companions(out).items() if is_array and loaded.first.kind == "images" else ():
        refuse_overwriting(path, is_ours, _sources(model, inputs))
    conventions = Conventions(decimal=decimal, day_first=_truth(day_first))
    with keys_as_flags():
        reading = Reading(batch_size, conventions, skip_bad, folder, file_column, encoding)
        stream = loaded.stream(inputs, reading, progress=True)
    if is_array:
        write_embeddings(stream, loaded.dim, out)
    else:
        write_table(frame_of_embeddings(stream, loaded.dim), out)
    log.info("Wrote %s embeddings of size %d to %s", f"{len(stream.names) - len(stream.skipped):,}", loaded.dim, out)


@commands.command()
def predict(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="A .csv, .tsv, .parquet or .xlsx file to write.")],
    batch_size: BatchSize = 256,
    keep: Annotated[list[str] | None, Option(help="A column to copy, such as an id. Repeat it for more.")] = None,
    device: Device = "cpu",
    skip_bad: SkipBad = False,
    folder: Folder = None,
    file_column: FileColumn = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
) -> None:
    """Predict for new rows or images, in input order."""
    from ccl_dist.model.model import load
    from ccl_dist.tables.writing import write_table

    _refuse_as_table(out, _sources(model, inputs))
    loaded = load(model, trust_code=trust_code, device=device)
    with keys_as_flags():
        frame = loaded.predict(
            inputs,
            batch_size,
            keep=keep or (),
            progress=True,
            skip_bad=skip_bad,
            folder=folder,
            file_column=file_column,
            decimal=decimal,
            day_first=_truth(day_first),
            encoding=encoding,
        )
    write_table(frame, out)
    skipped = frame["error"].count() if skip_bad else 0
    log.info("Wrote %s predictions to %s", f"{len(frame) - skipped:,}", out)
    if skipped:
        log.warning("%s image(s) were skipped. Their rows have no answers, and `error` says why.", f"{skipped:,}")


def _sources(model: Path, inputs: Path) -> list[Path | None]:
    """The files that a command reads, and those of a run: what it was trained on, and its own answers."""
    if not (run := RunFolder(model)).exists():
        return [inputs]
    return [inputs, run.config().data.path, run.config().data.sheet, *(model / name for name in CONTENTS)]


def _refuse_as_table(out: Path, sources: list[Path | None], *other_suffixes: str) -> None:
    from ccl_dist.model.answers import are_answers
    from ccl_dist.tables.writing import has_columns, refuse_unknown_suffix

    refuse_unknown_suffix(out, *other_suffixes)
    refuse_overwriting(out, has_columns(are_answers), sources)


def _truth(word: str | None) -> bool | None:
    return None if word is None else word == "true"
