"""What a report is made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.sheets import Sheet
from ccl_dist.reporting.study import Study

Estimates = dict[tuple[str, str, str], Estimate]
"""By task, group and metric. A task or group that does not apply is the empty string."""


@dataclass(frozen=True)
class Section:
    heading: str
    note: str = ""
    figures: dict[str, Figure | None] = field(default_factory=dict)
    """By description, which also names the file."""
    sheets: list[Sheet] = field(default_factory=list)


class Presenter(Protocol):
    """A module that shows one kind of study: `probes` or `clusters`."""

    def verdicts(self, study: Study) -> list[str]: ...

    def headline(self, study: Study) -> list[Sheet]:
        """The tables for a terminal."""

    def sections(self, study: Study) -> Iterator[Section]: ...

    def estimates(self, study: Study, arm: Arm) -> Estimates:
        """Every figure of an arm, for results.csv."""


def render_html(template: str, **values: Any) -> str:
    """Every value is escaped, so that users' text stays text."""
    environment = Environment(
        loader=PackageLoader("ccl_dist.reporting", "."), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template(template).render(**values)
