"""Labels and predictions, however they are spelt, as codes of the same classes, with the positive one second."""

import re
from dataclasses import dataclass, replace

import numpy as np

from ccl_dist.core.arrays import Ints
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, some
from ccl_dist.tables.categories import MISSING, Categories, category_key, category_keys
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import NO_AND_YES, Target, orient, read_target

TRUTH = {word: truth for pair in NO_AND_YES for truth, word in enumerate(pair)}


@dataclass(frozen=True)
class Column:
    target: Target
    values: Categories

    @classmethod
    def read(cls, table: Table, target: Target, noun: str) -> "Column":
        return cls(target, read_target(table, target, noun))

    @property
    def keys(self) -> list[str]:
        return category_keys(self.values.names)

    @property
    def is_rule(self) -> bool:
        return self.target.relation is not None

    def oriented(self, positive: str | None) -> Categories:
        """A rule's positive class is where it holds."""
        return self.values if self.is_rule else orient(self.values, self.target.name, positive)


def without_labels(guess: Column, positive: str | None) -> tuple[Categories, Ints]:
    """Labels that are all missing, with the predictions' classes, and the predictions."""
    if len(guess.keys) == 1 and guess.keys[0] in TRUTH:
        yes = TRUTH[guess.keys[0]]
        guess = replace(guess, values=Categories(np.full(len(guess.values.codes), yes), ("0", "1")))
    if len(guess.keys) == 1:
        raise UserError(
            f"Every row has the prediction {guess.values.names[0]!r}, so there is nothing to compare.", code="constant"
        )
    if len(guess.keys) == 2 and positive is None and not guess.is_rule and not set(guess.keys) <= TRUTH.keys():
        raise UserError(
            f"Which of {some(guess.values.names)} counts as selected? Name it as the positive class.",
            code="which-positive",
        )
    classes = guess.oriented(positive)
    return Categories(np.full(len(classes.codes), MISSING), classes.names), classes.codes


def on_one_scale(label: Column, guess: Column, positive: str | None, origin: str) -> tuple[Categories, Ints]:
    ours, theirs = label.keys, category_keys(guess.values.names, label.keys)
    _refuse_two_readings(label, guess, positive)
    if not guess.is_rule and _are_classes(set(ours), set(theirs)):
        return _by_name(label, guess, positive)

    # Yes-or-no predictions can stand for named classes, once it is clear which class is "yes".
    said = [0, 1] if guess.is_rule else [TRUTH.get(key) for key in theirs]
    if None in said or not (label.is_rule or positive is not None or (len(ours) <= 2 and set(ours) <= TRUTH.keys())):
        raise UserError(
            f"The predictions in {origin} ({some(guess.values.names)}) are not the label's classes "
            f"({some(label.values.names)}). Spell them alike; for 0/1 name the positive class; for scores give a rule "
            f"such as '{guess.target.column}>0.5'.",
            code="other-classes",
        )
    if len(ours) == 1 and ours[0] in TRUTH:
        known = label.values.codes != MISSING
        label = replace(label, values=Categories(np.where(known, TRUTH[ours[0]], MISSING), ("0", "1")))
    labels, yes = label.oriented(positive), np.array(said)[guess.values.codes]
    return labels, 1 - yes if TRUTH.get(category_key(labels.names[1])) == 0 else yes


def _are_classes(true: set[str], predicted: set[str]) -> bool:
    """A class or so may be predicted and never true. Many of them, or a fraction, are scores or other spellings."""
    added = predicted - true
    if any(re.fullmatch(r"-?\d+\.\d+", key) for key in added):
        return False
    return not added or (true < predicted and len(added) == 1) or (len(true) > 2 and len(added) < len(predicted) / 2)


def _by_name(label: Column, guess: Column, positive: str | None) -> tuple[Categories, Ints]:
    keys = category_keys(guess.values.names, label.keys)
    added = [name for name, key in zip(guess.values.names, keys, strict=True) if key not in label.keys]
    if added:
        log.warning("[unseen-class] %s: predicted, but no row's label. Correct any slip.", some([*map(repr, added)]))
    label = replace(label, values=Categories(label.values.codes, (*label.values.names, *added)))
    predictions = np.array([label.keys.index(key) for key in category_keys(guess.values.names, label.keys)])[
        guess.values.codes
    ]
    labels = label.oriented(positive)
    if labels.names == label.values.names:
        return labels, predictions
    return labels, (predictions == label.values.names.index(labels.names[1])).astype(np.int64)


def _refuse_two_readings(label: Column, guess: Column, positive: str | None) -> None:
    """Predictions of 0 and 1 may name classes, or answer "is it the positive one?". Refuse where that matters."""
    if guess.is_rule or not set(guess.keys) <= TRUTH.keys():
        return
    name, target = guess.target.name, label.target
    if label.is_rule and target.holds_for("0") and not target.holds_for("1"):
        raise UserError(
            f"The label {target.name!r} holds for 0, so a 1 in {name!r} could mean that it holds, or the value 1. Give "
            f"the prediction as a rule too: '{name}==1' or '{name}==0'.",
            code="ambiguous-prediction",
        )
    is_one_of_many = len(label.keys) > 2 and set(guess.keys) == {"0", "1"} <= set(label.keys)
    if is_one_of_many and positive is not None and category_key(positive) != "1":
        raise UserError(
            f"A 1 in {name!r} could mean the class 1, or the positive class {positive}. Give both as rules, as in "
            f"'{target.column}=={positive}' and '{name}==1' or '{name}=={positive}'.",
            code="ambiguous-prediction",
        )
