"""Record what a release promises: its interface, and a sample of everything that it stores.

python -m tools.release            add today's names to tests/released/interface.txt
python -m tools.release FOLDER     also write runs, an export and a sweep there, for when a format changes
"""

import inspect
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer.main
from pydantic import BaseModel

import ccl_dist
from ccl_dist.auditing.result import Audit
from ccl_dist.cli import app
from ccl_dist.config import Config, presets
from ccl_dist.config.methods import METHODS
from ccl_dist.data.sources import SOURCES
from ccl_dist.stages.model import Model
from ccl_dist.sweeps.grid import SweepFile, shipped_sweeps
from tools import synthetic

INTERFACE = Path(__file__).parents[1] / "tests" / "released" / "interface.txt"
TINY = """model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
"""
PEOPLE = "data: {path: people.csv, sensitive: sex, label: repaid, bins: 2, val_fraction: 0.3}\n"
CONFIGS = {
    "table": PEOPLE + "method: ccl-align\neval: {max_dp: 0.2, erase: true, report: false}\n",
    "clusters": PEOPLE + "method: cluster\ncluster: {k: 2, self_labelling: 1}\neval: {report: false}\n",
    "certified": PEOPLE + "method: hide\nhide: {dim: 4}\neval: {max_dp: 0.9, confidence: 0.6, report: false}\n",
    "images": "extends: demo\ndata: {image_size: 8, test_fraction: 0.05, loader: memmap}\neval: {report: false}\n",
}


def interface() -> set[str]:
    """One line for each promise. An argument's line holds its position, if it has one, and its default."""
    names = {"preset": presets(), "sweep": shipped_sweeps(), "method": METHODS, "source": SOURCES}
    listed = (f"{kind} {name}" for kind, each in names.items() for name in each)
    return {*listed, *_commands(), *_keys("config", Config()), *_keys("sweep-key", SweepFile()), *_python()}


def kept_promises() -> set[str]:
    """The interface, and for each argument its line as a required one, since making it optional breaks nothing."""
    offered = interface()
    return offered | {line.partition(" = ")[0] + " required" for line in offered if " = " in line}


def _commands() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for position, each in enumerate(command.params):
            form = " ".join(each.opts) if each.opts[0].startswith("-") else f"argument {position}"
            yield f"command {name} {form} {'required' if each.required else f'= {each.default!r}'}"


def _keys(kind: str, section: BaseModel, prefix: str = "") -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), BaseModel):
            yield from _keys(kind, value, f"{name}.")
            continue
        # A stored config omits later keys, so a default is a promise too.
        yield f"{kind} {prefix}{name}" + f" = {value!r}" * (name != "format")
        if get_origin(field.annotation) is Literal:
            yield from (f"{kind} {prefix}{name} takes {choice}" for choice in get_args(field.annotation))


def _python() -> Iterator[str]:
    yield from (f"python {name}" for name in ccl_dist.__all__)
    loss = ccl_dist.ConditionalInfoNCE
    encoder = ccl_dist.FairEncoder
    functions = [ccl_dist.audit, ccl_dist.load, loss, loss.forward, Model.embed, Model.predict, Audit.to_dict]
    classifier = ccl_dist.FairClassifier
    functions += [classifier, classifier.fit, classifier.predict, classifier.predict_proba]
    for function in (*functions, encoder, encoder.fit, encoder.transform, encoder.save):
        yield f"python {function.__qualname__}"
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            place = "keyword" if each.kind is each.KEYWORD_ONLY else position
            default = "required" if each.default is each.empty else f"= {each.default!r}"
            yield f"python {function.__qualname__} {each.name} {place} {default}"


def write_samples(folder: Path) -> None:
    folder.mkdir()
    os.chdir(folder)
    synthetic.people(200).to_csv("people.csv", index=False)
    for name, text in CONFIGS.items():
        Path(f"{name}.yaml").write_text(text + TINY)
        _ccl("train", f"{name}.yaml", f"out={name}", "train.max_steps=4")
        _ccl("predict", name, "people.csv" if "people" in text else _pictures(), "--out", f"{name}.csv")
    _ccl("export", "table", "--out", "export")
    Path("sweep.yaml").write_text("config: table.yaml\nout: sweep\ngrid: {method: [raw]}\n")
    _ccl("sweep", "sweep.yaml", "--local")
    for junk in [*Path().rglob("tensorboard"), Path("sweep/local"), Path("pictures")]:
        shutil.rmtree(junk)
    for junk in [*Path().rglob("*.lock"), *Path().rglob("log.txt")]:
        junk.unlink()
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:  # so that they open wherever they are copied to
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", "").replace(f"{INTERFACE.parents[2]}/", ""))


def _pictures() -> str:
    return str(synthetic.image_folder(Path("pictures"), 3).parent)


def _ccl(*arguments: str) -> None:
    app(list(arguments), standalone_mode=False)


if __name__ == "__main__":
    promised = set(INTERFACE.read_text().splitlines()) if INTERFACE.exists() else set()
    INTERFACE.write_text("".join(f"{line}\n" for line in sorted(promised | interface())))
    if sys.argv[1:]:
        write_samples(Path(sys.argv[1]))
