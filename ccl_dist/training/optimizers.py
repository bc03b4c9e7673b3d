"""Optimisers, and the learning rate as a function of the step."""

import math
from typing import Any

import torch
from torch import nn

from ccl_dist.core.config import TrainConfig

STEPS_WITHOUT_EPOCHS = 1500
BACKBONE_SHARE = 0.01  # of the learning rate, or fine-tuning would undo the pretraining


def build_optimizer(module: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    """Each group's `lr_share` says how much of the schedule's learning rate it gets."""
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    weights, groups = list(trained.values()), list[dict[str, Any]]()
    for share, in_backbone in ((1.0, False), (BACKBONE_SHARE, True)):
        if members := [weight for name, weight in trained.items() if name.startswith("backbone.") == in_backbone]:
            groups.append({"params": members, "lr_share": share})
    if train.optimizer == "lars":
        return _lars(groups, train)
    if train.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, train.lr, train.momentum, weight_decay=train.weight_decay, fused=True)
        # The fused kernel would start on uninitialised memory if fp16's scaler skipped the first step.
        for weight in weights if train.momentum else ():
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, train.lr, weight_decay=train.weight_decay, fused=True)


def _lars(groups: list[dict[str, Any]], train: TrainConfig) -> torch.optim.Optimizer:
    from timm.optim import Lars

    # Without weight decay a group is not rescaled either, as SimCLR has it for biases and BatchNorm.
    parted = []
    for group in groups:
        matrices, vectors = (
            [each for each in group["params"] if (each.ndim > 1) == wanted] for wanted in (True, False)
        )
        parted.append(group | {"params": matrices, "weight_decay": train.weight_decay, "always_adapt": True})
        parted.append(group | {"params": vectors, "weight_decay": 0.0})
    return Lars(parted, lr=train.lr, momentum=train.momentum)


def scheduled_steps(train: TrainConfig, steps_per_epoch: int) -> int:
    return train.epochs * steps_per_epoch if train.epochs else STEPS_WITHOUT_EPOCHS


def learning_rate(train: TrainConfig, step: int, steps_per_epoch: int) -> float:
    warmup, total = round(train.warmup_epochs * steps_per_epoch), scheduled_steps(train, steps_per_epoch)
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "constant":
        return train.lr
    return train.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
