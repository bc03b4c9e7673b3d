"""The one solver: the most accurate classifier whose limits hold, at a confidence, in the rows' population.

Under linear limits on rates, the best classifier takes the class with the highest gain, less a Lagrange multiplier for
each cell that the row may lie in (Menon and Williamson, 2018; Xian and Zhao, 2024). The multipliers solve a small
convex problem in the posteriors. Posteriors err, so we measure the true rates, move the problem's targets by its
error, and solve again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from ccl_dist.constraints.bounds import RATIO, Annotations, Bounds, Constraints, describe_limits
from ccl_dist.constraints.certificate import certify, shortage
from ccl_dist.constraints.head import Calibration, ConstrainedHead, Learner, Rule, fit_posteriors, membership
from ccl_dist.core.arrays import Floats, Ints, softmax
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING, Categories

FOLDS = 5
MAX_CROSS_FITTED_ROWS = 100_000  # of more, one fold is plenty to judge by
SOLVER_ROWS = 10_000
SMOOTHING = 0.02  # the temperature of the decisions that the solver sees
STIFFNESS = 1e3  # keeps the multipliers finite where the targets cannot be met
SETTLING_ROUNDS = 4
MAX_ROUNDS = 24
DAMPING = 0.7
TIGHTENING = 4e-4  # of each further round
FRONTIER_POINTS = 16

Fold = tuple[Ints, Ints]
"""The rows that models learn from, and those that they score."""


def crossed_folds(ids: Ints, seed: int) -> list[Fold]:
    """Each row is scored once, and rows that share an id stay together."""
    rng = np.random.default_rng(seed)
    distinct, unit_of_row = np.unique(ids, return_inverse=True)
    rows = rng.permutation(len(ids))
    fold_of_row = (rng.permutation(len(distinct)) % FOLDS)[unit_of_row][rows]
    count = min(FOLDS, len(distinct)) if len(rows) <= MAX_CROSS_FITTED_ROWS else 1
    return [(rows[fold_of_row != fold], rows[fold_of_row == fold]) for fold in range(count)]


def refuse_hopeless(constraints: Constraints, annotations: Annotations, remedy: str) -> None:
    """Before any training: whether the rows that will judge are too few even at the most favourable rates."""
    bounds = Bounds(constraints, annotations)
    shares = annotations.labels.sizes() / max(1, annotations.labels.sizes().sum())
    selected = np.maximum(shares, 0.5) if RATIO in constraints.limits else np.minimum(shares, 1 - shares) / 2
    hoped = [selected[cell.decision] if cell.rate == "selection_rate" else 0.05 for cell in bounds.cells]
    if shortage(bounds, np.array(hoped), remedy, tolerated=1):
        likely = [shares[cell.decision] if cell.rate == "selection_rate" else 0.25 for cell in bounds.cells]
        raise shortage(bounds, np.array(likely), remedy) or shortage(bounds, np.array(hoped), remedy) or AssertionError


def fit_within(
    constraints: Constraints,
    annotations: Annotations,
    folds: list[Fold],
    learn: Learner,
    inputs_of: Callable[[Ints], Any],
    remedy: str,
    or_constant: bool = False,
) -> "Solution":
    """`inputs_of` gives what a scorer takes for some rows. `remedy` ends the message if the rows are too few.

    If only a constant keeps to the limits, that is an error, unless the caller takes it `or_constant`.
    """
    rows = np.concatenate([scored for _, scored in folds])
    bounds = Bounds(constraints, annotations.take(rows))
    models = [fit_posteriors(learn, learnt, constraints, annotations) for learnt, _ in folds]
    posteriors = np.vstack([model(inputs_of(scored)) for model, (_, scored) in zip(models, folds, strict=True)])

    labels, known = bounds.annotations.labels, bounds.annotations.labels.codes != MISSING
    calibration = Calibration.fit(posteriors[known, : bounds.n_classes], labels.codes[known])
    problem = Problem(calibration(posteriors[:, : bounds.n_classes]), posteriors, bounds)
    constant = replace(problem.plain, gains=np.eye(bounds.n_classes)[labels.sizes().argmax()])
    for rule in chain(problem.candidates(), [constant]):
        rates = bounds.rates(decisions := problem.decide(rule))
        if (bounds.upper(rates) <= bounds.most).all():
            if constraints.limits and not or_constant and _is_all_but_constant(decisions, labels.sizes()):
                break
            _warn_if_useless(decisions, labels, constraints)
            head = ConstrainedHead(models, calibration, rule, certify(bounds, rates, len(folds) > 1))
            return Solution(head, rows, problem)
    raise shortage(bounds, _pooled_rates(bounds, problem.decide(problem.plain)), remedy) or UserError(
        f"Nothing but an all but constant prediction was found that keeps to {describe_limits(constraints.limits)}. "
        "Loosen the limits, add inputs that tell more, or if one class is rare, aim at balanced accuracy."
    )


@dataclass(frozen=True)
class Solution:
    head: ConstrainedHead
    rows: Ints
    """Those of the `problem`, each scored by models that had not seen it."""
    problem: "Problem"

    def frontier(self, test_x: Any, test: Annotations) -> dict[str, Any]:
        """Accuracy and the limited metrics as the limits tighten, and last for the head. Test rows chose nothing."""
        problem, rules = self.problem, [*self.problem.frontier(), self.head.rule]
        parts = {
            "validation": (problem.bounds, (problem.p, problem.posteriors)),
            "test": (Bounds(problem.bounds.constraints, test), self.head.posteriors(test_x)),
        }
        frontier = {}
        for name, (bounds, given) in parts.items():
            points = [_measure(bounds, rule.scores(*given).argmax(axis=1)) for rule in rules]
            frontier[name] = {metric: [point[metric] for point in points] for metric in points[0]}
        return {"chosen": len(rules) - 1, "frontier": frontier}


class Problem:
    """Maximise the expected gain, with the expected comparisons at most their targets. It is solved in the dual."""

    def __init__(self, p: Floats, posteriors: Floats, bounds: Bounds) -> None:
        """p [n, classes] is the calibrated P(label | x), and posteriors [n, classes + groups] are as they came."""
        self.p, self.posteriors, self.bounds = p, posteriors, bounds
        sizes, cells = (
            bounds.annotations.labels.sizes(),
            membership(bounds.cells, bounds.constraints, bounds.annotations),
        )
        gains = sizes.sum() / (len(sizes) * sizes.clip(1)) if bounds.constraints.balanced else np.ones(len(sizes))
        self.plain = Rule(gains, np.zeros((posteriors.shape[1], len(gains))))
        self._readers = cells / (posteriors.mean(axis=0) @ cells).clip(1e-9)
        self._weights = posteriors[:SOLVER_ROWS] @ self._readers  # a rate is the mean of these times the decision
        self._decides = np.eye(len(gains))[[cell.decision for cell in bounds.cells]]

    def decide(self, rule: Rule) -> Ints:
        return rule.scores(self.p, self.posteriors).argmax(axis=1)

    def candidates(self) -> Iterator[Rule]:
        """The plain rule, and then rules that lie at the limits and ever further inside. Take the first that passes."""
        yield self.plain
        bounds = self.bounds
        multipliers, error = np.zeros(len(bounds.most)), np.zeros(len(bounds.most))
        for number in range(MAX_ROUNDS):
            tighter = TIGHTENING * max(0, number - SETTLING_ROUNDS + 1)
            multipliers = self._solve(bounds.most - error - tighter, multipliers)
            rule = self._rule(multipliers)
            if number >= SETTLING_ROUNDS:
                yield rule
            measured = bounds.upper(bounds.rates(self.decide(rule)))
            error += (DAMPING if number else 1) * (measured - bounds.matrix @ self._respond(multipliers)[1] - error)

    def frontier(self) -> Iterator[Rule]:
        """The best rules from the plain one to one whose expected gaps are nil."""
        multipliers = np.zeros(len(self.bounds.most))
        loosest = (self.bounds.matrix @ self._respond(multipliers)[1] - self.bounds.most).max()
        for slack in np.linspace(loosest, -self.bounds.most.max(), FRONTIER_POINTS):
            multipliers = self._solve((self.bounds.most + slack).clip(min=0), multipliers)
            yield self._rule(multipliers)

    def _rule(self, multipliers: Floats) -> Rule:
        return Rule(self.plain.gains, self._readers @ self._charges(multipliers))

    def _charges(self, multipliers: Floats) -> Floats:
        """[cells, classes]."""
        return (multipliers @ self.bounds.matrix)[:, None] * self._decides

    def _solve(self, targets: Floats, start: Floats) -> Floats:
        from scipy.optimize import minimize

        def dual(multipliers: Floats) -> tuple[float, Floats]:
            gain, rates = self._respond(multipliers)
            value = gain + multipliers @ targets + multipliers @ multipliers / (2 * STIFFNESS)
            return float(value), targets - self.bounds.matrix @ rates + multipliers / STIFFNESS

        options = {"maxiter": 200, "gtol": 2e-5, "ftol": 1e-12}
        return minimize(dual, start, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(start), options=options).x

    def _respond(self, multipliers: Floats) -> tuple[float, Floats]:
        """The mean gain less the charges, and the rates [cells], of the best smooth decisions at these multipliers."""
        scores = self.p[:SOLVER_ROWS] * self.plain.gains - self._weights @ self._charges(multipliers)
        chances = softmax(scores / SMOOTHING)
        gain = (scores.max(axis=1) - SMOOTHING * np.log(chances.max(axis=1))).mean()
        return gain, (self._weights.T @ chances * self._decides).sum(axis=1) / len(scores)


def _measure(bounds: Bounds, decisions: Ints) -> dict[str, float]:
    labels = bounds.annotations.labels
    hits, sizes = labels.take(decisions == labels.codes).sizes(), labels.sizes()
    point = {"accuracy": hits.sum() / sizes.sum(), "balanced_accuracy": (hits[sizes > 0] / sizes[sizes > 0]).mean()}
    claims = certify(bounds, bounds.rates(decisions), cross_fitted=False).claims
    for metric in bounds.constraints.limits:
        found = [claim.estimate for claim in claims if claim.metric == metric]
        point[metric] = min(found, default=1.0) if metric == RATIO else max(found, default=0.0)
    return point


def _warn_if_useless(decisions: Ints, labels: Categories, constraints: Constraints) -> None:
    """Where the inputs hardly show the group, the cheapest way within the limits may be close to guessing."""
    accuracy, majority = np.divide([(decisions == labels.codes).sum(), labels.sizes().max()], labels.sizes().sum())
    if constraints.limits and not constraints.balanced and accuracy < majority:
        log.warning(
            "[under-majority] Within %s, the accuracy is %.1f%%, under the %.1f%% of always predicting the commonest "
            "class. Loosen the limits, or add rows.",
            *(describe_limits(constraints.limits), 100 * accuracy, 100 * majority),
        )


def _is_all_but_constant(decisions: Ints, class_sizes: Ints) -> bool:
    """Under a tenth as many rows get another decision as have another label."""
    counts = np.bincount(decisions)
    return 1 - counts.max() / len(decisions) <= 0.1 * (1 - class_sizes.max() / class_sizes.sum())


def _pooled_rates(bounds: Bounds, decisions: Ints) -> Floats:
    """[cells]: the rate that each would have if all groups had the same."""
    labels = bounds.annotations.labels.codes
    among = (decisions[np.isin(labels, cell.labels(bounds.n_classes))] == cell.decision for cell in bounds.cells)
    return np.array([hits.mean() if len(hits) else 0.5 for hits in among])
