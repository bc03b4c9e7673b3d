"""From a trained encoder to the files of a finished run."""

import datetime
import shlex
import sys
from typing import Any

import numpy as np
import torch

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.console import log
from ccl_dist.data.manifest import Features, Manifest
from ccl_dist.data.splits import Split
from ccl_dist.errors import RunError
from ccl_dist.evaluation.assessment import Embedded, assess, rows_to_embed
from ccl_dist.evaluation.figures import run_summary
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.export.bundle import Bundle, Description
from ccl_dist.machine import versions
from ccl_dist.models.encoders import Encoder
from ccl_dist.runs import RunFolder
from ccl_dist.training.embedding import embed
from ccl_dist.training.feed import Feed
from ccl_dist.training.runtime import Runtime


def setting(runtime: Runtime, feed: Feed) -> dict[str, Any]:
    """Where and with what a run was made."""
    return {
        "world_size": distributed.world_size(),
        "loader": feed.loader.name,
        "device": runtime.device.type,
        "hardware": runtime.hardware,
        "threads": torch.get_num_threads(),
        "precision": runtime.precision,
        "versions": versions(),
        "command": shlex.join(sys.argv),
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


def embed_splits(config: Config, manifest: Manifest, encoder: Encoder, feed: Feed) -> dict[Split, Embedded]:
    chosen = rows_to_embed(manifest, config, config.eval.max_rows)
    batch_size = max(config.train.batch_size, 64)
    return {split: Embedded(rows, embed(encoder, feed, rows, batch_size)) for split, rows in chosen.items()}


def finish(
    config: Config,
    manifest: Manifest,
    encoder: Encoder,
    embedded: dict[Split, Embedded],
    steps: int,
    setting: dict[str, Any],
) -> None:
    """Fit the probes and write the results. The run counts as finished only once all of them are on disk."""
    if not all(np.isfinite(part.x.sum(dtype=float)) for part in embedded.values()):
        raise RunError("The encoder's output is not finite: training diverged. Lower train.lr, with a new `out`.")
    folder, assessment = RunFolder(config.folder), assess(embedded, manifest, config)
    preprocessing = manifest.inputs.preprocessing if isinstance(manifest.inputs, Features) else None
    description = Description(
        encoder=encoder.spec,
        preprocessing=preprocessing,
        decode_size=None if preprocessing else config.data.stored_size,
        tasks={name: labels.names for name, labels in manifest.tasks.items()},
    )
    probes = {name: task.probe for name, task in assessment.tasks.items()}
    Bundle(description, encoder, probes, assessment.eraser).write(folder.path)
    HeldOut.of(assessment, manifest).write(folder)
    header = {"method": config.method, "seed": config.seed, "steps": steps}
    header |= {key: setting[key] for key in ("world_size", "loader")}
    rows = {split.name.lower(): len(manifest.rows(split)) for split in Split}
    folder.write("metrics.json", header | {"rows": rows} | assessment.to_dict())
    folder.update(state="finished", step=steps, provenance=setting)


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
