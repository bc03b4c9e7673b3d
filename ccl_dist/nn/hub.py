"""Image models of transformers: reading one as its makers publish it, and its features.

A model's "image tower" is its part that takes images. Its "readout" says which of the tower's outputs are the features.
"""

import inspect
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn

from ccl_dist.core.errors import UserError, some
from ccl_dist.core.storage import fingerprint
from ccl_dist.nn.downloads import OFFLINE_ADVICE, cached_file, fetch_card
from ccl_dist.nn.weights import storable

Readout = Literal["tokens", "pooled", "projected"]
"""Which outputs are the features.

tokens: the class token beside the mean of the patches, as DINOv2 and ViT are read.
pooled: `pooler_output`, as of SigLIP, Swin and ConvNeXt. Without a pooler, the mean of all tokens.
projected: `pooler_output` after the projection into the space that CLIP shares with text.
"""
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each colour, for pixels in [0, 1]."""
_OPTIONAL = re.compile(r"pooler|mask_token|^text_|_projection|^logit_")  # a checkpoint may rightly lack these
# Keys by which a config could make transformers fetch code or kernels, and those that vary between saves.
_UNWANTED = ("_", "auto_map", "attn_impl", "experts_impl", "quantization", "custom_pipe", "transformers_version")


class HubNetwork(nn.Module):
    """A model from transformers that turns normalised images [n, 3, size, size] into features [n, dim]."""

    def __init__(self, config: dict[str, Any], registers: int, readout: Readout) -> None:
        """`registers` is the number of tokens that stand between the class token and the patches."""
        super().__init__()
        self.registers = registers
        self.readout = readout
        whole = build_model(config)
        self.model = image_tower(whole)
        self.projection = whole.visual_projection if readout == "projected" else nn.Identity()
        must_be_told = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._any_size = {"interpolate_pos_encoding": True} if must_be_told else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.model(pixel_values=images, **self._any_size))

    def features(self, output: Any) -> Tensor:
        """Read the features [n, dim] from the output of the model's image tower."""
        hidden = output.last_hidden_state
        if self.readout != "tokens" and output.get("pooler_output") is not None:
            return self.projection(output.pooler_output.flatten(1))
        if hidden.ndim == 4:  # a convolutional network's map
            return hidden.mean(dim=(2, 3))
        if self.readout != "tokens":
            return hidden.mean(dim=1)
        class_token = hidden[:, 0]
        patches = hidden[:, 1 + self.registers :]
        return torch.cat([class_token, patches.mean(dim=1)], dim=1)


@dataclass(frozen=True)
class HubModel:
    """A model as it was read from its files."""

    model: Any
    drawn: list[str]
    """The names of the weights that its files lack, which transformers drew at random. No feature depends on them."""

    @property
    def config(self) -> dict[str, Any]:
        """The config from which `build_model` builds the same architecture."""
        config = _plain(json.loads(self.model.config.to_json_string(use_diff=False)))
        if "mask_ratio" in config:
            config["mask_ratio"] = 0.0  # or a masked autoencoder drops patches even in evaluation mode
        return config

    @property
    def registers(self) -> int:
        """How many tokens stand between the class token and the patches."""
        config = self.model.config
        distillation_tokens = 1 if config.model_type == "deit" else 0
        return getattr(config, "num_register_tokens", 0) + distillation_tokens

    @property
    def readout(self) -> Readout:
        """Which outputs the model's makers take as its features."""
        if hasattr(self.model, "visual_projection") and "visual_projection.weight" not in self.drawn:
            return "projected"
        has_class_token = any(name.endswith("cls_token") for name, _ in self.model.named_parameters())
        ignores_it = getattr(self.model.config, "use_mean_pooling", False)  # as BEiT does
        return "tokens" if has_class_token and not ignores_it else "pooled"

    def weights(self, readout: Readout, with_drawn: bool = True) -> dict[str, Tensor]:
        """Return the state dict of a `HubNetwork` with this readout, with or without the `drawn` weights."""
        parts = {"model": image_tower(self.model)}
        if readout == "projected":
            parts["projection"] = self.model.visual_projection
        weights = nn.ModuleDict(parts).state_dict()
        drawn = {f"model.{key.removeprefix('vision_model.')}" for key in self.drawn}
        return {key: weight for key, weight in weights.items() if with_drawn or key not in drawn}

    def checksum(self, readout: Readout, with_drawn: bool = False) -> str:
        """Return a checksum of the weights and the settings that the features depend on.

        The `drawn` weights are left out by default, since they differ between CPUs.
        """
        weights = (storable(weight).numpy() for weight in self.weights(readout, with_drawn).values())
        mask_ratio = self.config.get("mask_ratio")
        settings: list[object] = []
        if self.registers or mask_ratio is not None:
            settings.append([self.registers, mask_ratio])
        if readout != "tokens":
            settings.append(readout)
        return fingerprint(*weights, *settings)


