"""Commands that hand a model over and apply it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from ccl_dist.cli.arguments import DayFirst, Decimal, Encoding, Run, TrustCode, keys_as_flags
from ccl_dist.core.console import log

if TYPE_CHECKING:  # it loads torch, which `ccl --help` should not wait for
    from ccl_dist.model.stage import Reading

commands = Typer()
ModelFolder = Annotated[Path, Argument(metavar="RUN_OR_EXPORT", help="A finished run, or an export.")]
Input = Annotated[Path, Argument(metavar="INPUT", help="A table; or an image, or a folder, archive or sheet of them.")]
BatchSize = Annotated[int, Option(min=1, help="Rows or images encoded at a time.")]
Keep = Annotated[list[str] | None, Option(help="A column to copy, such as an id. Repeat it for more.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 and so on, or auto. Under a launcher, cuda is the rank's own.")]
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
    keep: Keep = None,
    device: Device = "cpu",
    skip_bad: SkipBad = False,
    folder: Folder = None,
    file_column: FileColumn = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
) -> None:
    """Encode new rows or images, in input order. Ranks share the work, and the same command again resumes it."""
    from ccl_dist.runs.answering import Job

    reading = _reading(batch_size, skip_bad, folder, file_column, encoding, decimal, day_first)
    with keys_as_flags():
        Job("embeddings", model, inputs, out, reading, keep or [], device, trust_code).run()


@commands.command()
def predict(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="A .csv, .tsv, .parquet or .xlsx file to write.")],
    batch_size: BatchSize = 256,
    keep: Keep = None,
    device: Device = "cpu",
    skip_bad: SkipBad = False,
    folder: Folder = None,
    file_column: FileColumn = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
) -> None:
    """Predict for new rows or images, in input order. Ranks share the work, and the same command again resumes it."""
    from ccl_dist.runs.answering import Job

    reading = _reading(batch_size, skip_bad, folder, file_column, encoding, decimal, day_first)
    with keys_as_flags():
        Job("predictions", model, inputs, out, reading, keep or [], device, trust_code).run()


def _reading(
    batch_size: int,
    skip_bad: bool,
    folder: Path | None,
    file_column: str | None,
    encoding: str | None,
    decimal: str | None,
    day_first: str | None,
) -> "Reading":
    from ccl_dist.model.stage import Reading
    from ccl_dist.tables.table import Conventions

    conventions = Conventions(decimal=decimal, day_first=None if day_first is None else day_first == "true")
    return Reading(batch_size, conventions, skip_bad, folder, file_column, encoding)
