"""`ccl eval`: probe a run's encoder again, for another label or attribute, with other probes or on another dataset.

Throughout, `source` is the run or checkpoint that is evaluated, and `settings` are the user's overrides, by dotted key.
`data.source` is something else: it names the reader of a dataset. `LOCATION` has the keys that may lead to other data.
"""

from pathlib import Path
from typing import Any

from ccl_dist.core import migrations, plugins
from ccl_dist.core.config import Config, DataConfig
from ccl_dist.core.config_files import RUNTIME_ONLY, Settings, keys_that_may_change, with_overrides
from ccl_dist.core.console import log, log_to
from ccl_dist.core.errors import UserError
from ccl_dist.core.fields import MayChange
from ccl_dist.core.layers import Eraser
from ccl_dist.core.run_folder import WEIGHTS, RunFolder
from ccl_dist.core.storage import slug
from ccl_dist.data.dataset import Dataset, ImageInputs
from ccl_dist.data.index import FirstRead
from ccl_dist.data.sources import PUBLISHED
from ccl_dist.data.store import ImageStore
from ccl_dist.data.summary import summarise
from ccl_dist.model.heads import Clusters
from ccl_dist.model.model import Model
from ccl_dist.nn import distributed
from ccl_dist.nn.weights import seeded
from ccl_dist.report.data import short_form
from ccl_dist.runs.callbacks import Provenance, Signals
from ccl_dist.runs.finishing import LEACE_FILE, Inherited, finish, present
from ccl_dist.runs.preparation import fill_cache
from ccl_dist.runs.replicas import start_runtime
from ccl_dist.runs.rereading import LOCATION, DataReader, Reread
from ccl_dist.runs.seen import pass_on
from ccl_dist.runs.stopping import stoppable
from ccl_dist.runs.stored import StoredRun
from ccl_dist.runs.trackers import refuse_absent_trackers, tracking
from ccl_dist.training.components import Components, reassemble
from ccl_dist.training.fit import Fitted, fit
from ccl_dist.training.networks import Pretrained, build_networks

OF_THE_MODEL = {f"data.{key}" for key in "image_size pack_size crop image_bits bins sensitive_as_input purpose".split()}
"""The data settings that the encoder depends on, whatever the dataset."""
OF_A_SOURCE = "path sheet file_column worksheet split_column id_column options positive skew".split()
"""The data settings that are reset when `data.source` changes, since they mean nothing to another reader."""


def probe_again(path: Path, settings: Settings, trust_code: bool = False) -> RunFolder:
    """Evaluate the run or checkpoint at `path` with other `settings`, and return the folder of the results.

    The results go to a run folder of their own, by default under the run's evals/, and the run stays as it is. Under a
    launcher, every rank calls this. The ranks share the reading and the embedding, and rank 0 then scores.
    """
    source = StoredRun.at(path)
    config = _checked_config(source, settings, trust_code)
    folder = RunFolder(config.folder)
    status = source.folder.status()
    with (
        stoppable(config.train.max_requeues, lambda: "while evaluating") as stop,
        start_runtime(config.train, folder.path) as runtime,
    ):
        store = ImageStore(config.data, stop.note_progress)
        model = distributed.together(lambda: _model(source, settings, trust_code))
        if source.checkpoint and config.clusters and not model.find(Clusters):
            log.warning("This checkpoint has no centres yet, so the clusters are those of k-means on its output.")

        def components_on(data: Dataset) -> Components:
            checksum = status["fingerprints"].get(WEIGHTS)
            return reassemble(data, config, model, checksum, _untouched(source.folder, data))

        # New images are packed as they are first read. A draft is the dataset as far as it is known before that.
        first_read = FirstRead(lambda draft: fill_cache(components_on(draft), runtime.device, store), store=store)
        reader = DataReader(source.folder, model, first_read)
        moved = _moved(source.folder, settings).data
        reread = distributed.together(lambda: reader.read(asked=config.data, moved=moved, typed=settings.keys()))
        components = distributed.together(lambda: components_on(reread.data))
        provenance = Provenance(components, runtime, is_quiet=True)
        fitted = fit(components, runtime, [provenance, Signals(stop)], store)
        if fitted:  # on rank 0 only. Until here only the cache is written, so a refusal changes no result.
            made = status.get("provenance", provenance.made)
            _write_results(components, fitted, source=source, model=model, reread=reread, made=made)
    return folder


def _checked_config(source: StoredRun, settings: Settings, trust_code: bool) -> Config:
    """Return the evaluation's config, and refuse an `out` that holds anything but an earlier evaluation.

    If that evaluation finished with fairness limits, its `eval.confidence` is kept unless the user gives another.
    """
    config = _config(source, settings)
    refuse_absent_trackers(config)
    plugins.refuse_untrusted(config.data.source, trust_code or "data.source" in settings)
    folder = RunFolder(config.folder)
    if folder.exists() and not folder.status().get("probes"):  # only an evaluation's run.json says what it probes
        raise UserError(
            f"{folder.path} holds a trained run, whose results would be lost. Choose another `out`.",
            code="output-exists",
        )
    if not folder.exists():
        folder.check(config)
    if folder.is_finished() and "eval.confidence" not in settings and folder.config().eval.limits:
        return with_overrides(config, {"eval.confidence": folder.config().eval.confidence})
    return config


