"""Turn labels and predictions, however they are spelt, into codes of the same classes, with the positive one second."""

import re
from dataclasses import dataclass, replace

import numpy as np

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, some
from ccl_dist.tables.categories import MISSING, Categories, category_key, category_keys
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import NO_AND_YES, Target, orient, read_target

TRUTH = {word: truth for pair in NO_AND_YES for truth, word in enumerate(pair)}
"""Maps each word for no to 0, and each word for yes to 1."""


@dataclass(frozen=True)
class Column:
    """The label or a prediction: a column of the table, or a rule on one such as 'p>0.5', read as categories."""

    target: Target
    values: Categories

    @classmethod
    def read(cls, table: Table, target: Target, noun: str) -> "Column":
        return cls(target, read_target(table, target, noun))

    @property
    def keys(self) -> list[str]:
        """The names of the categories, in a form that is equal for different spellings."""
        return category_keys(self.values.names)

    @property
    def is_rule(self) -> bool:
        return self.target.relation is not None

    def take(self, rows: Mask) -> "Column":
        return replace(self, values=self.values.take(rows))

    def oriented(self, positive: str | None) -> Categories:
        """Return the values with the positive class second. A rule's positive class is where the rule holds."""
        return self.values if self.is_rule else orient(self.values, self.target.name, positive)


def without_labels(guess: Column, positive: str | None) -> tuple[Categories, Ints]:
    """Stand in for `on_one_scale` where there is no label: the labels returned are all missing."""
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
    """Return the labels, and the predictions [n] as codes of the labels' classes. `origin` names the table."""
    label_keys = label.keys
    guess_keys = category_keys(guess.values.names, label_keys)
    _refuse_two_readings(label, guess, positive)
    if not guess.is_rule and _are_classes(set(label_keys), set(guess_keys)):
        return _by_name(label, guess, positive)

    # Yes-or-no predictions can stand for named classes, once it is clear which class is "yes".
    answers = [0, 1] if guess.is_rule else [TRUTH.get(key) for key in guess_keys]
    label_is_yes_or_no = len(label_keys) <= 2 and set(label_keys) <= TRUTH.keys()
    yes_is_clear = label.is_rule or positive is not None or label_is_yes_or_no
    if None in answers or not yes_is_clear:
        raise UserError(
            f"The predictions in {origin} ({some(guess.values.names)}) are not the label's classes "
            f"({some(label.values.names)}). Spell them alike; for 0/1 name the positive class; for scores give a rule "
            f"such as '{guess.target.column}>0.5'.",
            code="other-classes",
        )
    if len(label_keys) == 1 and label_keys[0] in TRUTH:
        known = label.values.codes != MISSING
        label = replace(label, values=Categories(np.where(known, TRUTH[label_keys[0]], MISSING), ("0", "1")))
    labels = label.oriented(positive)
    says_yes = np.array(answers)[guess.values.codes]
    positive_means_no = TRUTH.get(category_key(labels.names[1])) == 0
    return labels, 1 - says_yes if positive_means_no else says_yes


def _are_classes(true: set[str], predicted: set[str]) -> bool:
    """Return whether the predicted values name the label's classes.

    A class or so may be predicted and never true. Many such values, or a fraction, are scores or other spellings.
    """
    added = predicted - true
    if not added:
        return True
    if any(re.fullmatch(r"-?\d+\.\d+", key) for key in added):
        return False
    adds_one_to_all = true < predicted and len(added) == 1
    adds_a_minority = len(true) > 2 and len(added) < len(predicted) / 2
    return adds_one_to_all or adds_a_minority


def _by_name(label: Column, guess: Column, positive: str | None) -> tuple[Categories, Ints]:
    """Match the predictions with the label's classes by name. A class that is only predicted joins the classes."""
    keys = category_keys(guess.values.names, label.keys)
    added = [name for name, key in zip(guess.values.names, keys, strict=True) if key not in label.keys]
    if added:
        log.warning("[unseen-class] %s: predicted, but no row's label. Correct any slip.", some([*map(repr, added)]))
    label = replace(label, values=Categories(label.values.codes, (*label.values.names, *added)))
    class_of_guess = np.array([label.keys.index(key) for key in category_keys(guess.values.names, label.keys)])
    predictions = class_of_guess[guess.values.codes]
    labels = label.oriented(positive)
    if labels.names == label.values.names:
        return labels, predictions
    positive_code = label.values.names.index(labels.names[1])
    return labels, (predictions == positive_code).astype(np.int64)


def _refuse_two_readings(label: Column, guess: Column, positive: str | None) -> None:
    """Predictions of 0 and 1 may name classes, or answer "is it the positive one?". Refuse where that matters."""
    if guess.is_rule or not set(guess.keys) <= TRUTH.keys():
        return
    name = guess.target.name
    target = label.target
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
