"""Fit a classifier whose limits hold, with a stated confidence, in the population that the rows came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.budgets.certificate import Certificate, certify, shortage
from ccl_dist.budgets.limits import RATIO, Budget, Limits, People
from ccl_dist.budgets.posteriors import Calibration, Learner, Posteriors, fit_posteriors, membership
from ccl_dist.budgets.rule import Rule, candidates
from ccl_dist.console import log
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.errors import UserError
from ccl_dist.evaluation.figures import describe_limits
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.models.layers import softmax

FOLDS = 5
MAX_CROSS_FITTED_ROWS = 100_000  # of more, one fold is plenty to judge by

Fold = tuple[Ints, Ints]
"""The rows that models learn from, and those that they score."""


@dataclass(frozen=True)
class CertifiedHead:
    """It never takes the attribute, but it does act on its own guess of it."""

    folds: list[Posteriors]
    calibration: Calibration
    rule: Rule
    certificate: Certificate

    def outcome_and_scores(self, x: Any) -> tuple[Floats, Floats]:
        """[n, classes] each: the calibrated chance of each label, and scores of which the highest is the decision."""
        return _decide(np.mean([fold(x) for fold in self.folds], axis=0), self.calibration, self.rule)

    def probabilities(self, x: Any) -> Floats:
        """The scores, under the name by which every head gives what it decides on."""
        return self.outcome_and_scores(x)[1]


@dataclass(frozen=True)
class Fitted:
    head: CertifiedHead
    rows: Ints
    scores: Floats
    """[rows, classes]: from models that had not seen the row."""


def crossed_folds(units: Ints, seed: int) -> list[Fold]:
    """Each row is scored once, and rows that share an id stay together."""
    rng = np.random.default_rng(seed)
    distinct, unit_of_row = np.unique(units, return_inverse=True)
    rows = rng.permutation(len(units))
    fold_of_row = (rng.permutation(len(distinct)) % FOLDS)[unit_of_row][rows]
    count = min(FOLDS, len(distinct)) if len(rows) <= MAX_CROSS_FITTED_ROWS else 1
    return [(rows[fold_of_row != fold], rows[fold_of_row == fold]) for fold in range(count)]


def refuse_hopeless(budget: Budget, people: People, remedy: str) -> None:
    """Before any training: whether the rows that will judge are too few even at the most favourable rates."""
    limits = Limits(budget, people)
    shares = people.labels.sizes() / max(1, people.labels.sizes().sum())
    selected = np.maximum(shares, 0.5) if RATIO in budget.limits else np.minimum(shares, 1 - shares) / 2
    hoped = [selected[cell.decision] if cell.rate == "selection" else 0.05 for cell in limits.cells]
    if shortage(limits, np.array(hoped), remedy, tolerated=1):
        likely = [shares[cell.decision] if cell.rate == "selection" else 0.25 for cell in limits.cells]
        raise shortage(limits, np.array(likely), remedy) or shortage(limits, np.array(hoped), remedy) or AssertionError


def fit_within(
    budget: Budget, people: People, folds: list[Fold], learn: Learner, inputs_of: Callable[[Ints], Any], remedy: str
) -> Fitted:
    """`inputs_of` gives what a scorer takes for some rows. `remedy` ends the message if the rows are too few."""
    rows = np.concatenate([scored for _, scored in folds])
    limits = Limits(budget, people.take(rows))
    models = [fit_posteriors(learn, learnt, budget, people) for learnt, _ in folds]
    posteriors = np.vstack([model(inputs_of(scored)) for model, (_, scored) in zip(models, folds, strict=True)])

    labels, n_classes = limits.people.labels, limits.n_classes
    known = labels.codes != MISSING
    calibration = Calibration.fit(posteriors[known, :n_classes], labels.codes[known])
    p = calibration(posteriors[:, :n_classes])
    gains = known.sum() / (n_classes * labels.sizes().clip(1)) if budget.balanced else np.ones(n_classes)

    plain = (p * gains).argmax(axis=1)
    for rule in candidates(p, posteriors, gains, membership(limits.cells, budget, people), limits):
        scores = _decide(posteriors, calibration, rule)[1]
        rates = limits.rates(decisions := scores.argmax(axis=1))
        if (limits.bounds(rates) <= limits.most).all():
            if budget.limits and _is_all_but_constant(decisions, labels.sizes()):
                break
            _warn_if_useless(decisions, labels, budget)
            return Fitted(
                CertifiedHead(models, calibration, rule, certify(limits, rates, len(folds) > 1)), rows, scores
            )
    raise shortage(limits, _pooled_rates(limits, plain), remedy) or UserError(
        f"Nothing but an all but constant prediction was found that keeps to {describe_limits(budget.limits)}. "
        "Loosen the budget, add inputs that tell more, or if one class is rare, aim at balanced accuracy."
    )


def _decide(posteriors: Floats, calibration: Calibration, rule: Rule) -> tuple[Floats, Floats]:
    outcome = calibration(posteriors[:, : len(rule.gains)])
    return outcome, softmax(2 * rule.scores(outcome, posteriors))  # near a tie, it rises as a probability would


def _is_all_but_constant(decisions: Ints, class_sizes: Ints) -> bool:
    """Under a tenth as many rows get another decision as have another label."""
    counts = np.bincount(decisions)
    return 1 - counts.max() / len(decisions) <= 0.1 * (1 - class_sizes.max() / class_sizes.sum())


def _warn_if_useless(decisions: Ints, labels: Categories, budget: Budget) -> None:
    """Where the inputs hardly show the group, the cheapest way into a budget may be close to guessing."""
    accuracy, majority = (
        (decisions == labels.codes).sum() / labels.sizes().sum(),
        labels.sizes().max() / labels.sizes().sum(),
    )
    if budget.limits and not budget.balanced and accuracy < majority:
        log.warning(
            "Within %s, the accuracy is %.1f%%, under the %.1f%% of always predicting the commonest class. Loosen the "
            "budget, or add rows.",
            describe_limits(budget.limits),
            100 * accuracy,
            100 * majority,
        )


def _pooled_rates(limits: Limits, decisions: Ints) -> Floats:
    """[cells]: the rate that each would have if all groups had the same."""
    labels = limits.people.labels.codes
    among = (decisions[np.isin(labels, cell.labels(limits.n_classes))] == cell.decision for cell in limits.cells)
    return np.array([hits.mean() if len(hits) else 0.5 for hits in among])
