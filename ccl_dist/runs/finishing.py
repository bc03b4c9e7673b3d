"""Scores a fitted model, and writes the files of a finished run.

The scored rows are a `HeldOut`, the test rows with the heads' answers, or for a clustering the `Assignments` of all
rows. `components.task` is the kind of run, `Probing` or `Clustering`. Any other task is a label to predict.
"""

import shlex
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import Config
from ccl_dist.core.console import log
from ccl_dist.core.errors import warning
from ccl_dist.core.layers import Eraser
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import fingerprint, remembered, write_csv
from ccl_dist.data.dataset import Dataset, ImageInputs
from ccl_dist.data.loader import DataLoader, embed, rows_at_a_time
from ccl_dist.metrics.intervals import as_dicts
from ccl_dist.metrics.leakage import ATTACKED_ROWS
from ccl_dist.metrics.scored import Assignments, Embedded, HeldOut
from ccl_dist.model.files import write_stages
from ccl_dist.model.model import Model
from ccl_dist.report.run_text import run_summary
from ccl_dist.runs.callbacks import probed_rows
from ccl_dist.runs.trackers import Trackers, final_logs, write_final_board
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components
from ccl_dist.training.evidence import Evidence, fit_leace, harm_warnings, stored_heads_answers
from ccl_dist.training.fit import Fitted
from ccl_dist.training.probing import Probing, measure_leakage

ATTACKERS_VERSION = 2  # part of the cache's key; raise it when an attacker changes
ATTACKED_SIDE = 16
"""Images are averaged down to this side, in pixels, before the attackers get them as inputs."""
LEACE_FILE = "leace.safetensors"


@dataclass(frozen=True)
class Inherited:
    """What an evaluation by `ccl eval` takes over from the run that trained its encoder."""

    leace: Eraser | None = None
    """The LEACE baseline that the run fitted, if it stored one."""
    has_same_rows: bool = True
    """Whether the training rows and their groups are the encoder's own. Only then can a missing LEACE be fitted."""
    model: Model | None = None
    """The stored model, if its heads are to be scored on another dataset."""


def finish(
    components: Components,
    fitted: Fitted,
    steps: int,
    made: dict[str, Any],
    trackers: Trackers,
    inherited: Inherited = Inherited(),
) -> None:
    """Score the model and write the results. The run counts as finished only once all of them are on disk.

    `made` is the record of the hardware, versions and command, which the `Provenance` callback keeps.
    """
    config = components.config
    data = components.data
    folder = RunFolder(config.folder)
    metrics, scored = _score(components, fitted, inherited)

    folder.write_arrays(scored.arrays_file, scored.to_arrays())
    write_csv(folder.path / scored.lines_file, scored.header, scored.lines())
    if isinstance(data.inputs, ImageInputs) and not config.clusters:
        _write_split(data, folder)
    write_stages(fitted.model.stages, folder.path)
    header = {"method": folder.method_title(), "seed": config.seed, "steps": steps}
    header |= {key: made[key] for key in ("world_size", "loader")}
    rows = {split.name.lower(): len(data.rows(split)) for split in Split}
    if isinstance(scored, HeldOut):
        rows["test"] = len(scored.source_rows)  # a large set of images is tested on a sample
    folder.write("metrics.json", header | {"rows": rows} | metrics)
    logs = final_logs(metrics) | _last_points(components, fitted)
    write_final_board(config, steps, logs, scored)
    trackers.write(steps, logs)
    folder.update(state="finished", step=steps, provenance=made)
    if fitted.kept:
        fitted.kept.remove()


def _score(
    components: Components, fitted: Fitted, inherited: Inherited
) -> tuple[dict[str, Any], HeldOut | Assignments]:
    """Return the run's metrics, with all comparisons that apply to it, and the rows that were scored."""
    config = components.config
    objective = components.objective
    metrics, scored = components.task.assess(fitted.model, fitted.embedded)
    if isinstance(scored, HeldOut):
        scored = _with_baselines(components, fitted, scored, inherited)
        _add_robustness_and_baselines(metrics, scored, config)
    if metrics["leakage"]:
        metrics["input_leakage"] = _input_leakage(components, fitted.loader, fitted.embedded[Split.TEST].rows)
    takes_vectors = len(components.networks.input_shape) == 1  # a table's rows, or a frozen backbone's features
    if isinstance(components.task, Probing) and config.recipe.hides and takes_vectors:
        metrics["on_inputs"] = _on_inputs(components, fitted)
    if objective and objective.phase < len(objective.phases.schedule) - 1:
        text = "train.max_steps ended the run before its last phase, so these are not the method's own results."
        metrics["flags"].append(warning("cut-short", text))
    return metrics, scored


