"""`to_torch` and model.onnx give what `load` gives. The model card's own code runs the graph, where torch is absent."""

import json
import re
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ccl_dist import FairEncoder, load
from tests.helpers import ccl, config, execute, train
from tools import synthetic

pytestmark = pytest.mark.slow

SERVICE = """
import importlib.util, json, os, pathlib
assert not any(map(importlib.util.find_spec, ["torch", "ccl_dist", "pandas"]))
os.chdir("model")
given = json.loads(pathlib.Path("../given.json").read_text())
print(json.dumps({name: value.tolist() for name, value in answers(given).items()}))
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A new environment with onnxruntime, numpy and Pillow, linked in so that it takes no network."""
    execute(sys.executable, "-m", "venv", "--without-pip", folder := tmp_path_factory.mktemp("bare"))
    (site,) = folder.glob("lib/python*/site-packages")
    for package in map(metadata.distribution, ("onnxruntime", "numpy", "pillow")):
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))
    return folder / "bin" / "python"


def served(python, given):
    Path("given.json").write_text(json.dumps(given))
    (code,) = re.findall(r"```python\n(import numpy.*?)```", Path("model/README.md").read_text(), re.DOTALL)
    printed = execute(python, "-I", "-c", code + SERVICE).splitlines()[-1]
    return {name: np.array(values) for name, values in json.loads(printed).items()}


def assert_the_same(python, inputs, given):
    model, by_onnx = load("model"), served(python, given)
    by_torch = {name: value.numpy() for name, value in model.to_torch()(model.prepare(inputs)).items()}
    expected = {"embedding": model.embed(inputs)}
    if model.last.columns:
        expected |= {name: model.predict(inputs)[name].to_numpy() for name in model.last.columns}
    assert set(by_onnx) - {"unseen"} == set(expected)
    for name, values in expected.items():
        if name.endswith("class"):
            assert by_onnx[name].tolist() == values.tolist()
        elif values.dtype == object:  # of more than two classes, `predict` gives the name
            np.testing.assert_array_equal(by_onnx[name], by_torch[name])
        else:
            np.testing.assert_allclose(by_onnx[name], values, atol=1e-4, rtol=0)
            np.testing.assert_allclose(by_torch[name], values, atol=1e-4, rtol=0)
    return by_onnx


def export(*arguments):
    run = train(*arguments)
    assert ccl("export", run, "--onnx", "--out", "model") == 0
    return run


def test_images_with_an_eraser(image_run, bare_python):
    run = export(*image_run, "data.pack_size=20", "eval.erase=true")
    paths = [str(path) for path in config(*image_run).data.path.rglob("*.png")]
    Image.open(paths[0]).resize((300, 200)).save(photo := str(Path("photo.jpg").resolve()))
    assert_the_same(bare_python, [*paths, photo], [*paths, photo])
    assert_the_same(bare_python, [photo], [photo])
    assert b"site-packages" not in Path("model/model.onnx").read_bytes()

    assert ccl("export", run, "--out", "model") == 0
    assert not Path("model/model.onnx").exists()


def test_a_backbone_with_hide(on_a_backbone, bare_python):
    export(*on_a_backbone)
    paths = [str(path) for path in config(*on_a_backbone).data.path.rglob("*.png")]
    embedding = assert_the_same(bare_python, paths, paths)["embedding"]
    assert (embedding == 0).any()
    assert not np.signbit(embedding[embedding == 0]).any()  # the sign would tell what the rounding hides


def messy(n, seed):
    frame, rng = synthetic.people(n, seed), np.random.default_rng(seed + 1)
    return frame.assign(
        age=frame.age.where(rng.random(n) > 0.1, -999),
        region=frame.region.where(rng.random(n) > 0.1, ""),
        joined=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
        score=rng.normal(frame.sex == "Male").round(3),
        band=np.array(["low", "middle", "high"])[np.digitize(frame.income, [40_000, 50_000])],
    )


@pytest.mark.parametrize(
    "settings",
    [
        "eval.max_eo=0.1 eval.confidence=null eval.probe=mlp",
        "method=raw eval.confidence=0.9 eval.max_dp=0.15 eval.max_eopp=0.3",
        "data.label=[repaid,band] data.drop=[] eval.erase=true",
        "method=cluster cluster.k=3 data.purpose=cluster",
    ],
)
def test_a_table_from_its_raw_columns(settings, table_run, bare_python):
    messy(4000, 0).to_csv("t.csv", index=False)
    export(*table_run, "data.path=t.csv", "data.missing=-999", "data.bins=4", "data.drop=band", *settings.split())
    new = messy(500, 7)
    new.loc[:4, "region"] = ["EAST", " west", "N/A", "North.", "mars"]
    new.loc[5, "income"] = np.nan
    given = new.assign(joined=(new.joined - pd.Timestamp("1970-01-01")).dt.days).rename(
        columns={"score": "input.score"}
    )
    given = given.assign(score=new.score).to_dict("list")
    assert np.flatnonzero(assert_the_same(bare_python, new, given)["unseen"]).tolist() == [4]


@pytest.mark.usefixtures("one_attacker")
def test_an_estimator_on_embeddings(bare_python):
    x, groups = np.random.default_rng(0).normal(size=(600, 40)).astype(np.float32), np.arange(600) % 2
    frame = pd.DataFrame({"embedding": list(x)})
    FairEncoder(settings={"train.epochs": 1}).fit(frame, sensitive_features=groups).save("model", onnx=True)
    assert_the_same(bare_python, torch.from_numpy(x[:50]), {"input.embedding": x[:50].tolist()})
