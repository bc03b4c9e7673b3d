"""The one solver: the most accurate classifier whose limits hold, at a confidence, in the rows' population.

Under linear limits on rates, the best classifier takes the class with the highest gain, less a Lagrange multiplier for
each cell that the row may lie in (Menon and Williamson, 2018; Xian and Zhao, 2024). The multipliers solve a small
convex problem in the posteriors. Posteriors err, so we measure the true rates, move the problem's targets by its
error, and solve again.

bounds.py states the limits as comparisons `matrix @ rates <= most`. Each rate is the share of a cell, some rows of one
group, that gets one decision. head.py defines the posteriors [n, classes + groups], which estimate each row's label and
group, and the `Rule` that decides by them. A comparison's expected value is the one that the posteriors predict, and
its target is what the convex problem holds that value to. The plain rule is the best one without limits.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ccl_dist.constraints.bounds import FLOORS, Annotations, Bounds, Constraints, describe_limits
from ccl_dist.constraints.certificate import certify, shortage
from ccl_dist.constraints.head import (
    Calibration,
    ConstrainedHead,
    Learner,
    Rule,
    fit_posteriors,
    mean_posteriors,
    membership,
)
from ccl_dist.core.arrays import Floats, Ints, Mask, softmax
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING

SOLVER_ROWS = 10_000  # the convex problem sees only so many rows; its rules are measured on all
SMOOTHING = 0.02  # the temperature of the decisions that the solver sees
STIFFNESS = 1e3  # keeps the multipliers finite where the targets cannot be met
SETTLING_ROUNDS = 4  # rounds that only learn the posteriors' error, and offer no rule
MAX_ROUNDS = 24
DAMPING = 0.7  # how far a round moves the estimate of that error towards what it measured
TIGHTENING = 4e-4  # how much each round after the settling lowers the targets
FRONTIER_POINTS = 16
SHIFTS = 2 ** (np.arange(1, 41) / 8)  # factors on the odds at which the decision turns
SCALES = np.arange(1, 61) / 30  # factors on a rule's prices
BISECTIONS = 16
COARSE = 0.1  # posteriors are coarse if more than this share of the rows have the very same ones
BAGS = 8  # how many models are then averaged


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
    """Fit a head that keeps to the constraints, and certify it. Raise `UserError` if none is found.

    Args:
        constraints: The limits and their confidence.
        annotations: The labels and groups of all rows.
        rows: The positions of the training rows, and those of the certification rows.
        learn: Fits the models of the groups, and by default that of the label.
        inputs_of: Gives what a scorer takes for the rows at some positions.
        remedy: Ends the error's message if the rows are too few.
        or_constant: Whether to accept a constant prediction, if nothing else keeps to the limits.
        learn_label: Fits the model of the label in place of `learn`.
    """
    training, certification = rows
    bounds = Bounds(constraints, annotations.take(certification))
    x = inputs_of(certification)
    models = [fit_posteriors(learn, training, constraints, annotations, learn_label)]
    if constraints.limits and _are_coarse(models[0](inputs_of(certification[:1000]))):
        # The mean of models of different rows takes finer steps.
        halves = (_random_half(training, seed) for seed in range(BAGS))
        models = [fit_posteriors(learn, half, constraints, annotations, learn_label) for half in halves]
    posteriors = mean_posteriors(models, x)

    label_chances = posteriors[:, : bounds.n_classes]
    labels = bounds.annotations.labels.codes
    known = (labels != MISSING) & bounds.annotations.counts
    calibration = Calibration.fit(label_chances[known], labels[known], bounds.annotations.aim_weights[known])

    problem = Problem(calibration(label_chances), posteriors, bounds)
    rule = problem.best(or_constant)
    if rule is None:
        raise _why_none_passes(problem, remedy)
    decisions = problem.decide(rule)
    _warn_if_useless(decisions, bounds)
    certificate = certify(bounds, bounds.rates(decisions))
    return Solution(ConstrainedHead(models, calibration, rule, certificate), problem)


@dataclass(frozen=True)
class Solution:
    """A fitted head, with the problem that gave its rule."""

    head: ConstrainedHead
    problem: "Problem"

    def frontier(self, test_x: Any, test: Annotations) -> dict[str, Any]:
        """Measure the accuracy and the limited metrics of ever tighter rules, and last of the head's own rule.

        Each rule is measured on the certification rows (under "validation") and on the test rows, which chose nothing.
        """
        problem = self.problem
        rules = [*problem.frontier(), self.head.rule]
        test_bounds = Bounds(problem.bounds.constraints, test)
        test_p, test_posteriors = self.head.posteriors(test_x)
        frontier = {
            "validation": _measure_rules(rules, problem.bounds, problem.p, problem.posteriors),
            "test": _measure_rules(rules, test_bounds, test_p, test_posteriors),
        }
        return {"chosen": len(rules) - 1, "frontier": frontier}


@dataclass(frozen=True)
class Trial:
    """A rule, and what it does on the certification rows."""

    rule: Rule
    decisions: Ints
    """[rows]: the class that each row gets."""
    upper: Floats
    """[comparisons]: the upper confidence bounds that the decisions give."""


class Problem:
    """Maximise the expected gain, with the expected comparisons at most their targets. It is solved in the dual."""

    def __init__(self, p: Floats, posteriors: Floats, bounds: Bounds) -> None:
        """p [n, classes] is the calibrated P(label | x), and posteriors [n, classes + groups] are uncalibrated."""
        self.p = p
        self.posteriors = posteriors
        self.bounds = bounds
        self._row_weights = bounds.annotations.aim_weights

        sizes = bounds.annotations.label_totals()
        # [classes]: what a right decision is worth. For balanced accuracy, that is more the rarer the class is.
        gains = sizes.sum() / (len(sizes) * sizes.clip(1e-9)) if bounds.constraints.balanced else np.ones(len(sizes))
        self.plain = Rule(gains, prices=np.zeros((posteriors.shape[1], len(gains))))
        """The best rule without any limits."""

        in_cell = membership(bounds.cells, bounds.constraints, bounds.annotations)
        cell_shares = np.average(posteriors, axis=0, weights=self._row_weights) @ in_cell
        self._to_cell_weights = in_cell / cell_shares.clip(1e-9)
        """[classes + groups, cells]: turns posteriors into the chance of each cell, over that cell's share of rows."""
        self._cell_weights = posteriors[:SOLVER_ROWS] @ self._to_cell_weights
        """[rows, cells]: a cell's expected rate is the mean, over the rows, of these times the decision."""
        self._cell_decisions = np.eye(len(gains))[[cell.decision for cell in bounds.cells]]
        """[cells, classes]: the decision that each cell's rate counts, one-hot."""

    def decide(self, rule: Rule) -> Ints:
        return rule.net_gains(self.p, self.posteriors).argmax(axis=1)

    def best(self, or_constant: bool) -> Rule | None:
        """Return the rule that gains most among those found to pass the bounds, or None if none is found.

        Several paths of rules lead away from the plain rule, and each path offers the first of its rules that passes.
        A rule that gives nearly every row the same decision is accepted only with `or_constant`.
        """
        if not self.bounds.constraints.limits or self._first_to_pass([self._try(self.plain)], or_constant):
            return self.plain
        tightened = self._tightened()
        settled = next(tightened)  # the first rule that allows for the posteriors' error
        paths: list[Iterable[Trial]] = [chain([settled], tightened)]
        # Where many rows tie, tightening jumps far past the limit, though a fraction of its prices would have done.
        paths.append(self._scaled(settled.rule))
        one_hot_classes = np.eye(self.bounds.n_classes)
        if len(one_hot_classes) == 2:
            paths += [self._shifted(favoured) for favoured in one_hot_classes]
        if or_constant:  # a rule under which only one class gains anything always decides for that class
            paths += [[self._try(replace(self.plain, gains=only_one))] for only_one in one_hot_classes]

        offers = [self._first_to_pass(path, or_constant) for path in paths]
        passing = [trial for trial in offers if trial is not None]
        return max(passing, key=self._gain).rule if passing else None

    def frontier(self) -> Iterator[Rule]:
        """Yield the best rules under ever tighter targets, from the plain rule to one whose expected gaps are nil.

        A floor, on the impact ratio or the recall, is tightened only as far as its limit.
        """
        most = self.bounds.most
        multipliers = np.zeros(len(most))
        # The slack is added to every limit. The plain rule meets the loosest, and the tightest takes every gap to 0.
        loosest = (self._expected(multipliers) - most).max()
        tightest = -max(0, most.max())
        for slack in np.linspace(loosest, tightest, FRONTIER_POINTS):
            targets = np.maximum(most + slack, most.clip(max=0))  # a gap stops at 0; a floor's `most` is 0 or less
            multipliers = self._solve(targets, start=multipliers)
            yield self._rule(multipliers)

    def _try(self, rule: Rule) -> Trial:
        decisions = self.decide(rule)
        return Trial(rule, decisions, upper=self.bounds.upper(self.bounds.rates(decisions)))

    def _first_to_pass(self, path: Iterable[Trial], or_constant: bool) -> Trial | None:
        """Return the path's first trial that passes all bounds, or None if none does.

        Without `or_constant`, it is None too if that first trial gives nearly every row the same decision.
        """
        for trial in path:
            if (trial.upper <= self.bounds.most).all():
                is_wanted = or_constant or not _is_all_but_constant(trial.decisions, self.bounds.annotations)
                return trial if is_wanted else None
        return None

    def _gain(self, trial: Trial) -> float:
        """Return the expected gain. The labels play no part, so that the choice does not follow their noise."""
        gains = (self.p * self.plain.gains)[np.arange(len(self.p)), trial.decisions]
        return float(self._row_weights @ gains)

    def _tightened(self) -> Iterator[Trial]:
        """Try rules that lie at the limits, and then ever further inside.

        Each round solves for a rule, measures its bounds, and corrects the next round's targets by the difference from
        what was expected. The first `SETTLING_ROUNDS` yield nothing.
        """
        most = self.bounds.most
        multipliers = np.zeros(len(most))
        error = np.zeros(len(most))  # how far the measured bounds lie above the expected comparisons
        for round_number in range(MAX_ROUNDS):
            tighter = TIGHTENING * max(0, round_number - SETTLING_ROUNDS + 1)
            multipliers = self._solve(most - error - tighter, start=multipliers)
            trial = self._try(self._rule(multipliers))
            if round_number >= SETTLING_ROUNDS:
                yield trial
            damping = DAMPING if round_number else 1
            error += damping * (trial.upper - self._expected(multipliers) - error)

    def _scaled(self, rule: Rule) -> Iterator[Trial]:
        """Try the rule with its prices multiplied by each of the rising `SCALES`.

        Where one step mends the bounds that the plain rule breaks, the least scale that does so is tried first. Many
        rows that are all but equal may change their decision within that step, and a part of them is often enough.
        """
        unpriced = self._try(_at_scale(rule, 0))
        broken = unpriced.upper > self.bounds.most  # [comparisons]
        was_mended = not broken.any()
        for low, high in pairwise([0, *SCALES]):
            trial = self._try(_at_scale(rule, high))
            is_mended = self._mends(trial, broken)
            if is_mended and not was_mended:
                scale = self._least_mending_scale(rule, broken, low, high)
                yield self._try(_at_scale(rule, scale))
            yield trial
            was_mended = is_mended

    def _mends(self, trial: Trial, broken: Mask) -> bool:
        """Return whether the trial passes every bound that `broken` [comparisons] marks."""
        return not (trial.upper > self.bounds.most)[broken].any()

    def _least_mending_scale(self, rule: Rule, broken: Mask, low: float, high: float) -> float:
        """Return about the least scale between `low` and `high` at which the rule passes the `broken` bounds.

        It lies midway between two scales at which some row's decision changes, so that rounding decides neither row.
        """
        least = _bisect(lambda scale: self._mends(self._try(_at_scale(rule, scale)), broken), low, high)
        decisions = self.decide(_at_scale(rule, least))
        next_turn = _bisect(lambda scale: (self.decide(_at_scale(rule, scale)) != decisions).any(), least, high)
        return (least + next_turn) / 2

    def _shifted(self, favoured: Floats) -> Iterator[Trial]:
        """Try one threshold for all groups, moved ever further in favour of one class. `favoured` [2] is one-hot.

        Where the inputs hide the group, there is little else to do.
        """
        for shift in SHIFTS:
            divisors = shift ** (1 - favoured)  # [2]: 1 for the favoured class, and `shift` for the other
            yield self._try(replace(self.plain, gains=self.plain.gains / divisors))

    def _rule(self, multipliers: Floats) -> Rule:
        """Return the rule whose prices come from these Lagrange multipliers [comparisons]."""
        return Rule(self.plain.gains, prices=self._to_cell_weights @ self._charges(multipliers))

    def _charges(self, multipliers: Floats) -> Floats:
        """Return what the multipliers [comparisons] charge for each decision in each cell: [cells, classes]."""
        return (multipliers @ self.bounds.matrix)[:, None] * self._cell_decisions

    def _solve(self, targets: Floats, start: Floats) -> Floats:
        """Return the multipliers that hold the expected comparisons to the `targets`. All arrays are [comparisons]."""
        from scipy.optimize import minimize

        def dual(multipliers: Floats) -> tuple[float, Floats]:
            """Return the Lagrangian dual, with a weak penalty on large multipliers, and its gradient."""
            gain, rates = self._respond(multipliers)
            value = gain + multipliers @ targets + multipliers @ multipliers / (2 * STIFFNESS)
            gradient = targets - self.bounds.matrix @ rates + multipliers / STIFFNESS
            return float(value), gradient

        options = {"maxiter": 200, "gtol": 2e-5, "ftol": 1e-12}
        return minimize(dual, start, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(start), options=options).x

    def _expected(self, multipliers: Floats) -> Floats:
        """Return the values [comparisons] that the posteriors lead us to expect at these multipliers."""
        _, rates = self._respond(multipliers)
        return self.bounds.matrix @ rates

    def _respond(self, multipliers: Floats) -> tuple[float, Floats]:
        """Return the mean gain less charges, and the expected rates [cells], of the best decisions at the multipliers.

        Each row decides by a softmax in place of an argmax, so that both results are smooth in the multipliers.
        """
        net_gains = self.p[:SOLVER_ROWS] * self.plain.gains - self._cell_weights @ self._charges(multipliers)
        chances = softmax(net_gains / SMOOTHING)  # [rows, classes]: of each decision
        row_shares = self._row_weights[:SOLVER_ROWS] / self._row_weights[:SOLVER_ROWS].sum()
        # [rows]: SMOOTHING * logsumexp(net_gains / SMOOTHING), in a form that cannot overflow.
        smooth_maximum = net_gains.max(axis=1) - SMOOTHING * np.log(chances.max(axis=1))
        gain = row_shares @ smooth_maximum
        rates_by_class = self._cell_weights.T @ (row_shares[:, None] * chances)  # [cells, classes]
        return float(gain), (rates_by_class * self._cell_decisions).sum(axis=1)


