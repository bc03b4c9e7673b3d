"""`ccl eval`: probe a finished run again, for another label or attribute or with other probe settings."""

from pathlib import Path
from typing import Any, cast

from ccl_dist.core import plugins
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import RUNTIME_ONLY, with_overrides
from ccl_dist.core.console import log, log_to
from ccl_dist.core.errors import UserError
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import slug
from ccl_dist.data.sources import load_dataset
from ccl_dist.model.inputs import TableColumns
from ccl_dist.model.model import Model, load
from ccl_dist.runs.finishing import finish, present
from ccl_dist.runs.ranks import start_runtime
from ccl_dist.runs.trackers import refuse_absent_trackers, tracking
from ccl_dist.tables.dataset import Dataset
from ccl_dist.tables.summary import short_form, summarise
from ccl_dist.training.components import WEIGHTS, reassemble
from ccl_dist.training.fit import Fitted, fit

_DATA_KEYS = "label positive keep sensitive continuous skew on_missing_sensitive missing not_missing".split()
CHANGEABLE = ("eval.", *(f"data.{key}" for key in _DATA_KEYS))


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

    if folder.is_finished() and "eval.confidence" not in settings and (earlier := folder.config().eval).limits:
        config = with_overrides(config, {"eval.confidence": earlier.confidence})
    data = _read_data(source, model, config, settings)
    known = status["fingerprints"] | data.fingerprints
    components = reassemble(data, config, model, known.get(WEIGHTS))
    with start_runtime(config.train, folder.path) as runtime:
        fitted = cast(Fitted, fit(components, runtime))  # first, so that a refusal leaves earlier answers alone
        with folder.locked(), log_to(folder.path / "log.txt"):
            folder.begin(config, probes=str(path.absolute()), total=status["total"], fingerprints=known)
            folder.write("data.json", summary := summarise(data))
            log.info("%s", short_form(summary))
            with tracking(config) as trackers:
                finish(components, fitted, status["total"], status["provenance"], trackers)
            present(folder, config)
    return folder


def _config(source: RunFolder, settings: dict[str, Any]) -> Config:
    for key in settings:
        if not (key in RUNTIME_ONLY or key.startswith(CHANGEABLE)) or key in (
            "model.weights",
            "data.sensitive_as_input",
        ):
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


def _read_data(source: RunFolder, model: Model, config: Config, settings: dict[str, Any]) -> Dataset:
    """Another attribute may drop other rows, so the data is first compared as the run itself read it."""
    preprocessing = columns.preprocessing if (columns := model.find(TableColumns)) else None
    moved = with_overrides(source.config(), {key: value for key, value in settings.items() if key in RUNTIME_ONLY})
    data, stored = load_dataset(source.data_as_read(moved.data), preprocessing), source.status()["fingerprints"]
    if any(data.fingerprints[part] != stored[part] for part in ("inputs", "split")):
        raise UserError(
            f"The data is not what {source.path} was trained on, so test rows may have been seen. Restore it."
        )
    if config.data == moved.data:
        return data
    return load_dataset(source.data_as_read(config.data), preprocessing, source.data_as_read(moved.data))
