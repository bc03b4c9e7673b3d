"""What TensorBoard gets when a run ends: its figures, its settings and a sample of its embeddings."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from ccl_dist.config import Config, flat_settings
from ccl_dist.evaluation.assignments import Assignments
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.runs import HARMLESS
from ccl_dist.training.hooks import Readings

SUFFIX = ".final"
MAX_PROJECTED_NUMBERS = 200_000  # they are stored as text


def final_readings(metrics: dict[str, Any]) -> Readings:
    """The defined figures of metrics.json. Validation's are there so that nobody has to choose by the test rows."""
    parts = {f"test/{task}": figures for task, figures in metrics["tasks"].items()}
    parts |= {f"final_validation/{task}": figures for task, figures in metrics["validation"].items()}
    parts |= {name: metrics.get(name, {}) for name in ("leakage", "clustering")}
    return {
        f"{part}/{name}": figure["value"]
        for part, figures in parts.items()
        for name, figure in figures.items()
        if isinstance(figure, dict) and isinstance(figure.get("value"), float)
    }


def write_final_board(config: Config, steps: int, readings: Readings, rows: HeldOut | Assignments) -> None:
    from torch.utils.tensorboard import SummaryWriter
    from torch.utils.tensorboard.summary import hparams

    folder = config.folder / "tensorboard"
    _forget_an_earlier_end(folder)
    settings = {
        key: value if isinstance(value, bool | int | float | str) else str(value)
        for key, value in flat_settings(config).items()
        if key not in HARMLESS
    }
    with SummaryWriter(str(folder), filename_suffix=SUFFIX) as writer:
        for summary in hparams(settings, readings):  # `add_hparams` would start another run, in a folder of its own
            writer.file_writer.add_summary(summary)
        for name, value in readings.items():
            writer.add_scalar(name, value, steps)
        shown = rows.sample[: max(1, MAX_PROJECTED_NUMBERS // rows.embeddings.shape[1])]
        columns = {"group": rows.groups} | {f"label {task}": labels for task, labels in rows.labels.items()}
        cells = [np.array([*each.names, "unknown"])[each.codes[shown]] for each in columns.values()]
        metadata = list(zip(*cells, rows.source_rows[shown], strict=True))
        writer.add_embedding(
            rows.embeddings[: len(shown)], metadata, tag="embedding", metadata_header=[*columns, "row"]
        )


def _forget_an_earlier_end(folder: Path) -> None:
    shutil.rmtree(folder / "00000", ignore_errors=True)  # the projector's files
    for path in folder.glob(f"events.out.*{SUFFIX}"):
        path.unlink()
