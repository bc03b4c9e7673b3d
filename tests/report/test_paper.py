"""Tables for a paper, the rule that selects a setting, pooled folds, and a budget's verdict."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference

from ccl_dist.core.errors import without_code
from ccl_dist.core.run_folder import RunFolder, find_runs
from ccl_dist.metrics.comparison import Selection
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.report import latex, plots
from ccl_dist.report.experiment import experiments
from tests.helpers import assert_reported, ccl, codes, execute, read, refused, train
from tools.synthetic import people

DOCUMENT = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
slow = pytest.mark.slow


def compiled(tables, engine="pdflatex"):
    """TeX's log. Any error fails the test."""
    Path("tables.tex").write_text(tables)
    Path("paper.tex").write_text(DOCUMENT)
    execute(engine, "-halt-on-error", "-interaction=batchmode", "-no-shell-escape", "paper.tex")
    return Path("paper.log").read_text(errors="replace")


@pytest.fixture(scope="module")
def sweep(table_run, tmp_path_factory):
    """Two seeds each of the inputs, and of two settings of CCL. One of those collapses."""
    folder = tmp_path_factory.mktemp("sweep")
    for seed in (0, 1):
        for name, changes in {
            "raw": ["method=raw"],
            "ccl": [],
            "dead": ["train.weight_decay=100", "train.lr=0.1"],
        }.items():
            train(*table_run, *changes, "train.epochs=20", f"seed={seed}", f"out={folder}/{name}{seed}")
    return folder


@slow
@pytest.mark.tex
@pytest.mark.xdist_group("paper")
def test_a_table_is_fit_to_paste(sweep):
    assert ccl("report", sweep, "--out", "out", "--metrics", "accuracy,dp", "--reference", "raw") == 0
    tables = Path("out/results.tex").read_text()
    assert not re.search("Overfull|multiply defined", compiled(tables))
    selected, every, _ = tables.split(r"\begin{table}")[1:]
    assert r"method & accuracy \% $\uparrow$ & dp $\downarrow$ \\" in selected
    assert r"\label{tab:people-csv-repaid}" in selected
    assert re.search(r"midrule\s+raw &", selected), "the reference comes first"
    assert "weight" not in selected, "a collapsed model is not selected, whatever its dp"

    accuracies = [100 * read(sweep / f"ccl{seed}")["tasks"]["repaid"]["accuracy"]["value"] for seed in (0, 1)]
    assert re.search(rf"{np.mean(accuracies):.1f}}}? \\pm {np.std(accuracies, ddof=1):.1f}", selected)
    (collapsed,) = re.findall(r".*decay=.*", every)
    assert "mathbf" not in collapsed
    assert len(re.findall("mathbf", every)) >= 2
    assert "100.0$^{a}$ &" in collapsed, "both seeds' cautions are one"
    assert f"$^{{a}}$ {latex.text(without_code(read(sweep / 'dead0')['flags'][0]))}" in every

    rows = pd.read_csv("out/results.csv").query("metric == 'accuracy' and group.isna()")
    np.testing.assert_allclose(100 * rows.query("method == 'ccl' and seed.notna()").value, accuracies)
    assert rows.caution.notna().tolist() == rows.method.str.contains("decay=100").tolist()


@slow
@pytest.mark.xdist_group("paper")
def test_a_plot_shows_each_seed_and_crosses_out_constant_models(sweep):
    (study,) = experiments(find_runs(sweep))
    markers = [line.get_marker() for line in plots.trade_off(study, "repaid", "dp").axes[0].lines]
    assert (markers.count("."), markers.count("x")) == (6, 2)


@slow
@pytest.mark.xdist_group("paper")
def test_a_mistaken_choice_is_named(sweep, capsys):
    mistakes = {
        "--metrics=acuracy": ["unknown-metric", "'accuracy'?"],
        "--metrics=nmi": ["absent-metric", "'nmi'"],
        "--reference=simclr": ["unknown-reference", "'simclr'"],
        "--select=worst_auc<=0.6": ["unknown-metric", "worst_auc<=0.6"],
    }
    for flag, expected in mistakes.items():
        assert ccl("report", sweep, "--out", "out", flag) == 2
        assert_reported(capsys.readouterr().err, *expected)
    assert not Path("out").exists()


