import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist import load
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.report.results import Run
from tests.helpers import assert_reported, ccl, config, read, refused, train, weights


def exported(*arguments):
    """The run's own test rows and predictions. The run is then deleted: the export must stand alone."""
    run = train(*arguments)
    assert ccl("export", run, "--out", "model") == 0
    own = Run(RunFolder(run)).held_out, pd.read_csv(run / "predictions.csv")
    shutil.rmtree(run)
    return own


@pytest.mark.parametrize("method", ["ccl", "raw"])
def test_a_table_export_gives_the_runs_own_results(method, table_run, people_csv):
    held_out, predictions = exported(*table_run, f"method={method}", "eval.probe=mlp")
    new = pd.read_csv(people_csv)[["region", "income", "age"]]  # no label, no attribute, another order
    model = load("model")
    for batch_size in (1, 7, 1000):
        np.testing.assert_allclose(model.embed(new, batch_size)[held_out.source_rows], held_out.embeddings, atol=1e-6)
    assert model.predict(new.iloc[::-1]).loc[predictions.row, "prediction"].tolist() == predictions.prediction.tolist()

    new.to_csv("new.csv", sep=";", decimal=",", index=False)
    assert (
        ccl("embed", "model", "new.csv", "--out", "x.npy") == ccl("predict", "model", "new.csv", "--out", "p.csv") == 0
    )
    np.testing.assert_allclose(np.load("x.npy"), model.embed(new), atol=1e-6)
    np.testing.assert_allclose(pd.read_csv("p.csv").score[predictions.row], predictions.score, atol=1e-4)
    assert "The sensitive attribute is no input." in Path("model/README.md").read_text()


def test_an_image_export_gives_the_runs_own_results(image_run):
    held_out, predictions = exported(*image_run, "data.pack_size=20")
    folder = config(*image_run).data.path
    names = pd.read_csv(folder / "sheet.csv").file[held_out.source_rows].tolist()
    for batch_size in (1, 64):
        embedded = load("model").embed([folder / name for name in names], batch_size)
        np.testing.assert_allclose(embedded, held_out.embeddings, atol=1e-5)
    assert ccl("predict", "model", folder, "--out", "p.csv") == 0
    assert pd.read_csv("p.csv", index_col="file").prediction[names].tolist() == predictions.prediction.tolist()
    assert ccl("embed", "model", shutil.make_archive("all", "zip", folder), "--out", "x.npy") == 0
    rows = pd.read_csv("x.files.csv", index_col="file").row[names]
    np.testing.assert_allclose(np.load("x.npy")[rows], held_out.embeddings, atol=1e-5)


def test_new_rows_may_be_odd_but_not_wrong(table_run):
    exported(*table_run, "data.sensitive_as_input=true")
    model, row = (
        load("model"),
        pd.DataFrame({"age": [None], "income": ["$41,000"], "region": ["mars"], "sex": ["MALE"]}),
    )
    assert np.isfinite(model.embed(row)).all()
    assert model.embed(row[:0]).shape == (0, 16)
    with refused("no-column", "'sex'"):
        model.embed(row.drop(columns="sex"))
    with refused("not-a-number", "'old'", "'age'"):
        model.embed(row.assign(age="old"))
    Path("model/encoder.safetensors").write_bytes(weights("model")[:-4] + b"1234")
    with refused("damaged-model"):
        load("model")


def test_eval_asks_a_finished_run_another_question(table_run, people_csv, capsys):
    pd.read_csv(people_csv).to_csv("own.csv", index=False)
    run = train(*table_run, "data.path=own.csv", "data.drop=region")
    before = (run / "metrics.json").read_bytes()
    assert ccl("eval", run, "data.label=region", "data.sensitive=age>40", "eval.label_fraction=0.1") == 0
    (again,) = (run / "evals").iterdir()
    assert (weights(again), (run / "metrics.json").read_bytes()) == (weights(run), before)
    assert list(read(again)["tasks"]["region"]["groups"]) == ["age<=40", "age>40"]
    assert pd.read_csv(again / "predictions.csv").row.tolist() == pd.read_csv(run / "predictions.csv").row.tolist()
    assert set(load(again).predict(people_csv).prediction) <= {"east", "north", "south", "west"}

    for change, code in {"data.label=age>40": "label-was-input", "train.lr=1": "needs-training"}.items():
        assert ccl("eval", run, change) == 2
        assert_reported(capsys.readouterr().err, code)
    pd.read_csv(people_csv)[::-1].to_csv("own.csv", index=False)
    assert ccl("eval", run) == 2
    assert_reported(capsys.readouterr().err, "data-changed")
    assert ccl("eval", train(*table_run, "method=supervised"), "eval.label_fraction=0.1") == 2
    assert_reported(capsys.readouterr().err, "seen-labels")
