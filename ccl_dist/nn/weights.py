"""Pretrained weights, from the Hugging Face hub or a local file. Nothing is ever unpickled."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ccl_dist.core.errors import UserError

Weights = dict[str, torch.Tensor]
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


def storable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def fetch_weights(weights: str) -> Path:
    """The local file for `model.weights`, downloaded into the hub's cache if it is a hub name."""
    path = Path(weights).expanduser()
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


def fetch_from_hub(name: str) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
    """The model's config, its weights, and the settings of its preprocessor."""
    from transformers import AutoModel
    from transformers.utils import cached_file, logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False, use_kernels=False)
        preprocessor = json.loads(Path(cached_file(name, "preprocessor_config.json") or "").read_bytes())
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise UserError(
            f"Could not load model.backbone={name} ({str(error).splitlines()[0][:200]}). It must be an image model "
            "with safetensors weights. For a node without a network, run `ccl pack` on one that has it."
        ) from error
    finally:
        if had_bars:
            logging.enable_progress_bar()
    return (
        _plain(json.loads(model.config.to_json_string(use_diff=False))),
        _image_tower(model).state_dict(),
        preprocessor,
    )


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """At rest, and in true float32 on a GPU too, so that an export gives the same answers on a CPU."""
    training, tf32 = module.training, torch.backends.cudnn.allow_tf32
    module.eval()
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(training)
        torch.backends.cudnn.allow_tf32 = tf32


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """For building networks, which draw their initial weights from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class HubNetwork(nn.Module):
    """Normalised images [n, 3, size, size] -> [n, dim]: the first token beside the mean of the others."""

    def __init__(self, config: dict[str, Any]) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        settings = AutoConfig.for_model(**_plain(config))
        self.model = _image_tower(AutoModel.from_config(settings, trust_remote_code=False)).float()
        must_be_told = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._any_size = {"interpolate_pos_encoding": True} if must_be_told else {}

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.model(pixel_values=images, **self._any_size).last_hidden_state
        if hidden.ndim == 4:  # a convolutional network's map
            return hidden.mean(dim=(2, 3))
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)


def _image_tower(model: Any) -> Any:
    return getattr(model, "vision_model", model)  # CLIP and its like also have one for text


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    wanted = {key: value for key, value in config.items() if not key.startswith(_UNWANTED)}
    return {key: _plain(value) if isinstance(value, dict) else value for key, value in wanted.items()}
