"""Which weights of a pretrained network train: its last blocks, LoRA adapters (Hu et al., 2022), or both."""

from collections.abc import Iterator
from itertools import dropwhile

import torch
from torch import nn

from ccl_dist.core.errors import UserError
from ccl_dist.nn.encoders import Encoder

_LISTS_OF_BLOCKS = ("blocks", "layers")


def choose_trained(encoder: Encoder, train_blocks: int | None, lora_rank: int | None) -> None:
    """Let the body's last `train_blocks` train with all that follows them, and give the blocks before them adapters.

    Adapters need a `lora_rank`. With neither argument, the whole body trains. The body is the encoder without the head
    that a method may add, which always trains. Weights that the output does not depend on are frozen in any case.
    """
    body = encoder.body.requires_grad_(True)
    if train_blocks is not None or lora_rank is not None:
        blocks = blocks_of(body)
        if not blocks:
            raise UserError(
                f"{encoder.spec.name} has no list of blocks. Unset model.train_blocks and model.lora_rank.",
                code="no-blocks",
            )
        first_trained = max(0, len(blocks) - (train_blocks or 0))
        trained = _weights_from(body, blocks[first_trained]) if train_blocks else []
        body.requires_grad_(False)
        if lora_rank:
            _add_adapters(body, blocks[:first_trained], lora_rank)
        for weight in trained:
            weight.requires_grad_(True)
    _freeze_unused(encoder)


def blocks_of(network: nn.Module) -> list[str]:
    """Return the names of the network's repeated units in order, such as a transformer's layers or a ResNet's blocks.

    In a plain stack of layers, each layer with a matrix of weights counts as one.
    """
    layers = (name for name, layer in network.named_children() if isinstance(layer, nn.Conv2d | nn.Linear))
    return list(_blocks(network, "")) or [name for name in layers if name.isdecimal()]


def _blocks(module: nn.Module, prefix: str) -> Iterator[str]:
    """Yield the names of the blocks below `module`, each with `prefix` before it.

    A block is a module that is made of layers, and whose name is a number, as in an `nn.Sequential`. A numbered module
    that itself lists blocks, such as one of ConvNeXt's four stages, is no block.
    """
    for name, child in module.named_children():
        inner = list(_blocks(child, f"{prefix}{name}."))
        lists_blocks = isinstance(child, nn.Sequential) or any(
            hasattr(child, attribute) for attribute in _LISTS_OF_BLOCKS
        )
        has_layers = any(list(layer.parameters()) for layer in child.children())
        is_stage = bool(inner) and lists_blocks
        if name.isdecimal() and has_layers and not is_stage:
            yield prefix + name
        else:
            yield from inner


def _weights_from(network: nn.Module, block: str) -> list[nn.Parameter]:
    """Return the weights of this block, and of all modules that the network lists after it."""
    later = dropwhile(lambda named: not named[0].startswith(f"{block}."), network.named_parameters())
    return [weight for _, weight in later]


def _add_adapters(network: nn.Module, blocks: list[str], rank: int) -> None:
    """Give a LoRA adapter to each linear layer and each ungrouped convolution in these blocks."""
    import peft

    layers = [
        name
        for block in blocks
        for name, layer in network.get_submodule(block).named_modules(prefix=block)
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    if layers:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), network)


def is_adapter(name: str) -> bool:
    """Tell whether the weight of this name belongs to a LoRA adapter."""
    return ".lora_" in name


def merge_adapters(network: nn.Module) -> None:
    """Add each adapter to the layer that it wraps, and remove it. The network then has its own architecture again."""
    if not any(is_adapter(name) for name, _ in network.named_parameters()):
        return
    from peft.tuners.lora import LoraLayer

    for name, layer in list(network.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())


def _freeze_unused(encoder: Encoder) -> None:
    """Freeze the body's weights that its output does not depend on.

    DDP waits for the gradient of every weight that trains, and these would never get one. They are found by a trial
    backward pass. A body in which nothing trains is refused.
    """
    bare = encoder.without_head()
    was_training = encoder.training
    with torch.enable_grad():
        output = bare.eval()(torch.zeros(1, *encoder.spec.input_shape))
        if not output.requires_grad:
            raise UserError(
                f"No weight of {encoder.spec.name} is left to train. Raise model.train_blocks.", code="nothing-to-train"
            )
        output.sum().backward()
    for weight in bare.parameters():
        weight.requires_grad_(weight.grad is not None)
    encoder.zero_grad()
    encoder.train(was_training)
