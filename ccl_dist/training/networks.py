"""The networks of a run, built from their names."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import nn

from ccl_dist.core.config import Config, ModelConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.model.files import DESCRIPTION, DROP_IN_LISTING
from ccl_dist.nn.backbone import Backbone, pretrained_backbone
from ccl_dist.nn.blueprint import Blueprint
from ccl_dist.nn.encoders import FOR_ROWS, Encoder
from ccl_dist.nn.naming import Finder
from ccl_dist.nn.tuning import choose_trained


class Pretrained(NamedTuple):
    """A network whose features can be cached, under the checksum of its weights."""

    encoder: Encoder
    checksum: str


@dataclass(frozen=True)
class Networks:
    encoder: Encoder
    backbone: Backbone | None = None
    """It takes the images, and the encoder takes its features."""
    tunes_backbone: bool = False
    """Whether the backbone trains, or has trained. If not, its cached features stand in for the images."""
    checksum: str | None = None
    """Of the pretrained weights that the backbone or the encoder started from."""
    untouched: Pretrained | None = None
    """The pretrained image network as it was at the start. Before training, it shares its weights with the live one."""
    teacher: Pretrained | None = None

    @property
    def first(self) -> Encoder:
        """The one that takes the dataset's inputs."""
        return self.backbone.encoder if self.backbone else self.encoder

    @property
    def has_frozen_backbone(self) -> bool:
        return bool(self.backbone) and not self.tunes_backbone

    @property
    def pretrained(self) -> nn.Module | None:
        """The part that pretrained weights went into."""
        return (self.backbone or self.encoder.body) if self.checksum else None

    @property
    def keeps_feature_space(self) -> bool:
        """Whether the encoder's output is the pretrained network's own, with no other network or head after it."""
        return not self.backbone and self.encoder.body is self.encoder.network

    @property
    def live(self) -> nn.Module:
        """From what the loader serves to the encoder's output."""
        return nn.Sequential(self.backbone, self.encoder) if self.backbone and self.tunes_backbone else self.encoder

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one row, as `live` takes it."""
        return (self.encoder if self.has_frozen_backbone else self.first).spec.input_shape


def build_networks(config: Config, input_shape: tuple[int, ...], n_groups: int, as_published: bool) -> Networks:
    """New weights are drawn from torch's global generator. `as_published` is that of `Finder`."""
    model, method = config.model, config.recipe
    teacher = _teacher(config, input_shape, as_published) if method.has("distillation") else None
    if model.backbone:
        return _on_a_backbone(config, input_shape, n_groups, as_published)
    if method.encoder == "identity":
        model = model.model_copy(update={"encoder": "identity", "weights": None})
    blueprint = _with_head(Finder(model, input_shape, as_published).find(), config, n_groups)
    encoder, checksum = blueprint.build(whole_patches=as_published), blueprint.checksum
    _refuse_without_weights(config, checksum)
    if checksum and method.trains:
        encoder.keeps_statistics = bool(config.train.pretrained_lr or model.trains_a_part or method.has("anchor"))
        choose_trained(encoder, model.train_blocks, model.lora_rank)
    is_tuned = checksum and method.trains and len(input_shape) == 3
    untouched = Pretrained(encoder.without_head(), checksum) if checksum and is_tuned else None
    return Networks(encoder.train(), checksum=checksum, untouched=untouched, teacher=teacher)


def ancestors_of(config: Config) -> list[Path]:
    """The folders of the runs and exports that the config takes any weights from."""
    model, found = config.model, []
    teacher = config.distill.teacher if config.recipe.has("distillation") else None
    uses_encoder = config.recipe.encoder != "identity" and not model.backbone
    names = [model.backbone, teacher, model.weights if uses_encoder or model.backbone else None]
    for name in filter(None, [*names, model.encoder if uses_encoder else None]):
        path = Path(name).expanduser().absolute()
        folder = path if path.is_dir() else path.parent
        folder = folder.parent if folder.name == "checkpoints" else folder
        is_ours = RunFolder(folder).exists() or any(
            (folder / each).is_file() for each in (DESCRIPTION, DROP_IN_LISTING)
        )
        if path.exists() and is_ours:
            found.append(folder)
    return found


def _on_a_backbone(config: Config, input_shape: tuple[int, ...], n_groups: int, as_published: bool) -> Networks:
    model, method = config.model, config.recipe
    backbone, checksum = pretrained_backbone(model, input_shape, as_published)
    name = model.encoder if method.encoder == "any" else "identity"
    if name not in (*FOR_ROWS, "identity") and not is_import_path(name):
        raise UserError(
            "With model.backbone, the encoder works on its features. Set model.encoder=mlp.", code="wrong-encoder"
        )
    if config.tunes_backbone:
        choose_trained(backbone.encoder, model.train_blocks, model.lora_rank)
    elif model.trains_a_part and method.trains:
        raise UserError(
            "model.backbone is frozen, so none of its blocks would train. Set model.fine_tune=true.", code="no-effect"
        )
    # The weights and the normalisation are the backbone's.
    on_features = model.model_copy(update={"encoder": name, "weights": None, "mean": None, "std": None})
    encoder = _with_head(Finder(on_features, (backbone.encoder.dim,)).find(), config, n_groups).build()
    return Networks(encoder, backbone, config.tunes_backbone, checksum, Pretrained(backbone.encoder, checksum))


def _with_head(blueprint: Blueprint, config: Config, n_groups: int) -> Blueprint:
    """The method's head replaces any that a stored encoder brings."""
    blueprint = blueprint.with_spec(groups=n_groups)
    match config.recipe.head:
        case "bottleneck":
            return blueprint.with_spec(bottleneck=config.hide.outputs, head=None)
        case "mlp":
            return blueprint.with_spec(bottleneck=None, head=(config.model.projector_hidden, config.hide.outputs))
    return blueprint


def _teacher(config: Config, input_shape: tuple[int, ...], as_published: bool) -> Pretrained:
    if len(input_shape) == 1:
        raise UserError("method=distill is for images. For a table or embeddings, use method=hide.", code="images-only")
    side = config.distill.teacher_size
    teacher, checksum = pretrained_backbone(ModelConfig(backbone=config.distill.teacher), (3, side, side), as_published)
    return Pretrained(teacher.encoder, checksum)


def _refuse_without_weights(config: Config, checksum: str | None) -> None:
    remedy = "Name a pretrained network, as in model.encoder=facebook/dinov2-small."
    if not checksum and config.recipe.encoder == "pretrained":
        raise UserError(
            f"method={config.method} needs pretrained weights, and {config.model.encoder} has none. {remedy}",
            code="not-pretrained",
        )
    if not checksum and config.recipe.trains and config.model.trains_a_part:
        raise UserError(
            f"model.train_blocks and model.lora_rank are for pretrained weights, and "
            f"{config.model.encoder} has none. Set them to null. Or: {remedy}",
            code="not-pretrained",
        )
