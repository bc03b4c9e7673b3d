"""A certified head whose scorers are probes, as arrays."""

from typing import Any, cast

import numpy as np

from ccl_dist.budgets.certificate import Certificate
from ccl_dist.budgets.certified import CertifiedHead
from ccl_dist.budgets.posteriors import Calibration, Posteriors
from ccl_dist.budgets.rule import Rule
from ccl_dist.evaluation.probes import Probe


def to_arrays(head: CertifiedHead) -> dict[str, Any]:
    arrays = {
        "gains": head.rule.gains,
        "prices": np.ascontiguousarray(head.rule.prices),
        "calibration": np.append(head.calibration.slope, head.calibration.shift),
        "given": np.array(head.folds[0].given, np.int64),
    }
    for fold, posteriors in enumerate(head.folds):
        for number, probe in enumerate([posteriors.label, *posteriors.groups]):
            arrays |= {f"{fold}/{number}/{name}": array for name, array in cast(Probe, probe).to_arrays().items()}
    return arrays


def from_arrays(arrays: dict[str, Any], certificate: Certificate) -> CertifiedHead:
    by_fold: dict[int, dict[int, dict[str, Any]]] = {}
    for key in (key for key in arrays if "/" in key):
        fold, number, name = key.split("/")
        by_fold.setdefault(int(fold), {}).setdefault(int(number), {})[name] = arrays[key]
    folds = []
    for _, probes in sorted(by_fold.items()):
        label, *groups = (Probe.from_arrays(probes[number]) for number in sorted(probes))
        folds.append(Posteriors(label, list(groups), arrays["given"].tolist()))
    calibration = Calibration(float(arrays["calibration"][0]), arrays["calibration"][1:])
    return CertifiedHead(folds, calibration, Rule(arrays["gains"], arrays["prices"]), certificate)
