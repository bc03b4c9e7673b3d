"""Stages on disk: model.json lists them, and safetensors files hold their arrays."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from ccl_dist.errors import UserError
from ccl_dist.stages.clusters import Clusters
from ccl_dist.stages.eraser import EraserStage
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.images import CentreSquares
from ccl_dist.stages.networks import BackboneStage, EncoderStage
from ccl_dist.stages.stage import Arrays, Stage, State, below
from ccl_dist.stages.tables import TableColumns
from ccl_dist.storage import read_json, sha256, write_bytes, write_json

STAGES: dict[str, type[Stage]] = {
    stage.kind: stage
    for stage in (TableColumns, CentreSquares, BackboneStage, EncoderStage, EraserStage, Heads, Clusters)
}
FORMAT = 2
DESCRIPTION = "model.json"
OWN_FILES = {EncoderStage.kind: "encoder.safetensors", BackboneStage.kind: "backbone.safetensors"}
SHARED_FILE = "probes.safetensors"
"""For the other stages. An array's name starts with its stage's position."""
FILES = {*OWN_FILES.values(), SHARED_FILE}


def restore(states: Sequence[State], trust_code: bool) -> list[Stage]:
    return [STAGES[state.kind].restore(state, trust_code) for state in states]


def write_stages(stages: Sequence[Stage], folder: Path) -> None:
    states = [stage.state() for stage in stages]
    files: dict[str, Arrays] = {SHARED_FILE: {}}
    for position, state in enumerate(states):
        if state.kind in OWN_FILES:
            files[OWN_FILES[state.kind]] = state.arrays
        else:
            files[SHARED_FILE] |= {f"{position}.{name}": array for name, array in state.arrays.items()}
    for name, arrays in files.items():
        write_bytes(folder / name, safetensors.numpy.save(arrays))
    listed = [{"kind": state.kind, "settings": state.settings} for state in states]
    checksums = {name: sha256(folder / name) for name in files}
    write_json(folder / DESCRIPTION, {"format": FORMAT, "stages": listed, "sha256": checksums})


def read_stages(folder: Path, trust_code: bool) -> list[Stage]:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(f"{folder} has no {DESCRIPTION}. Give an export, or the folder of a finished run.")
    description = read_json(folder / DESCRIPTION, FORMAT)
    try:
        files = _read_files(folder, description["sha256"])
        read = _states_of_format_1 if description["format"] == 1 else _states
        return restore(read(description, files), trust_code)
    except UserError:
        raise
    except (SafetensorError, OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The model in {folder} is damaged ({error}). Copy or export it again; for a run, repeat its command."
        ) from error


def is_intact(folder: Path) -> bool:
    """Whether the model's files are there, and as they were written."""
    try:
        checksums = json.loads((folder / DESCRIPTION).read_bytes())["sha256"]
        return all(sha256(folder / name) == checksums[name] for name in checksums.keys() & FILES)
    except (OSError, ValueError, KeyError):
        return False


def _read_files(folder: Path, checksums: dict[str, str]) -> dict[str, Arrays]:
    files = {}
    for name in checksums.keys() & FILES:
        if sha256(folder / name) != checksums[name]:
            raise OSError(f"{name} does not match its checksum")
        files[name] = safetensors.numpy.load_file(folder / name)
    return files


def _states(description: dict[str, Any], files: dict[str, Arrays]) -> list[State]:
    states = []
    for position, entry in enumerate(description["stages"]):
        kind = entry["kind"]
        arrays = files[OWN_FILES[kind]] if kind in OWN_FILES else below(f"{position}.", files[SHARED_FILE])
        states.append(State(kind, entry["settings"], arrays))
    return states


def _states_of_format_1(description: dict[str, Any], files: dict[str, Arrays]) -> list[State]:
    """It had a fixed key for each part, and no list."""
    if description["preprocessing"]:
        states = [State(TableColumns.kind, description["preprocessing"])]
    else:
        size = (description.get("backbone") or description["encoder"])["input_shape"][-1]
        states = [State(CentreSquares.kind, {"size": size, "decode_size": description["decode_size"] or size})]
    for kind in (BackboneStage.kind, EncoderStage.kind):
        if description.get(kind):
            states.append(State(kind, description[kind], files[OWN_FILES[kind]]))
    if eraser := below("eraser.", files[SHARED_FILE]):
        states.append(State(EraserStage.kind, arrays=eraser))
    if clusters := below("clusters.", files[SHARED_FILE]):
        return [*states, State(Clusters.kind, arrays=clusters)]
    return [*states, State(Heads.kind, {"tasks": description["tasks"]}, files[SHARED_FILE])]
