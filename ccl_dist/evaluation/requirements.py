"""A limit on a figure, as a user types it: `dp<=0.1`."""

import operator
import re
from typing import NamedTuple

from ccl_dist.errors import UserError, did_you_mean
from ccl_dist.evaluation.figures import TITLES

_RULE = re.compile(r"\s*(\w+)(?:\.(value|low|high))?\s*(>=|<=|>|<)\s*(\d*\.?\d+)\s*")
_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_METRICS = [name for name in (*TITLES, "tpr_gap") if name not in ("tpr", "fpr", "conf_diff")]


class Requirement(NamedTuple):
    text: str
    metric: str
    end: str
    relation: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (rule := _RULE.fullmatch(text)):
            raise UserError(f"{text!r} is no rule. Write one like 'impact_ratio>=0.8' or 'dp.high<=0.1', in quotes.")
        if rule[1] not in _METRICS:
            raise UserError(f"The rule {text!r} names no figure. {did_you_mean(rule[1], _METRICS)}")
        if float(rule[4]) > (2 if rule[1] == "eo" else 1):
            raise UserError(f"The rule {text!r} is out of range. Figures are fractions, so write 80% as 0.8.")
        return cls(text.strip(), rule[1], rule[2] or "value", rule[3], float(rule[4]))

    def is_met_by(self, value: float | None) -> bool:
        """An undefined figure meets nothing."""
        return value is not None and _RELATIONS[self.relation](round(value, 12), self.limit)
