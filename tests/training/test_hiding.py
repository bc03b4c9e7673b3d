"""`hide`, its baseline, the inputs that it starts from, and the attackers that judge it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from ccl_dist import FairEncoder, audit, load
from ccl_dist.metrics.intervals import Resampled
from ccl_dist.metrics.leakage import WORST, leakage, worst
from ccl_dist.metrics.probes import Labelled
from ccl_dist.metrics.scored import Embedded
from ccl_dist.tables.splits import Split
from ccl_dist.training.sizing import Sizing
from tests.forks import on_ranks
from tests.helpers import ccl, config, dataset, read, refused, train, weights
from tools import synthetic

RNG = np.random.default_rng(0)
SKILL, GROUP = RNG.normal(size=(3000, 3)), RNG.integers(3, size=3000)
SHEET = pd.DataFrame({"group": np.array(list("abc"))[GROUP], "y": SKILL[:, 0] > 0, "note": "x"})
# The group moves one direction and spreads another, which no linear eraser undoes.
LATENT = np.column_stack([SKILL, GROUP + RNG.normal(0, 0.3, 3000), RNG.normal(size=3000) * (0.2 + GROUP)])
VECTORS = (LATENT @ RNG.normal(size=(5, 64))).astype(np.float32)


@pytest.fixture(scope="module")
def embeddings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    np.save(folder / "x.npy", VECTORS)
    SHEET.to_csv(folder / "rows.csv", index=False)
    data = [f"data.path={folder}/x.npy", f"data.sheet={folder}/rows.csv", "data.sensitive=group", "data.label=y"]
    quick = "train.epochs=40 train.batch_size=256 hide.dim=4 eval.probe=linear eval.report=false train.device=cpu"
    return ["embeddings-hide", *data, "data.stable_split=false", *quick.split()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "accuracy"), [("method=hide", 0.85), ("data.known_fraction=0.5", 0.85), ("method=adversarial", 0.8)]
)
def test_the_attribute_goes_and_the_task_stays(change, accuracy, embeddings):
    hidden, control = (read(train(*embeddings, change, f"hide.strength={s}", f"out={s}")) for s in (1, 0))
    assert hidden["input_leakage"][WORST]["low"] > 0.95
    assert hidden["leakage"][WORST]["value"] < 0.62
    assert hidden["leakage"][WORST]["high"] < control["leakage"][WORST]["low"]
    assert hidden["tasks"]["y"]["accuracy"]["value"] > accuracy


@pytest.mark.parametrize("method", ["hide", "adversarial"])
def test_it_needs_no_label_and_resumes_exactly(method, embeddings):
    short = [*embeddings, f"method={method}", "train.epochs=2", "eval.leakage=false"]
    train(*short, "data.label=null", "out=parts", "train.max_steps=7")
    assert weights(train(*short, "data.label=null", "out=parts")) == weights(train(*short, "out=whole"))


def test_embeddings_come_as_an_array_or_a_list_column_and_stay_one_input(embeddings, capsys):
    short = [*embeddings, "train.epochs=1", "eval.leakage=false", "data.bins=8"]
    SHEET.assign(embedding=list(VECTORS)).to_parquet("t.parquet")
    from_array, from_column = train(*short), train(*short, "data.path=t.parquet", "data.sheet=null", "out=column")
    assert weights(from_array) == weights(from_column)
    summary = read(from_array, "data.json")
    assert (summary["features"], len(summary["columns"])) == (64, 4)

    expected = load(from_array).embed(VECTORS)
    np.testing.assert_array_equal(load(from_array).embed("t.parquet"), expected)
    assert ccl("embed", from_array, config(*short).data.path, "--out", "z.npy") == 0
    np.testing.assert_array_equal(np.load("z.npy"), expected)
    with refused("uneven-embeddings", "64 numbers"):
        load(from_array).embed(VECTORS[:, :9])


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (VECTORS[:-1], ["row-counts", "2,999"]),
        (VECTORS[:, 0], ["bad-shape", "[rows, length]"]),
        (np.where(np.arange(3000)[:, None] == 7, np.nan, VECTORS), ["not-finite", "line 9", "'embedding'"]),
        (VECTORS.astype(object), ["not-an-array", "bad.npy"]),
    ],
)
def test_bad_embeddings_are_refused(array, expected, embeddings):
    np.save("bad.npy", array)
    with refused(*expected):
        train(*embeddings, "data.path=bad.npy")


@pytest.mark.usefixtures("one_attacker")
def test_fair_encoder_takes_a_wide_array_as_embeddings():
    encoder = FairEncoder(settings={"train.max_steps": 2}).fit(VECTORS, sensitive_features=GROUP)
    assert [feature.kind for feature in encoder.model_.first.preprocessing.features] == ["vector"]
    np.testing.assert_array_equal(encoder.transform(pd.DataFrame(VECTORS[:5])), encoder.transform(VECTORS[:5]))


def attacked(x, own=None):
    """`own` replaces the training rows."""
    y, parts = (GROUP == 0).astype(int), (slice(0, 1500), slice(1500, 1800), slice(1800, None))
    train, val, test = (Labelled(x[part].astype(np.float32), y[part]) for part in parts)
    train = train if own is None else Labelled(own[:1500].astype(np.float32), train.y)
    return {name: each.value for name, each in leakage(train, val, test, ("a", "b"), np.arange(1200)).items()}


def test_noise_fools_no_attacker_and_trees_find_what_lies_in_the_last_digits():
    assert attacked(SKILL)[WORST] < 0.56
    found = attacked((2 * SKILL).round() + 0.01 * (GROUP[:, None] == 0))
    assert found["linear_auc"] < 0.56
    assert found[WORST] == max(found["trees_auc"], found["trees_unseen_auc"]) > 0.95


def test_an_encoder_that_hides_only_on_its_own_rows_is_caught():
    found = attacked(SKILL + 2 * (GROUP[:, None] == 0), own=np.zeros_like(SKILL))
    assert found["linear_auc"] == found["trees_auc"] == 0.5
    assert found[WORST] >= found["linear_unseen_auc"] > 0.95


def test_an_auc_under_a_half_is_leakage():
    noise = RNG.normal(0, 0.01, 2000)
    found, _ = worst([Resampled(value, value + noise) for value in (0.55, 0.2)], [100, 100])
    assert (found.value, found.low, found.high) == pytest.approx((0.8, 0.775, 0.82), abs=0.005)


def test_an_audit_leads_with_the_worst_attacker_beside_the_inputs(capsys):
    np.save("z.npy", SKILL[:900])
    SHEET.assign(proxy=LATENT[:, 3])[:900].to_csv("t.csv", index=False)
    assert ccl("audit", "t.csv", "--label", "y", "--group", "group", "--embeddings", "z.npy") == 0
    assert capsys.readouterr().out.startswith("The worst attacker recovers the attribute at AUC 0.5")
    result = audit(label=SHEET.y[:900], group=GROUP[:900], embeddings=SKILL[:900], inputs=LATENT[:900]).to_dict()
    assert result["leakage"][WORST]["high"] < 0.7 < 0.9 < result["input_leakage"][WORST]["low"]


@pytest.mark.slow
def test_one_command_draws_the_trade_off(embeddings):
    assert ccl("tradeoff", *embeddings, "train.epochs=2", "out=runs", "--strengths", "0,1", "--limits", "0.01,0.4") == 0
    results = pd.read_csv("runs/results.csv").query("metric == 'worst_auc'")
    assert len(results) == 2 + 2 * 2 + 1, "the rows are too few for one of the limits"
    assert (results.query("method.str.startswith('raw')").value > 0.6).all(), "LEACE leaves the spread"
    assert Path("runs/tradeoff.png").read_bytes().startswith(b"\x89PNG")
    assert 'alt="y accuracy against leakage"' in Path("runs/report.html").read_text()


@pytest.mark.slow
def test_a_backbone_from_transformers_gives_its_own_features_and_travels_with_the_model(on_a_backbone):
    from transformers import AutoModel

    model, images = load(train(*on_a_backbone)), torch.rand(3, 3, 16, 16)
    theirs = AutoModel.from_pretrained(config(*on_a_backbone).model.backbone, use_kernels=False)
    tokens = theirs((images - 0.4) / 0.2).last_hidden_state
    torch.testing.assert_close(model.backbone.encoder(images), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    assert model.embed(config(*on_a_backbone).data.path).shape == (150, 4)


@pytest.mark.slow
def test_fine_tuning_moves_the_backbone_a_little_and_resumes_exactly(on_a_backbone, device):
    tuned = [*on_a_backbone, "model.fine_tune=true", f"train.device={device}"]
    whole, frozen = train(*tuned, "out=whole"), train(*on_a_backbone)
    after, before = (load_file(run / "backbone.safetensors") for run in (whole, frozen))
    assert 1e-5 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3
    train(*tuned, "out=parts", "train.max_steps=3")
    torch.testing.assert_close(load_file(train(*tuned, "out=parts") / "backbone.safetensors"), after)

    assert ccl("eval", whole, "eval.balanced=false", "out=again") == 0
    assert Path("again/predictions.csv").read_text() == (whole / "predictions.csv").read_text()


@pytest.mark.slow
def test_ranks_share_the_extraction_and_fine_tune_together(on_a_backbone):
    on_ranks(2, "train", *on_a_backbone, "model.fine_tune=true", "eval.leakage=true", "data.cache_dir=two")
    train(*on_a_backbone, "data.cache_dir=one", "out=alone")
    (two,), (one,) = (Path(cache).glob("shards/features-*/*.bin") for cache in ("two", "one"))
    np.testing.assert_allclose(np.fromfile(two, np.float32), np.fromfile(one, np.float32), atol=1e-5)


def sized(leaky_outputs, *settings):
    """The stages that are chosen for 32 outputs which each hold a column, and of which some also hold the group."""
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(2500, 32)).astype(np.float32), rng.integers(2, size=2500)
    pd.DataFrame(x).add_prefix("x").assign(group=group).to_csv("t.csv", index=False)
    arguments = ("table-hide", "data.path=t.csv", "data.sensitive=group", "data.bins=0", "data.val_fraction=0.4")
    data, z = dataset(*arguments), x.round()
    z[:, leaky_outputs] += 0.01 * group[:, None]
    train, val = (Embedded(data.rows(split), z[data.rows(split)]) for split in (Split.TRAIN, Split.VAL))
    size = Sizing(data, config(*arguments, *settings).hide, 0, train, val).choose()
    return size.width, size.n_codes > 0


@pytest.mark.parametrize(
    ("leaky_outputs", "settings", "expected"),
    [
        ([], [], (32, False)),
        ([20], [], (16, False)),
        ([0], [], (8, True)),
        ([0], ["hide.strength=0"], (32, False)),
        ([0], ["hide.dim=16"], (16, True)),
        ([10], ["hide.codes=null"], (8, False)),
    ],
    ids=str,
)
def test_the_richest_size_that_hides_the_group_is_chosen(leaky_outputs, settings, expected):
    assert sized(leaky_outputs, *settings) == expected


def test_codes_are_balanced_where_training_has_left_the_group_in():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=4000)
    z = rng.normal(size=(4000, 8)).astype(np.float32)
    z[:, 0] += group
    pd.DataFrame(z).add_prefix("x").assign(group=group).to_csv("t.csv", index=False)
    arguments = ("table-hide", "data.path=t.csv", "data.sensitive=group", "data.val_fraction=0.3", "hide.dim=8")
    data = dataset(*arguments)
    train, val, test = (Embedded(data.rows(split), z[data.rows(split)]) for split in Split)

    def leak(codes):
        size = Sizing(data, config(*arguments, f"hide.codes={codes}").hide, 0, train, val).choose()
        share_in_group = pd.Series(group[train.rows]).groupby(size.codes(train.x)).mean()
        return roc_auc_score(group[test.rows], share_in_group[size.codes(test.x)])

    assert leak("auto") < 0.62 < 0.68 < leak(128)


def test_a_chosen_size_is_served_and_stays_when_the_run_is_evaluated_again(table_run):
    run = train(*table_run, "method=hide", "hide.dim=auto", "hide.codes=auto", "data.val_fraction=0.3", "out=run")
    new, model = synthetic.people(20, seed=1), load(run)
    embeddings = model.embed(new)
    assert embeddings.shape[1] in (8, 16, 32)
    np.testing.assert_allclose(model.to_torch()(model.prepare(new))["embedding"], embeddings, atol=1e-5)
    assert ccl("eval", run, "eval.max_rows=100", "out=again") == 0
    np.testing.assert_array_equal(load("again").embed(new), embeddings)
