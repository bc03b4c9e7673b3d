"""Weights & Biases and MLflow, through accelerate's trackers. Where they log to is set by their own variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from accelerate.tracking import MLflowTracker, WandBTracker

from ccl_dist.config import Config, flat_settings
from ccl_dist.console import log
from ccl_dist.errors import Stopped, UserError
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.storage import fingerprint, slug
from ccl_dist.training.hooks import Readings


class Trackers:
    """For rank 0. A service that fails in the middle of a run is dropped, and the run goes on."""

    def __init__(self) -> None:
        self.open: dict[str, Any] = {}

    def write(self, step: int, readings: Readings) -> None:
        # MLflow takes few characters in a name, and a task or group may have any.
        named = {"/".join(map(_plain, name.split("/"))): float(value) for name, value in readings.items()}
        for name, tracker in list(self.open.items()):
            try:
                tracker.log(named, step=step)
            except Exception as error:  # each client has its own
                log.warning("%s failed at step %s, and gets no more of this run: %s", name, step, error)
                del self.open[name]


@contextmanager
def tracking(config: Config) -> Iterator[Trackers]:
    """A run that resumes with the same settings continues its entry in each service."""
    folder, trackers = RunFolder(config.folder), Trackers()
    settings = {key: value for key, value in flat_settings(config).items() if key not in HARMLESS}
    earlier = folder.status().get("trackers", {})
    ids = earlier if earlier.get("settings") == fingerprint(settings) else {"settings": fingerprint(settings)}
    ending = "FINISHED"
    try:
        for name in dict.fromkeys(config.train.trackers):
            trackers.open[name], ids[name] = _start(name, config, ids.get(name), settings)
            folder.update(trackers=ids)
        yield trackers
    except BaseException as error:
        ending = "KILLED" if isinstance(error, Stopped) else "FAILED"
        raise
    finally:
        for service, tracker in trackers.open.items():
            with suppress(Exception):
                _finish(service, tracker, ending)


def refuse_absent_trackers(config: Config) -> None:
    for name in config.train.trackers:
        if not find_spec(name):
            raise UserError(f"train.trackers names {name}, which is not installed. Run: pip install {name}")


def _start(name: str, config: Config, run_id: str | None, settings: dict[str, Any]) -> tuple[Any, str]:
    project, title = _plain(config.name), config.folder.name
    if name == "wandb":
        place = {} if "WANDB_DIR" in os.environ else {"dir": config.folder}
        project = os.environ.get("WANDB_PROJECT", project)
        tracker = WandBTracker(project, name=title, id=run_id, resume="allow", **place)
    else:
        tracker = MLflowTracker(project, run_id=run_id, run_name=title)
    try:
        tracker.start()
        tracker.store_init_configuration(settings)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"{name} could not start ({reason}). Set it up, or set train.trackers=null.") from error
    return tracker, tracker.tracker.id if name == "wandb" else tracker.tracker.info.run_id


def _finish(name: str, tracker: Any, ending: str) -> None:
    """accelerate's own `finish` would call every run a success."""
    if name == "wandb":
        tracker.tracker.finish(exit_code=int(ending != "FINISHED"))
    else:
        import mlflow

        mlflow.end_run(ending)


def _plain(text: str) -> str:
    return slug(text).replace("=", "_").replace(",", "_")
