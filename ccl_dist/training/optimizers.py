"""Optimisers, and the learning rate as a function of the step."""

import math

import torch
from torch import nn

from ccl_dist.config import TrainConfig


def build_optimizer(module: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if train.optimizer == "lars":
        from timm.optim import Lars

        # Without weight decay a group is not rescaled either, as SimCLR has it for biases and BatchNorm.
        groups = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": train.weight_decay, "always_adapt": True},
            {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
        ]
        return Lars(groups, lr=train.lr, momentum=train.momentum)
    if train.optimizer == "sgd":
        sgd = torch.optim.SGD(weights, train.lr, train.momentum, weight_decay=train.weight_decay, fused=True)
        # The fused kernel would start on uninitialised memory if fp16's scaler skipped the first step.
        for weight in weights if train.momentum else ():
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(weights, train.lr, weight_decay=train.weight_decay, fused=True)


def learning_rate(train: TrainConfig, step: int, steps_per_epoch: int) -> float:
    warmup, total = round(train.warmup_epochs * steps_per_epoch), train.epochs * steps_per_epoch
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "constant":
        return train.lr
    return train.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
