"""A run, start to end: the steps of `fit`, on any number of ranks and around a run folder."""

import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from ccl_dist import distributed
from ccl_dist.config import Config, dump_config, flat_settings
from ccl_dist.console import log, log_to
from ccl_dist.data.summary import short_form, summarise
from ccl_dist.errors import Stopped, UserError
from ccl_dist.fitting.parts import Parts
from ccl_dist.pipeline import results
from ccl_dist.pipeline.assembly import assemble, fingerprints, open_feed
from ccl_dist.pipeline.hooks import Checkpoints, Signals, Status, TensorBoard, Validation
from ccl_dist.pipeline.online_probe import online_probe
from ccl_dist.pipeline.ranks import leave_group, refuse_empty_ranks, start_runtime
from ccl_dist.pipeline.trackers import Trackers, tracking
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.stages.stored import is_intact
from ccl_dist.training.feed import Feed
from ccl_dist.training.hooks import Hook, ProgressBar
from ccl_dist.training.runtime import Runtime
from ccl_dist.training.stopping import StopRequest


def execute(config: Config, stop: StopRequest) -> None:
    folder = RunFolder(config.folder)
    with start_runtime(config.train, folder.path) as runtime, ExitStack() as held:
        is_main = distributed.is_main()
        distributed.on_main(lambda: folder.check(config))
        parts = distributed.together(lambda: assemble(config))
        distributed.together(lambda: _refuse_unlike_ranks(config, parts))
        distributed.together(lambda: refuse_empty_ranks(parts))
        precision = distributed.together(lambda: parts.precision(runtime.device))
        if distributed.on_main(lambda: held.enter_context(_claim(folder, config, parts))):
            log.info("%s is already finished.", folder.path)
            leave_group()
        else:
            trackers = distributed.together(lambda: held.enter_context(tracking(config)) if is_main else Trackers())
            _fit(config, parts, runtime, precision, stop, trackers)
        if is_main:
            results.present(folder, config)


def _fit(config: Config, parts: Parts, runtime: Runtime, precision: str, stop: StopRequest, trackers: Trackers) -> None:
    feed = open_feed(config, parts, runtime.device)
    made = results.provenance(runtime, precision, feed)
    log.info(
        "{method} on {world_size} rank(s), device {device} ({hardware}, {threads} thread(s) each), {precision}, loader "
        "{loader}, {batches} batches, {steps:,} steps".format(
            method=config.method, batches=config.train.batches, steps=parts.steps, **made
        )
    )
    started = time.monotonic()
    is_main = distributed.is_main()
    with stop.deferred():  # a rank that stopped alone would leave the others waiting for it
        parts.train(feed, runtime, _hooks(config, parts, feed, stop, trackers))
        log.info("Trained in %.1f s; evaluating", time.monotonic() - started)
        feed = replace(feed, stop_if_asked=Signals(stop).stop_if_asked)
        embedded, inputs = parts.embed(feed), results.input_leakage(config, parts, feed)
        leave_group()
    if is_main:
        Signals(stop).stop_if_asked()
        model = parts.model(embedded)
        results.finish(config, parts.data, model, embedded, parts.steps, made, inputs, trackers, _cautions(parts))


def _hooks(config: Config, parts: Parts, feed: Feed, stop: StopRequest, trackers: Trackers) -> list[Hook]:
    """Checkpoints come last, so that they cover what the others have written at their step."""
    folder = RunFolder(config.folder)
    board = TensorBoard(folder.path / "tensorboard", dump_config(config), trackers)
    hooks: list[Hook] = [Signals(stop)]
    if distributed.is_main():
        hooks += [board, ProgressBar(), Status(folder)]
    if config.eval.every:
        hooks.append(Validation(online_probe(parts, feed), config.eval.every, board))
    return [*hooks, Checkpoints(folder, board, stop)]


def _cautions(parts: Parts) -> list[str]:
    if parts.objective and parts.objective.period < len(parts.objective.schedule) - 1:
        return ["train.max_steps ended the run before its last stage, so these are not the method's own results."]
    return []


def _refuse_unlike_ranks(config: Config, parts: Parts) -> None:
    own = {key: value for key, value in flat_settings(config).items() if key not in HARMLESS or key == "out"}
    first, *others = distributed.all_objects(own | fingerprints(parts))
    if unlike := sorted({key for other in others for key in first | other if other.get(key) != first.get(key)}):
        raise UserError(
            f"The processes of this job differ in {', '.join(unlike)}, so they cannot be ranks of one run. Give them "
            "one command and the same files, or start separate runs as separate jobs."
        )


@contextmanager
def _claim(folder: RunFolder, config: Config, parts: Parts) -> Iterator[bool]:
    """Hold the folder, and record how the run ends. Yields whether it is finished already."""
    with folder.locked():
        folder.check(config, fingerprints(parts))
        if folder.is_done(config):
            if is_intact(folder.path):
                yield True
                return
            log.warning(
                "The model in %s is damaged. It is made again, from the checkpoint if there is one.", folder.path
            )
        if (saved := folder.saved_step()) > parts.steps:
            raise UserError(f"{folder.path} is already at step {saved:,}, past {parts.steps:,}. Choose another `out`.")
        folder.begin(config, step=saved, total=parts.steps, fingerprints=fingerprints(parts))
        with log_to(folder.path / "log.txt"):
            try:
                folder.write("data.json", summary := summarise(parts.data, config.data))
                log.info("%s", short_form(summary))
                for warning in summary["warnings"]:
                    log.warning("%s", warning)
                yield False
            except BaseException as error:
                _record_failure(folder, error)
                raise


def _record_failure(folder: RunFolder, error: BaseException) -> None:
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
