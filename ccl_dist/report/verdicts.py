"""The answer to "did it help?", in a sentence for each task and method.

A configuration is the runs that differ only in their seed, and an experiment is the configurations that share their
test rows. A contrast is the differences between two configurations, by metric, and each difference has a verdict such
as "better". `experiment.py` defines these, and which configurations are "selected" or "highlighted".
"""

from collections.abc import Collection, Iterator

from ccl_dist.constraints.bounds import describe_limits
from ccl_dist.metrics.comparison import NO_DIFFERENCE, Difference, difference
from ccl_dist.metrics.leakage import describe_leakage
from ccl_dist.metrics.registry import HEADLINE, METRICS
from ccl_dist.metrics.scored import BASELINES, CLUSTERING
from ccl_dist.report import evidence
from ccl_dist.report.experiment import Configuration, Contrast, Experiment
from ccl_dist.report.results import confidence_of
from ccl_dist.report.tables import main_metrics, selection_note

HEADLINE_GAPS = HEADLINE[1:]
"""The headline metrics without the accuracy."""
GAPS = (*HEADLINE_GAPS, "impact_ratio")
STRENGTH = "hide.strength"


def verdicts(experiment: Experiment) -> list[str]:
    """Return the sentences with which a report opens, the most important one first."""
    lines = _of_clusters(experiment) if experiment.first.config.clusters else _of_probes(experiment)
    if experiment.folds > 1:
        lines.append(
            f"{experiment.folds} folds are pooled, so every row is tested once. A seed is one run on each fold."
        )
    return lines + [f"{note} --select states another rule." for note in selection_note(experiment)]


def tried_hiding(experiment: Experiment) -> bool:
    """Whether any of the methods aims to hide the attribute. A report then puts the leakage before the tasks."""
    return any(configuration.runs[0].config.recipe.hides for configuration in experiment.configurations)


def _of_clusters(experiment: Experiment) -> list[str]:
    """Compare the clusterings, or give the main scores of the first if there is nothing to compare."""
    contrasts = list(experiment.contrasts(CLUSTERING, main_metrics(experiment, CLUSTERING)))
    if contrasts:
        return [_of_contrast(contrast) for contrast in contrasts]
    only = experiment.configurations[0]
    # These say how well the clusters match the label, how evenly they mix the groups, and the gap in confidence.
    values = {name: only.mean(CLUSTERING, name).value for name in ("acc", "balance", "conf_diff")}
    named = ", ".join(f"{name} {_number(name, value)}" for name, value in values.items() if value is not None)
    return [f"{only.label}, with k = {experiment.first.assignments.k}: {named}. For baselines, use `ccl compare`."]


def _of_probes(experiment: Experiment) -> list[str]:
    """Return the sentences on each task and on the leakage, for runs that end in probes and not in clusters."""
    lines = [line for task in experiment.tasks for line in _of_task(experiment, task)]
    if not lines:
        lines = ["No label was given, so no predictions were scored. Add one with `ccl eval RUN data.label=COLUMN`."]
    leaks = _of_leakage(experiment)
    return leaks + lines if tried_hiding(experiment) else lines + leaks


def _of_task(experiment: Experiment, task: str) -> list[str]:
    """Say whether any limits held, and how each method compares with the reference and with its own baselines.

    With nothing to compare, the first configuration is described alone. Any probe on the inputs comes last.
    """
    selected = experiment.selected(task)
    lines = [_of_constraints(configuration, task) for configuration in selected if configuration.constraints(task)]
    contrasts = experiment.contrasts(task, main_metrics(experiment, task))
    comparisons = [f"{task}: {_of_contrast(contrast)}" for contrast in contrasts]
    for configuration in selected:
        if evidence.parts_of(configuration, task):
            comparisons.append(_of_baselines(configuration, task))
    lines += comparisons or [_alone(selected[0], task)]
    return lines + _of_the_inputs(selected, task)


def _of_leakage(experiment: Experiment) -> list[str]:
    """Give each highlighted configuration's certificate and leakage, unless the experiment varies `hide.strength`."""
    if STRENGTH in experiment.varied:
        return []
    metric = experiment.leakage
    lines = []
    for configuration in experiment.highlighted():
        certificate = configuration.runs[0].metrics.get("certificate")
        if certificate:
            lines.append(f"{configuration.label}, first seed: {certificate['statement']}")
        worst = configuration.mean(task="", metric=metric)  # leakage belongs to no task
        of_inputs = configuration.mean(task="", metric=metric, part="inputs")
        if worst.value is not None:
            description = describe_leakage(worst, of_inputs if of_inputs.value else None, metric=metric)
            lines.append(f"{configuration.label}: {description}")
    return lines


def _of_the_inputs(configurations: list[Configuration], task: str) -> list[str]:
    """Give the accuracy of a probe on the encoder's inputs, from the first configuration that has measured it.

    Beside the accuracy on the embedding, it shows what the embedding has cost.
    """
    for configuration in configurations:
        accuracy = configuration.mean(task, "accuracy", "inputs").value
        if accuracy:
            return [f"{task}: the same probe on the inputs themselves is {accuracy:.1%} accurate."]
    return []


def _of_contrast(contrast: Contrast) -> str:
    findings = _findings(contrast.differences)
    return f"{contrast.ours.label} against {contrast.reference.label}: {findings} ({_scope(contrast.seeds)})."


