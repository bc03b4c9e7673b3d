"""The one solver: the most accurate classifier whose limits hold, at a confidence, in the rows' population.

Under linear limits on rates, the best classifier takes the class with the highest gain, less a Lagrange multiplier for
each cell that the row may lie in (Menon and Williamson, 2018; Xian and Zhao, 2024). The multipliers solve a small
convex problem in the posteriors. Posteriors err, so we measure the true rates, move the problem's targets by its
error, and solve again.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ccl_dist.constraints.bounds import FLOORS, Annotations, Bounds, Constraints, describe_limits
from ccl_dist.constraints.certificate import certify, shortage
from ccl_dist.constraints.head import (
    Calibration,
    ConstrainedHead,
    Learner,
    Posteriors,
    Rule,
    fit_posteriors,
    mean_posteriors,
    membership,
)
from ccl_dist.core.arrays import Floats, Ints, Mask, softmax
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING

SOLVER_ROWS = 10_000
SMOOTHING = 0.02  # the temperature of the decisions that the solver sees
STIFFNESS = 1e3  # keeps the multipliers finite where the targets cannot be met
SETTLING_ROUNDS = 4
MAX_ROUNDS = 24
DAMPING = 0.7
TIGHTENING = 4e-4  # of each further round
FRONTIER_POINTS = 16
SHIFTS = 2 ** (np.arange(1, 41) / 8)  # of the odds at which the decision turns
SCALES = np.arange(1, 61) / 30
BISECTIONS = 16
COARSE = 0.1  # of the rows, with the very same posteriors
BAGS = 8


def fit_within(
    constraints: Constraints,
    annotations: Annotations,
    rows: tuple[Ints, Ints],
    learn: Learner,
    inputs_of: Callable[[Ints], Any],
    remedy: str,
    or_constant: bool = False,
    learn_label: Learner | None = None,
) -> "Solution":
    """`rows` are those to learn from and those that judge. `inputs_of` gives what a scorer takes for some of them.

    `remedy` ends the message if they are too few. If only a constant keeps to the limits, that is an error too, unless
    the caller takes it `or_constant`. The label is learnt as the groups are, unless there is a `learn_label`.
    """
    learnt, judged = rows
    bounds, x = Bounds(constraints, annotations.take(judged)), inputs_of(judged)
    models: list[Posteriors] = [fit_posteriors(learn, learnt, constraints, annotations, learn_label)]
    if constraints.limits and _are_coarse(models[0](inputs_of(judged[:1000]))):
        halves = (np.random.default_rng(bag).permutation(learnt)[: (len(learnt) + 1) // 2] for bag in range(BAGS))
        models = [fit_posteriors(learn, half, constraints, annotations, learn_label) for half in halves]
    posteriors = mean_posteriors(models, x)

    labels, weights = bounds.annotations.labels.codes, bounds.annotations.aim_weights
    p, known = posteriors[:, : bounds.n_classes], (labels != MISSING) & bounds.annotations.counts
    calibration = Calibration.fit(p[known], labels[known], weights[known])
    problem = Problem(calibration(p), posteriors, bounds)
    if (rule := problem.best(or_constant)) is None:
        limits = describe_limits(constraints.limits)
        if bounds.annotations.has_copies:
            raise UserError(
                f"Some rows equal others, and no classifier was found that keeps to {limits} both if they are copies "
                f"and if they are different people. {remedy}",
                code="copies",
            )
        raise shortage(bounds, _pooled_rates(bounds, problem.decide(problem.plain)), remedy) or UserError(
            f"Nothing but an all but constant prediction was found that keeps to {limits}. "
            "Loosen the limits, add inputs that tell more, or if one class is rare, aim at balanced accuracy.",
            code="constant",
        )
    _warn_if_useless(decisions := problem.decide(rule), bounds)
    certificate = certify(bounds, bounds.rates(decisions))
    return Solution(ConstrainedHead(models, calibration, rule, certificate), problem)


def _are_coarse(posteriors: Floats) -> bool:
    """A tree or a few neighbours give many rows one answer, and no rule can then part them."""
    return bool(np.unique(posteriors, axis=0, return_counts=True)[1].max() > COARSE * len(posteriors))


@dataclass(frozen=True)
class Solution:
    head: ConstrainedHead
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
        annotations, self._row_weights = bounds.annotations, bounds.annotations.aim_weights
        sizes, cells = annotations.label_totals(), membership(bounds.cells, bounds.constraints, annotations)
        gains = sizes.sum() / (len(sizes) * sizes.clip(1e-9)) if bounds.constraints.balanced else np.ones(len(sizes))
        self.plain = Rule(gains, np.zeros((posteriors.shape[1], len(gains))))
        self._readers = cells / (np.average(posteriors, axis=0, weights=self._row_weights) @ cells).clip(1e-9)
        self._weights = posteriors[:SOLVER_ROWS] @ self._readers  # a rate is the mean of these times the decision
        self._decides = np.eye(len(gains))[[cell.decision for cell in bounds.cells]]

    def decide(self, rule: Rule) -> Ints:
        return rule.net_gains(self.p, self.posteriors).argmax(axis=1)

    def best(self, or_constant: bool) -> Rule | None:
        """Along each path from the plain rule the first that passes, and of those the one that gains most."""
        if not self.bounds.constraints.limits or self._first([self.plain], or_constant):
            return self.plain
        # Where many rows tie, the rounds jump over the limit, and a share of their prices would have done.
        settled = next(tightened := self._tightened())
        paths = [chain([settled], tightened), self._scaled(settled), *self._shifted()]
        if or_constant:
            paths += [[replace(self.plain, gains=gains)] for gains in np.eye(self.bounds.n_classes)]
        return max(filter(None, (self._first(path, or_constant) for path in paths)), key=self._gain, default=None)

    def _first(self, path: Iterable[Rule], or_constant: bool) -> Rule | None:
        bounds = self.bounds
        for rule in path:
            if (bounds.upper(bounds.rates(decisions := self.decide(rule))) <= bounds.most).all():
                return rule if or_constant or not _is_all_but_constant(decisions, bounds.annotations) else None
        return None

    def _gain(self, rule: Rule) -> float:
        """As expected, and not as the labels have it, so that the choice does not follow their noise."""
        return float(self._row_weights @ (self.p * self.plain.gains)[np.arange(len(self.p)), self.decide(rule)])

    def _scaled(self, settled: Rule) -> Iterator[Rule]:
        """The settled rule at ever higher prices. The step that mends the plain rule's gaps is searched finely.

        A large block of rows that are all but equal turns within one step, and a part of it is often enough.
        """
        bounds = self.bounds

        def at(scale: float) -> Rule:
            return replace(settled, prices=scale * settled.prices)

        def are_over(scale: float) -> Mask:
            return bounds.upper(bounds.rates(self.decide(at(scale)))) > bounds.most

        to_mend = are_over(0)

        @cache
        def is_enough(scale: float) -> bool:
            return not are_over(scale)[to_mend].any()

        def least_that_is_enough(low: float, high: float) -> float:
            """It lies midway between two rows' turning points, so that rounding decides neither."""
            least = _bisect(is_enough, low, high)
            decisions = self.decide(at(least))
            next_turn = _bisect(lambda scale: not np.array_equal(self.decide(at(scale)), decisions), least, high)
            return (least + next_turn) / 2

        for low, high in pairwise([0, *SCALES]):
            if is_enough(high) and not is_enough(low):
                yield at(least_that_is_enough(low, high))
            yield at(high)

    def _shifted(self) -> Iterator[Iterable[Rule]]:
        """One threshold for all, moved up or down. Where the inputs hide the group, there is little else to do."""
        for favoured in np.eye(2) if self.bounds.n_classes == 2 else ():
            yield [replace(self.plain, gains=self.plain.gains / shift ** (1 - favoured)) for shift in SHIFTS]

    def _tightened(self) -> Iterator[Rule]:
        """Rules that lie at the limits, and then ever further inside."""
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
        for slack in np.linspace(loosest, -max(0, self.bounds.most.max()), FRONTIER_POINTS):
            multipliers = self._solve(np.maximum(self.bounds.most + slack, self.bounds.most.clip(max=0)), multipliers)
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
        shares = self._row_weights[:SOLVER_ROWS] / self._row_weights[:SOLVER_ROWS].sum()
        gain = shares @ (scores.max(axis=1) - SMOOTHING * np.log(chances.max(axis=1)))
        return float(gain), (self._weights.T @ (shares[:, None] * chances) * self._decides).sum(axis=1)


