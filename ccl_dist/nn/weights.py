"""Pretrained weights, from the Hugging Face hub or a local file. Nothing is ever unpickled."""

import inspect
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ccl_dist.core import migrations
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.storage import read_json

Weights = dict[str, torch.Tensor]
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each colour, for pixels in [0, 1]."""
_OPTIONAL = re.compile(r"pooler|mask_token|^text_|_projection|^logit_")  # no image's features depend on these
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


def storable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def fetch_weights(weights: str) -> Path:
    """The local file for `model.weights`, downloaded into the hub's cache if it is a hub name."""
    path = Path(weights).expanduser()
    if path.is_dir():  # a run or an export
        path /= "encoder.safetensors"
    if path.suffix in _PICKLES:
        raise UserError(
            f"model.weights={weights} is a pickle, which can run code. If you trust it, convert it with "
            "safetensors.torch.save_file(torch.load(PATH), 'weights.safetensors')."
        )
    if path.is_file():
        return path
    if path.suffix == ".safetensors" or path.is_absolute():
        raise UserError(f"model.weights={weights} is not a file. Check the path.")
    from huggingface_hub import hf_hub_download

    repository = weights if "/" in weights else f"timm/{weights}"
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise UserError(
            f"Could not fetch model.weights={weights} from the Hugging Face hub ({type(error).__name__}). Check "
            "the name. For a node without a network, run `ccl pack` with this config on one that has it."
        ) from error


# Keys by which a config could make transformers fetch code or kernels, and those that vary between saves.
_UNWANTED = ("_", "auto_map", "attn_impl", "experts_impl", "quantization", "custom_pipe", "transformers_version")


def is_hub_name(name: str) -> bool:
    """Whether `name` is a repository of transformers, or a folder that one was saved to, and no timm model."""
    return ("/" in name and not name.startswith("timm/")) or Path(name, "config.json").is_file()


def fetch_from_hub(name: str) -> tuple[dict[str, Any], Weights]:
    """The model's config and its weights, all of which came from its files."""
    from transformers import AutoModel

    with _asking_transformers(name, "It must be an image model with safetensors weights."):
        model, loading = AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
    if missing := sorted(key for key in loading["missing_keys"] if not _OPTIONAL.search(key)):
        found = some(sorted(loading["unexpected_keys"]), 2) or "no others"
        raise UserError(
            f"{name} lacks {len(missing)} of its network's weights, such as {missing[0]}, and has {found}. Save it "
            "again with save_pretrained, or take the prefix off its keys."
        )
    config = _plain(json.loads(model.config.to_json_string(use_diff=False)))
    unmasked = {"mask_ratio": 0.0} if "mask_ratio" in config else {}  # or an autoencoder drops patches even at rest
    return config | unmasked, _image_tower(model).state_dict()


def hub_normalisation(name: str) -> Normalisation:
    """What the model's own processor does to pixels, as read off its answers for black, white and red."""
    from transformers import AutoImageProcessor, ViTImageProcessor

    colours = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    with _asking_transformers(name, "Give it a preprocessor_config.json, or set model.mean and model.std."):
        try:
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except ValueError:  # its file names no class, so the plainest one applies the file's settings
            processor = ViTImageProcessor.from_pretrained(name)
        pixels = processor(colours, return_tensors="pt")
    black, white, red = pixels["pixel_values"].flatten(2).median(dim=2).values.double()
    if not torch.allclose(red[0], white[0], atol=1e-3):
        raise UserError(f"{name} takes its colours in another order than RGB, which is not supported. Choose another.")
    mean, std = (tuple(each.round(decimals=5).tolist()) for each in (black / (black - white), 1 / (white - black)))
    return mean, std


def stored_normalisation(folder: Path, kind: str = "encoder") -> Normalisation | None:
    """That of a stage of the model in this folder, if there is one."""
    with suppress(UserError):
        for stage in migrations.model(read_json(folder / "model.json"), {})[0]:
            if stage["kind"] == kind:
                return tuple(stage["settings"]["mean"]), tuple(stage["settings"]["std"])
    return None


@contextmanager
def _asking_transformers(name: str, remedy: str) -> Iterator[None]:
    from transformers.utils import logging

    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or it opens a request on the hub in the user's name
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise UserError(
            f"Could not load {name} ({str(error).strip().splitlines()[0][:200]}). {remedy} For a node without a "
            "network, run `ccl pack` on one that has it."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """At rest, and in true float32 on a GPU too, so that an export gives the same answers on a CPU."""
    backends: Any = torch.backends
    switches = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    training, before = module.training, [each.fp32_precision for each in switches]
    module.eval()
    for each in switches:
        each.fp32_precision = "ieee"
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(training)
        for each, precision in zip(switches, before, strict=True):
            each.fp32_precision = precision


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """For building networks, which draw their initial weights from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class HubNetwork(nn.Module):
    """Normalised images [n, 3, size, size] -> [n, dim]: the first token beside the mean of the patches."""

    def __init__(self, config: dict[str, Any], registers: int) -> None:
        """The `registers` are tokens that stand between the first one and the patches."""
        from transformers import AutoConfig, AutoModel

        super().__init__()
        self._first_patch = 1 + registers
        settings = AutoConfig.for_model(**_plain(config))
        self.model = _image_tower(AutoModel.from_config(settings, trust_remote_code=False)).float()
        must_be_told = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._any_size = {"interpolate_pos_encoding": True} if must_be_told else {}

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.model(pixel_values=images, **self._any_size).last_hidden_state
        if hidden.ndim == 4:  # a convolutional network's map
            return hidden.mean(dim=(2, 3))
        return torch.cat([hidden[:, 0], hidden[:, self._first_patch :].mean(dim=1)], dim=1)


def _image_tower(model: Any) -> Any:
    return getattr(model, "vision_model", model)  # CLIP and its like also have one for text


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    wanted = {key: value for key, value in config.items() if not key.startswith(_UNWANTED)}
    return {key: _plain(value) if isinstance(value, dict) else value for key, value in wanted.items()}
