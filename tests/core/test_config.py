from pathlib import Path

import pytest

from ccl_dist import FairClassifier
from ccl_dist.core.config_files import Request, dump_config, load_config, presets
from ccl_dist.methods.objective import choose_terms
from ccl_dist.runs.grid import Slurm, plan_comparison
from tests.helpers import refused


@pytest.mark.parametrize("preset", presets())
def test_every_preset_survives_being_saved(preset, tmp_path):
    config = load_config(preset)
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config("saved.yaml") == config


def test_overrides_beat_the_file_which_beats_its_parent(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: adult\ntrain: {epochs: 7, lr: 0.5}\nloss.temperature: 0.1\n")
    config = load_config("mine.yaml", ["train.lr=2e-3"])
    assert (config.train.epochs, config.train.lr, config.loss.temperature) == (7, 0.002, 0.1)
    assert (config.name, config.data.source, config.train.weight_decay) == ("mine", "adult", 0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(("newline", "indent"), [("\n", "  "), ("\r\n", "\t")])
def test_yaml_means_what_people_mean(encoding, newline, indent, tmp_path):
    lines = ["train:", ">lr: 1e-3", ">max_steps: 1e4", "seed: 010", "data:", ">positive: NO", ">sensitive: région"]
    lines += [">label: [2020, on]", ">sensitive_as_input: Yes", ">sheet:"]
    (tmp_path / "c.yaml").write_bytes(newline.join(lines).replace(">", indent).encode(encoding))
    config = load_config("c.yaml")
    assert (config.train.lr, config.train.max_steps, config.seed) == (0.001, 10_000, 10)
    data = config.data
    assert (data.positive, data.sensitive, data.label) == ("NO", ["région"], ["2020", "on"])
    assert data.sensitive_as_input is True
    assert data.sheet == []


def test_an_override_keeps_its_symbols():
    data = load_config("table", ["data.sensitive=age>=25", "data.positive=>50K", "data.label=a: #b"]).data
    assert (data.sensitive, data.positive, data.label) == (["age>=25"], ">50K", ["a: #b"])


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.epoch=3", ["unknown-key", "'train.epochs'?"]),
        ("lr=3", ["unknown-key", "'train.lr'?"]),
        ("train=3", ["section-as-key", "'train'"]),
        ("train.epochs", ["bad-override", "'train.epochs'"]),
        ("train.epochs=0", ["bad-setting", "train.epochs", "'0'"]),
        ("train.epochs=1.5", ["bad-setting", "train.epochs", "'1.5'"]),
        ("train.lr=nan", ["bad-setting", "train.lr", "finite"]),
        ("method=simclear", ["bad-setting", "'simclr'"]),
        ("views.crop_scale=[0.9,0.1]", ["bad-setting", "views.crop_scale", "lower bound"]),
        ("data.pack_size=8", ["bad-setting", "data.pack_size", "data.image_size"]),
        ("train.warmup_epochs=500", ["bad-setting", "warm-up"]),
    ],
)
def test_impossible_settings_are_refused(override, expected):
    with refused(*expected):
        load_config("demo", [override])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed: 1\nseed: 2\n", ["set-twice", "line 2", "'seed'"]),
        ("train: {lr: 1}\ntrain.lr: 2\n", ["set-twice", "'train.lr'"]),
        ("train:\n  lr: [1\n", ["bad-yaml", "bad.yaml, line"]),
        ("", ["empty-config", "bad.yaml"]),
        ("extends: bad.yaml\n", ["config-loop", "bad.yaml"]),
        ("extends: adlut\n", ["no-config", "'adult'?"]),
        ("format: 99\nnew_key: 1\n", ["newer-format", "99"]),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            ["config-too-large", "aliases"],
        ),
    ],
)
def test_bad_files_are_refused(text, expected, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with refused(*expected):
        load_config("bad.yaml")


def test_of_several_parents_the_later_wins():
    Path("fast.yaml").write_text("train: {epochs: 7}\n")
    Path("mine.yaml").write_text("extends: [adult, table-fair, fast.yaml]\n")
    mine = load_config("mine.yaml")
    assert (mine.data.source, mine.method, mine.model.width, mine.train.epochs) == ("adult", "ccl-align", 128, 7)


@pytest.mark.parametrize(
    ("settings", "users"),
    [
        (["hide.dim=4"], "hide, adversarial"),
        (["method=hide", "loss.temperature=1"], "ccl, simclr"),
        (["cluster.k=3"], "cluster"),
    ],
)
def test_a_typed_key_that_the_method_does_not_use_is_refused(settings, users):
    with refused("no-effect", settings[-1].partition("=")[0], users):
        load_config("table", settings)
    Path("mine.yaml").write_text("\n".join(each.replace("=", ": ") for each in settings))
    with refused("no-effect", users):
        load_config("mine.yaml")


def test_a_key_may_serve_any_method_of_the_command_and_a_preset_any_method():
    request = Request.of("table", ["loss.align_weight=3"])
    assert len(plan_comparison(request, ["raw", "ccl-align"], 1, None, Slurm()).points) == 2
    with refused("no-effect", "ccl-align"):
        plan_comparison(request, ["raw", "simclr"], 1, None, Slurm())
    assert load_config("celeba-fair", ["method=raw"]).method == "raw"


def test_limits_have_a_confidence_by_default_as_in_python():
    assert load_config("table", ["eval.max_dp=0.1"]).eval.confidence == FairClassifier().confidence == 0.95


def test_a_terms_argument_changes_neither_its_weight_nor_another_method():
    request = Request.of("table", ["loss.terms.alignment.distance=sinkhorn", "loss.align_weight=20"])
    plain, aligned = map(
        choose_terms, plan_comparison(request, ["simclr", "ccl-align"], 1, None, Slurm()).points.values()
    )
    assert list(plain) == ["simclr"]
    assert (aligned["alignment"].arguments, set(aligned["alignment"].weights.values())) == (
        {"distance": "sinkhorn"},
        {20},
    )
    with refused("no-effect", ": byol"):
        load_config("table", ["loss.terms.byol.momentum=0.9"])
