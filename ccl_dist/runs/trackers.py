"""Where a run's curves and final metrics go: TensorBoard, Weights & Biases and MLflow."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np
import torch

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import RUNTIME_ONLY, flat_settings
from ccl_dist.core.console import log
from ccl_dist.core.errors import Stopped, UserError
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import inert, slug
from ccl_dist.methods.term import Logs
from ccl_dist.metrics.scored import Assignments, HeldOut
from ccl_dist.training.loop import Callback, StepOutput, Trainer

GRID_IMAGES = 8
"""How many images of the first batch TensorBoard shows."""
FINAL_SUFFIX = ".final"
"""Ends the name of the event file with a run's final metrics."""
MAX_PROJECTED_NUMBERS = 200_000
"""The most numbers, rows times dimensions, that TensorBoard's plot of the embeddings gets. They are stored as text."""


class _WandbRun:
    """A run's entry in Weights & Biases. With a `run_id`, that entry is continued."""

    def __init__(self, config: Config, run_id: str | None, settings: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _plain(config.name)),
            name=config.folder.name,
            id=run_id,
            resume="allow",
            dir=None if "WANDB_DIR" in os.environ else config.folder,
        )
        self._run.config.update(settings, allow_val_change=True)
        self.id: str = self._run.id

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values, step=step)

    def finish(self, ending: str) -> None:
        self._run.finish(exit_code=0 if ending == "FINISHED" else 1)


class _MlflowRun:
    """A run's entry in MLflow. With a `run_id`, that entry is continued."""

    def __init__(self, config: Config, run_id: str | None, settings: dict[str, Any]) -> None:
        import mlflow

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _plain(config.name))
        tags = json.loads(os.environ.get("MLFLOW_TAGS", "null"))
        experiment = mlflow.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else mlflow.create_experiment(name, tags=tags)
        run = mlflow.start_run(
            run_id=os.environ.get("MLFLOW_RUN_ID", run_id),
            experiment_id=experiment_id,
            run_name=config.folder.name,
            tags=tags,
        )
        mlflow.log_params(settings)
        self.id: str = run.info.run_id

    def log(self, values: dict[str, float], step: int) -> None:
        import mlflow

        mlflow.log_metrics(values, step=step)

    def finish(self, ending: str) -> None:
        import mlflow

        mlflow.end_run(ending)


class Trackers:
    """The services that rank 0 logs to. One that fails in the middle of a run is dropped, and the run goes on."""

    def __init__(self) -> None:
        self.open: dict[str, _WandbRun | _MlflowRun] = {}

    def write(self, step: int, logs: Logs) -> None:
        # MLflow takes few characters in a name, and a task or group may have any.
        values = {"/".join(map(_plain, name.split("/"))): float(value) for name, value in logs.items()}
        for service, tracker in list(self.open.items()):
            try:
                tracker.log(values, step)
            except Exception as error:  # each client has its own exceptions
                log.warning("%s failed at step %s, and gets no more of this run: %s", service, step, error)
                del self.open[service]


@contextmanager
def tracking(config: Config) -> Iterator[Trackers]:
    """Open the services of `train.trackers`, and tell them at the end how the run ended.

    A run that resumes with the same settings continues its entry in each service.
    """
    folder = RunFolder(config.folder)
    trackers = Trackers()
    settings = {key: value for key, value in flat_settings(config).items() if key not in RUNTIME_ONLY}
    ids = folder.status().get("trackers", {})  # the id of the run's entry in each service
    ending = "FINISHED"  # in MLflow's words: FINISHED, KILLED or FAILED
    try:
        for service in dict.fromkeys(config.train.trackers):
            trackers.open[service] = _start(service, config, ids.get(service), settings)
            ids[service] = trackers.open[service].id
            folder.update(trackers=ids)
        yield trackers
    except BaseException as error:
        ending = "KILLED" if isinstance(error, Stopped) else "FAILED"
        raise
    finally:
        for tracker in trackers.open.values():
            with suppress(Exception):
                tracker.finish(ending)


def refuse_absent_trackers(config: Config) -> None:
    for name in config.train.trackers:
        if not find_spec(name):
            raise UserError(
                f"train.trackers names {name}, which is not installed. Run: pip install {name}", code="not-installed"
            )


def _start(service: str, config: Config, run_id: str | None, settings: dict[str, Any]) -> _WandbRun | _MlflowRun:
    start = _WandbRun if service == "wandb" else _MlflowRun
    try:
        return start(config, run_id, settings)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{service} could not start ({reason}). Set it up, or set train.trackers=null.", code="tracker-failed"
        ) from error


def _plain(text: str) -> str:
    """Reduce `text` to the characters that every service takes in a name."""
    return slug(text).replace("=", "_").replace(",", "_")


