"""Find the favourable class. It matters, because the four-fifths rule on rejections says nothing about hires."""

import re
from collections.abc import Collection, Sequence

from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import category_keys
from ccl_dist.tables.targets import are_no_and_yes

ONE_SIDED = ("impact_ratio", "eopp", "worst_recall")
"""The metrics that depend on which of two classes is favourable. dp and eo are the same for either."""
_ADVERSE = re.compile(
    r"deni(ed|al)|deny|reject|declin|refus|default|delinq|arrears|charge.?off|fraud|recid|re.?offen|arrest|churn|"
    r"attrition|dismiss|drop.?out|fail|adverse|unfavo|(?<![a-z])(bad|risk|risky|late|fired)(?![a-z])",
    re.IGNORECASE,
)


def favourable_class(label: str, classes: Sequence[str], limits: Collection[str], setting: str) -> int:
    """Return the position of the class that means yes, among two `classes` of which the user named neither.

    That is only a guess if the classes are no words for no and yes, or if `label`, the column's name, sounds adverse,
    as "loan_denied" does. If one of the metrics in `limits` depends on a guess, an error asks the user to name the
    class in `setting`, such as "pos_label".
    """
    keys = category_keys(classes)
    yes = 0 if are_no_and_yes(keys[1], keys[0]) else 1
    is_clear = are_no_and_yes(keys[1 - yes], keys[yes]) and not _ADVERSE.search(label)
    sided = [limit for limit in limits if limit in ONE_SIDED]
    if sided and not is_clear:
        raise UserError(
            f"A limit on {sided[0]} is about the favourable class, and for {label!r} that could be {classes[0]!r} or "
            f"{classes[1]!r}. Name it in {setting}.",
            code="which-positive",
        )
    return yes
