import json
import shutil
import sys

import pytest

from tests.helpers import ACCELERATE, ROOT, TRAIN, assert_reported, ccl, execute, read, released

IMPORTED = """
import sys
from ccl_dist.cli import main
try:
    main(sys.argv[1:])
finally:
    print("heavy:", *sorted({"torch", "torchvision", "ffcv"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_help_audit_and_report_import_no_torch(people_csv):
    assert execute(sys.executable, "-c", IMPORTED, "--help").endswith("heavy:\n")
    flags = ["--label", "repaid", "--group", "sex", "--prediction", "income>45000", "--out", "audit.html"]
    assert execute(sys.executable, "-c", IMPORTED, "audit", people_csv, *flags).endswith("heavy:\n")
    shutil.unpack_archive(released("format2"), filter="data")
    assert execute(sys.executable, "-c", IMPORTED, "report", "clusters", "--out", "report").endswith("heavy:\n")


@pytest.mark.slow
def test_a_table_needs_neither_torchvision_nor_ffcv(table_run):
    assert execute(sys.executable, "-c", IMPORTED, "train", *table_run).endswith("heavy: torch\n")


@pytest.mark.slow
def test_accelerate_runs_the_script_by_its_path(table_run):
    assert "on 1 rank(s)" in execute(*ACCELERATE, TRAIN, *table_run, "out=run")
    assert read("run")["steps"] == 21


@pytest.mark.slow
def test_asking_accelerate_for_ranks_that_it_does_not_start_is_refused(table_run):
    output = execute(*ACCELERATE, "--cpu", "--num_processes", "2", TRAIN, *table_run, status=1)
    assert_reported(output, "rank-count", "2 processes")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train", "dmeo"], ["no-config", "'demo'?"]),
        (["train", "train.epoch=1"], ["unknown-key", "'train.epochs'?"]),
        (["train", "demo", "model.encoder=mlp"], ["wrong-encoder", "model.encoder=mlp"]),
        (["train", "demo", "model.encoder=resnet51"], ["unknown-network", "'resnet51'", "Did you mean"]),
        (["train", "demo", "train.precision=fp16", "train.device=cpu"], ["no-gpu", "train.precision=fp16"]),
        (["train", "table", "data.sensitive=sex"], ["no-data-path", "data.path"]),
        (["train", "celeba", "data.path=."], ["no-dataset", "mmlab.ie.cuhk.edu.hk"]),
        (["export", ".", "--out", "x"], ["no-run"]),
        (["report", "."], ["no-finished-run"]),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing_behind(arguments, expected, capsys, tmp_path):
    assert ccl(*arguments) == 2
    error = capsys.readouterr().err
    assert_reported(error, *expected)
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_check_prints_json_alone(table_run, capsys):
    assert ccl("check", *table_run, "data.label=income>45000", "data.sensitive=[sex, age>25]", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["rows"] == {"train": 432, "val": 48, "test": 120}
    assert sum(summary["groups"].values()) == 600
    assert "sex=Male & age<=25" in summary["groups"]
    assert summary["features"] == 4 + 2


def test_the_config_reference_is_current():
    assert execute(sys.executable, ROOT / "tools" / "config_reference.py") == (ROOT / "docs" / "config.md").read_text()
