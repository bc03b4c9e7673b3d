"""Runs that differ are never merged, and conditions are never selected among."""

from pathlib import Path

import pytest

from ccl_dist.core.errors import warning
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.report.experiment import experiments
from tests.helpers import refused, train, weights

TERM = """
from ccl_dist import Term

class Mine(Term):
    def forward(self, step):
        return step.projections.pow({}).mean()
"""


def labels(*runs):
    return [each.label for each in experiments(map(RunFolder, runs))[0].configurations]


def test_an_edited_plug_in_resumes_no_run_and_is_another_configuration(table_run):
    arguments = [*table_run, "loss.terms.mine.use=mine.py:Mine"]
    Path("mine.py").write_text(TERM.format(2))
    first = train(*arguments, "train.max_steps=21", "out=a")
    Path("mine.py").write_text(TERM.format(4))
    with refused("other-run", "plug-in"):
        train(*arguments, "out=a")
    second = train(*arguments, "train.max_steps=21", "seed=1", "out=b")
    assert labels(first, second) == ["ccl code=1", "ccl code=2"]
    plain = train(*table_run, "train.max_steps=21", "out=c")
    assert "ccl loss.terms.mine.use=mine.py:Mine loss.terms.mine.weight=1.0" in labels(plain, second)


def test_other_weights_at_one_path_are_another_configuration(table_run):
    runs = []
    for seed in (0, 1):
        Path("w.safetensors").write_bytes(weights(train(*table_run, "method=random", f"seed={seed}")))
        runs.append(train(*table_run, "method=random", f"model.weights={Path.cwd()}/w.safetensors", f"out={seed}"))
    assert labels(*runs) == ["frozen weights=1", "frozen weights=2"]


def test_a_name_labels_a_configuration_and_keeps_it_in_the_comparison(table_run):
    runs = [
        train(*table_run, "method=random", f"name={name}", f"model.width={width}")
        for name, width in (("narrow", 4), ("wide", 32))
    ]
    assert sorted(labels(*runs)) == ["narrow", "wide"]
    assert len(experiments(map(RunFolder, runs))[0].selected("repaid")) == 2


def test_conditions_stand_side_by_side_each_with_its_own_reference(table_run):
    runs = [
        train(*table_run, f"method={method}", f"eval.label_fraction={share}", f"out={method}{share}")
        for method in ("simclr", "raw")
        for share in (0.2, 1)
    ]
    (experiment,) = experiments(map(RunFolder, runs))
    assert not experiment.is_sweep
    compared = [(each.ours.label, each.reference.label) for each in experiment.contrasts("repaid", ["dp"])]
    assert compared == [
        (f"raw eval.label_fraction={share}", f"simclr eval.label_fraction={share}") for share in (0.2, 1.0)
    ]


@pytest.mark.parametrize(("code", "is_degenerate"), [("constant", True), ("widened", False), ("left-out", False)])
def test_only_a_constant_or_collapsed_run_loses_its_verdicts(code, is_degenerate, table_run):
    (experiment,) = experiments([RunFolder(train(*table_run, "method=raw"))])
    (configuration,) = experiment.configurations
    configuration.runs[0].metrics["tasks"]["repaid"]["flags"] = [warning(code, "Some sentence.")]
    assert configuration.is_degenerate("repaid") == is_degenerate
