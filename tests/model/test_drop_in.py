"""Exports for timm and transformers. The card's own code opens them, and gives what `embed` gives."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file

from ccl_dist import load
from tests.helpers import assert_reported, ccl, execute, train
from tests.nn.test_pretrained import PUBLISHED, SMALL


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Large enough to be shrunk while decoding, of odd shapes, and grey, turned or transparent."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = {"wide.jpg": (150, 233, 3), "tall.jpg": (301, 170, 3), "grey.jpg": (90, 97), "clear.png": (41, 60, 4)}
    for name, shape in kinds.items():
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(folder / name, exif=turned)
    return sorted(folder.iterdir())


def card_code(folder):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    return code.replace("this-folder", str(folder))


def assert_drops_in(run, library, photos):
    assert ccl("export", run, "--out", "model", "--format", library) == 0
    exec(card_code("model"), names := {})
    np.testing.assert_allclose(names["embed"](photos), load(run).embed(photos), atol=1e-4)
    return names["model"]


@pytest.mark.slow
def test_transformers_alone_opens_an_adapted_network(adapted, dinov2, photos):
    assert ccl("export", adapted, "--out", "model", "--format", "transformers") == 0
    script = f"\nimport sys; torch.save(embed({list(map(str, photos))}), 'x.pt'); assert 'ccl_dist' not in sys.modules"
    execute(sys.executable, "-c", card_code("model") + script)
    np.testing.assert_allclose(torch.load("x.pt"), load(adapted).embed(photos), atol=1e-4)

    ours, theirs = (load_file(Path(folder, "model.safetensors")) for folder in ("model", dinov2))
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    card = Path("model/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["license"] == "mit"
    assert len({path.stat().st_mode for path in Path("model").iterdir()}) == 1, "a service can read the weights too"
    assert f"Base model: {dinov2}" in card


@pytest.mark.parametrize("kind", PUBLISHED)
def test_each_kind_of_model_comes_back_whole_at_another_size_with_lora_merged(kind, adapting, photos):
    torch.manual_seed(0)
    base = PUBLISHED[kind][0]()
    base.save_pretrained("base")
    side = 64 if kind in ("convnext", "swin") else 24
    changes = ["model.mean=[0.5,0.4,0.3]", "model.std=[0.2,0.3,0.4]", f"data.image_size={side}", "data.label=null"]
    run = train(*adapting, "model.encoder=./base", "model.lora_rank=2", "train.max_steps=2", "data.crop=true", *changes)
    opened = assert_drops_in(run, "transformers", photos)
    assert type(opened) is type(base)
    assert opened.state_dict().keys() == base.state_dict().keys()


def test_a_classifier_keeps_its_head_and_a_lost_base_leaves_the_bare_network(adapting, photos):
    base = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=32))
    base.save_pretrained("base")
    transformers.ViTImageProcessor().save_pretrained("base")
    run = train(*adapting, "model.encoder=./base", "train.max_steps=2")
    assert_drops_in(run, "transformers", photos)
    opened = transformers.AutoModelForImageClassification.from_pretrained("model")
    torch.testing.assert_close(opened.classifier.weight, base.classifier.weight)
    shutil.rmtree("base")
    assert_drops_in(run, "transformers", photos)


@pytest.mark.parametrize(("name", "crop"), [("test_vit", False), ("test_resnet", True)])
def test_timm_opens_its_own_and_so_do_we(name, crop, adapting, photos):
    timm.models.save_for_hf(timm.create_model(name), "base", safe_serialization=True)
    changes = ["model.lora_rank=2", "data.image_size=32", f"data.crop={crop}", "train.max_steps=2"]
    run = train(*adapting, "model.encoder=./base", *changes)
    assert_drops_in(run, "timm", photos)
    again = train(*adapting, "model.encoder=model", *changes, "method=frozen")
    np.testing.assert_allclose(load(again).embed(photos), load(run).embed(photos), atol=1e-5)


def test_a_student_comes_out_as_its_architecture_and_a_head(image_run, taught, photos, capsys):
    run = train(*image_run, *taught, "model.encoder=test_resnet", "data.image_size=32", "eval.erase=true")
    assert_drops_in(run, "timm", photos)
    assert Path("model/head.safetensors").exists()
    assert_reported(capsys.readouterr().err, "needs-head", "head.safetensors", "README.md")


def test_a_fine_tuned_backbone_comes_out_with_the_layers_after_it(image_run, dinov2, photos):
    run = train(*image_run, f"model.backbone={dinov2}", "model.fine_tune=true", "model.encoder=mlp")
    assert_drops_in(run, "transformers", photos)
    for _ in range(2):
        assert ccl("export", run, "--out", "own") == 0
    assert Path("own/backbone/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("changes", "library", "expected"),
    [
        ("", "timm", ["foreign-architecture", "--format transformers"]),
        ("model.encoder=convnet method=ccl model.train_blocks=null", "timm", ["foreign-architecture", "--format out"]),
        ("method=hide hide.dim=4", "transformers", ["stages-lost"]),
    ],
)
def test_what_a_library_cannot_hold_is_refused(changes, library, expected, adapting, capsys):
    run = train(*adapting, *changes.split(), "train.max_steps=1")
    assert ccl("export", run, "--out", "model", "--format", library) == 2
    assert_reported(capsys.readouterr().err, *expected)
    assert not Path("model").exists()


def test_only_our_own_export_is_replaced(adapted, dinov2):
    shutil.copytree(dinov2, "theirs")
    assert ccl("export", adapted, "--out", "theirs", "--format", "transformers") == 2
    assert Path("theirs/model.safetensors").read_bytes() == (dinov2 / "model.safetensors").read_bytes()
    assert ccl("export", adapted, "--out", "ours", "--format", "transformers") == 0
    Path("ours/notes.txt").write_text("mine")
    assert ccl("export", adapted, "--out", "ours", "--format", "transformers") == 0
    assert Path("ours/notes.txt").read_text() == "mine"
