"""The commands that hand a model over and apply it: `export`, `embed` and `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from ccl_dist.cli.arguments import DayFirst, Decimal, Encoding, Run, TrustCode, keys_as_flags
from ccl_dist.core.console import log

if TYPE_CHECKING:  # it loads torch, which `ccl --help` should not wait for
    from ccl_dist.model.stage import Reading

commands = Typer()
ModelFolder = Annotated[Path, Argument(metavar="RUN_OR_EXPORT", help="A finished run, or an export.")]
Input = Annotated[Path, Argument(metavar="INPUT", help="A table, an image, or a folder, archive or sheet of images.")]
BatchSize = Annotated[int, Option(min=1, help="How many rows or images are encoded at a time.")]
Keep = Annotated[list[str] | None, Option(help="A column to copy to the output, such as an id. Repeat it for more.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 and so on, or auto. Under a launcher, cuda is the rank's own.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Skip the images that cannot be read, and list them.")]
Folder = Annotated[Path | None, Option(help="The folder of a sheet's images, if they do not lie beside it.")]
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
    """Write a run's model to a folder of its own. It holds the weights, the preprocessing and a model card."""
    from ccl_dist.runs.exporting import export_run

    export_run(run, out, library, trust_code=trust_code, onnx=onnx)
    log.info("Exported to %s; see its README.md", out)


@commands.command()
def embed(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="A .npy file or a table file to write.")],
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

    reading = _reading(
        batch_size=batch_size,
        skip_bad=skip_bad,
        folder=folder,
        file_column=file_column,
        encoding=encoding,
        decimal=decimal,
        day_first=day_first,
    )
    with keys_as_flags():
        Job("embeddings", model, inputs, out, reading, keep=keep or [], device=device, trust_code=trust_code).run()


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

    reading = _reading(
        batch_size=batch_size,
        skip_bad=skip_bad,
        folder=folder,
        file_column=file_column,
        encoding=encoding,
        decimal=decimal,
        day_first=day_first,
    )
    with keys_as_flags():
        Job("predictions", model, inputs, out, reading, keep=keep or [], device=device, trust_code=trust_code).run()


def _reading(
    *,
    batch_size: int,
    skip_bad: bool,
    folder: Path | None,
    file_column: str | None,
    encoding: str | None,
    decimal: str | None,
    day_first: str | None,
) -> "Reading":
    """Gather the flags that say how `embed` and `predict` read their inputs. `day_first` is "true", "false" or None."""
    from ccl_dist.model.stage import Reading
    from ccl_dist.tables.table import Conventions

    conventions = Conventions(decimal=decimal, day_first=None if day_first is None else day_first == "true")
    return Reading(
        batch_size=batch_size,
        conventions=conventions,
        skip_bad=skip_bad,
        folder=folder,
        file_column=file_column,
        encoding=encoding,
    )
