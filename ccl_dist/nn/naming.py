"""What a network's name means, in `model.encoder`, `model.backbone` and `distill.teacher` alike.

In this order, a name is an import path, a built-in or timm architecture, a timm tag, one of our runs or exports, or a
folder or hub repository of timm or transformers.

A timm tag is an architecture with the name of some weights after a dot, as in `resnet18.a1_in1k`. A "bare" architecture
has no such part. The answer is a `Blueprint`: the architecture's `EncoderSpec`, with any pretrained weights.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ccl_dist.core import migrations
from ccl_dist.core.config import ModelConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import read_json, sha256
from ccl_dist.nn import hub
from ccl_dist.nn.blueprint import Blueprint
from ccl_dist.nn.downloads import published_file, stated_licence
from ccl_dist.nn.encoders import BUILT_IN, FOR_ROWS, Base, EncoderSpec
from ccl_dist.nn.weights import read_weights, seeded, within

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_TIMM_WEIGHTS = "model.safetensors"
# The normalisation of a network for which none is published.
_DEFAULT_MEAN = (0.5, 0.5, 0.5)
_DEFAULT_STD = (0.25, 0.25, 0.25)


@dataclass(frozen=True)
class Finder:
    """A look-up of the network that `model.encoder` names, under the other settings of `model`."""

    model: ModelConfig
    input_shape: tuple[int, ...]
    as_published: bool = True
    """Whether to read a network as its makers do. For older runs, see `migrations.reads_networks_as_published`."""
    wants_weights: bool = False
    """Whether a bare timm architecture stands for its default weights, as it does for a backbone or a teacher."""

    def find(self) -> Blueprint:
        """Return the network's blueprint. The user's own weights and normalisation replace any that the name brings."""
        blueprint = self._named(self.model.encoder)
        if self.model.weights:
            blueprint = self._with_weights(blueprint, self.model.weights)
        self._refuse_misfit(blueprint.spec)
        return blueprint.with_spec(
            mean=self.model.mean or blueprint.spec.mean, std=self.model.std or blueprint.spec.std
        )

    def _named(self, name: str) -> Blueprint:
        """Return the blueprint that the name alone stands for, trying each kind of name in turn."""
        if is_import_path(name):
            return Blueprint(self._spec(name, options=self.model.options))
        if self.model.options and name != "identity":
            raise UserError(
                f"model.options are for your own encoder, and {name} takes none. Set model.options=null.",
                code="no-effect",
            )
        if name in BUILT_IN:
            return Blueprint(self._spec(name, mean=_DEFAULT_MEAN, std=_DEFAULT_STD))
        import timm

        tag = name.removeprefix("timm/")
        if timm.is_model(tag) and not name.endswith((".safetensors", *_PICKLES)):
            is_bare = name == _architecture(tag) or not self.as_published  # in older runs, a tag names no weights
            return self._timm_tag(tag, has_weights=self.wants_weights or not is_bare)
        if Path(name, "model.json").is_file() or RunFolder(Path(name)).exists():
            return self._ours(Path(name))
        if Path(name).is_file():
            raise UserError(
                f"{name} is a file. Give its folder, or name an architecture and set model.weights to it.",
                code="file-as-network",
            )
        if "/" not in name and not Path(name).is_dir():
            raise UserError(
                f"There is no network {name!r}. {did_you_mean(name, [*BUILT_IN, *timm.list_models()])}",
                code="unknown-network",
            )
        if Path(name).is_dir():
            name = str(Path(name).absolute())
        config = _read_config(name)
        return self._transformers(name, config) if "model_type" in config else self._timm_folder(name, config)

    def _spec(self, name: str, **settings: Any) -> EncoderSpec:
        return EncoderSpec(name, self.input_shape, self.model.width, self.model.depth, **settings)

    def _timm_tag(self, tag: str, has_weights: bool) -> Blueprint:
        """Return the blueprint of a timm architecture or tag, with its published normalisation.

        With `has_weights` it gets the published weights too, unless `model.weights` is going to replace them.
        """
        published = _timm_record(tag)
        if published is None:
            return Blueprint(self._spec(tag, mean=_DEFAULT_MEAN, std=_DEFAULT_STD))
        spec = self._spec(tag, mean=tuple(published.mean), std=tuple(published.std))
        return _with_timm_weights(spec, tag) if has_weights and not self.model.weights else Blueprint(spec)

    def _timm_folder(self, name: str, config: dict[str, Any]) -> Blueprint:
        """Return the blueprint of a folder or hub repository that timm saved, whose config.json holds `config`."""
        import timm

        architecture = config.get("architecture", "")
        published = config.get("pretrained_cfg", config)
        if not (timm.is_model(architecture) and "mean" in published and "std" in published):
            raise UserError(
                f"The config.json of {name} describes no model of transformers or timm. Check the name.",
                code="no-model",
            )
        options = config.get("model_args") or {}
        spec = self._spec(architecture, options=options, mean=tuple(published["mean"]), std=tuple(published["std"]))
        licence = published.get("license") or stated_licence(name)
        return _from_file(spec, published_file(name, _TIMM_WEIGHTS), name, licence)

    def _transformers(self, name: str, config: dict[str, Any]) -> Blueprint:
        """Return the blueprint of a folder or hub repository of transformers, whose config.json holds `config`."""
        if self.model.weights:
            raise UserError(f"{name} brings its own weights. Unset model.weights.", code="weights-twice")
        with seeded():
            hub_model = hub.read_model(name, config)
        readout = hub_model.readout if self.as_published else "tokens"
        base = Base(name, stated_licence(name), hub_model.checksum(hub_model.readout))
        spec = EncoderSpec(config["model_type"], self.input_shape, width=0, depth=0, hub_config=hub_model.config)
        spec = replace(spec, registers=hub_model.registers, readout=readout, base=base)
        if not (self.model.mean and self.model.std):
            mean, std = hub.read_normalisation(name)
            spec = replace(spec, mean=mean, std=std)
        # An older run has stored a checksum that also covers the weights which transformers drew at random.
        checksum = base.checksum if self.as_published else hub_model.checksum(readout, with_drawn=True)
        return Blueprint(spec, hub_model.weights(readout), checksum, name)

    def _ours(self, folder: Path) -> Blueprint:
        """Return the blueprint of one of our runs or exports.

        It is that of the network that takes the inputs: the backbone if there is one, and else the encoder with any
        head.
        """
        if RunFolder(folder).exists() and not RunFolder(folder).is_finished():
            raise UserError(
                f"The run in {folder} has not finished. Name what `ccl export {folder} --out DIR` writes.",
                code="unfinished-run",
            )
        stages = _stages(folder)
        kind = "backbone" if "backbone" in stages else "encoder"
        spec = TypeAdapter(EncoderSpec).validate_python(stages[kind])
        if is_import_path(spec.name):
            raise UserError(
                f"{folder} needs its own code. Set model.encoder={spec.name} model.weights={folder}.",
                code="needs-own-code",
            )
        following = [stage for stage in stages if stage in ("encoder", "codes", "eraser") and stage != kind]
        if following:
            log.warning("Only the %s of %s is taken, without its %s.", kind, folder, " and ".join(following))
        file = folder / f"{kind}.safetensors"
        weights = within("encoder.network.", read_weights(file))
        if sha256(file) != read_json(folder / "model.json")["sha256"][file.name]:
            raise UserError(f"{file} does not match its checksum. Copy or export it again.", code="wrong-checksum")
        return Blueprint(replace(spec, input_shape=self.input_shape), weights, sha256(file), str(file))

    def _with_weights(self, blueprint: Blueprint, weights: str) -> Blueprint:
        """Fill the blueprint from `model.weights`, and give it the normalisation that those were trained with.

        In this order, `weights` is a folder, a safetensors file, a timm tag or a hub repository.
        """
        path = Path(weights).expanduser()
        spec = blueprint.spec
        if path.is_dir():
            path /= _TIMM_WEIGHTS if (path / "config.json").is_file() else "encoder.safetensors"
        if path.suffix in _PICKLES:
            raise UserError(
                f"model.weights={weights} is a pickle, which can run code. If you trust it, convert it with "
                "safetensors.torch.save_file(torch.load(PATH), 'weights.safetensors').",
                code="pickle",
            )
        if path.is_file():
            earlier = self._trained_as(path) or spec
            return _from_file(replace(spec, mean=earlier.mean, std=earlier.std, base=earlier.base), path)
        if path.suffix == ".safetensors" or path.is_absolute():
            raise UserError(f"model.weights={weights} is not a file. Check the path.", code="no-file")
        import timm

        tag = weights.removeprefix("timm/")
        if not timm.is_model(tag):
            repository = weights if "/" in weights else f"timm/{weights}"
            return _from_file(spec, published_file(repository, _TIMM_WEIGHTS), repository, stated_licence(repository))
        tagged = self._timm_tag(tag, has_weights=False).spec
        return _with_timm_weights(replace(spec, mean=tagged.mean, std=tagged.std), tag)

    def _trained_as(self, file: Path) -> EncoderSpec | None:
        """Return the spec of the encoder that a file of weights belongs to, if the file's folder tells."""
        is_checkpoint = file.parent.name == "checkpoints" and RunFolder(file.parents[1]).exists()
        folder = file.parents[1] if is_checkpoint else file.parent
        if (is_checkpoint or file.name == "encoder.safetensors") and (folder / "model.json").is_file():
            return stored_spec(folder, "encoder")
        if is_checkpoint:
            return replace(self, model=RunFolder(folder).config().model, wants_weights=False).find().spec
        if file.name == _TIMM_WEIGHTS and self.as_published and (folder / "config.json").is_file():
            config = _read_config(str(folder))
            return None if "model_type" in config else self._timm_folder(str(folder), config).spec
        return None

    def _refuse_misfit(self, spec: EncoderSpec) -> None:
        """Refuse a network that cannot take the dataset's inputs."""
        if is_import_path(spec.name) or spec.name == "identity":
            return
        is_table = len(self.input_shape) == 1
        if is_table != (spec.name in FOR_ROWS):
            kind = "a table" if is_table else "images"
            use = "mlp" if is_table else "convnet, resnet18 or a timm model"
            raise UserError(
                f"model.encoder={self.model.encoder} cannot encode {kind}. Use {use}.", code="wrong-encoder"
            )
        if spec.name in ("convnet", "layoutnet") and self.input_shape[-1] < 2**spec.depth:
            raise UserError(
                f"model.depth={spec.depth} halves the image to nothing. Lower it, or raise data.image_size.",
                code="too-deep",
            )


