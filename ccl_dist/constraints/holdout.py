"""Which rows judge the limits. No model learns from them, so the head that is served is the one that they judged."""

import numpy as np

from ccl_dist.constraints.bounds import RATIO, Annotations, Bounds, Constraints
from ccl_dist.constraints.certificate import margin_shares, shortage
from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.tables.copies import combined

LEAST, MOST = 0.2, 0.6  # of the rows
MARGIN_SHARE = 0.4  # of a limit. To shrink a margin further costs more, in rows to learn from, than it gains.


def hold_out(
    constraints: Constraints, annotations: Annotations, seed: int, must_judge: Mask | None = None
) -> tuple[Ints, Ints]:
    """The rows to learn from and those that judge, each in random order. Tighter limits get more judges.

    A person's rows stay together, and every cell of label and group gives the same share of its people.
    """
    rng, ids = np.random.default_rng(seed), annotations.ids
    bounds = Bounds(constraints, annotations.take(annotations.counts))
    taken = margin_shares(bounds, _likely_rates(bounds)).max(initial=0)
    share = np.clip((taken / MARGIN_SHARE) ** 2 if bounds.z or not constraints.limits else 0.5, LEAST, MOST)

    judges = np.zeros(len(ids), bool) if must_judge is None else must_judge
    free = np.flatnonzero(~judges)
    _, first, person = np.unique(ids[free], return_index=True, return_inverse=True)
    cells = combined(each.codes[free[first]] for each in (annotations.labels, *annotations.attributes.values()))
    place = np.lexsort((rng.random(len(first)), cells)).argsort()
    step = max(0, share - judges.mean()) / max(1e-9, 1 - judges.mean())
    judges = judges | np.isin(np.arange(len(ids)), free[((place * step + 0.5) % 1 + step >= 1)[person]])
    if not judges.any():
        judges = ids == ids[-1]
    # Copies would make a model recite its rows, and treat people like them otherwise than it treats the judges.
    learnt, judged = (rng.permutation(np.flatnonzero(part & annotations.counts)) for part in (~judges, judges))
    return learnt, np.append(judged, np.flatnonzero(judges & ~annotations.counts))


def refuse_hopeless(constraints: Constraints, judges: Annotations, remedy: str) -> None:
    """Before any training: whether these rows are too few even at the most favourable rates."""
    bounds = Bounds(constraints, judges)
    shares = _label_shares(bounds)
    selected = np.maximum(shares, 0.5) if RATIO in constraints.limits else np.minimum(shares, 1 - shares) / 2
    hoped = np.array([selected[cell.decision] if cell.rate == "selection_rate" else 0.05 for cell in bounds.cells])
    if at_best := shortage(bounds, hoped, remedy, tolerated=1):
        raise shortage(bounds, _likely_rates(bounds), remedy) or at_best


def _likely_rates(bounds: Bounds) -> Floats:
    shares = _label_shares(bounds)
    return np.array([shares[cell.decision] if cell.rate == "selection_rate" else 0.25 for cell in bounds.cells])


def _label_shares(bounds: Bounds) -> Floats:
    sizes = bounds.annotations.label_totals()
    return sizes / max(1e-9, sizes.sum())
