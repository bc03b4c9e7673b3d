"""From a fitted model to the files of a finished run."""

import shlex
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.config import Config
from ccl_dist.core.console import log
from ccl_dist.core.errors import warning
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import fingerprint, remembered, write_csv
from ccl_dist.data.loader import DataLoader, embed, rows_at_a_time
from ccl_dist.metrics.leakage import ATTACKED_ROWS
from ccl_dist.metrics.scored import Embedded
from ccl_dist.model.files import write_stages
from ccl_dist.report.results import run_summary
from ccl_dist.runs.trackers import Trackers, final_logs, write_final_board
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components
from ccl_dist.training.fit import Fitted
from ccl_dist.training.probing import measure_leakage

ATTACKERS_VERSION = 2  # part of the cache's key; raise it when an attacker changes
ATTACKED_SIDE = 16


def finish(components: Components, fitted: Fitted, steps: int, made: dict[str, Any], trackers: Trackers) -> None:
    """Score the model and write the results. The run counts as finished only once all of them are on disk."""
    config, objective, folder = components.config, components.objective, RunFolder(components.config.folder)
    metrics, scored = components.task.assess(fitted.model, fitted.embedded)
    if metrics["leakage"]:
        metrics["input_leakage"] = _input_leakage(components, fitted.loader)
    if objective and objective.phase < len(objective.schedule) - 1:
        text = "train.max_steps ended the run before its last phase, so these are not the method's own results."
        metrics["flags"].append(warning("cut-short", text))
    folder.write_arrays(scored.arrays_file, scored.to_arrays())
    write_csv(folder.path / scored.lines_file, scored.header, scored.lines())
    write_stages(fitted.model.stages, folder.path)
    header = {"method": config.method, "seed": config.seed, "steps": steps}
    header |= {key: made[key] for key in ("world_size", "loader")}
    rows = {split.name.lower(): len(components.data.rows(split)) for split in Split}
    folder.write("metrics.json", header | {"rows": rows} | metrics)
    write_final_board(config, steps, logs := final_logs(metrics), scored)
    trackers.write(steps, logs)
    folder.update(state="finished", step=steps, provenance=made)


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


def _input_leakage(components: Components, loader: DataLoader) -> dict[str, Any]:
    """What the attackers find in the inputs themselves. Runs on equal data share it."""
    data, config = components.data, components.config

    def inputs(split: Split) -> Embedded:
        rows = data.rows(split)
        rows = rows if split is Split.TEST else np.sort(np.random.default_rng(0).permutation(rows)[:ATTACKED_ROWS])
        return Embedded(rows, embed(_Flattened(), loader, rows, rows_at_a_time(config.train)))

    backbone = components.backbone if components.has_frozen_backbone else None
    features = backbone and (components.weights_checksum, asdict(backbone.encoder.spec))
    key = fingerprint(ATTACKERS_VERSION, data.fingerprints, data.ids, data.inputs.shape, features)
    return remembered(config.data.cache / "leakage" / f"{key}.json", lambda: measure_leakage(data, *map(inputs, Split)))


class _Flattened(nn.Module):
    """Rows as they are, and images averaged down to a size at which ten attackers are affordable."""

    def forward(self, x: Tensor) -> Tensor:
        return (F.adaptive_avg_pool2d(x, min(ATTACKED_SIDE, x.shape[-1])) if x.ndim == 4 else x).flatten(1)
