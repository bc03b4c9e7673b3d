import csv
import os
import re
from pathlib import Path

import numpy as np
import pytest

from ccl_dist.core.run_folder import RunFolder
from ccl_dist.report.experiment import experiments
from ccl_dist.runs.grid import load_sweep
from ccl_dist.runs.run import run as run_config
from tests.helpers import ccl, execute, train
from tools.synthetic import people

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("report")]
NAMES = ["<b>", "R&D_50%", "=1+1", r"$\frac{$|x"]


@pytest.fixture(scope="module")
def comparison(table_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    people(600).assign(sex=np.resize(NAMES, 600)).rename(columns={"repaid": "<i>y"}).to_csv(
        folder / "t.csv", index=False
    )
    arguments = [*table_run, f"data.path={folder}/t.csv", "data.label=<i>y", "eval.leakage=true"]
    first = train(*arguments, f"out={folder}/ccl-seed0")
    written = (first / "metrics.json").stat().st_mtime_ns
    assert ccl("compare", *arguments, f"out={folder}", "--methods", "ccl,simclr", "--seeds", "2") == 0
    assert (first / "metrics.json").stat().st_mtime_ns == written, "a finished run is reused"
    return folder


def test_the_page_leads_with_the_verdict_and_stands_alone(comparison):
    page = (comparison / "report.html").read_text()
    assert re.search(r"</h1>\s*<p class=\"verdict\">[^<]*ccl against simclr: [^<]*\(2 seeds\)", page)
    for description in (
        "accuracy against dp",
        "true-positive rate by group",
        "t-SNE of simclr",
        "t-SNE of ccl",
        "training loss",
    ):
        assert re.search(f'<img alt="[^"]*{description}" src="data:image/png', page)
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert all(path.read_bytes().startswith(b"%PDF") for path in [*(comparison / "figures").iterdir()][:8])


def test_names_stay_text_in_every_format(comparison):
    latex, markdown = ((comparison / f"results.{kind}").read_text() for kind in ("tex", "md"))
    for expected in (
        r"\textless{}b\textgreater{}",
        r"R\&D\_50\%",
        r"\$\textbackslash{}frac\{\$\textbar{}x",
        r"\toprule",
    ):
        assert expected in latex
    assert "&lt;b&gt;" in markdown
    assert "<b>" not in markdown
    for path in (comparison / "results.csv", comparison / "ccl-seed0/predictions.csv"):
        groups = {row["group"] for row in csv.DictReader(path.read_text().splitlines())}
        assert groups - {""} == {"<b>", "R&D_50%", "'=1+1", NAMES[3]}


@pytest.mark.browser
def test_a_phone_shows_the_page_without_sideways_scrolling(comparison):
    # A frame gives the page a phone's width, which Chromium's own window refuses.
    Path("phone.html").write_text(
        f"""<iframe src="{(comparison / "report.html").as_uri()}" style="width: 375px; height: 700px" onload="
        const page = this.contentDocument, cells = [...page.querySelectorAll('td')].map(cell => cell.textContent);
        document.title = [page.documentElement.scrollWidth <= 375, page.querySelectorAll('b, i').length,
            cells.some(cell => cell.includes('<b>')),
            [...page.images].every(image => image.naturalWidth > 0)].join(' ')"></iframe>"""
    )
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
    --disable-component-update --allow-file-access-from-files --user-data-dir=profile --dump-dom""".split()
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    assert "<title>true 0 true true</title>" in execute(
        "chromium", *flags, *as_root, Path("phone.html").absolute().as_uri()
    )


def test_a_single_run_has_its_page_and_runs_on_other_rows_are_not_compared(table_run, capsys):
    assert (
        "beats the majority class" in (train(*table_run, "eval.report=true", "out=runs/a") / "report.html").read_text()
    )
    train(*table_run, "method=simclr", "data.split_seed=1", "out=runs/b")
    train(*table_run, "data.label=null", "out=runs/c")
    assert ccl("report", "runs") == 0
    assert "against" not in capsys.readouterr().out
    assert Path("runs/report.html").read_text().count("<h1>") == 3


def test_runs_on_other_inputs_are_arms_of_their_own(table_run):
    people(600).assign(age=1 + np.arange(600) % 7).to_csv("other.csv", index=False)
    runs = [train(*table_run, "method=raw", "out=a"), train(*table_run, "method=raw", "data.path=other.csv", "out=b")]
    (study,) = experiments(map(RunFolder, runs))
    assert [arm.label for arm in study.configurations] == ["raw inputs=1:people.csv", "raw inputs=2:other.csv"]


def test_a_label_names_only_settings_that_its_method_uses(table_run):
    Path("s.yaml").write_text("config: table\ngrid: {method: [ccl, raw], loss.temperature: [0.3, 0.7]}")
    runs = [run_config(each) for each in load_sweep("s.yaml", table_run[1:]).points.values()]
    labels = [each.label for each in experiments(runs)[0].configurations]
    assert labels == ["ccl loss.temperature=0.3", "ccl loss.temperature=0.7", "raw"]
