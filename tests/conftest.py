import gc
import json
import os
import shutil
from importlib.util import find_spec

# Tests run side by side, so each gets one thread. This must come before numpy and torch load.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # which the hub's client reads as it loads

import pytest
import torch
from hypothesis import settings

from ccl_dist.core.machine import spare_the_collector
from tests import forks
from tests.helpers import linear_attacker_alone, train
from tools import local_slurm, synthetic

spare_the_collector()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

REQUIRED_IN_CI = {
    "ffcv": find_spec("ffcv"),
    "slurm": local_slurm.is_installed(),
    "browser": shutil.which("chromium"),
    "tex": shutil.which("pdflatex"),
}
OPTIONAL = {
    "cuda": torch.cuda.is_available(),
    "real_data": os.path.isdir(os.environ.get("CCL_DATA", "")),  # noqa: PTH112
    "namespaces": os.system("unshare --net ip link add name one type veth peer name other 2>/dev/null") == 0,
}


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all of torch


def pytest_runtest_setup(item):
    for need, present in (REQUIRED_IN_CI | OPTIONAL).items():
        if item.get_closest_marker(need) and not present:
            must = need in REQUIRED_IN_CI and os.environ.get("CI")
            (pytest.fail if must else pytest.skip)(f"needs {need}")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CCL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CCL_MIRROR", tmp_path_factory.mktemp("mirror").as_uri())  # never the real addresses
        yield


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request, _private_cache):
    """Start it before a local sweep does, whose own server would import less than the tests' forks need."""
    if any(item.get_closest_marker("slow") and not item.get_closest_marker("cuda") for item in request.session.items):
        forks.start_server()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def one_attacker(monkeypatch, tmp_path_factory):
    """Measure leakage with the linear attacker alone. Runs cache leakage, so the test gets a cache of its own."""
    monkeypatch.setenv("CCL_CACHE", str(tmp_path_factory.mktemp("cache")))
    with linear_attacker_alone():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def people_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("people") / "people.csv"
    synthetic.people(600).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def table_run(people_csv):
    """The arguments of a quick run on a table: 7 steps an epoch."""
    data = [f"data.path={people_csv}", "data.sensitive=sex", "data.label=repaid"]
    quick = "train.epochs=3 train.batch_size=64 train.device=cpu model.width=16 eval.report=false eval.leakage=false"
    quick += " eval.every=0"
    return ["table", *data, *quick.split()]


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    """The arguments of a quick run on images: 4 steps an epoch."""
    sheet = synthetic.image_folder(tmp_path_factory.mktemp("images"), 150)
    data = [f"data.path={sheet.parent}", f"data.sheet={sheet}", "data.sensitive=site", "data.label=bright"]
    quick = """data.image_size=16 data.loader=memmap model.width=8 model.depth=2 train.epochs=2 train.batch_size=32
    train.device=cpu eval.report=false eval.leakage=false eval.every=0"""
    return ["images", *data, *quick.split()]


@pytest.fixture(scope="session")
def on_a_backbone(image_run, tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dinov2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.2] * 3}))
    return ["images-hide", *image_run[1:], f"model.backbone={folder}", "hide.dim=4"]


@pytest.fixture(scope="session")
def taught(image_run, on_a_backbone):
    """What turns `image_run` into a distillation."""
    teacher = on_a_backbone[-2].replace("model.backbone", "distill.teacher")
    return ["method=distill", teacher, "distill.teacher_size=32", "hide.dim=4"]


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """The folder of a tiny one, with three blocks."""
    synthetic.tiny_dinov2(folder := tmp_path_factory.mktemp("dinov2"))
    return folder


@pytest.fixture(scope="session")
def adapting(image_run, dinov2):
    """The arguments of a quick run of `adapt`."""
    own = [f"model.encoder={dinov2}", "model.train_blocks=1", "train.lr=1e-2", "data.val_fraction=0.2"]
    return ["images-adapt", *image_run[1:], *own]


@pytest.fixture(scope="session")
def adapted(adapting, tmp_path_factory, _private_cache):
    """Such a run, finished, with its report and its curves. Tests only read it."""
    out = tmp_path_factory.mktemp("adapted") / "run"
    return train(*adapting, "train.epochs=12", "eval.report=true", "eval.every=15", f"out={out}")
