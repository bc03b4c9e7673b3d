"""BatchNorm over several groups of rows in one call: each group's channels count as channels of their own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ccl_dist.nn.batch_norm import BatchNormMode, Layer
from ccl_dist.nn.distributed import send
from ccl_dist.nn.precision import full_type


class Run(NamedTuple):
    """Groups of one size that follow each other."""

    groups: int
    size: int

    @property
    def views(self) -> int:
        return self.groups * self.size


class Tiles:
    """The layers' weights and biases, repeated for each group of a run. All those of one width are repeated at once."""

    def __init__(self, layers: Sequence[_BatchNorm], repeats: Iterable[int]) -> None:
        by_width: dict[int, list[Tensor]] = defaultdict(list)
        for layer in layers:
            by_width[layer.num_features] += layer.parameters(recurse=False)
        self._made: dict[tuple[int, int], Tensor] = {}
        if not (repeats := [count for count in repeats if count > 1]):
            return
        for weights in filter(None, by_width.values()):
            stacked = torch.stack(weights)
            for count in repeats:
                tiled = stacked.repeat(1, count).unbind()
                self._made |= {(id(weight), count): each for weight, each in zip(weights, tiled, strict=True)}

    def of(self, weight: Tensor, count: int) -> Tensor:
        """[channels] -> [count * channels]."""
        if count == 1:
            return weight
        made = None if torch.compiler.is_compiling() else self._made.get((id(weight), count))
        return weight.repeat(count) if made is None else made


class _Moments(NamedTuple):
    """What one layer found in the groups of one run."""

    mean: Tensor
    """[groups, channels]."""
    inverse_std: Tensor
    values: int
    """How many a channel has in each group."""


class FoldedBatchNorm(BatchNormMode):
    """For one pass over rows that are sorted by group. It leaves the running statistics to the caller."""

    def __init__(self, runs: Sequence[Run], tiles: Tiles) -> None:
        super().__init__()
        self.runs, self.tiles = runs, tiles
        self.found: list[tuple[Layer, list[_Moments]]] = []

    def normalise(self, x: Tensor, layer: Layer) -> Tensor:
        channels, dtype = x.shape[1], full_type(x)
        weight = x.new_ones(channels, dtype=dtype) if layer.weight is None else layer.weight
        bias = x.new_zeros(channels, dtype=dtype) if layer.bias is None else layer.bias
        if not self.runs:  # this rank has no group, and DDP still waits for its gradients
            self.found.append((layer, []))
            return x + (weight + bias).sum().to(x.dtype)

        rows_each = len(x) // sum([run.views for run in self.runs])  # a network may fold patches into its rows
        parts = x.split([run.views * rows_each for run in self.runs]) if len(self.runs) > 1 else [x]
        outputs, moments = [], []
        for run, part in zip(self.runs, parts, strict=True):
            tiled = self.tiles.of(weight, run.groups), self.tiles.of(bias, run.groups)
            out, mean, inverse_std = _Folded.apply(part, *tiled, run.groups, layer.eps)
            outputs.append(out)
            moments.append(_Moments(mean, inverse_std, part.numel() // mean.numel()))
        self.found.append((layer, moments))
        out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return out if x.ndim == 4 else out.contiguous()  # only images have their channels last elsewhere too

    def take_statistics(self) -> tuple[list[Layer], Tensor]:
        """The layers that keep running statistics, and [2, all their channels]: the sums of the groups' statistics."""
        found = [(layer, moments) for layer, moments in self.found if layer.running_mean is not None]
        self.found.clear()  # a compiled network that is run again would otherwise be compiled again
        layers = [layer for layer, _ in found]
        buffers: list[Any] = [layer.running_mean for layer in layers]
        if not layers:
            return [], torch.empty(2, 0)
        widths = list(map(len, buffers))
        total = buffers[0].new_zeros(2, sum(widths))
        for of_run in zip(*(moments for _, moments in found), strict=True):
            constants = [
                (layer.eps, each.values / (each.values - 1)) for layer, each in zip(layers, of_run, strict=True)
            ]
            eps, unbiasing = send(np.repeat(np.array(constants), widths, axis=0).T, total.device, total.dtype)
            means = torch.cat([each.mean for each in of_run], dim=1)
            variances = torch.cat([each.inverse_std for each in of_run], dim=1).pow_(-2).sub_(eps).mul_(unbiasing)
            total += torch.stack([means, variances]).sum(dim=1)
        return layers, total


class _Folded(torch.autograd.Function):
    """Gives the output for x [groups * size, channels, ...], and the groups' means and inverse deviations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, ...]:
        folded = _fold(x, groups)
        out, mean, inverse_std = torch.native_batch_norm(folded, weight, bias, None, None, True, 0.0, eps)
        ctx.save_for_backward(folded, weight, mean, inverse_std)
        ctx.groups, ctx.eps = groups, eps
        moments = mean.view(groups, -1), inverse_std.view(groups, -1)
        ctx.mark_non_differentiable(*moments)
        ctx.set_materialize_grads(False)
        return _unfold(out, groups, x.shape), *moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        folded, weight, mean, inverse_std = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            _fold(grad, ctx.groups), folded, weight, None, None, mean, inverse_std, True, ctx.eps, [True, True, True]
        )
        return _unfold(grad_x, ctx.groups, grad.shape), grad_weight, grad_bias, None, None


def _fold(x: Tensor, groups: int) -> Tensor:
    """[groups * size, channels, ...] -> [values of a group, groups * channels]. One group needs no folding."""
    if groups == 1:
        return x
    by_group = x.movedim(1, -1).unflatten(0, (groups, -1))
    return by_group.movedim(0, -2).contiguous().view(-1, groups * x.shape[1])


def _unfold(folded: Tensor, groups: int, shape: torch.Size) -> Tensor:
    """Undo `_fold`. The channels come last in memory."""
    if groups == 1:
        return folded
    rows, channels, *sides = shape
    by_group = folded.view(-1, groups, channels).transpose(0, 1).contiguous()
    return by_group.view(rows, *sides, channels).movedim(-1, 1).detach()  # as no view, it may be changed in place
