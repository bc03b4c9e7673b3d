"""Weights: reading a safetensors file, and fitting what it holds into a network. Nothing is ever unpickled."""

import inspect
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
    """Return a contiguous copy of the tensor on the CPU, as safetensors needs it."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Within this context the module is in evaluation mode, and no gradients are kept.

    It computes in true float32 on a GPU too, so that an export gives the same answers on a CPU.
    """
    backends: Any = torch.backends
    switches = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    was_training = module.training
    before = [switch.fp32_precision for switch in switches]
    module.eval()
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        with torch.no_grad(), OneDnnLinear():
            yield
    finally:
        module.train(was_training)
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Seed torch's global generator, from which new networks draw their weights, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def read_weights(path: Path) -> Weights:
    """Read a safetensors file. From one of our checkpoints, only the encoder's weights are taken."""
    try:
        return within("model.encoder.network.", load_file(path))
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Fetch or export it again.", code="damaged-weights"
        ) from error


def fitted_to(network: nn.Module, stored: Weights) -> Weights:
    """Return the `stored` weights in the form that `network` takes, as far as timm can convert them."""
    if misfits(_without_extras(stored, network), network):
        stored = _converted_by_timm(stored, network)
    return _without_extras(stored, network)


def within(prefix: str, stored: Weights) -> Weights:
    """Return the weights whose keys start with `prefix`, with that taken off. If there are none, return all."""
    return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)} or stored


def _converted_by_timm(stored: Weights, network: nn.Module) -> Weights:
    """Apply timm's conversion for this architecture, if it has one. That resamples position tables for another size.

    timm offers no way to look the conversion up, but by convention it is the function `checkpoint_filter_fn` beside the
    network's class. Letting timm load the weights would not do: for a network without a classifier it does not load
    them strictly, so any that are missing would silently stay random.
    """
    convert = getattr(inspect.getmodule(type(network)), "checkpoint_filter_fn", None)
    try:
        return convert(stored, network) if convert else stored
    except (KeyError, AttributeError, AssertionError, RuntimeError, ValueError):  # the weights of another network
        return stored


def _without_extras(stored: Weights, network: nn.Module) -> Weights:
    """Return the stored weights without any left-over classifier, and with any BatchNorm counters that they lack."""
    wanted = network.state_dict()
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or ()  # the prefixes of its keys, in timm
    counters = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")}
    kept = {key: value for key, value in stored.items() if key in wanted or not key.startswith(classifier)}
    return counters | kept


def misfits(stored: Weights, network: nn.Module) -> list[str]:
    """Return the keys that only the stored weights or only the network has, or whose shapes differ."""
    wanted = network.state_dict()
    return [
        key
        for key in wanted | stored
        if key not in stored or key not in wanted or stored[key].shape != wanted[key].shape
    ]
