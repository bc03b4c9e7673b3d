"""Optimisers, and the learning rate as a function of the step."""

import math
from typing import Any

import torch
from torch import nn

from ccl_dist.core.config import TrainConfig
from ccl_dist.nn.tuning import is_adapter

STEPS_WITHOUT_EPOCHS = 1500
BACKBONE_SHARE = 0.01  # of the learning rate, or fine-tuning would undo the pretraining
ADAPTER_FACTOR = 10  # LoRA's two small factors move a layer much less than its own weights would at the same rate


def build_optimizer(
    module: nn.Module, train: TrainConfig, pretrained: nn.Module | None = None
) -> torch.optim.Optimizer:
    """Build the optimiser. Each group of parameters has an `lr_share`, its factor on the schedule's learning rate.

    `pretrained` is the part of `module` that may learn more slowly than what is new, such as a head or a projector.
    """
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    pretrained_weights = set(pretrained.parameters()) if pretrained else set()
    by_share: dict[float, list[nn.Parameter]] = {1.0: []}
    for name, weight in trained.items():
        share = _pretrained_share(name, train) if weight in pretrained_weights else 1.0
        by_share.setdefault(share, []).append(weight)
    groups = [{"params": weights, "lr_share": share} for share, weights in by_share.items() if weights]
    if train.optimizer == "lars":
        return _lars(groups, train)
    if train.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, train.lr, train.momentum, weight_decay=train.weight_decay, fused=True)
        # The fused kernel would start on uninitialised memory if fp16's scaler skipped the first step.
        if train.momentum:
            for weight in trained.values():
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, train.lr, weight_decay=train.weight_decay, fused=True)


def _pretrained_share(name: str, train: TrainConfig) -> float:
    """Return the factor on the learning rate for the pretrained weight, or the adapter's weight, of this name."""
    default = BACKBONE_SHARE if name.startswith("backbone.") else 1.0
    share = train.pretrained_lr / train.lr if train.pretrained_lr else default
    return share * ADAPTER_FACTOR if is_adapter(name) else share


def _lars(groups: list[dict[str, Any]], train: TrainConfig) -> torch.optim.Optimizer:
    from timm.optim import Lars

    # LARS rescales each tensor's step by its norm, but not in a group without weight decay, unless `always_adapt` is
    # set. SimCLR leaves biases and BatchNorm, the vectors, without either.
    parted = []
    for group in groups:
        matrices = [weight for weight in group["params"] if weight.ndim > 1]
        vectors = [weight for weight in group["params"] if weight.ndim <= 1]
        parted.append(group | {"params": matrices, "weight_decay": train.weight_decay, "always_adapt": True})
        parted.append(group | {"params": vectors, "weight_decay": 0.0})
    return Lars(parted, lr=train.lr, momentum=train.momentum)


def scheduled_steps(train: TrainConfig, steps_per_epoch: int) -> int:
    """Return the length of the schedule, which `train.max_steps` does not change."""
    if train.epochs:
        return train.epochs * steps_per_epoch
    return train.steps or STEPS_WITHOUT_EPOCHS


def learning_rate(train: TrainConfig, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at a step: it rises evenly in a warm-up, and then stays or falls along a cosine."""
    warmup = round(train.warmup_epochs * steps_per_epoch)
    total = scheduled_steps(train, steps_per_epoch)
    if train.steps and not train.epochs:
        warmup = min(warmup, total // 10)
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "constant":
        return train.lr
    return train.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
