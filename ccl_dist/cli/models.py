"""Commands that hand a model over and apply it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ccl_dist.cli.arguments import DayFirst, Decimal, Run, TrustCode, keys_as_flags, refuse_overwriting
from ccl_dist.console import log
from ccl_dist.storage import atomic, write_csv

commands = Typer()
ModelFolder = Annotated[Path, Argument(metavar="RUN_OR_EXPORT", help="A finished run, or an export.")]
Input = Annotated[Path, Argument(metavar="INPUT", help="A table, or a folder of images.")]
BatchSize = Annotated[int, Option(min=1, help="Rows or images encoded at a time.")]


@commands.command()
def export(run: Run, out: Annotated[Path, Option(help="The folder to write.")], trust_code: TrustCode = False) -> None:
    """Write a run's weights, preprocessing and model card to a folder of their own."""
    from ccl_dist.export import writing

    writing.export_run(run, out, trust_code)
    log.info("Exported to %s; see its README.md", out)


@commands.command()
def embed(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="The .npy file to write.")],
    batch_size: BatchSize = 256,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
) -> None:
    """Encode new rows or images, in input order."""
    from numpy.lib.format import open_memmap

    from ccl_dist.data.image_names import listing_of
    from ccl_dist.data.tables.table import Conventions
    from ccl_dist.stages.model import load

    refuse_overwriting(inputs, out)
    loaded = load(model, trust_code=trust_code)
    with keys_as_flags():
        stream = loaded.stream(inputs, batch_size, Conventions(decimal=decimal, day_first=_truth(day_first)))
    with atomic(out) as scratch:
        matrix = open_memmap(scratch, "w+", "float32", (len(stream.names), loaded.dim))
        for positions, x in stream.batches:
            matrix[positions] = x
        matrix.flush()
    log.info("Wrote %s embeddings of size %d to %s", f"{len(matrix):,}", matrix.shape[1], out)
    if stream.key == "file":
        write_csv(listing := listing_of(out), ["row", "file"], enumerate(stream.names))
        log.info("%s names the image of each row", listing)
    else:
        listing_of(out).unlink(missing_ok=True)  # it would describe an earlier array


@commands.command()
def predict(
    model: ModelFolder,
    inputs: Input,
    out: Annotated[Path, Option(help="The .csv file to write.")],
    batch_size: BatchSize = 256,
    keep: Annotated[list[str] | None, Option(help="A column to copy, such as an id. Repeat it for more.")] = None,
    trust_code: TrustCode = False,
    decimal: Decimal = None,
    day_first: DayFirst = None,
) -> None:
    """Predict for new rows or images, in input order."""
    from ccl_dist.stages.model import load

    refuse_overwriting(inputs, out)
    loaded = load(model, trust_code=trust_code)
    with keys_as_flags():
        frame = loaded.predict(inputs, batch_size, keep=keep or (), decimal=decimal, day_first=_truth(day_first))
    write_csv(out, list(frame.columns), frame.astype(object).where(frame.notna(), "").itertuples(index=False))
    log.info("Wrote %s predictions to %s", f"{len(frame):,}", out)


def _truth(word: str | None) -> bool | None:
    return None if word is None else word == "true"