def _at_scale(rule: Rule, scale: float) -> Rule:
    return replace(rule, prices=scale * rule.prices)


def _bisect(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Return about the least value between `low` and `high` for which `holds` is true, or else `high`."""
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high


def _is_all_but_constant(decisions: Ints, annotations: Annotations) -> bool:
    """Return whether at most a tenth as many rows differ from the commonest decision as from the commonest label."""
    by_decision = np.bincount(decisions, annotations.aim_weights)
    by_label = annotations.label_totals()
    share_of_other_decisions = 1 - by_decision.max() / by_decision.sum()
    share_of_other_labels = 1 - by_label.max() / by_label.sum()
    return share_of_other_decisions <= 0.1 * share_of_other_labels


def _are_coarse(posteriors: Floats) -> bool:
    """Return whether many rows have one answer, as from a tree or a few neighbours. No rule can part those rows."""
    _, counts = np.unique(posteriors, axis=0, return_counts=True)
    return bool(counts.max() > COARSE * len(posteriors))


def _random_half(rows: Ints, seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(rows)[: (len(rows) + 1) // 2]


def _why_none_passes(problem: Problem, remedy: str) -> UserError:
    """Return the error for a problem without a solution. It blames copies, too few rows, or else the limits."""
    bounds = problem.bounds
    limits = describe_limits(bounds.constraints.limits)
    if bounds.annotations.has_copies:
        return UserError(
            f"Some rows equal others, and no classifier was found that keeps to {limits} both if they are copies "
            f"and if they are different people. {remedy}",
            code="copies",
        )
    too_few_rows = shortage(bounds, _pooled_rates(bounds, problem.decide(problem.plain)), remedy)
    if too_few_rows:
        return too_few_rows
    return UserError(
        f"Nothing but an all but constant prediction was found that keeps to {limits}. "
        "Loosen the limits, add inputs that tell more, or if one class is rare, aim at balanced accuracy.",
        code="constant",
    )


def _pooled_rates(bounds: Bounds, decisions: Ints) -> Floats:
    """Return the rates [cells] that the decisions would give if all groups had the same."""
    rates = []
    for cell in bounds.cells:
        has_label = np.isin(bounds.annotations.labels.codes, cell.labels(bounds.n_classes))
        hits = decisions[has_label] == cell.decision
        rates.append(hits.mean() if len(hits) else 0.5)
    return np.array(rates)


def _warn_if_useless(decisions: Ints, bounds: Bounds) -> None:
    """Warn if the decisions are less accurate than the majority class.

    Where the inputs hardly show the group, the cheapest way within the limits may be close to guessing.
    """
    constraints = bounds.constraints
    annotations = bounds.annotations
    sizes = annotations.label_totals()
    total = max(sizes.sum(), 1e-9)
    accuracy = annotations.label_totals(among=decisions == annotations.labels.codes).sum() / total
    majority = sizes.max() / total
    if constraints.limits and not constraints.balanced and accuracy < majority:
        log.warning(
            "[under-majority] Within %s, the accuracy is %.1f%%, under the %.1f%% of always predicting the commonest "
            "class. Loosen the limits, or add rows.",
            describe_limits(constraints.limits),
            100 * accuracy,
            100 * majority,
        )


def _measure_rules(rules: list[Rule], bounds: Bounds, p: Floats, posteriors: Floats) -> dict[str, list[float]]:
    """Return each metric's value under each rule, on the rows of `bounds`. p [n, classes] is their P(label | x)."""
    points = [_measure(bounds, rule.scores(p, posteriors).argmax(axis=1)) for rule in rules]
    return {metric: [point[metric] for point in points] for metric in points[0]}


def _measure(bounds: Bounds, decisions: Ints) -> dict[str, float]:
    """Return the decisions' accuracy and balanced accuracy, and each limited metric for its worst attribute."""
    annotations = bounds.annotations
    hits = annotations.label_totals(among=decisions == annotations.labels.codes)
    sizes = annotations.label_totals()
    point = {"accuracy": hits.sum() / sizes.sum(), "balanced_accuracy": (hits[sizes > 0] / sizes[sizes > 0]).mean()}
    claims = certify(bounds, bounds.rates(decisions)).claims
    for metric in bounds.constraints.limits:
        estimates = [claim.estimate for claim in claims if claim.metric == metric]
        point[metric] = min(estimates, default=1.0) if metric in FLOORS else max(estimates, default=0.0)
    return point
