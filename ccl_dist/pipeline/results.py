"""From a fitted model to the files of a finished run."""

import datetime
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.console import log
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.splits import Split
from ccl_dist.evaluation.figures import run_summary
from ccl_dist.fitting.assessment import assess
from ccl_dist.fitting.embedded import Embeddings
from ccl_dist.fitting.parts import Parts
from ccl_dist.machine import versions
from ccl_dist.pipeline.final_board import final_readings, write_final_board
from ccl_dist.pipeline.input_leakage import InputLeakage
from ccl_dist.pipeline.trackers import Trackers
from ccl_dist.runs import RunFolder
from ccl_dist.stages.model import Model
from ccl_dist.storage import write_csv
from ccl_dist.training.feed import Feed
from ccl_dist.training.runtime import Runtime


def provenance(runtime: Runtime, precision: str, feed: Feed) -> dict[str, Any]:
    """Where and with what a run was made."""
    return {
        "world_size": distributed.world_size(),
        "loader": feed.loader.name,
        "device": runtime.device.type,
        "hardware": runtime.hardware,
        "threads": torch.get_num_threads(),
        "precision": precision,
        "versions": versions(),
        "command": shlex.join(sys.argv),
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


def input_leakage(config: Config, parts: Parts, feed: Feed) -> InputLeakage | None:
    is_wanted = config.eval.leakage and config.data.holds_rows_out
    return InputLeakage(parts, feed, config.data.cache) if is_wanted else None


def finish(
    config: Config,
    data: Manifest,
    model: Model,
    embedded: Embeddings,
    steps: int,
    made: dict[str, Any],
    inputs: InputLeakage | None,
    trackers: Trackers,
    cautions: Sequence[str] = (),
) -> None:
    """Score the model and write the results. The run counts as finished only once all of them are on disk."""
    folder, assessment = RunFolder(config.folder), assess(model, embedded, data, config.eval)
    scored, figures = assessment.rows, assessment.figures
    if inputs:
        figures["input_leakage"] = inputs.figures()
    folder.write_arrays(scored.arrays_file, scored.to_arrays())
    write_csv(folder.path / scored.lines_file, scored.header, scored.lines())
    model.save(folder.path)
    header = {"method": config.method, "seed": config.seed, "steps": steps}
    header |= {key: made[key] for key in ("world_size", "loader")}
    rows = {split.name.lower(): len(data.rows(split)) for split in Split}
    folder.write("metrics.json", header | {"rows": rows} | figures | {"flags": [*figures["flags"], *cautions]})
    write_final_board(config, steps, readings := final_readings(figures), scored)
    trackers.write(steps, readings)
    folder.update(state="finished", step=steps, provenance=made)


def present(folder: RunFolder, config: Config) -> None:
    """Write the report if it is wanted, and print the figures and what to open next."""
    report = folder.path / "report.html"
    if config.eval.report and not report.exists():
        from ccl_dist.reporting.report import write_report

        write_report([folder], folder.path, extras=False)
    log.info("\n%s\n", run_summary(folder.read("metrics.json")))
    log.info("Open next: %s", report if report.exists() else folder.path / "metrics.json")
    if (folder.path / "tensorboard").exists():
        log.info("Curves:    tensorboard --logdir %s", shlex.quote(str(folder.path)))
