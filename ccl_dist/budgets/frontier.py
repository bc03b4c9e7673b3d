"""The most accurate head whose gaps, as measured, are within a budget. For two classes, and with no confidence.

Among all classifiers of an embedding, the best one under limits on dp or eo says yes where a weighted sum of
P(label, group | embedding) is positive (Menon and Williamson, 2018; Xian and Zhao, 2024). Probes estimate those
probabilities, and a linear programme finds the weights. The head never takes the attribute, but it does act on
its own guess of it.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.config import EvalConfig
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.evaluation.probes import Labelled, Probe, fit_probe
from ccl_dist.models.layers import Matrix

LP_ROWS = 3000
TOLERANCES = 24
OVERSHOOTS = (1.1, 1.2, 1.35, 1.5, 2.0, 3.0)  # for probes that underrate the gap
CLEARANCE = 1e-4  # a programme's solution passes exactly through some rows, which rounding would then decide
RATES = {"dp": [[1, 1]], "eo": [[1, 0], [0, 1]]}
"""The rates whose ranges add up to each gap, by the labels that they count."""


class Rows(NamedTuple):
    x: Matrix
    y: Ints
    groups: Ints

    def of_group(self, label: int) -> Labelled:
        rows = (self.y == label) & (self.groups != MISSING)
        return Labelled(self.x[rows], self.groups[rows])


@dataclass(frozen=True)
class BudgetHead:
    label: Probe
    group_given_label: tuple[Probe, Probe]
    weights: Floats
    """[2, groups]."""

    def cells(self, x: Matrix) -> Floats:
        """[n, 2, groups]: P(label, group | x)."""
        groups = np.stack([probe.probabilities(x) for probe in self.group_given_label], axis=1)
        return self.label.probabilities(x)[:, :, None] * groups

    def probabilities(self, x: Matrix) -> Floats:
        """[n, 2]: scores that are over 0.5 where the head says yes. With no budget they are the probe's own."""
        margin = np.einsum("nyg,yg->n", self.cells(x), self.weights) / max(1.0, np.abs(self.weights).max())
        return np.stack([1 - margin, 1 + margin], axis=1) / 2

    def to_arrays(self) -> dict[str, Any]:
        probes = {"label": self.label, "group0": self.group_given_label[0], "group1": self.group_given_label[1]}
        arrays = {f"{name}/{key}": array for name, probe in probes.items() for key, array in probe.to_arrays().items()}
        return arrays | {"weights": np.ascontiguousarray(self.weights)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> "BudgetHead":
        label, first, second = (
            Probe.from_arrays({key.partition("/")[2]: array for key, array in arrays.items() if key.startswith(name)})
            for name in ("label/", "group0/", "group1/")
        )
        return cls(label, (first, second), arrays["weights"])


@dataclass(frozen=True)
class BudgetSearch:
    """The candidate heads, and which of them was chosen."""

    head: BudgetHead
    candidates: Floats
    """[candidates, 2, groups]: weights."""
    chosen: int
    validation: dict[str, Floats]

    def report(self, test: Rows) -> dict[str, Any]:
        """The whole frontier, also on test rows, which played no part in the choice."""
        tested = _measure(self.candidates, self.head.cells(test.x), test.y, test.groups)
        return {
            "chosen": self.chosen,
            "only_a_constant": bool(self.validation["selection_rate"][self.chosen] in (0, 1)),
            "frontier": {
                name: {key: values.tolist() for key, values in figures.items()}
                for name, figures in (("validation", self.validation), ("test", tested))
            },
        }


def search(probe: Probe, train: Rows, val: Rows, n_groups: int, config: EvalConfig, seed: int) -> BudgetSearch:
    """`probe` estimates P(label | x). Validation rows without a label count towards dp."""
    first, second = (fit_probe(config.probe, train.of_group(y), val.of_group(y), n_groups, seed) for y in (0, 1))
    head = BudgetHead(probe, (first, second), np.zeros((2, n_groups)))
    on_val = head.cells(val.x)
    on_both = np.concatenate([head.cells(train.x), on_val])

    shares = np.bincount(train.y) / len(train.y)
    gain = np.array([-1.0, 1.0]) / (2 * shares if config.balanced else 1)
    candidates = _frontier(np.random.default_rng(seed).permutation(on_both)[:LP_ROWS], gain, config.budget)
    constant = np.full((2, n_groups), 1.0 if shares[1] > 0.5 else -1.0)
    candidates = np.concatenate([candidates, constant[None]])

    judged = validation = _measure(candidates, on_val, val.y, val.groups)
    if config.budget_rows == "train+val":
        judged = _measure(candidates, on_both, np.append(train.y, val.y), np.append(train.groups, val.groups))
    within = np.all([judged[gap] <= limit for gap, limit in config.budget.items()], axis=0)
    chosen = int(np.where(within, validation["balanced_accuracy" if config.balanced else "accuracy"], -1).argmax())
    return BudgetSearch(replace(head, weights=candidates[chosen]), candidates, chosen, validation)


def _measure(candidates: Floats, cells: Floats, y: Ints, groups: Ints) -> dict[str, Floats]:
    return _figures(np.einsum("nyg,cyg->cn", cells, candidates) > 0, y, groups)


def _frontier(cells: Floats, gain: Floats, limits: dict[str, float]) -> Floats:
    """[candidates, 2, groups]: the best weights as the limits on the estimated gaps tighten from none to zero."""
    from scipy.optimize import linprog

    n, _, n_groups = cells.shape
    mass = cells.mean(axis=0).clip(1e-9)
    labels = np.concatenate([RATES[gap] for gap in limits])
    owner = np.repeat(np.eye(len(limits)), [len(RATES[gap]) for gap in limits], axis=1)  # [gaps, rates]
    # A group's rate is the mean over rows of the decision, times the cells, times one of these.
    readers = np.einsum("ry,gh->rgyh", labels, np.eye(n_groups)) / (labels @ mass)[:, :, None, None]
    readers = readers.reshape(-1, 2, n_groups)
    rates = np.einsum("kyg,nyg->kn", readers, cells) / n

    # The variables are the n decisions, then each rate's greatest value over the groups, then its least.
    spread = np.repeat(np.eye(len(labels)), n_groups, axis=0)
    matrix = np.block(
        [[rates, -spread, 0 * spread], [-rates, 0 * spread, spread], [np.zeros((len(limits), n)), owner, -owner]]
    )
    free = np.repeat(gain[:, None], n_groups, axis=1)
    profit = np.einsum("nyg,yg->n", cells, free)
    unlimited = owner @ np.ptp((rates @ (profit > 0)).reshape(-1, n_groups), axis=1)
    shape = np.array(list(limits.values())).clip(1e-3)

    corrections = [np.zeros_like(free)]
    for scale in np.linspace((unlimited / shape).max(), 0, TOLERANCES + 1)[1:]:
        bounds = np.concatenate([np.zeros(2 * len(rates)), scale * shape])
        solution = linprog(np.append(-profit / n, np.zeros(2 * len(labels))), matrix, bounds, bounds=(0, 1))
        if solution.success:
            prices = solution.ineqlin.marginals
            net = prices[: len(rates)] - prices[len(rates) : 2 * len(rates)]
            corrections.append(np.einsum("k,kyg->yg", net, readers) - CLEARANCE)
    return free + np.array([*corrections, *(factor * corrections[-1] for factor in OVERSHOOTS)])


def _figures(decisions: Any, y: Ints, groups: Ints) -> dict[str, Floats]:
    """Point figures [candidates] of decisions [candidates, n]. A group with no such rows does not count."""

    def gap(rows: Any) -> Floats:
        rates = [decisions[:, rows & (groups == g)].mean(axis=1) for g in np.unique(groups[rows & (groups != MISSING)])]
        return np.ptp(rates, axis=0) if rates else np.zeros(len(decisions))

    right, known = decisions == y, y != MISSING
    return {
        "accuracy": right[:, known].mean(axis=1),
        "balanced_accuracy": np.mean([right[:, y == label].mean(axis=1) for label in np.unique(y[known])], axis=0),
        "selection_rate": decisions.mean(axis=1),
        "dp": gap(np.ones(len(y), bool)),
        "eo": gap(y == 0) + gap(y == 1),
    }
