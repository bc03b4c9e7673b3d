"""What a user may choose about a report."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ccl_dist.errors import UserError, did_you_mean
from ccl_dist.evaluation.cluster_scores import SCORES
from ccl_dist.evaluation.leakage import WORST
from ccl_dist.evaluation.selection import METRICS, Selection


@dataclass(frozen=True)
class Choices:
    metrics: tuple[str, ...] = ()
    reference: str | None = None
    """A method, or an arm's label."""
    selection: Selection = Selection()  # noqa: RUF009 - it is frozen

    @classmethod
    def parse(cls, metrics: str, reference: str | None, selection: str | None = None) -> "Choices":
        names, known = [name.strip() for name in metrics.split(",") if name.strip()], (*METRICS, WORST, *SCORES)
        if unknown := next((name for name in names if name not in known), None):
            raise UserError(f"--metrics: there is no {unknown!r}. {did_you_mean(unknown, known)}")
        return cls(tuple(dict.fromkeys(names)), reference, Selection.parse(selection))

    def metrics_among(self, offered: Collection[str], default: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in self.metrics if name in offered) or tuple(default)

    def refuse_unless_offered(self, references: Collection[str], clusters: Collection[bool]) -> None:
        """`clusters` says of each study whether it is a clustering."""
        if self.reference and self.reference not in references:
            raise UserError(f"--reference: no run is {self.reference!r}. {did_you_mean(self.reference, references)}")
        for name in self.metrics:
            if (name in SCORES) not in clusters:
                offered = (*METRICS, WORST) if name in SCORES else SCORES
                raise UserError(f"--metrics: these runs have no {name!r}. They have {', '.join(offered)}.")
