"""Probe a finished run again, for another label or attribute or with other probe settings."""

from pathlib import Path
from typing import Any

from ccl_dist.config import with_overrides
from ccl_dist.config.methods import METHODS
from ccl_dist.console import log, log_to
from ccl_dist.data.manifest import build_manifest
from ccl_dist.data.summary import short_form, summarise
from ccl_dist.errors import UserError
from ccl_dist.evaluation.assessment import refuse_unassessable
from ccl_dist.export.bundle import Bundle
from ccl_dist.pipeline import results
from ccl_dist.pipeline.assembly import Parts, batch_plan, open_feed
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.storage import slug
from ccl_dist.training.runtime import start_runtime

QUESTIONS = (
    "eval.",
    "data.label",
    "data.positive",
    "data.sensitive",
    "data.on_missing_sensitive",
    "data.missing",
    "data.not_missing",
)


def probe_again(path: Path, settings: dict[str, Any]) -> RunFolder:
    """The results go to a run folder of their own, by default under `path`/evals, and the run stays as it is."""
    source = RunFolder.finished_at(path)
    for key in settings:
        if not (key in HARMLESS or key.startswith(QUESTIONS)) or key in ("model.weights", "data.sensitive_as_input"):
            raise UserError(f"{key} would need training again. `ccl eval` takes eval.*, data.label and data.sensitive.")
    if "eval.label_fraction" in settings and METHODS[source.config().method].uses_labels:
        raise UserError(f"The encoder in {path} has already seen its labels. Train again with eval.label_fraction.")
    name = slug(",".join(f"{key}={value}" for key, value in sorted(settings.items())) or "again")
    forgotten = {"data.positive": None} if "data.label" in settings else {}
    config = with_overrides(source.config(), {"out": path / "evals" / name, "eval.every": None} | forgotten | settings)
    folder, status, bundle = RunFolder(config.folder), source.status(), Bundle.read(path)
    if folder.exists() and not folder.status().get("probes"):
        raise UserError(f"{folder.path} holds a trained run, whose results would be lost. Choose another `out`.")
    if not folder.exists():
        folder.check(config)

    # Another attribute may drop other rows, so the data is compared as the run itself read it.
    preprocessing = bundle.description.preprocessing
    moved = with_overrides(source.config(), {key: value for key, value in settings.items() if key in HARMLESS})
    manifest = build_manifest(moved.data, preprocessing)
    if any(manifest.fingerprints[part] != status["fingerprints"][part] for part in ("inputs", "split")):
        raise UserError(f"The data is not what {path} was trained on, so test rows may have been seen. Restore it.")
    if config.data != moved.data:
        manifest = build_manifest(config.data, preprocessing)
    refuse_unassessable(manifest, config)
    known = status["fingerprints"] | manifest.fingerprints
    with start_runtime(config) as runtime, folder.locked(), log_to(folder.path / "log.txt"):
        folder.begin(config, probes=str(path.absolute()), total=status["total"], fingerprints=known)
        folder.write("data.json", summary := summarise(manifest))
        log.info("%s", short_form(summary))
        parts = Parts(manifest, bundle.encoder, None, batch_plan(config, manifest), 0, known, bundle.backbone)
        feed = open_feed(config, parts, runtime.device)
        embedded = results.embed_splits(config, manifest, bundle.encoder.to(runtime.device), feed)
        results.finish(config, manifest, bundle, embedded, status["total"], status["provenance"])
        results.present(folder, config)
    return folder
