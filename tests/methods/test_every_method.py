"""One real step of each method, so that the quick suite notices a method that is broken."""

import math

import pytest
import torch

from ccl_dist.core.methods import METHODS
from tests.helpers import trainer_of

SETTINGS = {
    "adapt": ["model.encoder={dinov2}", "model.train_blocks=1"],
    "cluster": ["cluster.k=3", "cluster.start=0"],
    "custom": ["loss.terms.ccl.weight=1"],
}


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.trains])
def test_a_step_has_a_finite_loss_and_moves_the_encoder(method, image_run, taught, dinov2):
    settings = [setting.format(dinov2=dinov2) for setting in SETTINGS.get(method, [])]
    with trainer_of(*image_run, *taught, f"method={method}", *settings) as trainer:
        weights = list(trainer.objective.encoder.parameters())
        before = [weight.detach().clone() for weight in weights]
        logs = trainer.take_step(next(trainer.batches()), is_logged=True).logs
    assert math.isfinite(logs["train/loss"])
    assert not all(map(torch.equal, before, weights))
