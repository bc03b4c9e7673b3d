"""`ccl export`: hand on a finished run, a stopped one or a checkpoint."""

from pathlib import Path

from ccl_dist.core.errors import UserError
from ccl_dist.model.export import origin_of_run, write_drop_in, write_export
from ccl_dist.runs.ancestry import remember_export
from ccl_dist.runs.stored import StoredRun


def export_run(path: Path, out: Path, library: str | None = None, trust_code: bool = False, onnx: bool = False) -> None:
    """Export the run or checkpoint at `path` to `out`, in the format of a `library`, or else in our own.

    The `library` is timm or transformers. `onnx` adds an ONNX file to our own format. The cache also gets a record of
    the rows that the weights have seen, so that a run that starts from the export is not tested on them.
    """
    run = StoredRun.at(path)
    config = run.folder.config()
    if library and onnx:
        raise UserError(
            f"--onnx goes with ccl-dist's own format. Leave out either it or --format {library}.", code="no-effect"
        )
    if run.checkpoint and (config.quantises or config.eval.erase or config.clusters):
        raise UserError(
            f"A checkpoint lacks the codes, eraser or clusters that this run ends in. Run `ccl eval {path}`, which "
            "fits them, and export the folder that it writes.",
            code="unfinished-stages",
        )
    if config.eval.probe == "knn" and config.data.label and not run.checkpoint and not library:
        raise UserError(
            "A k-NN probe holds the training rows' embeddings and labels, and an export holds no row. Run "
            f"`ccl eval {path} eval.probe=linear`, and export that.",
            code="holds-people",
        )
    origin = origin_of_run(run.folder, step=run.step if run.checkpoint else None)
    model = run.model(config, trust_code)
    if library:
        write_drop_in(model, origin, out, library)
    else:
        write_export(model, origin, out, onnx)
    remember_export(run.folder, out, config.data.cache)
