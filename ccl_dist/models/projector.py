"""The head between the encoder and the contrastive loss. Only a clustering keeps it after training."""

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


def projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """[n, fan_in] -> [n, fan_out], as in SimCLR."""
    return nn.Sequential(
        nn.Linear(fan_in, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True), nn.Linear(hidden, fan_out)
    )


def lipschitz_projector(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    """For the Wasserstein dual: spectrally normalised, and without BatchNorm, which would undo that."""
    first, second = (spectral_norm(nn.Linear(*shape)) for shape in ((fan_in, hidden), (hidden, fan_out)))
    return nn.Sequential(first, nn.ReLU(inplace=True), second)
