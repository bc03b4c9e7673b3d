"""Runs `fit` on any number of ranks, and keeps its state and results in a run folder.

A run's components are all that `fit` needs: its data, settings, networks and loss. Every rank runs what is passed to
`distributed.together`, and only rank 0 what is passed to `on_main`. Either way, a refusal on one rank ends them all.
"""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import RUNTIME_ONLY, dump_config, flat_settings
from ccl_dist.core.console import log, log_to
from ccl_dist.core.errors import Stopped, UserError
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import Dataset
from ccl_dist.data.index import FirstRead
from ccl_dist.data.store import ImageStore
from ccl_dist.data.summary import summarise
from ccl_dist.model.files import is_intact
from ccl_dist.nn import distributed
from ccl_dist.report.data import short_form
from ccl_dist.runs.callbacks import Checkpoints, OnlineProbe, Provenance, Signals, Status
from ccl_dist.runs.finishing import finish, present
from ccl_dist.runs.gauges import Gauges
from ccl_dist.runs.preparation import Start, components_for, fill_cache, refuse_unless_continuable, start_of
from ccl_dist.runs.replicas import refuse_empty_ranks, start_runtime
from ccl_dist.runs.stopping import StopRequest
from ccl_dist.runs.trackers import TensorBoard, Trackers, tracking
from ccl_dist.training.components import Components
from ccl_dist.training.fit import fit
from ccl_dist.training.loop import Callback, ProgressBar
from ccl_dist.training.memory import naming_what_saves_memory
from ccl_dist.training.runtime import Runtime


def execute(config: Config, stop: StopRequest) -> None:
    """Check the run, train or resume it unless it is finished, and show its results. Every rank calls this."""
    folder = RunFolder(config.folder)
    with start_runtime(config.train, folder.path) as runtime, ExitStack() as held:
        is_main = distributed.is_main()  # asked at once, since every rank is alone after it has left the group
        ranks = distributed.world_size()
        distributed.on_main(lambda: folder.check(config))
        store = ImageStore(config.data, stop.note_progress)
        start = distributed.together(lambda: _start(config, runtime, store))
        components = start.components
        distributed.together(lambda: _refuse_unlike_ranks(config, components))
        distributed.together(lambda: _refuse_unfit(components, runtime))

        is_finished = distributed.on_main(lambda: held.enter_context(_claim(folder, config, start)))
        if is_finished:
            log.info("%s is already finished.", folder.path)
            runtime.leave()
        else:
            trackers = distributed.together(lambda: held.enter_context(tracking(config)) if is_main else Trackers())
            provenance = Provenance(components, runtime)
            with naming_what_saves_memory(config, ranks):
                fitted = fit(components, runtime, [provenance, *_callbacks(components, stop, trackers)], store)
            if fitted:  # only rank 0 gets the model
                finish(components, fitted, components.steps, provenance.made, trackers)
        if is_main:
            present(folder, config)


def _start(config: Config, runtime: Runtime, store: ImageStore) -> Start:
    """Load the data, and build the run's components.

    New images are packed as they are first read, but not before the settings have been checked on a draft of the
    dataset, which is the dataset as far as it is known without reading them.
    """

    def prepare(draft: Dataset) -> None:
        components = components_for(draft, config)
        _refuse_unfit(components, runtime)
        fill_cache(components, runtime.device, store)

    is_done = RunFolder(config.folder).is_done(config)
    return start_of(config, FirstRead(prepare=None if is_done else prepare, store=store))


def _refuse_unfit(components: Components, runtime: Runtime) -> None:
    """Refuse a batch size or a precision that these ranks and this device cannot run."""
    refuse_empty_ranks(components)
    components.precision(runtime.device)  # called only for the error that it may raise


def _callbacks(components: Components, stop: StopRequest, trackers: Trackers) -> list[Callback]:
    """List this rank's callbacks. Checkpoints come last, so that they cover what the others wrote at their step."""
    folder = RunFolder(components.config.folder)
    shows_images = components.config.eval.show_images
    board = TensorBoard(folder.path / "tensorboard", dump_config(components.config), trackers, shows_images)
    callbacks: list[Callback] = [Signals(stop), Gauges()]
    if distributed.is_main():
        callbacks += [board, ProgressBar(), Status(folder)]
    if components.config.eval.every != 0 and not components.config.clusters:
        callbacks.append(OnlineProbe(components, board))
    return [*callbacks, Checkpoints(folder, board, stop)]


def _refuse_unlike_ranks(config: Config, components: Components) -> None:
    """Refuse ranks whose settings or data differ from rank 0's."""
    # The `RUNTIME_ONLY` settings change no result, so they may differ. But all ranks must mean the same folder.
    settings = {key: value for key, value in flat_settings(config).items() if key not in RUNTIME_ONLY or key == "out"}
    first, *others = distributed.all_objects(settings | components.fingerprints)
    unlike = {key for other in others for key in first | other if other.get(key) != first.get(key)}
    if unlike:
        raise UserError(
            f"The processes of this job differ in {', '.join(sorted(unlike))}, so they cannot be ranks of one run. "
            "Give them one command and the same files, or start separate runs as separate jobs.",
            code="ranks-differ",
        )


@contextmanager
def _claim(folder: RunFolder, config: Config, start: Start) -> Iterator[bool]:
    """Lock the folder, yield whether the run is finished already, and record any failure of the run in the folder.

    Unless it is finished, the run is first marked as running, and gets its log, data.json and record of seen rows.
    """
    components = start.components
    with folder.locked():
        folder.check(config, components.fingerprints)
        if folder.is_done(config):
            if is_intact(folder.path):
                yield True
                return
            log.warning(
                "The model in %s is damaged. It is made again, from the checkpoint if there is one.", folder.path
            )
        refuse_unless_continuable(components)
        folder.begin(config, step=folder.saved_step(), total=components.steps, fingerprints=components.fingerprints)
        with log_to(folder.path / "log.txt"):
            try:
                summary = summarise(components.data)
                folder.write("data.json", summary)
                start.seen().write(folder)
                log.info("%s", short_form(summary))
                for line in summary["warnings"]:
                    log.warning("%s", line)
                yield False
            except BaseException as error:
                _record_failure(folder, error)
                raise


def _record_failure(folder: RunFolder, error: BaseException) -> None:
    """Mark an unfinished run as stopped or as failed. A failure's traceback goes into the run's log."""
    with suppress(OSError):  # a full disk must not hide the first error
        if folder.is_finished():
            return
        if isinstance(error, Stopped):
            folder.update(state="stopped")
            return
        line = f"{type(error).__name__}: {error}".splitlines()[0]
        folder.update(state="failed", error=line)
        with (folder.path / "log.txt").open("a", encoding="utf-8") as file:
            traceback.print_exception(error, file=file)
