"""An export: the model's files, its metrics and a model card. It holds no row of the data.

A drop-in is an export in the format of timm or transformers. It holds the image network, and in a file of its own the
plain head: any stages between that network and the embedding, as linear layers and ReLUs. That head is no classifier.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors.torch import save_file

from ccl_dist.constraints.bounds import describe_limits
from ccl_dist.core import migrations
from ccl_dist.core.config import Config, DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import versions
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.run_folder import WEIGHTS, RunFolder
from ccl_dist.core.storage import write_bytes, write_json, write_text
from ccl_dist.metrics.registry import ABOUT_CLUSTERS, ABOUT_GAPS
from ccl_dist.model.drop_in import write_network
from ccl_dist.model.files import BACKBONE_FOLDER, ONNX_FILE, new_drop_in, new_export, write_stages
from ccl_dist.model.heads import Clusters
from ccl_dist.model.inputs import Squares
from ccl_dist.model.model import Model
from ccl_dist.model.plain_head import HEAD_FILE, plain_head, source_code
from ccl_dist.nn.downloads import fetch_card, stated_licence
from ccl_dist.nn.encoders import Base, Encoder
from ccl_dist.nn.weights import storable
from ccl_dist.report.run_text import run_summary

Origin = dict[str, Any]
"""What a model card says of how the model was made, as plain data. `origin_of` lists the keys."""


def origin_of(config: Config, attributes: Sequence[str], data: dict[str, Any], is_pretrained: bool = False) -> Origin:
    """Collect what the model card says of how a model was made.

    `data` is the summary that data.json holds. `is_pretrained` says whether the run loaded any weights.
    """
    model = config.model
    # The card's words for the weights that training started from, or None if they were random.
    start = model.weights or model.backbone or (model.encoder if is_pretrained else None)
    if config.recipe.has("distillation"):
        start = f"{start or 'random weights'}, taught by {config.distill.teacher}"
    return {
        "name": _name_of(config.data),
        "method": config.method,
        "seed": config.seed,
        "start": start,
        "tunes_backbone": config.tunes_backbone,
        "data": data,
        "attributes": list(attributes),
        "limits": config.eval.limits,
        "version": versions().get("ccl-dist", ""),
        "metrics": None,
        "hardware": "",
    }


def _name_of(data: DataConfig) -> str:
    """Return a built-in dataset's name, or else that of the user's file or folder, without the path to it."""
    return data.path.name if data.path and data.source in ("table", "images", "embeddings") else data.source


def origin_of_run(run: RunFolder, step: int | None = None) -> Origin:
    """Return the origin of a finished run, or of its checkpoint at `step`. Refuse one whose inputs name people."""
    config = run.config()
    data = run.read("data.json")
    if migrations.holds_people(data):
        raise UserError(
            f"An input of {run.path} seems to name people, whom an export would list. Train again with a new `out`.",
            code="holds-people",
        )
    origin = origin_of(config, config.data.sensitive, data, is_pretrained=WEIGHTS in run.status()["fingerprints"])
    origin["method"] = run.method_title()
    if step is not None:
        return origin | {"step": step, "limits": {}}  # a checkpoint has no classifier that could keep to limits
    made = run.status()["provenance"]
    return origin | {
        "metrics": run.read("metrics.json"),
        "hardware": made["hardware"],
        "version": made["versions"]["ccl-dist"],
    }


def write_export(model: Model, origin: Origin, out: Path, onnx: bool = False) -> None:
    """Write an export in our own format. A fine-tuned backbone also gets a folder in its library's format."""
    with new_export(out) as scratch:
        signature = _write_onnx(model, scratch / ONNX_FILE) if onnx else []
        write_stages(model.stages, scratch)
        if origin["metrics"]:
            write_json(scratch / "metrics.json", origin["metrics"])
        has_own_backbone = bool(origin.get("tunes_backbone") and _image_network(model).spec.library)
        if has_own_backbone:
            with new_drop_in(scratch / BACKBONE_FOLDER) as inner:
                _write_drop_in(model, origin, inner)
        card = _card("model_card.md.j2", model, origin, signature=signature, has_own_backbone=has_own_backbone)
        write_text(scratch / "README.md", card)