def _bisect(holds: Callable[[float], bool], low: float, high: float) -> float:
    """About the least value between those two for which it holds, or else `high`."""
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high


def _measure(bounds: Bounds, decisions: Ints) -> dict[str, float]:
    annotations = bounds.annotations
    hits, sizes = annotations.label_totals(decisions == annotations.labels.codes), annotations.label_totals()
    point = {"accuracy": hits.sum() / sizes.sum(), "balanced_accuracy": (hits[sizes > 0] / sizes[sizes > 0]).mean()}
    claims = certify(bounds, bounds.rates(decisions)).claims
    for metric in bounds.constraints.limits:
        found = [claim.estimate for claim in claims if claim.metric == metric]
        point[metric] = min(found, default=1.0) if metric in FLOORS else max(found, default=0.0)
    return point


def _warn_if_useless(decisions: Ints, bounds: Bounds) -> None:
    """Where the inputs hardly show the group, the cheapest way within the limits may be close to guessing."""
    constraints, annotations, sizes = bounds.constraints, bounds.annotations, bounds.annotations.label_totals()
    hits = annotations.label_totals(decisions == annotations.labels.codes).sum()
    accuracy, majority = np.divide([hits, sizes.max()], max(sizes.sum(), 1e-9))
    if constraints.limits and not constraints.balanced and accuracy < majority:
        log.warning(
            "[under-majority] Within %s, the accuracy is %.1f%%, under the %.1f%% of always predicting the commonest "
            "class. Loosen the limits, or add rows.",
            *(describe_limits(constraints.limits), 100 * accuracy, 100 * majority),
        )


def _is_all_but_constant(decisions: Ints, annotations: Annotations) -> bool:
    """Under a tenth as many rows get another decision as have another label."""
    counts, sizes = np.bincount(decisions, annotations.aim_weights), annotations.label_totals()
    return 1 - counts.max() / counts.sum() <= 0.1 * (1 - sizes.max() / sizes.sum())


def _pooled_rates(bounds: Bounds, decisions: Ints) -> Floats:
    """[cells]: the rate that each would have if all groups had the same."""
    labels = bounds.annotations.labels.codes
    among = (decisions[np.isin(labels, cell.labels(bounds.n_classes))] == cell.decision for cell in bounds.cells)
    return np.array([hits.mean() if len(hits) else 0.5 for hits in among])
