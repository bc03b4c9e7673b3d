"""An export: the model's files, its metrics and a model card. It holds no row of the data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ccl_dist.constraints.bounds import describe_limits
from ccl_dist.core import migrations
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import versions
from ccl_dist.core.methods import METHODS
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import write_bytes, write_json, write_text
from ccl_dist.metrics.registry import ABOUT_CLUSTERS, ABOUT_GAPS
from ccl_dist.model.files import ONNX_FILE, new_export, write_stages
from ccl_dist.model.heads import Clusters
from ccl_dist.model.model import Model, load
from ccl_dist.report.results import run_summary


def origin_of(config: Config, attributes: Sequence[str], data: dict[str, Any]) -> dict[str, Any]:
    """What the model card says besides the stages, as plain data. `data` is as in data.json."""
    start = config.model.weights or config.model.backbone
    start = (
        f"{start or 'random weights'}, taught by {config.distill.teacher}" if METHODS[config.method].distils else start
    )
    origin = {"name": config.name, "method": config.method, "seed": config.seed, "start": start, "data": data}
    origin |= {"attributes": list(attributes), "limits": config.eval.limits, "version": versions().get("ccl-dist", "")}
    return origin | {"metrics": None, "hardware": ""}


def export_run(run_path: Path, out: Path, trust_code: bool = False, onnx: bool = False) -> None:
    run = RunFolder.finished_at(run_path)
    config, made = run.config(), run.status()["provenance"]
    if config.eval.probe == "knn" and config.data.label:
        remedy = f"Run `ccl eval {run_path} eval.probe=linear`, and export that."
        raise UserError(
            f"A k-NN probe holds the training rows' embeddings and labels, and an export holds no row. {remedy}"
        )
    if migrations.holds_people(data := run.read("data.json")):
        raise UserError(
            f"An input of {run_path} seems to name people, whom an export would list. Train again with a new `out`."
        )
    origin = origin_of(config, config.data.sensitive, data)
    origin |= {
        "metrics": run.read("metrics.json"),
        "hardware": made["hardware"],
        "version": made["versions"]["ccl-dist"],
    }
    write_export(load(run_path, trust_code=trust_code), origin, out, onnx)


def write_export(model: Model, origin: dict[str, Any], out: Path, onnx: bool = False) -> None:
    with new_export(out) as scratch:
        signature = _write_onnx(model, scratch / ONNX_FILE) if onnx else []
        write_stages(model.stages, scratch)
        if origin["metrics"]:
            write_json(scratch / "metrics.json", origin["metrics"])
        write_text(scratch / "README.md", _model_card(model, origin, signature))


def _write_onnx(model: Model, path: Path) -> list[str]:
    """Gives the graph's signature."""
    from ccl_dist.model.onnx import signature, to_onnx

    write_bytes(path, (proto := to_onnx(model)).SerializeToString())
    return signature(proto)


def _model_card(model: Model, origin: dict[str, Any], signature: list[str]) -> str:
    environment = Environment(loader=PackageLoader("ccl_dist.model", "."), undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("model_card.md.j2").render(
        model=model,
        signature=signature,
        describe_limits=describe_limits,
        names_code=is_import_path(model.encoder.spec.name),
        explanation=ABOUT_CLUSTERS if model.find(Clusters) else ABOUT_GAPS,
        summary=run_summary(origin["metrics"]) if origin["metrics"] else None,
        **origin,
    )
