"""Whether training a pretrained network was worth it: the run beside baselines that need no training.

A new head is fitted on the features that it is then scored on. An old head was fitted on the untouched network's
features, and is applied unchanged, as it would be in code that already runs.

A "plain" probe is a head under no fairness limit. A "tally" [test rows, 2] counts for each row how often it spoke for
an embedding and how often against it: see metrics/robustness.py.
"""

from dataclasses import dataclass, replace

import numpy as np

from ccl_dist.core.arrays import Computed, Floats, Ints, Matrix, Rows
from ccl_dist.core.errors import warning
from ccl_dist.core.layers import Eraser, fit_eraser
from ccl_dist.data.dataset import Dataset
from ccl_dist.metrics.comparison import difference
from ccl_dist.metrics.probes import Neighbours, Probe
from ccl_dist.metrics.registry import METRICS
from ccl_dist.metrics.robustness import tied_tally
from ccl_dist.metrics.scored import Embedded, Embeddings, HeldOut
from ccl_dist.model.heads import Heads
from ccl_dist.model.model import Model
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.splits import Split
from ccl_dist.training.probing import Probing

LEACE_ROWS = 30_000
PlainHeads = dict[str, Probe | Neighbours]
Tallies = dict[str, dict[str, Ints]]
"""For each task, the tally of each metric."""


def fit_leace(data: Dataset, untouched: Rows) -> Eraser | None:
    """Fit LEACE on the untouched features [rows, dim] of the training rows, if those have two groups."""
    rows = np.random.default_rng(0).permutation(data.rows(Split.TRAIN))
    rows = rows[data.groups.codes[rows] != MISSING][:LEACE_ROWS]
    groups = data.groups.codes[rows]
    return fit_eraser(untouched[rows], groups) if len(np.unique(groups)) > 1 else None


@dataclass(frozen=True)
class Evidence:
    """A run's results on the test rows, to which the results of the baselines can be added."""

    probing: Probing
    held_out: HeldOut
    """The run's own answers for the test rows."""
    ours: Embeddings
    """The run's own embeddings, which its heads take."""

    def with_baselines(self, untouched: Rows, leace: Eraser | None, is_same_space: bool) -> HeldOut:
        """Return the run's answers, beside those that the untouched features [rows, dim] give on the same rows.

        Old heads can be put on the run's embeddings only if `is_same_space`: the encoder is the pretrained network
        itself, with no other layers after it.
        """
        test = self.ours[Split.TEST]
        old_heads, answers = self._with_new_heads(untouched)
        baselines = {"untouched": answers}
        if is_same_space:
            baselines["old_heads"] = self._answers(old_heads, test.x, tallies={})
        if leace:
            erased = Computed(len(untouched), lambda rows: leace(untouched[rows]))
            _, baselines["leace"] = self._with_new_heads(erased)
            baselines["leace_old_heads"] = self._answers(old_heads, erased[test.rows], tallies={})
        tallies = self._tallies(self.ours)
        # Under limits, the run's plain probes are shown too, or what a limit did would be put down to training.
        if self.held_out.unconstrained:
            baselines["plain_heads"] = self.held_out.answered(self.held_out.unconstrained, tallies)
        return replace(self.held_out, tallies=tallies, baselines=baselines)

    def _with_new_heads(self, features: Rows) -> tuple[PlainHeads, HeldOut]:
        """Fit a plain probe for each task on the features [rows, dim], and return the probes with their answers.

        The sample of these features is held only here, so that no two baselines' samples are in memory at once.
        """
        sample = {split: Embedded(rows, features[rows]) for split, (rows, _) in self.ours.items()}
        heads = {task.name: task.fit_plain(sample[Split.TRAIN], sample[Split.VAL]) for task in self.probing.tasks}
        return heads, self._answers(heads, sample[Split.TEST].x, self._tallies(sample))

    def _answers(self, heads: PlainHeads, x: Matrix, tallies: Tallies) -> HeldOut:
        """Return the answers that these heads give for the test rows' embeddings x [n, dim]."""
        return self.held_out.answered({task: head.probabilities(x) for task, head in heads.items()}, tallies)

    def _tallies(self, embedded: Embeddings) -> Tallies:
        """Return each task's tallies for the robustness index and the tied heads. Without two groups there are none."""
        data = self.probing.data
        tallies = self.probing.tallies(embedded[Split.TEST])
        if not tallies:
            return tallies
        for task in self.probing.tasks:
            parts = []
            for split in Split:
                # `task.labels` holds only the labels that fitting may use, and so none of the test rows'.
                labels = data.tasks[task.name] if split is Split.TEST else task.labels
                parts.append((embedded[split].with_labels(labels), data.groups.codes[embedded[split].rows]))
            tallies[task.name]["tied_accuracy"] = tied_tally(parts, len(task.labels.names), len(data.groups.names))
        return tallies


def stored_heads_answers(stored: Model, data: Dataset, test: Embedded) -> dict[str, Floats]:
    """Return a stored model's probabilities for the test rows of another dataset, from its encoder's output for them.

    Only tasks that have the same name and the same classes in both are answered.
    """
    heads = stored.find(Heads) or Heads({}, {})
    answers = {}
    for task, labels in data.tasks.items():
        classes = heads.classes.get(task, ())
        if set(classes) == set(labels.names):
            scores, _ = heads.heads[task].answer(stored.after_encoder(test.x))
            columns = [classes.index(name) for name in labels.names]
            answers[task] = np.ascontiguousarray(scores[:, columns])
    return answers


def harm_warnings(held_out: HeldOut, aim: str) -> list[str]:
    """Return a warning for each task whose plain probe is detectably worse in the metric `aim` than before training."""
    metric = METRICS[aim]
    if "untouched" not in held_out.baselines:
        return []
    lines = []
    for task in held_out.labels:
        after = held_out.scores(task, unconstrained=task in held_out.unconstrained).metrics[aim]
        before = held_out.baselines["untouched"].scores(task).metrics[aim]
        if difference(aim, [after], [before]).verdict == "worse":
            change = f"from {metric.number(before.value or 0)}% to {metric.number(after.value or 0)}%"
            text = (
                f"Training lowered the {metric.title} on {task} ({change}). If that is no price that you mean to pay "
                "for a smaller gap, keep the untouched network, or lower the learning rate or hide.strength."
            )
            lines.append(warning("worse-than-untouched", text))
    return lines
