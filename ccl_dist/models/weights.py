"""Pretrained weights, from the Hugging Face hub or a local file. Nothing is ever unpickled."""

import sys
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from ccl_dist.errors import UserError, some
from ccl_dist.models.encoders import Encoder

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


def load_weights(encoder: Encoder, path: Path) -> None:
    """Fill every weight of `encoder` from the file. Only a classifier's weights may be left over."""
    try:
        stored = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}). Fetch or export it again.") from error
    network, spec = encoder.body, encoder.spec
    published = getattr(network, "pretrained_cfg", {})
    if _misfits(_without_extras(stored, network), network):
        stored = _adapted(stored, network)
    stored = _without_extras(stored, network)
    if misfits := _misfits(stored, network):
        side = published.get("input_size", spec.input_shape)[-1]
        is_resized = published.get("fixed_input_size") and side != spec.input_shape[-1]
        remedy = (
            f"Its weights may need data.image_size={side}." if is_resized else "Set model.encoder to its architecture."
        )
        raise UserError(f"{path} does not fit a {spec.name}: see {some(misfits, 3)}. {remedy}")
    network.load_state_dict(stored)


def _adapted(stored: Weights, network: nn.Module) -> Weights:
    """timm's own conversion for this architecture, if it has one. It resamples position tables for another size."""
    convert = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(stored, network) if convert else stored
    except (KeyError, AttributeError, AssertionError, RuntimeError, ValueError):  # the weights of another network
        return stored


def _without_extras(stored: Weights, network: nn.Module) -> Weights:
    """A classifier may be left over, and BatchNorm's counters may be absent."""
    wanted = network.state_dict()
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    counters = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")}
    return counters | {key: value for key, value in stored.items() if key in wanted or not key.startswith(classifier)}


def _misfits(stored: Weights, network: nn.Module) -> list[str]:
    wanted = network.state_dict()
    return [
        key
        for key in wanted | stored
        if key not in stored or key not in wanted or stored[key].shape != wanted[key].shape
    ]
