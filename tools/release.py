"""Write a sample of everything that a release stores, for later releases to open: python -m tools.release FOLDER

It adds what the folder lacks, and never touches a sample that is there.
"""

import os
import shutil
import sys
from pathlib import Path

import joblib
import pandas as pd
from sklearn.linear_model import LogisticRegression

from ccl_dist import FairClassifier, FairEncoder
from ccl_dist.cli import app
from tools import synthetic

TINY = """model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
"""
PEOPLE = "data: {path: people.csv, sensitive: sex, label: repaid, bins: 2, val_fraction: 0.3}\n"
CONFIGS = {
    "table": PEOPLE + "method: ccl-align\neval: {max_dp: 0.2, confidence: null, erase: true, report: false}\n",
    "clusters": PEOPLE + "method: cluster\ncluster: {k: 2, self_labelling: 1}\neval: {report: false}\n",
    "certified": PEOPLE + "method: hide\nhide: {dim: 4}\neval: {max_dp: 0.9, confidence: 0.6, report: false}\n",
    "images": "extends: demo\ndata: {image_size: 8, test_fraction: 0.05, loader: memmap}\neval: {report: false}\n",
}
SWEEPS = {
    "sweep": "config: table.yaml\ngrid: {method: [raw]}\n",
    "confidences": "config: table.yaml\nselect: eopp\nset: {method: raw, eval: {max_dp: 0.9, leakage: false}}\n"
    "grid: {eval.confidence: [null, 0.95]}\n",
}
QUICK = ["eval.leakage=false", "eval.max_dp=null", "--methods", "raw"]
COMPARISONS = {"compared": [*QUICK, "--seeds", "1"], "folds": [*QUICK, "--folds", "2"]}
CLASSIFIERS = {"trees": (None, ["age", "income", "region"]), "linear": (LogisticRegression(), ["age", "income"])}


def write_runs() -> None:
    for name, text in CONFIGS.items():
        if _lacks(name):
            Path(f"{name}.yaml").write_text(text + TINY)
            _ccl("train", f"{name}.yaml", f"out={name}", "train.max_steps=4")
            _ccl("predict", name, "people.csv" if "people" in text else "pictures", "--out", f"{name}.csv")
        if _lacks(f"halfway/{name}"):
            _write_halfway(name)
    for run, name in (("table", "export"), ("certified", "certified-export"), ("images", "images-export")):
        if _lacks(name):
            _ccl("export", run, "--out", name)


def _write_halfway(name: str) -> None:
    """A run as a kill would leave it, and beside it the weights that it ends on."""
    run = Path("halfway", name)
    _ccl("train", f"{name}.yaml", f"out={run}", "train.max_steps=6", "train.checkpoint_every=3", "eval.leakage=false")
    (run / "encoder.safetensors").rename(run.with_suffix(".safetensors"))
    kept = {"config.yaml", "data.json", "run.json", "step-000000003.safetensors"}
    for path in [path for path in run.rglob("*") if path.is_file() and path.name not in kept]:
        path.unlink()
    status = (run / "run.json").read_text().replace('"finished"', '"running"').replace('"step": 6', '"step": 3')
    (run / "run.json").write_text(status)


def write_sweeps() -> None:
    for name, text in SWEEPS.items():
        if _lacks(name):
            Path(f"{name}.yaml").write_text(f"{text}out: {name}\n")
            _ccl("sweep", f"{name}.yaml", "--local")
    for name, arguments in COMPARISONS.items():
        if _lacks(name):
            _ccl("compare", "table.yaml", f"out={name}", *arguments)


def write_estimators() -> None:
    """With joblib, as scikit-learn's users save them, and beside each its answers."""
    people = pd.read_csv("people.csv")
    for name, (estimator, columns) in CLASSIFIERS.items():
        if _lacks(f"{name}.joblib"):
            model = FairClassifier(estimator, max_dp=0.3).fit(
                people[columns], people.repaid, sensitive_features=people.sex
            )
            joblib.dump(model, f"{name}.joblib", compress=9)
            answers = {"class": model.predict(people[columns]), "chance": model.predict_proba(people[columns])[:, 1]}
            pd.DataFrame(answers).to_csv(f"{name}.csv", index=False)
    if _lacks("encoder.joblib"):
        settings = {"train.max_steps": 4, "train.device": "cpu", "model.width": 4, "hide.dim": 4}
        encoder = FairEncoder(settings=settings).fit(people.drop(columns="repaid"), sensitive_features=people.sex)
        joblib.dump(encoder, "encoder.joblib", compress=9)
        pd.DataFrame(encoder.transform(people)).to_csv("encoder.csv", index=False)


def tidy() -> None:
    """Drop what no later release reads, and the paths of this machine."""
    for pattern in ("tensorboard", "local", "pictures", "figures"):
        for folder in list(Path().rglob(pattern)):
            shutil.rmtree(folder)
    for pattern in ("*.lock", "log.txt", "report.html", "results.*"):
        for path in Path().rglob(pattern):
            path.unlink()
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", "").replace(f"{Path(__file__).parents[1]}/", ""))


def _lacks(name: str) -> bool:
    return not Path(name).exists()


def _ccl(*arguments: str) -> None:
    app(list(arguments), standalone_mode=False)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    if _lacks("people.csv"):
        synthetic.people(200).to_csv("people.csv", index=False)
    synthetic.image_folder(Path("pictures"), 3)
    write_runs()
    write_sweeps()
    write_estimators()
    tidy()
