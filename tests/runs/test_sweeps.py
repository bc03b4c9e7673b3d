import json
from pathlib import Path

import pandas as pd
import pytest

from ccl_dist.core.run_folder import find_runs
from ccl_dist.report.experiment import experiments
from ccl_dist.runs.grid import load_sweep, shipped_sweeps
from tests.forks import Command
from tests.helpers import assert_reported, ccl, read, refused, train


def sweep(text, *overrides):
    Path("s.yaml").write_text(text)
    return load_sweep("s.yaml", overrides)


def test_a_grid_a_list_and_seeds_multiply():
    text = "config: demo\nset: {train: {epochs: 2}}\ngrid: {train.lr: [1e-3, 0.01]}\nseeds: [4, 5]\n"
    points = sweep(text + "points: [{method: simclr}, {loss.temperature: 0.7}]", "views.hue=0.3", "out=here").points
    assert len(points) == 8
    config = points["demo-ccl,loss.temperature=0.7,train.lr=0.001,seed=5"]
    assert (config.train.epochs, config.views.hue, config.out.parent.name) == (2, 0.3, "here")


def test_a_new_value_or_key_renames_no_point():
    before = sweep("config: demo\ngrid: {train.lr: [1e-3, 3e-3]}").points
    after = sweep("config: demo\ngrid: {loss.temperature: [0.5, 1], train.lr: [0.003, 0.001, 0.1]}\nseeds: 2").points
    assert len(after) == 12
    assert before.items() <= after.items()


@pytest.mark.parametrize(("name", "count"), [("figure3", 36), ("tabular-table", 125), ("vision-table", 24)])
def test_shipped_sweeps(name, count):
    assert name in shipped_sweeps()
    assert len(load_sweep(name).points) == count
    assert {point.name for point in load_sweep(name, ["config=german"]).points.values()} == {"german"}


def test_points_never_share_a_folder():
    for number in (1, 2):
        Path(f"{number}.yaml").write_text(f"extends: demo\nname: same\ntrain.epochs: {number}")
    with refused("same-folder"):
        sweep("grid: {config: [1.yaml, 2.yaml]}")


@pytest.mark.parametrize(
    ("time", "minutes"), [("90", 90), ("4:30", 5), ("4:00:00", 240), ("1-2", 1560), ("1-0:30", 1470)]
)
def test_durations_are_slurms(time, minutes):
    assert sweep(f"config: demo\nslurm:\n  time: {time}").slurm.time == minutes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("grid: {train.lrr: [1]}", ["unknown-key", "'train.lr'?"]),
        ("grid: {train.lr: [1, -1]}", ["bad-setting", "at the point", "train.lr", "'-1'"]),
        ("grid: {train.lr: []}", ["point-count", " 0 points"]),
        ("seeds: 99999", ["point-count", "99,999"]),
        ("slurm: {partion: x}", ["unknown-key", "'slurm.partition'?"]),
        ("slurm: {time: 2}", ["bad-setting", "warning_seconds"]),
        ("slurm: {gpus_per_node: 4, tasks_per_node: 1}", ["bad-setting", "one GPU"]),
        ('slurm: {account: "a\\nrm x"}', ["bad-setting", "slurm.account"]),
    ],
)
def test_bad_sweeps_are_refused(text, expected):
    with refused(*expected):
        sweep(f"config: demo\n{text}")


def test_a_dry_run_checks_prints_and_writes_nothing(table_run, capsys):
    slurm = "{partition: gpu, account: lab, qos: long, constraint: a100|h100, nodes: 2, gpus_per_node: 4, memory: 8G,"
    sweep(f"config: table\nseeds: 3\nslurm: {slurm} max_parallel: 2, setup: module load cuda}}")
    assert ccl("sweep", "s.yaml", *table_run[1:], "out=my $(runs)", "--dry-run") == 0
    output = capsys.readouterr().out
    flags = "partition=gpu account=lab qos=long constraint='a100|h100' nodes=2 ntasks-per-node=4 gpus-per-node=4 mem=8G"
    assert all(
        f"#SBATCH --{flag}\n" in output for flag in [*flags.split(), "array=0-2%2", "signal=USR2@120", "time=60"]
    )
    assert "table-ccl,seed=2  missing" in output
    assert "\nmodule load cuda\n" in output
    assert f"_submit '{Path.cwd()}/my $(runs)/slurm'" in output
    assert ccl("sweep", "s.yaml", *table_run[1:], "grid.data.drop=[age, agee]", "--local") == 2
    assert [path.name for path in Path().iterdir()] == ["s.yaml"]


@pytest.mark.slow
def test_a_local_sweep_outlives_a_failure_and_selects_on_validation(table_run, capsys):
    sweep("config: table\nset: {train.optimizer: sgd}\ngrid: {train.lr: [1e30, 0.1]}")
    arguments = ["sweep", "s.yaml", *table_run[1:], "--local"]
    assert ccl(*arguments) == 1
    capsys.readouterr()
    assert ccl("status", "runs/s", "--json") == 0
    failed, finished = json.loads(capsys.readouterr().out)["points"]
    assert (failed["state"], finished["state"], finished["step"]) == ("failed", "finished", 21)
    assert_reported(failed["error"], "diverged")
    assert_reported(Path(failed["log"]).read_text(), "diverged")

    assert ccl(*arguments, "grid.train.lr=[0.1, 1e-9]") == 0
    assert "1 finished, 1 missing. Starting 1." in capsys.readouterr().out
    assert ccl("report", "runs/s") == 0
    assert "1 run(s) are not finished" in capsys.readouterr().err
    assert "repaid accuracy by train.lr" in Path("runs/s/report.html").read_text()

    # Whichever point wins on validation is selected, whatever the test rows say.
    runs = [run for run in find_runs(Path("runs/s")) if run.is_finished()]
    for winner in runs:
        for run in runs:
            metrics = read(run.path)
            metrics["validation"]["repaid"]["accuracy"]["value"] = 0.9 if run is winner else 0.8
            run.write("metrics.json", metrics)
        assert experiments(runs)[0].selected("repaid")[0].runs[0].folder == winner


@pytest.mark.ffcv
def test_the_doctor_tries_things_out_and_names_remedies(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("CCL_CACHE", "file/cache")
    monkeypatch.setenv("PATH", "/nowhere")
    doctor = Command("doctor")
    assert doctor.status() == 1, doctor.output
    for expected in (
        "ok    collectives: ",
        "ok    FFCV: writes and reads",
        "note  SLURM",
        "FAIL  cache",
        "Set $CCL_CACHE",
    ):
        assert expected in doctor.output


@pytest.mark.slow
def test_a_comparison_outlives_a_failed_point_and_reports_the_rest(table_run, capsys):
    diverging = [*table_run, "train.optimizer=sgd", "train.lr=1e30", "out=runs"]
    assert ccl("compare", *diverging, "--methods", "ccl,raw", "--seeds", "1") == 1
    assert_reported(capsys.readouterr().err, "points-failed", "ccl-seed0: ", "[diverged]")
    assert set(pd.read_csv("runs/results.csv").run) == {"raw-seed0"}
    assert ccl("compare", *diverging, "slurm.time=5") == 2


def test_a_comparison_refuses_to_go_back(table_run, capsys):
    train(*table_run, "out=runs/ccl-seed0")
    assert ccl("compare", *table_run, "train.epochs=1", "out=runs", "--methods", "ccl", "--seeds", "1") == 2
    assert_reported(capsys.readouterr().err, "past-the-end", "step 21")
