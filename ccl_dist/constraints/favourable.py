"""Which class is the favourable one. The four-fifths rule on rejections says nothing about hires."""

import re
from collections.abc import Collection, Sequence

from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import category_keys
from ccl_dist.tables.targets import are_no_and_yes

ONE_SIDED = ("impact_ratio", "eopp", "worst_recall")
"""dp and eo are the same for either of two classes."""
_ADVERSE = re.compile(
    r"deni(ed|al)|deny|reject|declin|refus|default|delinq|arrears|charge.?off|fraud|recid|re.?offen|arrest|churn|"
    r"attrition|dismiss|drop.?out|fail|adverse|unfavo|(?<![a-z])(bad|risk|risky|late|fired)(?![a-z])",
    re.IGNORECASE,
)


def favourable_class(label: str, classes: Sequence[str], limits: Collection[str], setting: str) -> int:
    """The position of the yes among two `classes`, if the user named none. A guess must not matter."""
    keys = category_keys(classes)
    yes = 0 if are_no_and_yes(*reversed(keys)) else 1
    is_clear = are_no_and_yes(keys[1 - yes], keys[yes]) and not _ADVERSE.search(label)
    if not is_clear and (sided := [limit for limit in limits if limit in ONE_SIDED]):
        raise UserError(
            f"A limit on {sided[0]} is about the favourable class, and for {label!r} that could be {classes[0]!r} or "
            f"{classes[1]!r}. Name it in {setting}.",
            code="which-positive",
        )
    return yes
