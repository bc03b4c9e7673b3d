"""Embeddings that know which rows they are of."""

from typing import Any, NamedTuple

from ccl_dist.budgets import frontier
from ccl_dist.data.plan import Rows
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.evaluation.probes import Labelled
from ccl_dist.models.layers import Matrix


class Embedded(NamedTuple):
    rows: Rows
    """[n]: positions in the manifest."""
    x: Matrix
    """[n, dim]."""

    def where(self, mask: Any) -> "Embedded":
        return self if mask.all() else Embedded(self.rows[mask], self.x[mask])

    def known(self, values: Categories) -> "Embedded":
        return self.where(values.codes[self.rows] != MISSING)

    def with_labels(self, labels: Categories) -> Labelled:
        return Labelled(self.x, labels.codes[self.rows])

    def for_budget(self, labels: Categories, groups: Categories) -> frontier.Rows:
        return frontier.Rows(self.x, labels.codes[self.rows], groups.codes[self.rows])


Embeddings = dict[Split, Embedded]
