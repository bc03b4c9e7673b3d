"""The most accurate decisions that pass a budget's bounds.

Under linear limits on rates, the best classifier takes the class with the highest gain, less a price for each cell
that the row may lie in (Menon and Williamson, 2018; Xian and Zhao, 2024). The prices solve a small convex problem in
the posteriors. Posteriors err, so we measure the true rates, move the problem's targets by its error, and solve again.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ccl_dist.budgets.limits import Limits
from ccl_dist.evaluation.intervals import Floats
from ccl_dist.models.layers import softmax

SOLVER_ROWS = 10_000
SMOOTHING = 0.02  # the temperature of the decisions that the solver sees
STIFFNESS = 1e3  # keeps the prices finite where the targets cannot be met
SETTLING_ROUNDS = 4
MAX_ROUNDS = 24
DAMPING = 0.7
TIGHTENING = 4e-4  # of each further round


@dataclass(frozen=True)
class Rule:
    gains: Floats
    """[classes]."""
    prices: Floats
    """[classes + groups, classes]."""

    def scores(self, p: Floats, posteriors: Floats) -> Floats:
        """[n, classes], of which the highest is the decision. p [n, classes] is the calibrated P(label | x)."""
        return p * self.gains - posteriors @ self.prices


def candidates(p: Floats, posteriors: Floats, gains: Floats, membership: Floats, limits: Limits) -> Iterator[Rule]:
    """The plain rule, and then rules that lie at the limits and ever further inside. Take the first that passes."""
    yield Rule(gains, np.zeros((posteriors.shape[1], len(gains))))
    readers = membership / (posteriors.mean(axis=0) @ membership).clip(1e-9)
    problem = _Problem(p[:SOLVER_ROWS] * gains, posteriors[:SOLVER_ROWS] @ readers, limits)
    multipliers, error = np.zeros(len(limits.most)), np.zeros(len(limits.most))
    for number in range(MAX_ROUNDS):
        tighter = TIGHTENING * max(0, number - SETTLING_ROUNDS + 1)
        multipliers = problem.solve(limits.most - error - tighter, multipliers)
        rule = Rule(gains, readers @ problem.prices(multipliers))
        if number >= SETTLING_ROUNDS:
            yield rule
        measured = limits.bounds(limits.rates(rule.scores(p, posteriors).argmax(axis=1)))
        error += (DAMPING if number else 1) * (measured - limits.matrix @ problem.rates(multipliers) - error)


class _Problem:
    """The dual of: maximise the expected gain, with the expected comparisons at most their targets."""

    def __init__(self, gains: Floats, weights: Floats, limits: Limits) -> None:
        """gains [n, classes]. weights [n, cells]: a rate is the mean of these times the decision."""
        self._gains, self._weights, self._matrix = gains, weights, limits.matrix
        self._decides = np.eye(gains.shape[1])[[cell.decision for cell in limits.cells]]

    def prices(self, multipliers: Floats) -> Floats:
        """[cells, classes]."""
        return (multipliers @ self._matrix)[:, None] * self._decides

    def rates(self, multipliers: Floats) -> Floats:
        return self._respond(multipliers)[1]

    def solve(self, targets: Floats, start: Floats) -> Floats:
        from scipy.optimize import minimize

        def dual(multipliers: Floats) -> tuple[float, Floats]:
            gain, rates = self._respond(multipliers)
            value = gain + multipliers @ targets + multipliers @ multipliers / (2 * STIFFNESS)
            return float(value), targets - self._matrix @ rates + multipliers / STIFFNESS

        options = {"maxiter": 200, "gtol": 2e-5, "ftol": 1e-12}
        return minimize(dual, start, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(start), options=options).x

    def _respond(self, multipliers: Floats) -> tuple[float, Floats]:
        """The mean gain less the prices, and the rates [cells], of the best smooth decisions at these prices."""
        scores = self._gains - self._weights @ self.prices(multipliers)
        chances = softmax(scores / SMOOTHING)
        gain = (scores.max(axis=1) - SMOOTHING * np.log(chances.max(axis=1))).mean()
        return gain, (self._weights.T @ chances * self._decides).sum(axis=1) / len(scores)
