"""Turn labels and predictions, however they are spelt, into codes of the same classes, with the positive one second.

A code is a class's position among the classes' names. A key is a name in a form that all its spellings share. `guess`
is the column of predictions, and `positive` is the name of the positive class, if the user gave one.
"""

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
    """The column or the rule, as the user named it."""
    values: Categories

    @classmethod
    def read(cls, table: Table, target: Target, noun: str) -> "Column":
        """Read the target's values. `noun` says what each value is, such as a "class" or a "prediction"."""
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
        """Return the values with the positive class second. A rule's positive class is where the rule holds.

        Naming one of many classes as `positive` merges all others into one.
        """
        return self.values if self.is_rule else orient(self.values, self.target.name, positive)


def without_labels(guess: Column, positive: str | None) -> tuple[Categories, Ints]:
    """Return labels that are all missing, and the predictions [n] as codes, for an audit that has no label.

    The classes are then the predicted values.
    """
    if len(guess.keys) == 1 and guess.keys[0] in TRUTH:  # all yes, or all no: the other class is implied
        only_answer = TRUTH[guess.keys[0]]
        guess = replace(guess, values=Categories(np.full(len(guess.values.codes), only_answer), ("0", "1")))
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
    # `answers` has an entry for each distinct prediction: 1 for yes, 0 for no, and None for anything else.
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
    if len(label_keys) == 1 and label_keys[0] in TRUTH:  # all yes, or all no: the other class is implied
        known = label.values.codes != MISSING
        label = replace(label, values=Categories(np.where(known, TRUTH[label_keys[0]], MISSING), ("0", "1")))
    labels = label.oriented(positive)
    says_yes = np.array(answers)[guess.values.codes]
    positive_means_no = TRUTH.get(category_key(labels.names[1])) == 0
    predictions = 1 - says_yes if positive_means_no else says_yes
    return labels, predictions


def _are_classes(classes: set[str], predicted: set[str]) -> bool:
    """Return whether the `predicted` values name the label's `classes`. Both are sets of keys.

    A few predicted values may be no row's label. Many of them, or a decimal such as 0.3, are scores or other spellings.
    """
    added = predicted - classes
    if not added:
        return True
    if any(re.fullmatch(r"-?\d+\.\d+", key) for key in added):
        return False
    adds_one_to_all = classes < predicted and len(added) == 1
    adds_a_minority = len(classes) > 2 and len(added) < len(predicted) / 2
    return adds_one_to_all or adds_a_minority


def _by_name(label: Column, guess: Column, positive: str | None) -> tuple[Categories, Ints]:
    """Return the labels, and the predictions [n] as codes of the classes that have the same names.

    A class that is only predicted joins the classes, with a warning.
    """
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
    # Orienting has swapped two classes, or merged many into two, so the predictions must become 0 or 1 likewise.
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
    predicts_0_and_1 = set(guess.keys) == {"0", "1"}
    are_two_of_many_classes = len(label.keys) > 2 and {"0", "1"} <= set(label.keys)
    if predicts_0_and_1 and are_two_of_many_classes and positive is not None and category_key(positive) != "1":
        raise UserError(
            f"A 1 in {name!r} could mean the class 1, or the positive class {positive}. Give both as rules, as in "
            f"'{target.column}=={positive}' and '{name}==1' or '{name}=={positive}'.",
            code="ambiguous-prediction",
        )
