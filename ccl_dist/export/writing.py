"""An export: the model's files, its measured figures and a model card. It holds no row of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ccl_dist.config import Recipe
from ccl_dist.errors import UserError
from ccl_dist.evaluation.figures import describe_limits, run_summary
from ccl_dist.machine import versions
from ccl_dist.plugins import is_import_path
from ccl_dist.runs import RunFolder
from ccl_dist.stages.model import Model, load
from ccl_dist.stages.stored import DESCRIPTION
from ccl_dist.storage import write_bytes, write_json, write_text

ONNX_FILE = "model.onnx"


@dataclass(frozen=True)
class Origin:
    """What the model card says besides the stages."""

    name: str
    recipe: Recipe
    attributes: Sequence[str]
    data: dict[str, Any]
    """As in data.json."""
    metrics: dict[str, Any] | None = None
    hardware: str = ""
    version: str = field(default_factory=lambda: versions().get("ccl-dist", ""))


def export_run(run_path: Path, out: Path, trust_code: bool = False, onnx: bool = False) -> None:
    run = RunFolder.finished_at(run_path)
    config, made = run.config(), run.status()["provenance"]
    stored = run.read("data.json"), run.read("metrics.json"), made["hardware"], made["versions"]["ccl-dist"]
    origin = Origin(config.name, config.recipe, config.data.sensitive, *stored)
    write_export(load(run_path, trust_code=trust_code), origin, out, onnx)


def write_export(model: Model, origin: Origin, out: Path, onnx: bool = False) -> None:
    is_export = (out / DESCRIPTION).is_file() and not RunFolder(out).exists()
    if out.exists() and not is_export and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is neither empty nor an earlier export. Choose another folder.")
    signature = _write_onnx(model, out / ONNX_FILE) if onnx else []  # first, since it may fail
    if not onnx:
        (out / ONNX_FILE).unlink(missing_ok=True)  # an earlier export's is another model
    model.save(out)
    if origin.metrics:
        write_json(out / "metrics.json", origin.metrics)
    else:
        (out / "metrics.json").unlink(missing_ok=True)  # an earlier export's figures are not this model's
    write_text(out / "README.md", _model_card(model, origin, signature))


def _write_onnx(model: Model, path: Path) -> list[str]:
    """Gives the graph's signature."""
    from ccl_dist.export.onnx_model import signature, to_onnx

    write_bytes(path, (proto := to_onnx(model)).SerializeToString())
    return signature(proto)


def _model_card(model: Model, origin: Origin, signature: list[str]) -> str:
    environment = Environment(loader=PackageLoader("ccl_dist.export", "."), undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("model_card.md.j2").render(
        model=model,
        signature=signature,
        limits=describe_limits(origin.recipe.eval.budget),
        names_code=is_import_path(model.encoder.spec.name),
        figures=run_summary(origin.metrics) if origin.metrics else None,
        **vars(origin),
    )
