"""The manual's commands and snippets, on small made-up files.

`sh` and `python` blocks run, in the order of their page, but a block that starts with a file's name is saved.
`bash` blocks need an installation, a download, a GPU or a cluster: of those, the configs and sweeps must load.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer import Context
from typer.main import get_command

from ccl_dist import load
from ccl_dist.cli import app
from ccl_dist.core.config_files import load_config, presets
from ccl_dist.runs.grid import load_sweep, shipped_sweeps, slurm_of
from tests.helpers import ROOT, ccl, execute, read, train
from tools import synthetic

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = ["train.max_steps=2", "data.loader=memmap", "eval.leakage=false", "eval.every=0"]
SHORTER = {
    "train": [*SHORT, "eval.report=false"],
    "cluster": [*SHORT, "eval.report=false"],
    "compare": [*SHORT, "--seeds=1"],
    "tradeoff": ["train.max_steps=2", "eval.probe=linear"],
    "eval": ["eval.report=false"],
}


def check_without_running(words):
    for word in words:
        if re.match(r"(launch|tools|ccl_dist|examples)/", word):
            assert (ROOT / word).exists()
    settings = [word for word in words if re.match(r"[a-z_.]+=", word)]
    if "--slurm" in words:
        settings = slurm_of(settings, is_wanted=True)[1]
    if words[0] == "make":
        execute("make", "--directory", ROOT, "--dry-run", *words[1:])
    elif words[:2] == ["ccl", "sweep"]:
        assert load_sweep(words[2], settings).points
    elif preset := next((word for word in words if word in presets()), None):
        assert load_config(preset, settings).name.startswith(preset)
    elif words[0] == "ccl":
        command = get_command(app).commands[words[1]]
        assert not command.make_parser(Context(command)).parse_args(words[2:])[1], "it takes every word"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_what_a_page_shows_works(page):
    synthetic.write_the_manuals_files()
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        if language == "python" and text.startswith("# "):
            Path(text.split()[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "yaml":
            Path(name := text.split()[1]).write_text(text)
            assert load_sweep(name).points if "grid:" in text else load_config(name)
        elif language in ("sh", "bash"):
            for words in filter(None, (shlex.split(line, comments=True) for line in text.splitlines())):
                if language == "bash":
                    check_without_running(words)
                elif words[0] == "ccl":
                    assert ccl(*words[1:], *SHORTER.get(words[1], [])) == 0, words
                else:
                    execute(*words)
        else:
            assert language == "text"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_settings_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    keys = re.findall(r"\b(?:data|views|model|loss|cluster|hide|train|eval)\.[a-z_]+(?==)", text)
    assert not set(keys) - set(re.findall(r"(?m)^\| `(\S+)`", (ROOT / "docs" / "config.md").read_text()))


def table_of_methods(text):
    """Parse the table that `ccl compare` prints into its header and, for each row, each figure's value and interval."""
    header, body = re.search(r"(?ms)^(method +seeds.*?)\n(.*?^majority class.*?)$", text).groups()
    figures = {}
    for line in body.splitlines():
        if cells := re.findall(r"([\d.]+) \[([\d.]+), ([\d.]+)\]", line):
            figures[line.split("  ")[0]] = [tuple(map(float, cell)) for cell in cells]
    return re.split(" {2,}", header.strip()), figures


@pytest.mark.slow
def test_make_demo_prints_the_readmes_table_and_alignment_wins():
    for name in ("Makefile", "ccl_dist"):
        Path(name).symlink_to(ROOT / name)
    output = execute("make", "demo", "--assume-old=setup", f"VENV={sys.prefix}")
    promised_header, promised = table_of_methods((ROOT / "README.md").read_text())
    header, printed = table_of_methods(output)
    assert header[: len(promised_header)] == promised_header
    assert list(printed) == list(promised) == ["simclr", "ccl", "ccl-align", "majority class"]
    # The README's intervals are for the mean of other seeds. One seed's figure may lie outside them, and it varies
    # with the CPU's rounding. So it is the intervals that must overlap.
    for method, figures in promised.items():
        for (_, low, high), (_, our_low, our_high) in zip(figures, printed[method][: len(figures)], strict=True):
            assert max(low, our_low) <= min(high, our_high), f"{method} is not as the README says:\n{output}"

    eo = pd.read_csv("runs/demo/results.csv").query("metric == 'eo'").set_index("method")["value"]
    assert list(eo.index) == ["simclr", "ccl", "ccl-align"]
    assert eo["ccl-align"] < eo["simclr"]
    assert "<h1>demo</h1>" in Path("runs/demo/report.html").read_text()

    train("demo", "method=random", "data.loader=memmap", "eval.report=false", "eval.leakage=false", "train.device=cpu")
    aligned, simclr, untrained = (
        read(f"runs/demo/{method}-seed0")["validation"]["digit>=5"] for method in ("ccl-align", "simclr", "random")
    )
    assert aligned["eo"]["value"] + 0.05 < simclr["eo"]["value"] < untrained["eo"]["value"]
    assert aligned["accuracy"]["value"] > untrained["accuracy"]["value"] + 0.05


def test_every_shipped_config_loads():
    assert [load_config(preset).name for preset in presets()] == presets()
    assert all(load_sweep(name).points for name in shipped_sweeps())


def test_in_the_plain_loop_ccl_halves_the_gap_that_simclr_leaves():
    gaps = runpy.run_path(str(ROOT / "examples" / "plain_loop.py"))
    assert gaps["ccl"] < gaps["simclr"] / 2


def worked_example(name, *arguments, monkeypatch):
    """Its variables, after it has run on the manual's files."""
    synthetic.write_the_manuals_files()
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.slow
def test_the_lenders_model_keeps_to_the_four_fifths_rule(monkeypatch):
    models = worked_example("lender.py", "loans.csv", monkeypatch=monkeypatch)["result"].to_dict()["predictions"]
    assert models["usual"]["impact_ratio"]["high"] < 0.8 < models["fair"]["impact_ratio"]["high"]
    assert models["fair"]["accuracy"]["low"] > models["fair"]["majority_accuracy"]["value"]


@pytest.mark.slow
def test_the_images_onnx_file_answers_as_the_run_does(monkeypatch):
    settings = ["data.sensitive=site", "data.label=bright", *SHORT, "eval.report=false"]
    served = worked_example("images_to_onnx.py", "photos", *settings, monkeypatch=monkeypatch)["answers"]
    expected = load("runs/photos").predict([Path("photos", file) for file in served["file"]])
    np.testing.assert_allclose(served["score"], expected["score"], atol=1e-4)
    assert served["class"].tolist() == expected["class"].tolist()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_spells_out_the_gaps_that_it_names(page):
    text = " ".join(page.read_text().lower().split())
    for short, long in {"dp": "demographic parity", "eo": "equalised odds", "eopp": "equal opportunity"}.items():
        assert long in text or not re.search(rf"(?<![a-z]){short}\b", text)
