"""Choose the certification rows. No model learns from them, so the head that is served is the one that is certified.

A margin is how far the confidence bound on a gap lies above the measured gap. It falls with the root of the rows, and
depends on the groups' rates, which must be guessed before training. bounds.py defines the cells that those belong to.
"""

import numpy as np

from ccl_dist.constraints.bounds import RATIO, Annotations, Bounds, Constraints
from ccl_dist.constraints.certificate import margin_shares, shortage
from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.tables.copies import combined

MIN_HELD_OUT = 0.2  # of the rows
MAX_HELD_OUT = 0.6
MARGIN_SHARE = 0.4  # of a limit. To shrink a margin further costs more, in training rows, than it gains.


def hold_out(
    constraints: Constraints, annotations: Annotations, seed: int, forced: Mask | None = None
) -> tuple[Ints, Ints]:
    """Return the positions of the training rows and of the certification rows, each in random order.

    Tighter limits get more certification rows. The rows of the `forced` mask are always among them. A person's rows
    stay together, and every cell of label and group gives the same share of its people.

    Possible copies and rows of weight 0 are never training rows. Those that are held out come last, unshuffled.
    """
    rng = np.random.default_rng(seed)
    ids = annotations.ids
    is_forced = np.zeros(len(ids), bool) if forced is None else forced
    share = _share_to_hold_out(constraints, annotations)
    share_of_unforced = max(0, share - is_forced.mean()) / max(1e-9, 1 - is_forced.mean())

    is_held_out = is_forced.copy()
    is_held_out[_draw_people(annotations, np.flatnonzero(~is_forced), share_of_unforced, rng)] = True
    if not is_held_out.any():  # there are very few people, so the last one is taken
        is_held_out = ids == ids[-1]

    # Copies would make a model recite its rows, and treat people like them otherwise than the certification rows.
    training = rng.permutation(np.flatnonzero(~is_held_out & annotations.counts))
    certification = rng.permutation(np.flatnonzero(is_held_out & annotations.counts))
    uncounted = np.flatnonzero(is_held_out & ~annotations.counts)
    return training, np.append(certification, uncounted)


def _share_to_hold_out(constraints: Constraints, annotations: Annotations) -> float:
    """Return the share of the rows at which the widest margin would take `MARGIN_SHARE` of its limit."""
    bounds = Bounds(constraints, annotations.take(annotations.counts))
    if constraints.limits and not bounds.z:  # without a confidence there are no margins to go by
        return 0.5
    widest = margin_shares(bounds, _likely_rates(bounds)).max(initial=0)  # if all rows were held out
    return np.clip((widest / MARGIN_SHARE) ** 2, MIN_HELD_OUT, MAX_HELD_OUT)


def _draw_people(annotations: Annotations, rows: Ints, share: float, rng: np.random.Generator) -> Ints:
    """Draw a `share` of the people among `rows`, and return all their rows.

    The people are lined up by label and group, in random order within each cell, and picked at even steps.
    """
    _, first_rows, person_of_row = np.unique(annotations.ids[rows], return_index=True, return_inverse=True)
    columns = (annotations.labels, *annotations.attributes.values())
    cell_of_person = combined(column.codes[rows[first_rows]] for column in columns)  # by the person's first row
    place_in_line = np.lexsort((rng.random(len(first_rows)), cell_of_person)).argsort()  # [people]
    # A running total starts at 0.5, and gains `share` for each person. Whoever takes it to a whole number is drawn.
    is_drawn = (place_in_line * share + 0.5) % 1 + share >= 1
    return rows[is_drawn[person_of_row]]


def refuse_hopeless(constraints: Constraints, certification: Annotations, remedy: str) -> None:
    """Raise, before any training, if the `certification` rows are too few even at the best of rates.

    `remedy` ends the error's message.
    """
    bounds = Bounds(constraints, certification)
    shares = _label_shares(bounds)
    # An impact ratio is easiest to show at high rates, and a gap at rates near 0 or 1, which vary least.
    selection_rates = np.maximum(shares, 0.5) if RATIO in constraints.limits else np.minimum(shares, 1 - shares) / 2
    hoped_rates = _assumed_rates(bounds, selection_rates, other_rate=0.05)
    error_at_best = shortage(bounds, hoped_rates, remedy, tolerated=1)
    if error_at_best:  # the likely rates give sounder advice on how many rows are needed
        raise shortage(bounds, _likely_rates(bounds), remedy) or error_at_best


def _likely_rates(bounds: Bounds) -> Floats:
    """Guess the rates [cells] of a model that is not trained yet."""
    return _assumed_rates(bounds, _label_shares(bounds), other_rate=0.25)


def _assumed_rates(bounds: Bounds, selection_rates: Floats, other_rate: float) -> Floats:
    """Return rates [cells] from the `selection_rates` [classes], with `other_rate` for each tpr and fpr."""
    rates = [selection_rates[cell.decision] if cell.rate == "selection_rate" else other_rate for cell in bounds.cells]
    return np.array(rates)


def _label_shares(bounds: Bounds) -> Floats:
    """Return each class's share [classes] of the labelled rows."""
    sizes = bounds.annotations.label_totals()
    return sizes / max(1e-9, sizes.sum())
