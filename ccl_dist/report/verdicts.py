"""The answer to "did it help?", in a sentence for each task and method."""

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

GAPS = (*HEADLINE[1:], "impact_ratio")
DIAL = "hide.strength"


def verdicts(experiment: Experiment) -> list[str]:
    lines = _of_clusters(experiment) if experiment.first.config.clusters else _of_probes(experiment)
    if experiment.folds > 1:
        lines.append(
            f"{experiment.folds} folds are pooled, so every row is tested once. A seed is one run on each fold."
        )
    return lines + [f"{note} --select states another rule." for note in selection_note(experiment)]


def tried_hiding(experiment: Experiment) -> bool:
    """How well that went then comes first."""
    return any(each.runs[0].config.recipe.hides for each in experiment.configurations)


def _of_clusters(experiment: Experiment) -> list[str]:
    if lines := [*map(_of_contrast, experiment.contrasts(CLUSTERING, main_metrics(experiment, CLUSTERING)))]:
        return lines
    only = experiment.configurations[0]
    values = {name: only.mean(CLUSTERING, name).value for name in ("acc", "balance", "conf_diff")}
    named = ", ".join(f"{name} {_number(name, value)}" for name, value in values.items() if value is not None)
    return [f"{only.label}, with k = {experiment.first.assignments.k}: {named}. For baselines, use `ccl compare`."]


def _of_probes(experiment: Experiment) -> list[str]:
    lines, leaks = [], []
    for task in experiment.tasks:
        lines += [_of_constraints(each, task) for each in experiment.selected(task) if each.constraints(task)]
        contrasts = experiment.contrasts(task, main_metrics(experiment, task))
        compared = [f"{task}: {_of_contrast(each)}" for each in contrasts]
        compared += [_of_baselines(each, task) for each in experiment.selected(task) if evidence.parts_of(each, task)]
        lines += compared or [_alone(experiment.selected(task)[0], task)]
        lines += _of_the_inputs(experiment.selected(task), task)
    lines = lines or [
        "No label was given, so no predictions were scored. Add one with `ccl eval RUN data.label=COLUMN`."
    ]
    for each in [] if DIAL in experiment.varied else experiment.highlighted():
        worst, inputs = each.mean("", experiment.leakage), each.mean("", experiment.leakage, "inputs")
        if certificate := each.runs[0].metrics.get("certificate"):
            leaks.append(f"{each.label}, first seed: {certificate['statement']}")
        if worst.value is not None:
            leaks.append(
                f"{each.label}: {describe_leakage(worst, inputs if inputs.value else None, metric=experiment.leakage)}"
            )
    return leaks + lines if tried_hiding(experiment) else lines + leaks


def _of_the_inputs(configurations: list[Configuration], task: str) -> list[str]:
    """An embedding's cost shows beside the accuracy of the same probe on the inputs."""
    found = (each.mean(task, "accuracy", "inputs").value for each in configurations)
    accuracy = next(filter(None, found), None)
    return [f"{task}: the same probe on the inputs themselves is {accuracy:.1%} accurate."] if accuracy else []


def _of_contrast(contrast: Contrast) -> str:
    findings = _findings(contrast.differences)
    return f"{contrast.ours.label} against {contrast.reference.label}: {findings} ({_scope(contrast.seeds)})."


def _of_baselines(configuration: Configuration, task: str) -> str:
    """Only what differs detectably is named, since there are several comparisons."""
    sentences = []
    for pairing in evidence.pairings(configuration, task):
        detected = {name: each for name, each in pairing.differences.items() if each.verdict in ("better", "worse")}
        findings = _findings({METRICS[name].title: each for name, each in detected.items()}) or NO_DIFFERENCE
        head = BASELINES.get(pairing.ours, "new head")
        sentences.append(f"Its {head} against {pairing.against}: {findings}.")
    return f"{task}, {configuration.label} ({_scope(len(configuration.runs))}). {' '.join(sentences)}"


def _findings(differences: dict[str, Difference]) -> str:
    findings = []
    for finding in ("better", "worse", NO_DIFFERENCE, "not meaningful", "undefined"):
        if metrics := [metric for metric, each in differences.items() if each.verdict == finding]:
            findings.append(f"{finding} {'in' if finding == NO_DIFFERENCE else 'on'} {', '.join(metrics)}")
    return "; ".join(findings)


def _scope(seeds: int) -> str:
    return f"{seeds} seeds" if seeds > 1 else "one seed, so the luck of the seed is not covered"


def _alone(only: Configuration, task: str) -> str:
    accuracy, majority = only.mean(task, "accuracy"), only.mean(task, "majority_accuracy").value or 0
    beats = "beats" if (accuracy.low or 0) > majority else "does not clearly beat"
    gaps = ", ".join(metric for metric in HEADLINE[1:] if only.mean(task, metric).low)
    finding = f"The groups differ detectably in {gaps}." if gaps else "No gap between the groups is detectable."
    if not only.runs[0].config.data.sensitive:
        finding = "No attribute was given, so there are no gaps."
    elif only.is_degenerate(task) or any(only.mean(task, metric).value is None for metric in HEADLINE):
        finding = "Its gaps cannot be trusted; see the warnings."
    return (
        f"{task}: {only.label} is {accuracy.value or 0:.1%} accurate, which {beats} the majority class "
        f"({majority:.1%}). {finding} To learn whether the method helped, use `ccl compare`."
    )


def _of_constraints(configuration: Configuration, task: str) -> str:
    """Whether they held, what they cost, and what else they moved."""
    by_seed = [seed.constraints(task) for seed in configuration.by_seed()]
    limits, met = by_seed[0]["limits"], sum(each["met_on_test"] for each in by_seed)
    confidence = confidence_of(by_seed[0])
    promise = f"certified at {100 * confidence:g}% confidence" if confidence else "with no confidence"
    outcome = {0: "missed", len(by_seed): "met"}.get(met, f"met by {met} of {len(by_seed)} seeds")
    found = ", ".join(f"{name} {METRICS[name].interval(configuration.mean(task, name))}" for name in limits)
    found += " over the attributes' combinations" * (configuration.settings["eval.budget_groups"] == "each")
    line = f"the limits of {configuration.label}, {describe_limits(limits)} {promise}, were {outcome} on the test rows"
    return " ".join([f"{task}: {line} ({found}).", *_effects(configuration, task, limits)])


def _effects(configuration: Configuration, task: str, limits: Collection[str]) -> Iterator[str]:
    """Against the plain probe on the same encoder. The aim and the limited gaps always, other gaps if they moved."""
    runs, intended, others = configuration.runs, [], []
    plain = [
        run.held_out.scores(task, unconstrained=True).metrics for run in runs if task in run.held_out.unconstrained
    ]
    for name in dict.fromkeys([*limits, configuration.aim, *GAPS]):
        before, after = configuration.mean(task, name, "unconstrained").value, configuration.mean(task, name).value
        if before is None or after is None:
            continue
        change = f"from {_number(name, before)} to {_number(name, after)}"
        if name in limits or name == configuration.aim:
            intended.append(f"{METRICS[name].title} {change}")
        elif len(plain) == len(runs):
            moved = difference(name, [run.resampled[task][name] for run in runs], [each[name] for each in plain])
            if moved.verdict in ("better", "worse"):
                others.append(f"{name} {'rose' if after > before else 'fell'} {change}")
    if intended:
        yield f"They took {' and '.join(intended)}."
    if others:
        yield f"Outside the limits, {' and '.join(others)}."


def _number(metric: str, value: float) -> str:
    return METRICS[metric].number(value) + "%" * METRICS[metric].in_per_cent
