"""Torch modules for the stages that are plain arrays, and the module that joins a whole model.

Heads are fitted and applied in numpy, since `FairClassifier` and `audit` must not import torch. Each module here has
the maths of the class that it is built from, in operations that ONNX has.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.budgets.certified import CertifiedHead
from ccl_dist.budgets.frontier import BudgetHead
from ccl_dist.budgets.posteriors import Posteriors
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.evaluation.erasure import Eraser
from ccl_dist.evaluation.probes import Probe
from ccl_dist.models.clusters import ClusterHead
from ccl_dist.models.layers import Layers


class WholeModel(nn.Module):
    """Inputs as `Model.prepare` gives them -> `embedding` [n, dim], and a tensor [n] for each of the answers."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.embed, self.decide = nn.Sequential(*stages[:-1]), stages[-1]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        embedding = self.embed(x)
        return {"embedding": embedding} | self.decide(embedding)


class Resize(nn.Module):
    """[n, 3, side, side] -> [n, 3, size, size]. As two products, because runtimes each antialias in their own way."""

    def __init__(self, side: int, size: int) -> None:
        super().__init__()
        self.size = size
        lines = torch.eye(side)[None, None]
        self.weights = _constant(F.interpolate(lines, (size, side), mode="bilinear", antialias=True)[0, 0])

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or not images.is_floating_point() or images.shape[-1] not in self.weights.shape:
            side = self.weights.shape[1]
            raise ValueError(f"The images must be floats [n, 3, {side}, {side}] in [0, 1], as `prepare` gives them.")
        return images if images.shape[-1] == self.size else self.weights @ images @ self.weights.T


class Erase(nn.Module):
    def __init__(self, eraser: Eraser) -> None:
        super().__init__()
        self.mean, self.read, self.write = map(_constant, (eraser.mean, eraser.read, eraser.write))

    def forward(self, x: Tensor) -> Tensor:
        return x - (x - self.mean) @ self.read @ self.write if len(self.write) else x


class Assign(nn.Module):
    def __init__(self, head: ClusterHead) -> None:
        super().__init__()
        self.layers, self.origin, self.centres = _linear(head.layers), _constant(head.origin), _constant(head.centres)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        p = (F.normalize(self.layers(x) - self.origin) @ self.centres.T).softmax(dim=1)
        return {"cluster": p.argmax(dim=1), "confidence": p.amax(dim=1)}


class Predict(nn.Module):
    """`prediction` is always the position of a class, since a tensor cannot hold its name."""

    def __init__(self, heads: dict[str, Probe | BudgetHead | CertifiedHead]) -> None:
        """The keys are what each task's answers are prefixed with."""
        super().__init__()
        kinds = {Probe: _Probe, BudgetHead: _Budgeted, CertifiedHead: _Certified}
        self.prefixes = list(heads)
        self.heads = nn.ModuleList(kinds[type(head)](head) for head in heads.values())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        answers = {}
        for prefix, head in zip(self.prefixes, self.heads, strict=True):
            outcome, scores = head(x) if isinstance(head, _Certified) else (None, head(x))
            winners = scores.argmax(dim=1)
            reported = torch.ones_like(winners) if scores.shape[1] == 2 else winners
            answers[f"{prefix}prediction"] = winners
            answers[f"{prefix}score"] = scores.gather(1, reported[:, None])[:, 0]
            if outcome is not None:
                answers[f"{prefix}probability"] = outcome.gather(1, reported[:, None])[:, 0]
        return answers


class _Probe(nn.Module):
    def __init__(self, probe: Any) -> None:
        super().__init__()
        self.mean, self.scale, self.layers = _constant(probe.mean), _constant(probe.scale), _linear(probe.layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) / self.scale).softmax(dim=1)


class _Budgeted(nn.Module):
    def __init__(self, head: BudgetHead) -> None:
        super().__init__()
        self.label, self.groups = _Probe(head.label), nn.ModuleList(map(_Probe, head.group_given_label))
        self.weights = _constant(head.weights / max(1.0, abs(head.weights).max()))

    def forward(self, x: Tensor) -> Tensor:
        cells = self.label(x)[:, :, None] * torch.stack([probe(x) for probe in self.groups], dim=1)
        margin = (cells * self.weights).sum(dim=(1, 2))
        return torch.stack([1 - margin, 1 + margin], dim=1) / 2


class _Posteriors(nn.Module):
    def __init__(self, posteriors: Posteriors) -> None:
        super().__init__()
        self.label, self.groups = _Probe(posteriors.label), nn.ModuleList(map(_Probe, posteriors.groups))
        self.given = posteriors.given

    def forward(self, x: Tensor) -> Tensor:
        parts = [p := self.label(x)]
        for probe, label in zip(self.groups, self.given, strict=True):
            parts.append(probe(x) if label == MISSING else probe(x) * p[:, label, None])
        return torch.cat(parts, dim=1)


class _Certified(nn.Module):
    def __init__(self, head: CertifiedHead) -> None:
        super().__init__()
        self.folds = nn.ModuleList(map(_Posteriors, head.folds))
        self.slope, self.shift = float(head.calibration.slope), _constant(head.calibration.shift)
        self.gains, self.prices = _constant(head.rule.gains), _constant(head.rule.prices)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        posteriors = torch.stack([fold(x) for fold in self.folds]).mean(dim=0)
        outcome = (self.slope * posteriors[:, : len(self.gains)].clamp(min=1e-9).log() + self.shift).softmax(dim=1)
        return outcome, (2 * (outcome * self.gains - posteriors @ self.prices)).softmax(dim=1)


def _linear(layers: Layers) -> nn.Sequential:
    modules: list[nn.Module] = []
    for weight, bias in zip(layers.weights, layers.biases, strict=True):
        layer = nn.Linear(len(weight), len(bias), device="meta")
        layer.weight, layer.bias = _constant(weight.T), _constant(bias)
        modules += [layer, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


def _constant(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.asarray(values, dtype=torch.float32, copy=True).contiguous(), requires_grad=False)
