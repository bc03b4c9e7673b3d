"""Weights: reading a safetensors file, and fitting what it holds into a network. Nothing is ever unpickled."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from ccl_dist.core.errors import UserError
from ccl_dist.nn.fast_linear import OneDnnLinear

Weights = dict[str, torch.Tensor]


def storable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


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
        with torch.no_grad(), OneDnnLinear():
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


def read_weights(path: Path) -> Weights:
    """Those of the encoder, if the file is one of our checkpoints."""
    try:
        return within("model.encoder.network.", load_file(path))
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Fetch or export it again.", code="damaged-weights"
        ) from error


def fitted_to(network: nn.Module, stored: Weights) -> Weights:
    """`stored` in the form that `network` takes, as far as timm can convert it."""
    if misfits(_without_extras(stored, network), network):
        stored = _adapted(stored, network)
    return _without_extras(stored, network)


def within(prefix: str, stored: Weights) -> Weights:
    """Those below `prefix`, if there are any."""
    return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)} or stored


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


def misfits(stored: Weights, network: nn.Module) -> list[str]:
    """The keys that only one of the two has, or that have another shape in each."""
    wanted = network.state_dict()
    return [
        key
        for key in wanted | stored
        if key not in stored or key not in wanted or stored[key].shape != wanted[key].shape
    ]
