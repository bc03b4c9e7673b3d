"""How often FairEncoder's certificate holds: python -m tools.encoder_coverage [--trials 200]

Each trial fits on people drawn from Adult, which is then the population. The worst classifier there says yes to the
codes that men have more often. A brief training hides little, so the codebook must do the work.
"""

import argparse
import logging
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd

from ccl_dist import FairEncoder, UserError
from ccl_dist.core.console import log
from tools.budget_coverage import population

PEOPLE = 4000
LIMIT = 0.15


def trial(seed: int) -> tuple[float, float] | None:
    """Return the certified bound and the worst classifier's dp, or None for a refusal. Odd seeds train with labels."""
    x, y, sex = population()
    rows = np.random.default_rng(seed).integers(len(y), size=PEOPLE)
    encoder = FairEncoder(max_dp=LIMIT, random_state=seed, settings={"train.max_steps": 20, "train.threads": 1})
    try:
        with patch("ccl_dist.training.encoder._leakage"), warnings.catch_warnings(action="ignore"):
            encoder.fit(x[rows], y[rows] if seed % 2 else None, sensitive_features=sex[rows])
    except UserError:
        return None
    codes, _ = pd.factorize(encoder.transform(x)[:, 0])
    shares = pd.crosstab(codes, sex, normalize="columns")
    return encoder.certificate_.bound, (shares[True] - shares[False]).clip(0).sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.encoder_coverage", description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    log.setLevel(logging.ERROR)
    outcomes = [trial(2000 + seed) for seed in range(trials)]
    bound, worst = np.array([outcome for outcome in outcomes if outcome]).T
    print(f"Of {trials} trials, {trials - len(bound)} were refused, and the bound held in {(worst <= bound).sum()}.")
    print(f"On average it was {bound.mean():.3f}, and the worst classifier's dp {worst.mean():.3f}.")
