"""The stages of a run, in order."""

import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ccl_dist import distributed
from ccl_dist.config import Config, flat_settings
from ccl_dist.console import log, log_to
from ccl_dist.data.summary import short_form, summarise
from ccl_dist.errors import UserError
from ccl_dist.pipeline import results
from ccl_dist.pipeline.assembly import Parts, assemble, batch_plan, open_feed
from ccl_dist.pipeline.online_probe import online_probe
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.training import recalibration
from ccl_dist.training.feed import Feed
from ccl_dist.training.loop import Trainer
from ccl_dist.training.runtime import Runtime, leave_group, start_runtime
from ccl_dist.training.stopping import Stopped, StopRequest


def execute(config: Config, stop: StopRequest) -> None:
    folder = RunFolder(config.folder)
    with start_runtime(config) as runtime, ExitStack() as held:
        is_main, ranks = distributed.is_main(), distributed.world_size()
        distributed.on_main(lambda: folder.check(config))
        parts = distributed.together(lambda: assemble(config))
        distributed.together(lambda: _refuse_unlike_ranks(config, parts))
        runtime.refuse_empty_ranks(parts.plan.smallest_batch)
        if distributed.on_main(lambda: held.enter_context(_claim(folder, config, parts))):
            log.info("%s is already finished.", folder.path)
            leave_group()
        else:
            feed = distributed.together(lambda: open_feed(config, parts, runtime.device))
            setting = results.setting(runtime, feed)
            log.info(
                "%s on %d rank(s), device %s (%s, %d thread(s) each), %s, loader %s, %s batches, %s steps",
                *(config.method, ranks, runtime.device.type, runtime.hardware, setting["threads"]),
                *(runtime.precision, feed.loader.name, config.train.batches, f"{parts.steps:,}"),
            )
            started = time.monotonic()
            _train(config, runtime, parts, feed, stop)
            log.info("Trained in %.1f s; evaluating", time.monotonic() - started)
            embedded = results.embed_splits(config, parts.manifest, parts.encoder.to(runtime.device), feed)
            leave_group()
            if is_main:
                model = results.trained_model(config, parts, embedded)
                results.finish(config, parts.manifest, model, embedded, parts.steps, setting, _cautions(parts))
        if is_main:
            results.present(folder, config)


def _train(config: Config, runtime: Runtime, parts: Parts, feed: Feed, stop: StopRequest) -> None:
    if parts.objective is None:
        return
    trainer = Trainer(config, runtime, parts.objective, feed, parts.plan)
    trainer.train(stop, online_probe(config, parts, feed) if config.eval.every else None)
    if config.train.batches == "one-group":
        mixed = feed.batches(batch_plan(config, parts.manifest, mixed=True), 0, recalibration.BATCHES)
        recalibration.recalibrate(parts.encoder, mixed, runtime.device)


def _cautions(parts: Parts) -> list[str]:
    if parts.objective and parts.objective.stage < len(parts.objective.stages) - 1:
        return ["train.max_steps ended the run before its last stage, so these are not the method's own results."]
    return []


def _refuse_unlike_ranks(config: Config, parts: Parts) -> None:
    own = {key: value for key, value in flat_settings(config).items() if key not in HARMLESS or key == "out"}
    first, *others = distributed.all_objects(own | parts.fingerprints)
    if unlike := sorted({key for other in others for key in first if other.get(key) != first[key]}):
        raise UserError(
            f"The processes of this job differ in {', '.join(unlike)}, so they cannot be ranks of one run. Give them "
            "one command and the same files, or start separate runs as separate jobs."
        )


@contextmanager
def _claim(folder: RunFolder, config: Config, parts: Parts) -> Iterator[bool]:
    """Hold the folder, and record how the run ends. Yields whether it is finished already."""
    with folder.locked():
        folder.check(config, parts.fingerprints)
        if folder.is_done(config):
            yield True
            return
        if (saved := folder.saved_step()) > parts.steps:
            raise UserError(f"{folder.path} is already at step {saved:,}, past {parts.steps:,}. Choose another `out`.")
        folder.begin(config, step=saved, total=parts.steps, fingerprints=parts.fingerprints)
        with log_to(folder.path / "log.txt"):
            try:
                folder.write("data.json", summary := summarise(parts.manifest))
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