def stored_spec(folder: Path, kind: str) -> EncoderSpec | None:
    """Return the spec of the stage `kind`, "encoder" or "backbone", if this folder holds a model that has one."""
    try:
        return TypeAdapter(EncoderSpec).validate_python(_stages(folder)[kind])
    except (UserError, KeyError):
        return None


def _stages(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the settings of each stage of the model in this folder, by the stage's kind."""
    stages, _ = migrations.model(read_json(folder / "model.json"), {})
    return {stage["kind"]: stage["settings"] for stage in stages}


def _read_config(name: str) -> dict[str, Any]:
    path = published_file(name, "config.json")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Fetch or save the model again.", code="damaged-model") from error


def _architecture(tag: str) -> str:
    return tag.partition(".")[0]


def _timm_record(tag: str) -> Any:
    """Return timm's record of a tag, or of an architecture's default tag: normalisation, repository and licence."""
    import timm

    try:
        return timm.models.get_pretrained_cfg(tag)
    except RuntimeError as error:
        tags = timm.list_pretrained(f"{_architecture(tag)}.*")
        raise UserError(f"timm has no weights {tag!r}. {did_you_mean(tag, tags)}", code="unknown-network") from error


def _with_timm_weights(spec: EncoderSpec, tag: str) -> Blueprint:
    """Return a blueprint of `spec` with the weights that timm publishes under `tag`."""
    published = _timm_record(tag)
    if not (published and published.hf_hub_id):
        raise UserError(
            f"timm publishes no safetensors weights for {tag}. Choose a tag that has some.", code="no-safetensors"
        )
    # timm's record may name a pickle, which has a safetensors file beside it.
    is_open_clip = published.hf_hub_filename == "open_clip_pytorch_model.bin"
    file = "open_clip_model.safetensors" if is_open_clip else _TIMM_WEIGHTS
    return _from_file(spec, published_file(published.hf_hub_id, file), published.hf_hub_id, published.license)


def _from_file(spec: EncoderSpec, file: Path, base: str | None = None, licence: str | None = None) -> Blueprint:
    """Return a blueprint of `spec` with the weights in `file`. If those are a published network's, `base` names it."""
    checksum = sha256(file)
    if base:
        spec = replace(spec, base=Base(base, licence, checksum))
    return Blueprint(spec, read_weights(file), checksum, str(file))
