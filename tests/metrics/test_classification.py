import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from ccl_dist.metrics.classification import score_predictions, score_probabilities
from ccl_dist.metrics.comparison import NO_DIFFERENCE, difference, mean_over_seeds
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.tables.categories import Categories
from tests.helpers import assert_reported
from tools.interval_coverage import WORLDS, simulate

RATES = {
    "selection_rate": fairlearn.selection_rate,
    "tpr": fairlearn.true_positive_rate,
    "fpr": fairlearn.false_positive_rate,
}


def scored(y, guess, group, p=None, ids=None, n_classes=2):
    y, guess, group = map(np.asarray, (y, guess, group))
    labels, groups = (Categories(y, tuple("012345"[:n_classes])), Categories(group, tuple("abcde"[: group.max() + 1])))
    return score_predictions(labels, guess, groups, np.arange(len(y)) if ids is None else ids, p)


@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(2, 3))
def test_rates_and_gaps_equal_fairlearns(seed, n_groups, n_classes):
    rng = np.random.default_rng(seed)
    y, group = rng.integers(n_classes, size=150), rng.integers(n_groups, size=150)
    assume(len(set(zip(y, group, strict=True))) == n_groups * n_classes)
    p = rng.multinomial(9, np.ones(n_classes) / n_classes, 150) / 10 + np.eye(n_classes)[y] / 10  # with ties
    guess = p.argmax(axis=1)
    ours = scored(y, guess, group, p, n_classes=n_classes).to_dict()

    ranges = []
    for label in range(n_classes == 2, n_classes):
        frame = fairlearn.MetricFrame(
            metrics=RATES, y_true=(y == label) * 1, y_pred=(guess == label) * 1, sensitive_features=group
        )
        ranges.append(frame.difference())
        for code, rates in enumerate(ours["groups"].values()):
            rates = rates if n_classes == 2 else rates["classes"][str(label)]
            assert [rates[rate]["value"] for rate in RATES] == pytest.approx(frame.by_group.loc[code].tolist())
    expected = {
        "dp": max(each.selection_rate for each in ranges),
        "eopp": max(each.tpr for each in ranges),
        "fpr_gap": max(each.fpr for each in ranges),
        "eo": max(each.tpr + each.fpr for each in ranges),
        "accuracy": accuracy_score(y, guess),
        "balanced_accuracy": balanced_accuracy_score(y, guess),
        "majority_accuracy": np.bincount(y).max() / 150,
        "worst_group_accuracy": pd.Series(y == guess).groupby([y, group]).mean().min(),
        "auc": np.mean([roc_auc_score(y == label, p[:, label]) for label in range(n_classes == 2, n_classes)]),
    }
    assert {name: ours[name]["value"] for name in expected} == pytest.approx(expected)
    assert all(ours[name]["low"] <= ours[name]["value"] <= ours[name]["high"] for name in expected)


def test_an_empty_cell_makes_a_gap_undefined_not_zero():
    figures = scored([0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]).to_dict()
    assert figures["eo"] == {
        "value": None,
        "low": None,
        "high": None,
        "reason": "group 'b' has no rows with the label '1'",
    }
    assert (figures["eopp"]["value"], figures["groups"]["b"]["tpr"]["value"]) == (None, None)
    assert (figures["dp"]["value"], figures["fpr_gap"]["value"]) == (0, 0.5)