def _with_baselines(components: Components, fitted: Fitted, held_out: HeldOut, inherited: Inherited) -> HeldOut:
    """Return `held_out` with the answers of the baselines that apply, to compare with the run's own.

    They are those of the untouched network, also after LEACE, whose eraser is written to the run's folder. On another
    dataset, the stored model's heads are a baseline too.
    """
    data = components.data
    if fitted.untouched is not None:
        leace = inherited.leace
        if not leace and inherited.has_same_rows:
            leace = fit_leace(data, fitted.untouched)
        if leace:
            RunFolder(components.config.folder).write_arrays(LEACE_FILE, asdict(leace))
        ours = {split: Embedded(rows, fitted.model.after_encoder(x)) for split, (rows, x) in fitted.embedded.items()}
        evidence = Evidence(cast(Probing, components.task), held_out, ours)
        held_out = evidence.with_baselines(fitted.untouched, leace, components.networks.keeps_feature_space)
    if inherited.model:
        answers = stored_heads_answers(inherited.model, data, fitted.embedded[Split.TEST])
        for task in sorted(inherited.model.tasks.keys() - answers.keys()):
            log.info(
                "The stored head for %s is not scored: this dataset has no such label with the same classes.", task
            )
        if answers:
            baselines = held_out.baselines | {"stored_heads": held_out.answered(answers, tallies={})}
            held_out = replace(held_out, baselines=baselines)
    return held_out


def _add_robustness_and_baselines(metrics: dict[str, Any], held_out: HeldOut, config: Config) -> None:
    """Add to `metrics`, in place, each task's robustness, and any baselines' metrics with the warnings of harm."""
    for task, task_metrics in metrics["tasks"].items():
        task_metrics |= as_dicts(held_out.robustness(task))
    if held_out.baselines:
        metrics["baselines"] = held_out.baseline_metrics()
        metrics["harm"] = harm_warnings(held_out, config.eval.aim)


def _write_split(data: Dataset, folder: RunFolder) -> None:
    """Write split.csv, so that other tools can fit and score heads on the same rows."""
    names = {split: split.name.lower() for split in Split}
    lines = ((row, names[split]) for row, split in zip(data.source_rows, data.split, strict=True) if split in names)
    write_csv(folder.path / "split.csv", ["row", "split"], lines)


def _last_points(components: Components, fitted: Fitted) -> dict[str, float]:
    """Return the last point of each of the online probe's curves, on the same sample as the points before it."""
    if not isinstance(components.task, Probing) or not components.objective or components.config.eval.every == 0:
        return {}
    sample = probed_rows(components)
    parts = {split: fitted.embedded[split] for split in (Split.TRAIN, Split.VAL)}
    train, val = (part.where(np.isin(part.rows, sample[split])) for split, part in parts.items())
    return components.task.curves(train, val)


def present(folder: RunFolder, config: Config) -> None:
    """Write the report if it is wanted, and print the metrics and what to open next."""
    report = folder.path / "report.html"
    if config.eval.report and not report.exists():
        from ccl_dist.report.writing import write_report

        write_report([folder], folder.path, extras=False)
    log.info("\n%s\n", run_summary(folder.read("metrics.json")))
    log.info("Open next: %s", report if report.exists() else folder.path / "metrics.json")
    if (folder.path / "tensorboard").exists():
        log.info("Curves:    tensorboard --logdir %s", shlex.quote(str(folder.path)))


def _input_leakage(components: Components, loader: DataLoader, test: Ints) -> dict[str, Any]:
    """Measure what the attackers find in the inputs themselves. The result is cached for all runs on equal data.

    They learn from a sample of the training and validation rows, and are scored on the rows `test`. Behind a frozen
    backbone, the inputs are its features.
    """
    data = components.data
    config = components.config

    def inputs(split: Split) -> Embedded:
        sample = np.sort(np.random.default_rng(0).permutation(data.rows(split))[:ATTACKED_ROWS])
        rows = test if split is Split.TEST else sample
        return Embedded(rows, embed(_Flattened(), loader, rows, rows_at_a_time(config.train)))

    networks = components.networks
    backbone = (networks.checksum, asdict(networks.first.spec)) if networks.has_frozen_backbone else None
    key = fingerprint(ATTACKERS_VERSION, data.fingerprints, data.ids, data.inputs.shape, backbone, len(test))
    path = config.data.cache / "leakage" / f"{key}.json"
    return remembered(path, lambda: measure_leakage(data, inputs(Split.TRAIN), inputs(Split.VAL), inputs(Split.TEST)))


def _on_inputs(components: Components, fitted: Fitted) -> dict[str, Any]:
    """Score each task with the same kind of probe on the encoder's inputs, which shows what hiding has cost."""
    tasks = cast(Probing, components.task).tasks
    if not tasks:
        return {}

    def inputs(split: Split) -> Embedded:
        rows = fitted.embedded[split].rows
        return Embedded(rows, embed(_Flattened(), fitted.loader, rows, rows_at_a_time(components.config.train)))

    train, val, test = map(inputs, Split)
    probes = {task.name: task.fit_plain(train, val) for task in tasks}
    return {
        task.name: as_dicts(task.score(test.rows, probes[task.name].probabilities(test.x)).metrics) for task in tasks
    }


class _Flattened(nn.Module):
    """Passes rows on as they are, and averages images down to a size at which ten attackers are affordable."""

    def forward(self, x: Tensor) -> Tensor:
        """[n, features] or [n, 3, side, side] -> [n, features]. An image's features are its remaining pixels."""
        if x.ndim == 4:
            x = F.adaptive_avg_pool2d(x, min(ATTACKED_SIDE, x.shape[-1]))
        return x.flatten(1)
