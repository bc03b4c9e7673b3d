import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm

from ccl_dist.constraints.bounds import Annotations, Bounds, Constraints
from ccl_dist.constraints.certificate import certify
from ccl_dist.metrics.classification import score_predictions
from ccl_dist.tables.categories import Categories

ALL = {"dp": 1.0, "eo": 2.0, "eopp": 1.0, "impact_ratio": 0.01}


def people(labels, groups, ids=None):
    labels, groups = (Categories(codes, tuple("abcde"[: codes.max() + 1])) for codes in (labels, groups))
    return Annotations(labels, {"g": groups}, np.arange(len(labels.codes)) if ids is None else ids)


def claims(limits, confidence, who, decisions):
    held = Bounds(Constraints(limits, confidence), who)
    return {claim.metric: claim for claim in certify(held, held.rates(decisions)).claims}


@given(st.integers(0, 999), st.integers(2, 3), st.integers(2, 3))
def test_estimates_are_the_audits_figures_and_bounds_lie_beyond_them(seed, n_groups, n_classes):
    rng = np.random.default_rng(seed)
    who = people(rng.integers(-1, n_classes, 400), rng.integers(-1, n_groups, 400))
    decisions = rng.integers(n_classes, size=400)
    figures = score_predictions(who.labels, decisions, who.attributes["g"], who.ids).metrics
    for metric, claim in claims(ALL, 0.95, who, decisions).items():
        assert claim.estimate == pytest.approx(figures[metric].value)
        assert (claim.bound < claim.estimate) == (metric == "impact_ratio")


def test_the_bound_of_two_groups_is_newcombes():
    groups, decisions = np.repeat([0, 1], [70, 80]), np.repeat([1, 0, 1, 0], [56, 14, 48, 32])
    first, second = (binomtest(k, n).proportion_ci(0.95, "wilson") for k, n in ((56, 70), (48, 80)))
    bound = claims({"dp": 1.0}, 0.95, people(decisions, groups), decisions)["dp"].bound
    assert bound == pytest.approx(0.2 + np.hypot(first.high - 0.8, 0.6 - second.low))


def test_more_groups_and_limits_share_the_risk():
    who = people(np.arange(120) % 2, np.arange(120) // 30)
    assert Bounds(Constraints({"dp": 0.1, "eopp": 0.1}, 0.95), who).z == pytest.approx(norm.isf(0.05 / 24))


def test_copies_of_a_row_with_one_id_are_no_more_evidence():
    labels, groups, decisions = np.random.default_rng(0).integers(2, size=(3, 300))
    copies = np.arange(300).repeat(4)
    once = claims({"dp": 1.0}, 0.95, people(labels, groups), decisions)["dp"].bound
    with_ids, without = (people(labels[copies], groups[copies], ids) for ids in (copies, None))
    assert claims({"dp": 1.0}, 0.95, with_ids, decisions[copies])["dp"].bound == pytest.approx(once)
    assert claims({"dp": 1.0}, 0.95, without, decisions[copies])["dp"].bound < once - 0.03