def test_constant_predictions_are_flagged():
    y = np.arange(200) % 2
    assert_reported(scored(y, np.ones(200, int), np.arange(200) // 100).warnings[0], "constant")
    assert not scored(y, y, np.arange(200) // 100).warnings


def test_rows_that_share_an_id_are_one_piece_of_evidence():
    y, guess, group = np.random.default_rng(0).integers(2, size=(3, 3000))
    copies = np.arange(3000).repeat(9)

    def width(*arguments, **options):
        dp = scored(*arguments, **options).metrics["accuracy"]
        return dp.high - dp.low

    assert width(y[copies], guess[copies], group[copies], ids=copies) == pytest.approx(width(y, guess, group), rel=0.1)
    assert width(y[copies], guess[copies], group[copies]) == pytest.approx(width(y, guess, group) / 3, rel=0.1)


def test_the_auc_interval_matches_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=500)
    x = y + rng.normal(size=500)
    ours = scored(y, (x > 0.5) * 1, np.arange(500) % 2, np.stack([-x, x], axis=1)).metrics["auc"]
    plain = [roc_auc_score(y[rows], x[rows]) for rows in rng.integers(500, size=(400, 500))]
    assert [ours.low, ours.high] == pytest.approx(np.quantile(plain, [0.025, 0.975]), abs=0.008)


@pytest.mark.parametrize("world", ["two groups, no gap", "five unequal groups, no gap", "five, the largest apart"])
@pytest.mark.slow
def test_gap_intervals_cover_the_truth_and_are_not_wide(world):
    coverage, width = simulate(WORLDS[world], trials=200)
    assert coverage.min() >= 0.92
    assert width.max() <= 1.5


def comparison(rng, planted=0.0, rows=400, seeds=3):
    """Two methods over seeds. Each has its own errors on each row, and each run its own threshold for each group."""
    y, group = rng.integers(2, size=(2, rows))
    shared, runs = 2 * y - 1 + 0.4 * group + rng.normal(size=rows), []
    for shift in (planted, 0.0):
        own = shared + rng.normal(0, 0.3, rows) - shift * group
        guesses = (own + rng.normal(0, 0.3, rows) > rng.normal(0, 0.1, 2)[group] for _ in range(seeds))
        runs.append([scored(y, guess * 1, group).metrics for guess in guesses])
    return {
        m: difference(m, *([f[m] for f in side] for side in runs)).verdict for m in ("accuracy", "dp", "eo", "eopp")
    }


@pytest.mark.slow
def test_equal_methods_are_rarely_told_apart():
    rng = np.random.default_rng(0)
    false_alarms = sum(set(comparison(rng, rows=200).values()) != {NO_DIFFERENCE} for _ in range(200))
    assert false_alarms <= 20


def test_a_planted_gap_is_found():
    assert comparison(np.random.default_rng(0), planted=-1.5, rows=2000, seeds=5)["dp"] == "worse"


def test_the_spread_over_seeds_widens_an_interval_and_a_degenerate_model_gets_no_praise():
    y, group = np.random.default_rng(0).integers(2, size=(2, 400))
    fair, unfair = (scored(y, guess, group).metrics["dp"] for guess in (np.ones(400, int), group))
    assert mean_over_seeds([fair, fair], "dp").high == pytest.approx(fair.high)
    assert mean_over_seeds([fair, unfair], "dp").high == 1
    assert difference("dp", [fair], [unfair]).verdict == "better"
    assert difference("dp", [fair], [unfair], degenerate=True).verdict == "not meaningful"


def test_an_interval_that_holds_zero_still_does_as_a_mean_over_seeds():
    for value in np.random.default_rng(0).random(200):
        assert all(mean_over_seeds([Estimate(value, 0.0, 1.0)] * seeds, "dp").low == 0 for seeds in (1, 3))


def test_eo_leaves_a_stray_group_out_of_both_its_rates():
    groups = Categories(np.array([0] * 4 + [1] * 4 + [2]), ("a", "b", "stray"))
    labels = Categories(np.array([0, 0, 1, 1] * 2 + [1]), ("no", "yes"))
    decisions = np.array([0, 1, 1, 1, 0, 0, 0, 1, 0])
    scores = score_probabilities(labels, np.eye(2)[decisions], groups, np.arange(9))
    assert scores.metrics["eo"].value == pytest.approx(1.0)
    assert_reported(scores.warnings[-1], "left-out", "'stray'")


@pytest.mark.parametrize("seed", range(10))
def test_one_changed_prediction_is_never_a_detectable_difference(seed):
    rng = np.random.default_rng(seed)
    labels, groups = Categories(np.arange(60) % 3, tuple("abc")), Categories(np.arange(60) % 4, tuple("wxyz"))
    guesses = np.where(rng.random(60) < 0.7, labels.codes, rng.integers(3, size=60))

    def metrics(decisions):
        return score_probabilities(labels, np.eye(3)[decisions], groups, np.arange(60)).metrics

    before = metrics(guesses)
    for row in range(0, 60, 5):
        after = metrics((guesses + (np.arange(60) == row)) % 3)
        assert {difference(gap, [after[gap]], [before[gap]]).verdict for gap in ("dp", "eo", "eopp")} == {NO_DIFFERENCE}