def _write_results(
    components: Components, fitted: Fitted, *, source: StoredRun, model: Model, reread: Reread, made: dict[str, Any]
) -> None:
    """Score the new heads, write the evaluation's run folder, and show the results.

    `model` is the stored model, and `fitted` has its encoder with the new heads. `made` is the record of the hardware,
    versions and command: the training's if the run has one, and else this evaluation's.
    """
    config = components.config
    folder = RunFolder(config.folder)
    with folder.locked(), log_to(folder.path / "log.txt"):
        folder.begin(
            config,
            probes=str((source.checkpoint or source.folder.path).absolute()),
            other_data=reread.is_other,
            total=source.step,
            fingerprints=source.folder.status()["fingerprints"] | reread.data.fingerprints,
            first_format=source.folder.first_format(),
        )
        summary = summarise(components.data)
        folder.write("data.json", summary)
        pass_on(source.folder, folder, reread.seen)
        log.info("%s", short_form(summary))
        with tracking(config) as trackers:
            inherited = _inherited(source.folder, model, reread)
            finish(components, fitted, steps=source.step, made=made, trackers=trackers, inherited=inherited)
        present(folder, config)


def _config(source: StoredRun, settings: Settings) -> Config:
    """Apply `settings` to the run's config, and refuse any that would need training again.

    By default, `out` is a folder under the run's evals/ that is named after the settings.
    """
    trained_as = source.folder.config()
    allowed = keys_that_may_change(MayChange.IN_EVAL | MayChange.FREELY) - {"model.weights"}
    for key in settings:
        describes_other_data = LOCATION & settings.keys() and key.startswith("data.") and key not in OF_THE_MODEL
        if key not in allowed and not describes_other_data:
            raise UserError(
                f"{key} would need training again. `ccl eval` takes eval.*, data.label and data.sensitive, and with "
                "data.path the settings of another dataset.",
                code="needs-training",
            )
    if "eval.label_fraction" in settings and trained_as.may_see_labels:
        raise UserError(
            f"The encoder in {source.folder.path} may have already seen its labels. Train again with "
            "eval.label_fraction.",
            code="seen-labels",
        )
    words = [f"step={source.step}"] if source.checkpoint else []
    words += [f"{key}={value}" for key, value in sorted(settings.items())]
    defaults: Settings = {"out": source.folder.path / "evals" / slug(",".join(words) or "again"), "eval.every": None}
    if "data.label" in settings:  # the run's positive class belongs to its own label
        defaults["data.positive"] = None
    return with_overrides(trained_as, defaults | _implied_by_location(trained_as.data, settings) | settings)


def _implied_by_location(trained_on: DataConfig, settings: Settings) -> Settings:
    """Return the settings that follow from a new `data.source`, `data.sheet` or `data.path`.

    Another reader takes none of the first one's settings. A sheet that lay among the images moves with them.
    """
    reader = settings.get("data.source", trained_on.source)
    if "data.source" not in settings and settings.get("data.sheet") and reader in PUBLISHED:  # a built-in dataset
        reader = "images"
    if reader != trained_on.source:
        return {f"data.{key}": None for key in OF_A_SOURCE} | {"data.source": reader}
    path = trained_on.path
    sheets = trained_on.sheet
    if settings.get("data.path") and path and sheets and all(sheet.is_relative_to(path) for sheet in sheets):
        beside = [Path(settings["data.path"]).expanduser() / sheet.relative_to(path) for sheet in sheets]
        return {"data.sheet": beside} if all(sheet.is_file() for sheet in beside) else {}
    return {}


def _moved(run: RunFolder, settings: Settings) -> Config:
    """Return the run's own config, with its files wherever `settings` say that they have moved to.

    Only the `RUNTIME_ONLY` settings are applied: those that change no result, such as paths.
    """
    harmless = {key: value for key, value in settings.items() if key in RUNTIME_ONLY}
    return with_overrides(run.config(), _implied_by_location(run.config().data, harmless) | harmless)


def _model(source: StoredRun, settings: Settings, trust_code: bool) -> Model:
    """Load the run's model. A checkpoint needs the run's own data for that.

    A path in `settings` is taken for the run's own data only if that is gone from where it was.
    """
    trained_as = source.folder.config()
    has_moved = trained_as.data.path is not None and not trained_as.data.path.exists()
    kept = {key: value for key, value in settings.items() if has_moved or key not in LOCATION}
    return source.model(_moved(source.folder, kept), trust_code)


def _untouched(run: RunFolder, data: Dataset) -> Pretrained | None:
    """Return the pretrained network as it was before the run trained it, if it can still be had unchanged.

    The result is also None if there is nothing to compare: for a table, a clustering, or a network that never trained.
    """
    config = run.config()
    checksum = run.status()["fingerprints"].get(WEIGHTS)
    is_frozen = not config.recipe.trains or (config.model.backbone and not config.model.fine_tune)
    if not checksum or is_frozen or config.clusters or not isinstance(data.inputs, ImageInputs):
        return None
    as_published = migrations.reads_networks_as_published(run.first_format())
    try:
        with seeded(config.seed):
            untouched = build_networks(config, data.inputs.shape, len(data.groups.names), as_published).untouched
    except UserError as error:
        log.warning("There is no comparison with the untouched network. %s", error)
        return None
    if untouched and untouched.checksum != checksum:
        log.warning("There is no comparison with the untouched network, whose weights have changed since the run.")
        return None
    return untouched


def _inherited(run: RunFolder, model: Model, reread: Reread) -> Inherited:
    """Collect the baselines that the evaluation takes over from the run: its LEACE, and on other data its heads."""
    status = run.status()
    fingerprints = reread.data.fingerprints
    has_same_rows = all(fingerprints[part] == status["fingerprints"][part] for part in ("split", "groups"))
    # `run` may itself be an evaluation on other data. Its heads have then learnt from rows that are on no record, and
    # that might be among these test rows.
    may_score_heads = reread.is_other and not status.get("other_data")
    return Inherited(
        leace=Eraser(**run.read_arrays(LEACE_FILE)) if (run.path / LEACE_FILE).is_file() else None,
        has_same_rows=has_same_rows and not reread.is_other,
        model=model if may_score_heads else None,
    )