@pytest.mark.tex
def test_any_name_compiles():
    symbols = "".join(map(chr, range(0x250))) + "女性 мужчины ≥ 😀 \u202e"
    names = [symbols[start : start + 12] for start in range(0, len(symbols), 12)]
    names += [r"\input{absent}", "[1cm]", "*", "^^5cend", "e\u0301"]
    rows = [latex.Row(name, ["$1$"], [name]) for name in names]
    assert "Output written" in compiled(latex.table("%}" + symbols[-20:], "x", ["a", "b"], rows))


@pytest.mark.parametrize(
    ("rule", "winner"),
    [(None, 1), ("accuracy", 0), ("dp<=0.05", 2), ("dp.high<=0.05", 3), ("dp, accuracy>=0.8", 2), ("dp<0.001", 3)],
)
def test_a_rule_selects(rule, winner):
    points = [(0.86, 0.2), (0.855, 0.15), (0.82, 0.04), (0.7, 0.01), (0.84, None)]
    candidates = [{"accuracy": Estimate(a), "dp": Estimate(dp, 0, dp and dp + 0.02)} for a, dp in points]
    assert Selection.parse(rule).choose(candidates) == winner


def test_a_rule_has_one_aim():
    with refused("two-aims"):
        Selection.parse("accuracy, dp")


@slow
def test_a_sweep_states_its_rule_and_the_report_keeps_to_it(table_run, capsys):
    Path("s.yaml").write_text(
        "config: table\nselect: dp<=0.2\nset: {method: raw, eval.confidence: null}\ngrid: {eval.max_dp: [null, 0.1]}\n"
    )
    assert ccl("sweep", "s.yaml", *table_run[1:], "select=dq<1", "--local") == 2
    assert ccl("sweep", "s.yaml", *table_run[1:], "--local") == 0
    for flags, winner in (([], "0.1"), (["--select", "accuracy"], "None")):
        assert ccl("report", "runs/s", *flags) == 0
        assert re.search(rf"raw eval.max_dp={winner} .*\(selected\)", capsys.readouterr().out)
    assert ccl("report", "runs/s", "--select", "accuracy>=0.999") == 0
    assert "rule-unmet" in codes(capsys.readouterr().out.splitlines())


@slow
def test_folds_are_pooled_so_that_every_row_is_tested_once(table_run, capsys):
    assert ccl("compare", *table_run, "out=runs", "--methods", "simclr,raw", "--folds", "3") == 0
    assert "3 folds are pooled" in capsys.readouterr().out
    lines = pd.concat(map(pd.read_csv, Path("runs").glob("raw-*/predictions.csv")))
    assert sorted(lines.row) == list(range(600))
    found = pd.read_csv("runs/results.csv").query("method == 'raw' and group.isna()").set_index("metric").value
    assert found.accuracy == pytest.approx((lines.label == lines.prediction).mean())
    dp = demographic_parity_difference(lines.label, lines.prediction, sensitive_features=lines.group)
    assert found.dp == pytest.approx(dp)

    (study,) = experiments(find_runs(Path("runs")))
    assert [(arm.label, len(arm.runs)) for arm in study.configurations] == [("simclr", 1), ("raw", 1)]
    shutil.rmtree("runs/raw-seed1-fold1of3")
    assert sorted(study.folds for study in experiments(find_runs(Path("runs")))) == [1, 1, 3]


@slow
def test_a_budgeted_runs_page_answers_first(table_run):
    frame = people(12000)
    frame["repaid"] = np.where(frame.income + 200 * (frame.age - 50) > 45_000, "yes", "no")
    frame["age"] += np.random.default_rng(1).integers(-15, 15, len(frame))  # few errors, so eo is small unbudgeted
    frame.assign(title=frame.sex.map({"Male": "Mr", "Female": "Ms"})).to_csv("loans.csv", index=False)
    run = train(*table_run, "data.path=loans.csv", "method=raw", "eval.max_dp=0.05", "eval.report=true")
    page, task = (run / "report.html").read_text(), read(run)["tasks"]["repaid"]
    verdict = re.search(r'<h1>loans.csv</h1>\s*<p class="verdict">([^<]*)', page)[1]
    assert "(dp at most 0.05), certified at 95% confidence, were met" in verdict
    assert f"eo rose from {task['budget']['without']['eo']['value']:.3f} to {task['eo']['value']:.3f}" in verdict
    assert re.findall('<img alt="([^"]*)', page)[:2] == ["repaid gaps", "repaid selection rate by group"]

    (study,) = experiments([RunFolder(run)])
    chosen = plots.frontier(study.configurations[0], "repaid", "dp").axes[0].collections[-1].get_offsets()[0]
    assert chosen.tolist() == pytest.approx([task["dp"]["value"], 100 * task["accuracy"]["value"]])