def write_drop_in(model: Model, origin: Origin, out: Path, library: str) -> None:
    """Write an export in the format of the `library` that defines the model's image network: timm or transformers.

    If no plain head can stand for the later stages, they are left out with a warning. That is refused unless the
    backbone was fine-tuned, since otherwise it is those stages that hide the attribute.
    """
    spec = _image_network(model).spec
    if spec.library != library:
        remedy = f"Use --format {spec.library}." if spec.library else "Leave --format out, and perhaps add --onnx."
        raise UserError(f"{spec.name} is no architecture of {library}. {remedy}", code="foreign-architecture")
    if plain_head(model) is None:
        if not origin["tunes_backbone"]:
            raise UserError(
                f"{library} cannot hold the stages after the {spec.name}, and the attribute is hidden only by those. "
                "Leave --format out, and perhaps add --onnx.",
                code="stages-lost",
            )
        log.warning("This is the backbone alone. It lacks the later stages, and so whatever those hide.")
    with new_drop_in(out) as scratch:
        _write_drop_in(model, origin, scratch)
    if (out / HEAD_FILE).exists():
        log.warning(
            "[needs-head] %s loads only the image network. What follows that, such as LEACE, is in %s. Without it the "
            "features are not those that were scored, so compute them with the code in %s.",
            library,
            HEAD_FILE,
            out / "README.md",
        )


def _write_drop_in(model: Model, origin: Origin, folder: Path) -> None:
    """Write the image network, any plain head, the metrics and the card into `folder`."""
    network = _image_network(model)
    head = plain_head(model)  # empty if nothing follows the network, and None if what follows cannot be written
    facts_for_card = write_network(network, cast(Squares, model.first), folder)
    if head:
        save_file({name: storable(weight) for name, weight in head.state_dict().items()}, folder / HEAD_FILE)
    if origin["metrics"]:
        write_json(folder / "metrics.json", origin["metrics"])
    card = _card(
        "drop_in_card.md.j2",
        model,
        origin,
        spec=network.spec,
        **facts_for_card,
        head=source_code(head) if head else None,
        is_whole=head is not None,
    )
    write_text(folder / "README.md", card)
    for weights in folder.glob("*.safetensors"):  # safetensors makes its files readable by their owner alone
        shutil.copymode(folder / "README.md", weights)


def _image_network(model: Model) -> Encoder:
    return model.backbone.encoder if model.backbone else model.encoder


def _write_onnx(model: Model, path: Path) -> list[str]:
    """Write the model as ONNX, and return the lines that describe the graph's inputs and outputs."""
    from ccl_dist.model.onnx import signature, to_onnx

    proto = to_onnx(model)
    write_bytes(path, proto.SerializeToString())
    return signature(proto)


def _card(template: str, model: Model, origin: Origin, **values: Any) -> str:
    """Render a model card. The template sees the model, the origin's keys and the `values`."""
    environment = Environment(loader=PackageLoader("ccl_dist.model", "."), undefined=StrictUndefined, trim_blocks=True)
    environment.filters["quoted"] = json.dumps  # a JSON string is one in YAML too
    return environment.get_template(template).render(
        model=model,
        base=_with_licence(_image_network(model).spec.base),
        is_only_a_classifier=origin["method"] == "raw" and bool(model.tasks) and not model.backbone,
        describe_limits=describe_limits,
        names_code=is_import_path(model.encoder.spec.name),
        explanation=ABOUT_CLUSTERS if model.find(Clusters) else ABOUT_GAPS,
        summary=run_summary(origin["metrics"]) if origin["metrics"] else None,
        **origin,
        **values,
    )


def _with_licence(base: Base | None) -> Base | None:
    """Look up a missing licence. Another program may have put the weights into the hub's cache without their card."""
    if base is None or base.licence:
        return base
    fetch_card(base.name)
    return replace(base, licence=stated_licence(base.name))
