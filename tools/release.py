"""Write a sample of everything that a release stores, for later releases to open.

python -m tools.release tests/released/formatN.tar.xz

It adds what the archive lacks, and never touches a sample that is there.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from ccl_dist import FairClassifier, FairEncoder, load
from ccl_dist.cli import app
from tools import synthetic

TINY = """model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
"""
PEOPLE = "data: {path: people.csv, sensitive: sex, label: repaid, bins: 2, val_fraction: 0.3}\n"
CONFIGS = {
    "table": PEOPLE + "method: ccl-align\neval: {max_dp: 0.2, confidence: null, erase: true, report: false}\n",
    "clusters": PEOPLE + "method: cluster\ncluster: {k: 2, self_labelling: 1}\neval: {report: false}\n",
    "certified": PEOPLE + "method: hide\nhide.dim: auto\nmodel.encoder: residual\n"
    "eval: {max_dp: 0.9, confidence: 0.6, report: false}\n",
    "images": "extends: demo\ndata: {image_size: 8, test_fraction: 0.05, loader: memmap}\neval: {report: false}\n",
}
# Patches of 8 px do not divide these images of 20, and the files are large enough to be shrunk while decoding.
PHOTOS = """extends: images
data: {path: photos, sheet: photos/sheet.csv, sensitive: site, label: bright, image_size: 20, loader: memmap}
eval: {report: false, leakage: false}
train: {epochs: 3, batch_size: 32, threads: 1, device: cpu, precision: fp32}
model.width: 4
model.depth: 2
model.projector_hidden: 4
model.projector_dim: 4
"""
ON_NETWORKS = {
    "frozen-backbone": "model.backbone: ./siglip\nmodel.encoder: mlp\n",
    "tuned-backbone": "model.backbone: ./vit\nmodel.encoder: mlp\nmodel.fine_tune: true\n",
    "student": "method: distill\ndistill: {teacher: ./siglip, teacher_size: 20}\nhide.dim: 4\n",
    "norm-rows": "train.norm_rows: 16\n",
    "from-weights": "model.weights: norm-rows\n",
    "other-split": "model.weights: norm-rows\ndata.split_seed: 1\ndata.val_fraction: 0.4\n",
    "adapted": "method: adapt\nmodel.encoder: ./siglip\nmodel.train_blocks: 1\nmodel.lora_rank: 2\n",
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
    """Write a finished run of each config with its predictions, a half-finished one, and some exports."""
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


def write_runs_on_networks() -> None:
    """Write runs that start from other networks, each with its embeddings of the photos and a half-finished twin."""
    if _lacks("photos"):
        synthetic.image_folder(Path("photos"), 90, size=48, suffix="jpg")
        _write_networks()
    for name, text in ON_NETWORKS.items():
        if _lacks(name):
            Path(f"{name}.yaml").write_text(PHOTOS + text)
            _ccl("train", f"{name}.yaml", f"out={name}", "train.max_steps=4")
            np.save(f"{name}.npy", load(name).embed("photos"))
            _write_halfway(name)


def _write_networks() -> None:
    """Write two awkward networks: SigLIP has no class token, and a ViT classifier's checkpoint lacks the pooler."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"patch_size": 8, "image_size": 32}
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes)).save_pretrained("siglip")
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained("vit")
    for folder in ("siglip", "vit"):
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def _write_halfway(name: str) -> None:
    """Write a run as a kill would leave it, and beside it the weights that it would have ended on."""
    run = Path("halfway", name)
    _ccl("train", f"{name}.yaml", f"out={run}", "train.max_steps=6", "train.checkpoint_every=3", "eval.leakage=false")
    (run / "encoder.safetensors").rename(run.with_suffix(".safetensors"))
    kept = {"config.yaml", "data.json", "run.json", "seen.safetensors", "step-000000003.safetensors"}
    for path in list(run.rglob("*")):
        if path.is_file() and path.name not in kept:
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
    """Save the estimators with joblib, as scikit-learn's users do, and beside each its answers."""
    people = pd.read_csv("people.csv")
    for name, (estimator, columns) in CLASSIFIERS.items():
        if _lacks(f"{name}.joblib"):
            x = people[columns]
            model = FairClassifier(estimator, max_dp=0.3).fit(x, people.repaid, sensitive_features=people.sex)
            joblib.dump(model, f"{name}.joblib", compress=9)
            answers = {"class": model.predict(x), "chance": model.predict_proba(x)[:, 1]}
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
    checkout = Path(__file__).parents[1]
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", "").replace(f"{checkout}/", ""))


def _lacks(name: str) -> bool:
    return not Path(name).exists()


def _ccl(*arguments: str) -> None:
    app(list(arguments), standalone_mode=False)


def write_samples() -> None:
    if _lacks("people.csv"):
        synthetic.people(200).to_csv("people.csv", index=False)
    synthetic.image_folder(Path("pictures"), 3)
    write_runs()
    write_runs_on_networks()
    write_sweeps()
    write_estimators()
    tidy()


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def pack(archive: Path) -> None:
    """Put all that is in the working folder into `archive`."""
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(Path().iterdir()):
            tar.add(path, filter=_without_owner)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if archive.exists():
            shutil.unpack_archive(archive, filter="data")
        write_samples()
        pack(archive)