def read_model(name: str, config: dict[str, Any]) -> HubModel:
    """Read the model in the folder or hub repository `name`, whose config.json holds `config`.

    It is refused if its files lack a weight that the features need.
    """
    with asking_transformers(name, "It must be an image model with safetensors weights."):
        model, loading = load_model(_model_class(config), name)
    drawn = sorted(loading["missing_keys"])
    missing = [key for key in drawn if not _OPTIONAL.search(key)]
    if missing:
        others = some(sorted(loading["unexpected_keys"]), 2) or "no others"
        raise UserError(
            f"{name} lacks {len(missing)} of its network's weights, such as {missing[0]}, and has {others}. Save it "
            "again with save_pretrained, or take the prefix off its keys.",
            code="weights-missing",
        )
    return HubModel(model, drawn)


def load_model(kind: Any, name: str) -> tuple[Any, dict[str, Any]]:
    """Load a model with the class `kind` of transformers. Return it with the account of which weights loaded."""
    options = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False, "output_loading_info": True}
    return cache_first(kind, name, dtype=torch.float32, **options)


def build_model(config: dict[str, Any]) -> Any:
    """Build a model with this config and random weights."""
    from transformers import AutoConfig, AutoModel

    settings = AutoConfig.for_model(**_plain(config))
    kind = _model_class(config)
    model = kind.from_config(settings, trust_remote_code=False) if kind is AutoModel else kind(settings)
    return model.float()


def _model_class(config: dict[str, Any]) -> Any:
    """Return the class of transformers that reads a model with this config.

    It is `AutoModel`, unless that would drop the projection of a CLIP that was saved without its text tower.
    """
    import transformers

    is_projected = config.get("architectures") == ["CLIPVisionModelWithProjection"]
    return transformers.CLIPVisionModelWithProjection if is_projected else transformers.AutoModel


def image_tower(model: Any) -> Any:
    """Return the part of a model that takes images, without any classifier, and without a text tower like CLIP's."""
    return model.vision_model if hasattr(model, "vision_model") else model.base_model


def read_normalisation(name: str) -> Normalisation:
    """Return the mean and the standard deviation by which the model's own processor normalises pixels.

    They are read off the processor's output for a black and a white image, and a red image shows the order of the
    colours. The processor's `image_mean` and `image_std` would not do: EfficientNet's divides by the deviation twice,
    MobileViT's ignores both and swaps the colours, and one that wraps a timm model has neither.
    """
    from transformers import AutoImageProcessor, ViTImageProcessor

    colours = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    with asking_transformers(name, "Give it a preprocessor_config.json, or set model.mean and model.std."):
        try:
            processor = cache_first(AutoImageProcessor, name, trust_remote_code=False)
        except ValueError:  # its file names no class, so the plainest one applies the file's settings
            processor = cache_first(ViTImageProcessor, name)
        pixels = processor(colours, return_tensors="pt")
    # What each of the three images has become, as one value for each channel.
    black, white, red = pixels["pixel_values"].flatten(2).median(dim=2).values.double()
    if not torch.allclose(red[0], white[0], atol=1e-3):
        raise UserError(
            f"{name} takes its colours in another order than RGB, which is not supported. Choose another.",
            code="channel-order",
        )
    # The processor turns a pixel p into (p - mean) / std, and p is 0 for black and 1 for white.
    mean = black / (black - white)
    std = 1 / (white - black)
    return tuple(mean.round(decimals=5).tolist()), tuple(std.round(decimals=5).tolist())


def cache_first(kind: Any, name: str, **options: Any) -> Any:
    """Call `kind.from_pretrained` on the folder or the cache, and ask the hub only if the cache lacks a file.

    Left to itself, transformers asks the hub even for a model that it has, and waits for ever for an answer.
    """
    config = cached_file(name, "config.json")
    if config:
        try:
            return kind.from_pretrained(str(config.parent), local_files_only=True, **options)
        except OSError:  # the cache may hold only some of its files
            if Path(name).is_dir():
                raise
    fetch_card(name)
    return kind.from_pretrained(name, **options)


@contextmanager
def quietly() -> Iterator[None]:
    """Switch off transformers' progress bars, and its lists of the weights that it did not need."""
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def asking_transformers(name: str, remedy: str) -> Iterator[None]:
    """Turn whatever goes wrong while the model `name` is read into one message."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or it opens a request on the hub in the user's name
    try:
        with quietly():
            yield
    except Exception as error:  # the hub's client raises the errors of its HTTP library too
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"Could not load {name} ({reason}). {remedy} {OFFLINE_ADVICE}", code="cannot-load") from error


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without its unwanted keys, at any depth."""
    wanted = {key: value for key, value in config.items() if not key.startswith(_UNWANTED)}
    return {key: _plain(value) if isinstance(value, dict) else value for key, value in wanted.items()}
