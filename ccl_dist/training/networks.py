"""The networks of a run, built from their names.

A "head" here is no classifier. It is a small last part of the encoder, a bottleneck or an MLP, that some methods add
after the encoder's "body", the named architecture. `config.recipe` is the method's entry in core/methods.py.
"""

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
    """The encoder of a run, and the pretrained networks around it."""

    encoder: Encoder
    backbone: Backbone | None = None
    """A pretrained network that takes the images, and whose features the encoder takes."""
    tunes_backbone: bool = False
    """Whether the backbone trains, or has trained. If not, its cached features stand in for the images."""
    checksum: str | None = None
    """The checksum of the pretrained weights that the backbone or the encoder started from."""
    untouched: Pretrained | None = None
    """The pretrained image network as it was at the start. Before training, it shares its weights with the live one."""
    teacher: Pretrained | None = None
    """The network that `method=distill` learns from."""

    @property
    def first(self) -> Encoder:
        """The network that takes the dataset's inputs."""
        return self.backbone.encoder if self.backbone else self.encoder

    @property
    def has_frozen_backbone(self) -> bool:
        return bool(self.backbone) and not self.tunes_backbone

    @property
    def pretrained(self) -> nn.Module | None:
        """The module that pretrained weights were loaded into, if any were."""
        return (self.backbone or self.encoder.body) if self.checksum else None

    @property
    def keeps_feature_space(self) -> bool:
        """Whether the encoder's output is the pretrained network's own, with no other network or head after it."""
        return not self.backbone and self.encoder.body is self.encoder.network

    @property
    def live(self) -> nn.Module:
        """The module from what the loader serves to the encoder's output. A frozen backbone is no part of it."""
        return nn.Sequential(self.backbone, self.encoder) if self.backbone and self.tunes_backbone else self.encoder

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row, as `live` takes it."""
        return (self.encoder if self.has_frozen_backbone else self.first).spec.input_shape


def build_networks(config: Config, input_shape: tuple[int, ...], n_groups: int, as_published: bool) -> Networks:
    """Build the networks that the config names. New weights are drawn from torch's global generator.

    `as_published` is false only for a run that an older release began, which keeps that release's way to read networks.
    """
    model = config.model
    method = config.recipe
    teacher = _teacher(config, input_shape, as_published) if method.has("distillation") else None
    if model.backbone:
        return _on_a_backbone(config, input_shape, n_groups, as_published)
    if method.encoder == "identity":
        model = model.model_copy(update={"encoder": "identity", "weights": None})
    blueprint = _adapted_to_run(Finder(model, input_shape, as_published).find(), config, n_groups)
    encoder = blueprint.build(whole_patches=as_published)
    checksum = blueprint.checksum
    _refuse_without_weights(config, checksum)
    untouched = None
    if checksum and method.trains:
        # Where training is to keep what the network knows, its BatchNorm keeps the pretrained statistics too.
        encoder.keeps_statistics = bool(config.train.pretrained_lr or model.trains_a_part or method.has("anchor"))
        choose_trained(encoder, model.train_blocks, model.lora_rank)
        takes_images = len(input_shape) == 3
        if takes_images:
            untouched = Pretrained(encoder.without_head(), checksum)
    return Networks(encoder.train(), checksum=checksum, untouched=untouched, teacher=teacher)


def ancestors_of(config: Config) -> list[Path]:
    """Return the folders of the runs and exports that the config takes any weights from.

    A file of weights that lies alone counts too, since it may have been copied out of one.
    """
    ancestors = []
    for name in _sources_of_weights(config):
        path = Path(name).expanduser().absolute()
        folder = path if path.is_dir() else path.parent
        if folder.name == "checkpoints":
            folder = folder.parent
        is_run = RunFolder(folder).exists()
        is_ours = is_run or any((folder / file).is_file() for file in (DESCRIPTION, DROP_IN_LISTING))
        if path.exists() and is_ours:
            ancestors.append(folder)
        elif path.is_file() and not (folder / "config.json").is_file():
            ancestors.append(path)
    return ancestors


def _sources_of_weights(config: Config) -> list[str]:
    """Return the names and paths that the run would read pretrained weights from."""
    model = config.model
    uses_encoder = config.recipe.encoder != "identity" and not model.backbone
    names = [model.backbone]
    if config.recipe.has("distillation"):
        names.append(config.distill.teacher)
    if uses_encoder or model.backbone:
        names.append(model.weights)
    if uses_encoder:
        names.append(model.encoder)
    return [name for name in names if name]


def _on_a_backbone(config: Config, input_shape: tuple[int, ...], n_groups: int, as_published: bool) -> Networks:
    """Build `model.backbone`, and an encoder that takes its features."""
    model = config.model
    method = config.recipe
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
    blueprint = Finder(on_features, (backbone.encoder.dim,)).find()
    encoder = _adapted_to_run(blueprint, config, n_groups).build()
    untouched = Pretrained(backbone.encoder, checksum)
    return Networks(encoder, backbone, tunes_backbone=config.tunes_backbone, checksum=checksum, untouched=untouched)


def _adapted_to_run(blueprint: Blueprint, config: Config, n_groups: int) -> Blueprint:
    """Return the blueprint with what this run adds to the architecture: the number of groups, and the method's head.

    The head is the encoder's own last part, with `hide.dim` outputs, and replaces any that a stored encoder brings. The
    number of groups is only for a `transport` encoder, which has a map for each group.
    """
    blueprint = blueprint.with_spec(groups=n_groups)
    match config.recipe.head:
        case "bottleneck":
            return blueprint.with_spec(bottleneck=config.hide.outputs, head=None)
        case "mlp":
            return blueprint.with_spec(bottleneck=None, head=(config.model.projector_hidden, config.hide.outputs))
    return blueprint


def _teacher(config: Config, input_shape: tuple[int, ...], as_published: bool) -> Pretrained:
    """Build `distill.teacher` for its own size of images. The dataset's `input_shape` only serves to refuse a table."""
    if len(input_shape) == 1:
        raise UserError("method=distill is for images. For a table or embeddings, use method=hide.", code="images-only")
    side = config.distill.teacher_size
    teacher, checksum = pretrained_backbone(ModelConfig(backbone=config.distill.teacher), (3, side, side), as_published)
    return Pretrained(teacher.encoder, checksum)


def _refuse_without_weights(config: Config, checksum: str | None) -> None:
    """Refuse settings that need a pretrained encoder if it has no pretrained weights, and so no `checksum`."""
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
