"""The goals that the presets were tuned towards, each with what was measured and whether that meets it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tools.results import figures
from tools.results.peer import Peer
from tools.results.plan import (
    CLUSTERED,
    FEW_KNOWN,
    NO_DECODER,
    PROBED,
    STRONGER,
    TIGHTER,
    WITHOUT_ATTRIBUTE,
    Experiment,
    find,
)

FRONTIER = (0.5, 1.0, 1.5)
AGAINST_THE_PEER = ("crime", "law-school")


class Check(NamedTuple):
    what: str
    value: float
    low: float = -np.inf
    high: float = np.inf
    note: str = ""
    """Whose figure the limit is."""

    @property
    def is_met(self) -> bool:
        return self.low <= self.value <= self.high


Target = tuple[str, list[Check]]


def value(source: Experiment | Peer, metric: str, task: str | None = None, budget: bool = True) -> float:
    return figures.mean(source, metric, task, budget).value


def fairness() -> Iterator[Target]:
    for changes, accuracy, dp in (((), 0.854, 0.11), ((TIGHTER,), 0.845, 0.05)):
        yield "adult", _checks(find("adult", "ccl-align", *changes), accuracy=accuracy, dp=dp)
    for study in ("compas", "german"):
        best = max(value(e, "accuracy", budget=False) for e in PROBED[study] if e.method == "simclr" and not e.changes)
        yield (
            f"{study}, within 1.5 points of the better SimCLR",
            _checks(find(study, "ccl-align"), accuracy=best - 0.015, dp=0.08),
        )
    for study in AGAINST_THE_PEER:
        ours, peers = find(study, "ccl-align"), [Peer(find(study, "raw"), scale) for scale in FRONTIER]
        gaps, accuracies = zip(*sorted((value(p, "dp"), value(p, "balanced_accuracy")) for p in peers), strict=True)
        theirs, half = np.interp(value(ours, "dp"), gaps, accuracies), _simclr(study, "dp") / 2
        yield f"{study}, fairlearn's accuracy at half SimCLR's dp", _checks(ours, balanced_accuracy=theirs, dp=half)
    yield "utkface", _checks(find("utkface", "ccl-align"), accuracy=0.785, dp=0.19, eo=0.156)
    for study in ("celeba", "celeba-pretrained"):
        for task in figures.tasks(ours := find(study, "ccl-align")):
            accuracy, eo = _simclr(study, "accuracy", task) - 0.02, _simclr(study, "eo", task) / 2
            yield f"{study}, {task}, half SimCLR's eo within 2 points", _checks(ours, task, accuracy=accuracy, eo=eo)
    accuracy, eo = _simclr("demo", "accuracy"), _simclr("demo", "eo") / 4
    yield "demo, a quarter of SimCLR's eo", _checks(find("demo", "ccl-align"), accuracy=accuracy, eo=eo)
    yield "demo, attribute known for 10%", [_share_of_the_gain("demo", "eo", (), (), budget=False)]
    hidden = (WITHOUT_ATTRIBUTE,)
    yield "adult, attribute known for 10%", [_share_of_the_gain("adult", "dp", hidden, hidden, budget=True)]
    alone = _share_of_the_gain("adult", "dp", NO_DECODER, (*NO_DECODER, STRONGER), budget=False)
    yield "the same by alignment alone, without budget or decoder", [alone]


def clustering() -> Iterator[Target]:
    goals = {
        "mnist-usps": (0.98, 0.95, 0.09),
        "reverse-mnist": (0.97, 0.93, 0.95),
        "office31": (0.73, 0.74),
        "mtfl": (0.75, 0.21),
    }
    for study, lows in goals.items():
        ours, k_means = (
            {name: figures.recorded(e, "clustering", name).value for name in ("acc", "nmi", "balance", "conf_diff")}
            for e in CLUSTERED[study][:2]
        )
        checks = [Check(name, ours[name], low) for name, low in zip(ours, lows, strict=False)]
        if len(lows) == 2:
            checks += [Check(name, ours[name], k_means[name] + 1e-9, note="k-means") for name in ("acc", "balance")]
        yield study, [*checks, Check("conf_diff", ours["conf_diff"], high=0.02)]


def _checks(ours: Experiment, task: str | None = None, **limits: float) -> list[Check]:
    """An accuracy must reach its limit, and a gap must stay within it."""
    return [
        Check(metric, value(ours, metric, task), **{"low" if metric.endswith("accuracy") else "high": limit})
        for metric, limit in limits.items()
    ]


def _share_of_the_gain(study: str, gap: str, plain: tuple[str, ...], aligned: tuple[str, ...], budget: bool) -> Check:
    """Over SimCLR's plain probe. `plain` and `aligned` are the two experiments' changes."""
    start = value(find(study, "simclr", *plain), gap, budget=False)
    full, few = (value(find(study, "ccl-align", *aligned, *known), gap, budget=budget) for known in ((), (FEW_KNOWN,)))
    return Check(f"share of the gain in {gap}", (start - few) / (start - full), low=0.5)


def _simclr(study: str, metric: str, task: str | None = None) -> float:
    return value(find(study, "simclr"), metric, task, budget=False)
