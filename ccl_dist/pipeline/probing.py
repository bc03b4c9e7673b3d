"""Probe a finished run again, for another label or attribute or with other probe settings."""

from pathlib import Path
from typing import Any

from ccl_dist import plugins
from ccl_dist.config import Config, with_overrides
from ccl_dist.console import log, log_to
from ccl_dist.data.manifest import Manifest, build_manifest
from ccl_dist.data.summary import short_form, summarise
from ccl_dist.errors import UserError
from ccl_dist.fitting.goals import goal_of
from ccl_dist.fitting.parts import Parts
from ccl_dist.pipeline import results
from ccl_dist.pipeline.assembly import WEIGHTS, open_feed
from ccl_dist.pipeline.ranks import start_runtime
from ccl_dist.pipeline.trackers import refuse_absent_trackers, tracking
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.stages.model import Model, load
from ccl_dist.stages.tables import TableColumns
from ccl_dist.storage import slug

QUESTIONS = (
    "eval.",
    "data.label",
    "data.positive",
    "data.sensitive",
    "data.on_missing_sensitive",
    "data.missing",
    "data.not_missing",
)


def probe_again(path: Path, settings: dict[str, Any], trust_code: bool = False) -> RunFolder:
    """The results go to a run folder of their own, by default under `path`/evals, and the run stays as it is."""
    source = RunFolder.finished_at(path)
    config, status = _config(source, settings), source.status()
    refuse_absent_trackers(config)
    plugins.refuse_untrusted(config.data.source, trust_code)
    folder, model = RunFolder(config.folder), load(path, trust_code=trust_code)
    if folder.exists() and not folder.status().get("probes"):
        raise UserError(f"{folder.path} holds a trained run, whose results would be lost. Choose another `out`.")
    if not folder.exists():
        folder.check(config)

    data = _read_data(source, model, config, settings)
    known = status["fingerprints"] | data.fingerprints
    goal = goal_of(data, config.recipe)
    parts = Parts(data, config.recipe, goal, model.backbone, model.encoder, None, known.get(WEIGHTS))
    with start_runtime(config.train, folder.path) as runtime, folder.locked(), log_to(folder.path / "log.txt"):
        folder.begin(config, probes=str(path.absolute()), total=status["total"], fingerprints=known)
        folder.write("data.json", summary := summarise(data, config.data))
        log.info("%s", short_form(summary))
        feed = open_feed(config, parts, runtime.device)
        embedded, inputs = parts.embed(feed), results.input_leakage(config, parts, feed)
        parts.network.cpu()
        model = goal.refit(model, embedded)
        with tracking(config) as trackers:
            results.finish(config, data, model, embedded, status["total"], status["provenance"], inputs, trackers)
        results.present(folder, config)
    return folder


def _config(source: RunFolder, settings: dict[str, Any]) -> Config:
    for key in settings:
        if not (key in HARMLESS or key.startswith(QUESTIONS)) or key in ("model.weights", "data.sensitive_as_input"):
            raise UserError(f"{key} would need training again. `ccl eval` takes eval.*, data.label and data.sensitive.")
    if "eval.label_fraction" in settings and source.config().may_see_labels:
        raise UserError(
            f"The encoder in {source.path} may have already seen its labels. Train again with eval.label_fraction."
        )
    name = slug(",".join(f"{key}={value}" for key, value in sorted(settings.items())) or "again")
    defaults = {"out": source.path / "evals" / name, "eval.every": None}
    if "data.label" in settings:
        defaults["data.positive"] = None
    return with_overrides(source.config(), defaults | settings)


def _read_data(source: RunFolder, model: Model, config: Config, settings: dict[str, Any]) -> Manifest:
    """Another attribute may drop other rows, so the data is first compared as the run itself read it."""
    preprocessing = columns.preprocessing if (columns := model.find(TableColumns)) else None
    moved = with_overrides(source.config(), {key: value for key, value in settings.items() if key in HARMLESS})
    data, stored = build_manifest(source.as_first_read(moved.data), preprocessing), source.status()["fingerprints"]
    if any(data.fingerprints[part] != stored[part] for part in ("inputs", "split")):
        raise UserError(
            f"The data is not what {source.path} was trained on, so test rows may have been seen. Restore it."
        )
    return data if config.data == moved.data else build_manifest(source.as_first_read(config.data), preprocessing)