class TensorBoard(Callback):
    """Writes rank 0's logs to TensorBoard, and passes them on to the `trackers`."""

    def __init__(self, folder: Path, config_text: str, trackers: Trackers, shows_images: bool) -> None:
        self._folder = folder
        self._config_text = config_text
        self._trackers = trackers
        self._shows_images = shows_images
        self.kept_bytes: dict[str, int] = {}
        """How much of each event file was written up to the checkpoint that training starts from."""

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint will be taken again, so forget them. `purge_step` tells an open TensorBoard.
        for path in self._folder.glob("events.out.*"):
            os.truncate(path, min(path.stat().st_size, self.kept_bytes.get(path.name, 0)))
        purge_step = trainer.step + 1 if trainer.step else 0
        with SummaryWriter(str(self._folder), purge_step=purge_step) as self._writer:
            if trainer.step == 0:
                self._writer.add_text("config", indent(self._config_text, "    "), global_step=1)
            yield

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        batch = output.batch
        if trainer.step == 1 and batch.unit == "images" and self._shows_images:
            # Each view is [rows, 3, side, side]. Its first images lie side by side, and the views one below the other.
            strips = [torch.cat(list(view[:GRID_IMAGES]), dim=2) for view in batch.views]
            self._writer.add_image("views", torch.cat(strips, dim=1).cpu(), global_step=1)
        if output.logs:
            self.write(trainer.step, output.logs)

    def write(self, step: int, logs: Logs) -> None:
        for name, value in logs.items():
            self._writer.add_scalar(name, value, step)
        self._trackers.write(step, logs)

    def flush(self) -> dict[str, int]:
        """Write out all events so far, and return the size of each event file."""
        self._writer.flush()
        return {path.name: path.stat().st_size for path in self._folder.glob("events.out.*")}


def final_logs(metrics: dict[str, Any]) -> Logs:
    """Flatten the defined values of metrics.json into logs.

    The validation metrics are among them, so that nobody has to choose a setting by the test rows.
    """
    parts = {f"test/{task}": estimates for task, estimates in metrics["tasks"].items()}
    parts |= {f"final_validation/{task}": estimates for task, estimates in metrics["validation"].items()}
    parts |= {name: metrics.get(name, {}) for name in ("leakage", "clustering")}
    return {
        f"{part}/{name}": estimate["value"]
        for part, estimates in parts.items()
        for name, estimate in estimates.items()
        if isinstance(estimate, dict) and isinstance(estimate.get("value"), float)
    }


def write_final_board(config: Config, steps: int, logs: Logs, rows: HeldOut | Assignments) -> None:
    """Give TensorBoard the settings, the final metrics, and a sample of the embeddings for its Projector tab.

    `rows` are the rows that the run was scored on. `rows.embeddings` are of those at the positions `rows.sample`.
    """
    from torch.utils.tensorboard import SummaryWriter
    from torch.utils.tensorboard.summary import hparams

    folder = config.folder / "tensorboard"
    _forget_an_earlier_end(folder)
    settings = {
        key: value if isinstance(value, bool | int | float | str) else str(value)
        for key, value in flat_settings(config).items()
        if key not in RUNTIME_ONLY
    }
    with SummaryWriter(str(folder), filename_suffix=FINAL_SUFFIX) as writer:
        for summary in hparams(settings, logs):  # `add_hparams` would start another run, in a folder of its own
            writer.file_writer.add_summary(summary)
        for name, value in logs.items():
            writer.add_scalar(name, value, steps)
        dim = rows.embeddings.shape[1]
        shown = rows.sample[: max(1, MAX_PROJECTED_NUMBERS // dim)]
        columns = {"group": rows.groups} | {f"label {task}": labels for task, labels in rows.labels.items()}
        # A missing value has the code -1, which picks the last name.
        cells = [np.array([*column.names, "unknown"])[column.codes[shown]] for column in columns.values()]
        lines = [[*columns, "row"], *zip(*cells, rows.source_rows[shown], strict=True)]
        header, *metadata = map(_as_tsv_cells, lines)
        writer.add_embedding(rows.embeddings[: len(shown)], metadata, tag="embedding", metadata_header=header)


def _as_tsv_cells(line: Iterable[Any]) -> list[Any]:
    """Make cells safe for a TSV file: they hold no tab or line break, and a spreadsheet reads none as a formula."""
    return inert([" ".join(str(cell).split()) for cell in line])


def _forget_an_earlier_end(folder: Path) -> None:
    """Delete what `write_final_board` wrote when this run last finished."""
    shutil.rmtree(folder / "00000", ignore_errors=True)  # the files of the Projector tab
    for path in folder.glob(f"events.out.*{FINAL_SUFFIX}"):
        path.unlink()
