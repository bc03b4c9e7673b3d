"""From a trained encoder to the files of a finished run."""

import datetime
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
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
from ccl_dist.evaluation.assignments import Assignments
from ccl_dist.evaluation.cluster_scores import cluster_flags
from ccl_dist.evaluation.figures import run_summary
from ccl_dist.evaluation.leakage import collapse_flags
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.export.bundle import Bundle, Description
from ccl_dist.machine import versions
from ccl_dist.models.clusters import ClusterHead
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.layers import Matrix
from ccl_dist.pipeline.assembly import Parts
from ccl_dist.runs import RunFolder
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Feed
from ccl_dist.training.objectives import Objective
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
    everything = {Split.TRAIN: manifest.rows(Split.TRAIN)}
    chosen = everything if config.clusters else rows_to_embed(manifest, config, config.eval.max_rows)
    batch_size = rows_at_a_time(config.train)
    return {split: Embedded(rows, embed(encoder, feed, rows, batch_size)) for split, rows in chosen.items()}


def cluster_head(config: Config, objective: Objective | None, embedded: dict[Split, Embedded]) -> ClusterHead | None:
    if not config.clusters:
        return None
    projector, centres = objective.cluster_space() if objective else (torch.nn.Sequential(), None)
    cluster = config.cluster
    return ClusterHead.of(projector, centres, embedded[Split.TRAIN].x, cluster.k or 0, cluster.temperature, config.seed)


def finish(
    config: Config,
    manifest: Manifest,
    model: Bundle,
    embedded: dict[Split, Embedded],
    steps: int,
    setting: dict[str, Any],
    cautions: Sequence[str] = (),
) -> None:
    """Score the model and write the results. The run counts as finished only once all of them are on disk."""
    if not all(np.isfinite(part.x.sum(dtype=float)) for part in embedded.values()):
        raise RunError("The encoder's output is not finite: training diverged. Lower train.lr, with a new `out`.")
    folder = RunFolder(config.folder)
    if model.clusters:
        figures = _assign(folder, model.clusters, embedded[Split.TRAIN].x, manifest)
    else:
        assessment = assess(embedded, manifest, config)
        HeldOut.of(assessment, manifest).write(folder)
        tasks = {name: labels.names for name, labels in manifest.tasks.items()}
        probes = {name: task.probe for name, task in assessment.tasks.items()}
        description = model.description.model_copy(update={"tasks": tasks})
        model = replace(model, description=description, probes=probes, eraser=assessment.eraser)
        figures = assessment.to_dict()
    figures["flags"] += cautions
    model.write(folder.path)
    header = {"method": config.method, "seed": config.seed, "steps": steps}
    header |= {key: setting[key] for key in ("world_size", "loader")}
    rows = {split.name.lower(): len(manifest.rows(split)) for split in Split}
    folder.write("metrics.json", header | {"rows": rows} | figures)
    folder.update(state="finished", step=steps, provenance=setting)


def trained_model(config: Config, parts: Parts, embedded: dict[Split, Embedded]) -> Bundle:
    """The model as training leaves it, without probes."""
    inputs = parts.manifest.inputs
    preprocessing = inputs.preprocessing if isinstance(inputs, Features) else None
    size = config.data.image_size if parts.backbone else config.data.stored_size
    description = Description(
        encoder=parts.encoder.spec,
        backbone=parts.backbone.encoder.spec if parts.backbone else None,
        preprocessing=preprocessing,
        decode_size=None if preprocessing else size,
        tasks={},
    )
    return Bundle(description, parts.encoder, parts.backbone, clusters=cluster_head(config, parts.objective, embedded))


def _assign(folder: RunFolder, head: ClusterHead, x: Matrix, manifest: Manifest) -> dict[str, Any]:
    assignments = Assignments.of(head, x, manifest)
    assignments.write(folder)
    scores = {name: estimate.to_dict() for name, estimate in assignments.scores().items()}
    counts = dict(zip(manifest.groups.names, assignments.counts().T.tolist(), strict=True))
    flags = collapse_flags(x[assignments.sample]) + cluster_flags(assignments.clusters, assignments.k)
    return {"clustering": scores | {"counts": counts}, "tasks": {}, "validation": {}, "leakage": {}, "flags": flags}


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
