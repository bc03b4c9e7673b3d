"""Commands that hand a model over and apply it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ccl_dist.cli.arguments import DayFirst, Decimal, Run, TrustCode, keys_as_flags, refuse_overwriting
from ccl_dist.core.console import log
from ccl_dist.core.storage import write_csv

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
    trust_code: TrustCode = False,
    onnx: Annotated[bool, Option("--onnx", help="Add model.onnx, which needs neither torch nor ccl-dist.")] = False,
) -> None:
    """Write a run's weights, preprocessing and model card to a folder of their own."""
    from ccl_dist.model.export import export_run

    export_run(run, out, trust_code, onnx)
    log.info("Exported to %s; see its README.md", out)


@commands.command()
def embed(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="The .npy file to write.")],
    batch_size: BatchSize = 256,
    device: Device = "cpu",
    skip_bad: SkipBad = False,
    folder: Folder = None,
    file_column: FileColumn = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
) -> None:
    """Encode new rows or images, in input order."""
    from ccl_dist.model.answers import write_embeddings
    from ccl_dist.model.model import load
    from ccl_dist.model.stage import Reading
    from ccl_dist.tables.table import Conventions

    refuse_overwriting(inputs, out)
    loaded = load(model, trust_code=trust_code, device=device)
    conventions = Conventions(decimal=decimal, day_first=_truth(day_first))
    with keys_as_flags():
        stream = loaded.stream(inputs, Reading(batch_size, conventions, skip_bad, folder, file_column), progress=True)
    write_embeddings(stream, loaded.dim, out)


@commands.command()
def predict(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="The .csv file to write.")],
    batch_size: BatchSize = 256,
    keep: Annotated[list[str] | None, Option(help="A column to copy, such as an id. Repeat it for more.")] = None,
    device: Device = "cpu",
    skip_bad: SkipBad = False,
    folder: Folder = None,
    file_column: FileColumn = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
) -> None:
    """Predict for new rows or images, in input order."""
    from ccl_dist.model.model import load

    refuse_overwriting(inputs, out)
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
        )
    write_csv(out, list(frame.columns), frame.astype(object).where(frame.notna(), "").itertuples(index=False))
    skipped = frame["error"].count() if skip_bad else 0
    log.info("Wrote %s predictions to %s", f"{len(frame) - skipped:,}", out)
    if skipped:
        log.warning("%s image(s) were skipped. Their rows have no answers, and `error` says why.", f"{skipped:,}")


def _truth(word: str | None) -> bool | None:
    return None if word is None else word == "true"