def _of_baselines(configuration: Configuration, task: str) -> str:
    """Compare a configuration with its baselines, such as the untouched network and LEACE.

    To stay short, all comparisons but the first name only the detectable differences.
    """
    sentences: list[str] = []
    for pairing in evidence.pairings(configuration, task):
        named = {
            METRICS[metric].title: change
            for metric, change in pairing.differences.items()
            if change.verdict in ("better", "worse") or not sentences
        }
        findings = _findings(named) or NO_DIFFERENCE
        head = BASELINES.get(pairing.ours, "new head")
        sentences.append(f"The {head} against {pairing.against}: {findings}.")
    subject = f"Predicting {task} with a classifier (a head) after {configuration.label}"
    return f"{subject} ({_scope(len(configuration.runs))}). {' '.join(sentences)}"


def _findings(differences: dict[str, Difference]) -> str:
    """List the metrics by their verdict, as in "better on dp, eo; no detectable difference in accuracy"."""
    findings = []
    for verdict in ("better", "worse", NO_DIFFERENCE, "not meaningful", "undefined"):
        metrics = [metric for metric, change in differences.items() if change.verdict == verdict]
        if metrics:
            preposition = "in" if verdict == NO_DIFFERENCE else "on"
            findings.append(f"{verdict} {preposition} {', '.join(metrics)}")
    return "; ".join(findings)


def _scope(seeds: int) -> str:
    """Say how many seeds a finding rests on."""
    return f"{seeds} seeds" if seeds > 1 else "one seed, so the luck of the seed is not covered"


def _alone(only: Configuration, task: str) -> str:
    """Describe a configuration that has nothing but the majority class to be compared with."""
    accuracy = only.mean(task, "accuracy")
    majority = only.mean(task, "majority_accuracy").value or 0
    beats = "beats" if (accuracy.low or 0) > majority else "does not clearly beat"
    # A gap is detectable if the low end of its interval is above 0.
    detectable_gaps = ", ".join(metric for metric in HEADLINE_GAPS if only.mean(task, metric).low)
    if not only.runs[0].config.data.sensitive:
        finding = "No attribute was given, so there are no gaps."
    elif only.is_degenerate(task) or any(only.mean(task, metric).value is None for metric in HEADLINE):
        finding = "Its gaps cannot be trusted; see the warnings."
    elif detectable_gaps:
        finding = f"The groups differ detectably in {detectable_gaps}."
    else:
        finding = "No gap between the groups is detectable."
    return (
        f"{task}: {only.label} is {accuracy.value or 0:.1%} accurate, which {beats} the majority class "
        f"({majority:.1%}). {finding} To learn whether the method helped, use `ccl compare`."
    )


def _of_constraints(configuration: Configuration, task: str) -> str:
    """Say whether the fairness limits held on the test rows, what they cost, and what else they moved."""
    by_seed = [seed.constraints(task) for seed in configuration.by_seed()]
    limits = by_seed[0]["limits"]
    confidence = confidence_of(by_seed[0])
    promise = f"certified at {100 * confidence:g}% confidence" if confidence else "with no confidence"

    seeds_met = sum(constraints["met_on_test"] for constraints in by_seed)
    if seeds_met == 0:
        outcome = "missed"
    elif seeds_met == len(by_seed):
        outcome = "met"
    else:
        outcome = f"met by {seeds_met} of {len(by_seed)} seeds"
    measured = ", ".join(f"{name} {METRICS[name].interval(configuration.mean(task, name))}" for name in limits)
    if configuration.settings["eval.budget_groups"] == "each":  # the limits, unlike these figures, are per attribute
        measured += " over the attributes' combinations"

    line = f"the limits ({describe_limits(limits)}), {promise}, were {outcome} on the test rows"
    return " ".join(
        [f"{task}: with method {configuration.label}, {line} ({measured}).", *_effects(configuration, task, limits)]
    )


def _effects(configuration: Configuration, task: str, limits: Collection[str]) -> Iterator[str]:
    """Yield sentences on how the constrained head differs from the plain probe, a head under no limits.

    The metrics in `limits` are always named, and so is the aim, which is the accuracy or the balanced accuracy. Other
    gaps are named only if they moved detectably.
    """
    runs = configuration.runs
    # The plain probe's metrics with their bootstrap draws, for each seed that has stored its predictions.
    plain = [
        run.held_out.scores(task, unconstrained=True).metrics for run in runs if task in run.held_out.unconstrained
    ]
    intended = []
    others = []
    for name in dict.fromkeys([*limits, configuration.aim, *GAPS]):
        before = configuration.mean(task, name, "unconstrained").value
        after = configuration.mean(task, name).value
        if before is None or after is None:
            continue
        change = f"from {_number(name, before)} to {_number(name, after)}"
        if name in limits or name == configuration.aim:
            intended.append(f"{METRICS[name].title} {change}")
        elif len(plain) == len(runs):  # a paired difference needs every seed
            moved = difference(name, [run.resampled[task][name] for run in runs], [seed[name] for seed in plain])
            if moved.verdict in ("better", "worse"):
                direction = "rose" if after > before else "fell"
                others.append(f"{name} {direction} {change}")
    if intended:
        yield f"The limits took {' and '.join(intended)}."
    if others:
        yield f"Among the gaps that have no limit, {' and '.join(others)}."


def _number(metric: str, value: float) -> str:
    unit = "%" if METRICS[metric].in_per_cent else ""
    return METRICS[metric].number(value) + unit
