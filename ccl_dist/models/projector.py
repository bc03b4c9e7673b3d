"""The head between the encoder and the contrastive loss. It is thrown away after training."""

from torch import nn


def projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """[n, fan_in] -> [n, fan_out], as in SimCLR."""
    return nn.Sequential(
        nn.Linear(fan_in, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, fan_out),
    )
