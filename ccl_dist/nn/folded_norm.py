"""BatchNorm over several groups of views in one call: each group's channels count as channels of their own.

That reshaping is called folding. A "group" here is a set of views that share statistics, as norm_groups.py cuts them,
and has nothing to do with the attribute. A "run" is a stretch of such groups of one size, which are folded together.
"""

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
    """A run of consecutive groups that have the same size."""

    groups: int
    """How many groups the run has."""
    size: int
    """How many views each group has."""

    @property
    def views(self) -> int:
        return self.groups * self.size


class Tiles:
    """The layers' weights and biases, each repeated once for every group of a run.

    All layers of one width are repeated in a single operation.
    """

    def __init__(self, layers: Sequence[_BatchNorm], repeats: Iterable[int]) -> None:
        """`repeats` are the numbers of groups in the runs that the layers will meet."""
        by_width: dict[int, list[Tensor]] = defaultdict(list)
        for layer in layers:
            by_width[layer.num_features] += layer.parameters(recurse=False)
        self._made: dict[tuple[int, int], Tensor] = {}  # by the id of the weight or bias, and the number of repeats
        repeats = [count for count in repeats if count > 1]
        if not repeats:
            return
        for weights in filter(None, by_width.values()):
            stacked = torch.stack(weights)
            for count in repeats:
                tiled = stacked.repeat(1, count).unbind()
                for weight, repeated in zip(weights, tiled, strict=True):
                    self._made[id(weight), count] = repeated

    def of(self, weight: Tensor, count: int) -> Tensor:
        """Return a weight or bias [channels] repeated `count` times, [count * channels]."""
        if count == 1:
            return weight
        made = None if torch.compiler.is_compiling() else self._made.get((id(weight), count))
        return weight.repeat(count) if made is None else made


class _Moments(NamedTuple):
    """The statistics that one layer found in the groups of one run."""

    mean: Tensor
    """Each group's mean, [groups, channels]."""
    inverse_std: Tensor
    """Each group's 1 / sqrt(variance + eps), [groups, channels]."""
    values: int
    """How many values a channel has in each group."""


class FoldedBatchNorm(BatchNormMode):
    """Within this context, BatchNorm normalises each group by its own statistics.

    It serves one pass over rows that are sorted by group, and leaves the running statistics to the caller.
    """

    def __init__(self, runs: Sequence[Run], tiles: Tiles) -> None:
        super().__init__()
        self.runs = runs
        self.tiles = tiles
        self.statistics: list[tuple[Layer, list[_Moments]]] = []
        """Each layer that was called so far, with its moments in each run."""

    def normalise(self, x: Tensor, layer: Layer) -> Tensor:
        """Normalise x [views, channels, ...] one run at a time, and keep the groups' moments in `statistics`."""
        channels = x.shape[1]
        dtype = full_type(x)
        weight = x.new_ones(channels, dtype=dtype) if layer.weight is None else layer.weight
        bias = x.new_zeros(channels, dtype=dtype) if layer.bias is None else layer.bias
        if not self.runs:  # this rank has no group, and DDP still waits for its gradients
            self.statistics.append((layer, []))
            return x + (weight + bias).sum().to(x.dtype)

        rows_per_view = len(x) // sum([run.views for run in self.runs])  # a network may fold patches into its rows
        parts = x.split([run.views * rows_per_view for run in self.runs]) if len(self.runs) > 1 else [x]
        outputs = []
        moments = []
        for run, part in zip(self.runs, parts, strict=True):
            run_weight = self.tiles.of(weight, run.groups)
            run_bias = self.tiles.of(bias, run.groups)
            out, mean, inverse_std = _Folded.apply(part, run_weight, run_bias, run.groups, layer.eps)
            outputs.append(out)
            moments.append(_Moments(mean, inverse_std, values=part.numel() // mean.numel()))
        self.statistics.append((layer, moments))
        out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return out if x.ndim == 4 else out.contiguous()  # only images have their channels last elsewhere too

    def take_statistics(self) -> tuple[list[Layer], Tensor]:
        """Return the layers that keep running statistics and the sums of their groups' statistics, and forget both.

        The sums are [2, the channels of all those layers]: first of the means, and then of the unbiased variances.
        """
        tracked = [(layer, moments) for layer, moments in self.statistics if layer.running_mean is not None]
        self.statistics.clear()  # a compiled network that is run again would otherwise be compiled again
        if not tracked:
            return [], torch.empty(2, 0)
        layers = [layer for layer, _ in tracked]
        buffers: list[Any] = [layer.running_mean for layer in layers]
        widths = list(map(len, buffers))
        total = buffers[0].new_zeros(2, sum(widths))
        by_layer = [moments for _, moments in tracked]
        for of_run in zip(*by_layer, strict=True):  # each layer's moments in one run
            # Each layer's eps, and the factor that makes its variances unbiased.
            of_layers = [(layer.eps, m.values / (m.values - 1)) for layer, m in zip(layers, of_run, strict=True)]
            of_channels = np.repeat(np.array(of_layers), widths, axis=0)  # [all channels, 2]
            eps, unbiasing = send(of_channels.T, total.device, total.dtype)
            means = torch.cat([m.mean for m in of_run], dim=1)  # [the run's groups, all channels]
            inverse_stds = torch.cat([m.inverse_std for m in of_run], dim=1)
            variances = inverse_stds.pow_(-2).sub_(eps).mul_(unbiasing)
            total += torch.stack([means, variances]).sum(dim=1)
        return layers, total


class _Folded(torch.autograd.Function):
    """BatchNorm of x [groups * size, channels, ...] in groups. It also returns their means and inverse deviations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, ...]:
        folded = _fold(x, groups)
        out, mean, inverse_std = torch.native_batch_norm(
            folded, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.0, eps=eps
        )
        ctx.save_for_backward(folded, weight, mean, inverse_std)
        ctx.groups = groups
        ctx.eps = eps
        mean = mean.view(groups, -1)
        inverse_std = inverse_std.view(groups, -1)
        ctx.mark_non_differentiable(mean, inverse_std)
        ctx.set_materialize_grads(False)
        return _unfold(out, groups, x.shape), mean, inverse_std

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        folded, weight, mean, inverse_std = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            _fold(grad, ctx.groups),
            folded,
            weight,
            running_mean=None,
            running_var=None,
            save_mean=mean,
            save_invstd=inverse_std,
            train=True,
            eps=ctx.eps,
            output_mask=[True, True, True],
        )
        return _unfold(grad_x, ctx.groups, grad.shape), grad_weight, grad_bias, None, None


def _fold(x: Tensor, groups: int) -> Tensor:
    """Reshape [groups * size, channels, ...] to [values of a group, groups * channels]. One group needs no folding."""
    if groups == 1:
        return x
    by_group = x.movedim(1, -1).unflatten(0, (groups, -1))  # [groups, size, ..., channels]
    return by_group.movedim(0, -2).contiguous().view(-1, groups * x.shape[1])


def _unfold(folded: Tensor, groups: int, shape: torch.Size) -> Tensor:
    """Undo `_fold`. The channels come last in memory."""
    if groups == 1:
        return folded
    rows, channels, *sides = shape
    by_group = folded.view(-1, groups, channels).transpose(0, 1).contiguous()
    # Detached, the result counts as no view, and so a later layer may change it in place.
    return by_group.view(rows, *sides, channels).movedim(-1, 1).detach()
