"""The rule by which one of a method's settings is selected. It sees validation figures alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ccl_dist.errors import UserError, did_you_mean
from ccl_dist.evaluation.comparison import LOWER_IS_BETTER
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.requirements import Requirement

METRICS = "accuracy balanced_accuracy auc worst_group_accuracy dp impact_ratio eo eopp tpr_gap fpr_gap".split()
NEAR = 0.01
"""With no stated rule, how much accuracy may be given up for a smaller dp."""

Figures = Mapping[str, Estimate]


@dataclass(frozen=True)
class Selection:
    aim: str | None = None
    """None takes the smallest dp among the settings whose accuracy is `NEAR` the best."""
    limits: tuple[Requirement, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> "Selection":
        """An aim, limits, or both, with commas between: `eo, accuracy>=0.8`. Limits alone aim at accuracy."""
        parts = [part.strip() for part in (text or "").split(",") if part.strip()]
        aims = [part for part in parts if part.isidentifier()]
        limits = tuple(Requirement.parse(part) for part in parts if part not in aims)
        for name in (*aims, *(limit.metric for limit in limits)):
            if name not in METRICS:
                raise UserError(f"The rule {text!r} names no validation figure. {did_you_mean(name, METRICS)}")
        if len(aims) > 1:
            raise UserError(f"The rule {text!r} has two aims. Keep one, and make the other a limit, as in dp<=0.05.")
        return cls(aims[0] if aims else "accuracy", limits) if parts else cls()

    def describe(self) -> str:
        if self.aim is None:
            return f"the smallest dp among those within {100 * NEAR:g} point of the best accuracy"
        best = f"the {'smallest' if self.aim in LOWER_IS_BETTER else 'highest'} {self.aim}"
        return f"{best} with {' and '.join(limit.text for limit in self.limits)}" if self.limits else best

    def choose(self, candidates: Sequence[Figures]) -> int:
        """The position of the winner. If none keeps to the limits, that of the nearest."""
        best = min(_cost(each, "accuracy") for each in candidates)

        def rank(figures: Figures) -> tuple[float, ...]:
            if self.aim is None:
                return _cost(figures, "accuracy") > best + NEAR, _cost(figures, "dp"), _cost(figures, "accuracy")
            return not self.is_met_by(figures), self._excess(figures), _cost(figures, self.aim)

        return min(range(len(candidates)), key=lambda position: rank(candidates[position]))

    def is_met_by(self, figures: Figures) -> bool:
        return all(limit.is_met_by(getattr(figures[limit.metric], limit.end)) for limit in self.limits)

    def _excess(self, figures: Figures) -> float:
        values = ((limit, getattr(figures[limit.metric], limit.end)) for limit in self.limits)
        missed = [(limit, value) for limit, value in values if not limit.is_met_by(value)]
        return sum(math.inf if value is None else abs(value - limit.limit) for limit, value in missed)


def _cost(figures: Figures, metric: str) -> float:
    """Lower is better, and undefined is worst."""
    if (value := figures[metric].value) is None:
        return math.inf
    return value if metric in LOWER_IS_BETTER else -value
