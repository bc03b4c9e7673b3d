"""Stages on disk: model.json lists them, and safetensors files hold their arrays.

A drop-in is an export in the format of timm or transformers, which that library opens without ccl-dist.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from ccl_dist.core import migrations
from ccl_dist.core.arrays import Arrays, below, prefixed
from ccl_dist.core.errors import UserError
from ccl_dist.core.outputs import atomic_folder
from ccl_dist.core.storage import read_json, sha256, write_bytes, write_json
from ccl_dist.model.heads import Clusters, Codes, EraserStage, Heads, Leading
from ccl_dist.model.inputs import Squares, TableColumns
from ccl_dist.model.networks import BackboneStage, EncoderStage
from ccl_dist.model.stage import Stage, State

STAGES: dict[str, type[Stage]] = {
    stage.kind: stage
    for stage in (TableColumns, Squares, BackboneStage, EncoderStage, Leading, Codes, EraserStage, Heads, Clusters)
}
DESCRIPTION = "model.json"
OWN_FILES = {EncoderStage.kind: "encoder.safetensors", BackboneStage.kind: "backbone.safetensors"}
SHARED_FILE = "probes.safetensors"
"""The file with the arrays of all other stages. An array's name starts with its stage's position."""
FILES = {*OWN_FILES.values(), SHARED_FILE}
ONNX_FILE = "model.onnx"
EXPORTED = {*FILES, DESCRIPTION, ONNX_FILE, "metrics.json", "README.md"}
"""The files that a new export replaces or removes. Any others in its folder are the user's."""
BACKBONE_FOLDER = "backbone"
"""The folder within an export that holds a fine-tuned backbone, as a drop-in."""
DROP_IN_LISTING = "ccl-dist.json"
"""In an export for timm or transformers, the list of the files that we wrote."""


@contextmanager
def new_export(folder: Path) -> Iterator[Path]:
    """Yield a place to write to. It becomes `folder` once it is whole, and keeps any files that the user put there."""
    is_export = _describes_a_model(folder / DESCRIPTION) and not (folder / "run.json").exists()
    if not is_export and _is_occupied(folder):
        raise UserError(
            f"{folder} is neither empty nor an earlier export. Choose another folder.", code="output-exists"
        )
    has_our_backbone = (folder / BACKBONE_FOLDER / DROP_IN_LISTING).is_file()
    replaced = EXPORTED | {BACKBONE_FOLDER} if has_our_backbone else EXPORTED
    with atomic_folder(folder, replaced) as scratch:
        yield scratch


@contextmanager
def new_drop_in(folder: Path) -> Iterator[Path]:
    """Do as `new_export` does, for the format of timm or transformers.

    A model that another program saved is never replaced.
    """
    listing = folder / DROP_IN_LISTING
    if not listing.is_file() and _is_occupied(folder):
        raise UserError(
            f"{folder} is neither empty nor an earlier export in such a format. Choose another folder.",
            code="output-exists",
        )
    earlier = read_json(listing)["files"] if listing.is_file() else []
    with atomic_folder(folder, replaced={*earlier, DROP_IN_LISTING}) as scratch:
        yield scratch
        written = sorted(path.name for path in scratch.iterdir())
        users_own = [name for name in written if name not in earlier and (folder / name).exists()]
        if users_own:
            raise UserError(
                f"{folder / users_own[0]} is in the way, and no export wrote it. Move it.", code="output-exists"
            )
        write_json(scratch / DROP_IN_LISTING, {"files": written})


def _is_occupied(folder: Path) -> bool:
    return folder.exists() and (folder.is_file() or any(folder.iterdir()))


def _describes_a_model(path: Path) -> bool:
    """Whether `path` is a model.json of ours. TensorFlow.js, XGBoost and Keras write files of that name too."""
    try:
        return SHARED_FILE in json.loads(path.read_bytes())["sha256"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def restore(states: Sequence[State], trust_code: bool) -> list[Stage]:
    return [STAGES[state.kind].restore(state, trust_code) for state in states]


def write_stages(stages: Sequence[Stage], folder: Path) -> None:
    """Write the stages' arrays, and then model.json with their settings and the files' checksums."""
    states = [stage.state() for stage in stages]
    files: dict[str, Arrays] = {SHARED_FILE: {}}
    for position, state in enumerate(states):
        if state.kind in OWN_FILES:
            files[OWN_FILES[state.kind]] = state.arrays
        else:
            files[SHARED_FILE] |= prefixed(f"{position}.", state.arrays)
    for name, arrays in files.items():
        write_bytes(folder / name, safetensors.numpy.save(arrays))
    listed = [{"kind": state.kind, "settings": state.settings} for state in states]
    checksums = {name: sha256(folder / name) for name in files}
    write_json(folder / DESCRIPTION, {"stages": listed, "sha256": checksums})


def read_stages(folder: Path, trust_code: bool) -> list[Stage]:
    """Restore the stages that `write_stages` wrote, in this or an earlier format, and verify their checksums."""
    if not (folder / DESCRIPTION).is_file():
        raise UserError(
            f"{folder} has no {DESCRIPTION}. Give an export, or the folder of a finished run.", code="no-model"
        )
    description = read_json(folder / DESCRIPTION)
    try:
        files = _read_files(folder, description["sha256"])
        return restore(_states(description, files), trust_code)
    except UserError:
        raise
    except (SafetensorError, OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The model in {folder} is damaged ({error}). Copy or export it again; for a run, repeat its command.",
            code="damaged-model",
        ) from error


def is_intact(folder: Path) -> bool:
    """Whether the model's files are there, and as they were written."""
    try:
        checksums = json.loads((folder / DESCRIPTION).read_bytes())["sha256"]
        return all(sha256(folder / name) == checksums[name] for name in checksums.keys() & FILES)
    except (OSError, ValueError, KeyError):
        return False


def _read_files(folder: Path, checksums: dict[str, str]) -> dict[str, Arrays]:
    """Return the arrays of each of the model's files, by the file's name. A wrong checksum is an OSError."""
    files = {}
    for name in checksums.keys() & FILES:
        if sha256(folder / name) != checksums[name]:
            raise OSError(f"{name} does not match its checksum")
        files[name] = safetensors.numpy.load_file(folder / name)
    return files


def _states(description: dict[str, Any], files: dict[str, Arrays]) -> list[State]:
    """Pair each stage in `description`, the content of model.json, with its arrays. An earlier format is migrated."""
    stages, shared = migrations.model(description, files[SHARED_FILE])
    states = []
    for position, entry in enumerate(stages):
        kind = entry["kind"]
        arrays = files[OWN_FILES[kind]] if kind in OWN_FILES else below(f"{position}.", shared)
        states.append(State(kind, entry["settings"], arrays))
    return states
