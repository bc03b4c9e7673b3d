import pytest
import torch
from lightly.loss import VICRegLoss
from torch.nn import functional as F

from ccl_dist.methods.passes import Passes
from ccl_dist.methods.term import Step
from tests.helpers import codes, read, refused, train, trainer_of, weights


def step_of(trainer, **changes):
    objective, batch = trainer.objective, next(trainer.batches())
    projections = torch.randn(
        2, len(batch.rows), 5, dtype=torch.float64, generator=torch.manual_seed(0)
    ).requires_grad_()
    labels = {task: codes[batch.rows] for task, codes in objective.labels.items()}
    passes = Passes(objective.norm.for_batch(batch.counts), is_autocast=False, chunk_rows=None)
    return Step(batch, projections, projections, objective.groups[batch.rows], labels, passes=passes, **changes)


def test_vicreg_equals_lightlys(table_run):
    with trainer_of(*table_run, "method=vicreg") as trainer:
        step = step_of(trainer)
        torch.testing.assert_close(trainer.objective.terms["vicreg"](step), VICRegLoss()(*step.projections))


def test_fscl_equals_its_formula_and_so_does_its_gradient(table_run):
    with trainer_of(*table_run, "method=fscl", "eval.label_fraction=0.7", "train.batch_size=24") as trainer:
        step = step_of(trainer)
        ours = trainer.objective.terms["fscl"](step)
    u = F.normalize(step.projections.flatten(0, 1))
    s, y, g = u @ u.T / 0.25, step.labels["repaid"].repeat(2), step.groups.repeat(2)
    by_cell = {}
    for i in (y >= 0).nonzero()[:, 0]:
        if (negatives := (g == g[i]) & (y != y[i]) & (y >= 0)).any():
            positives = [(y == y[i]) & (g == group) & (torch.arange(len(y)) != i) for group in (0, 1)]
            attraction = torch.stack([s[i, each].mean() for each in positives if each.any()]).mean()
            by_cell.setdefault((int(y[i]), int(g[i])), []).append(s[i, negatives].logsumexp(0) - attraction)
    expected = torch.stack([torch.stack(each).mean() for each in by_cell.values()]).mean()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, step.own_projections, retain_graph=True) for each in (ours, expected))
    )


def test_byols_teacher_follows_its_student_and_resumes_with_it(table_run):
    arguments = [*table_run, "method=byol", "loss.terms.byol.momentum=0.5"]
    with trainer_of(*arguments) as trainer:
        student, teacher = (
            next(each.parameters()) for each in (trainer.objective.encoder, trainer.objective.terms["byol"].teacher)
        )
        before = student.detach().clone()
        trainer.take_step(next(trainer.batches()))
    torch.testing.assert_close(teacher - before, (student - before) / 2, rtol=0.01, atol=1e-7)
    assert (student - before).abs().max() > 1e-4
    train(*arguments, "train.max_steps=5", "out=parts")
    assert weights(train(*arguments, "out=parts")) == weights(train(*arguments, "out=whole"))


def test_a_long_gradient_is_clipped(table_run):
    with trainer_of(*table_run, "train.clip_norm=0.001") as trainer:
        assert trainer.take_step(next(trainer.batches()), is_logged=True).logs["train/gradient_norm"] > 0.01
    assert torch.nn.utils.get_total_norm([each.grad for each in trainer.parameters]) == pytest.approx(0.001, rel=1e-2)


def test_a_run_needs_no_attribute_and_then_claims_no_gap(table_run):
    run = train(*table_run, "data.sensitive=null", "eval.leakage=true", "eval.every=10", "eval.report=true")
    task = read(run)["tasks"]["repaid"]
    assert task["accuracy"]["value"] > 0.7
    assert [task[gap]["value"] for gap in ("dp", "eo", "impact_ratio")] == [None] * 3
    assert "no-attribute" in codes(read(run, "data.json")["warnings"])
    assert weights(run) == weights(train(*table_run, "data.sensitive=null", "method=simclr"))
    for needs_groups in ("method=hide", "eval.max_dp=0.1"):
        with refused("no-attribute", "data.sensitive"):
            train(*table_run, "data.sensitive=null", needs_groups, "out=refused")


def test_byols_teacher_has_what_was_fitted_to_the_data(table_run):
    with trainer_of(*table_run, "method=byol", "model.encoder=transport") as trainer:
        trainer.take_step(next(trainer.batches()))
    assert trainer.objective.terms["byol"].teacher[0].body.basis.any()


def test_byols_loss_adds_its_two_directions(table_run):
    with trainer_of(*table_run, "method=byol") as trainer:
        batch, byol = next(trainer.batches()), trainer.objective.terms["byol"]
        loss, _ = trainer.objective(batch)
        x = batch.views.flatten(0, 1)
        (p1, p2), (t1, t2) = byol.predictor(trainer.objective.network()(x)).chunk(2), byol.teacher(x).chunk(2)
    torch.testing.assert_close(
        loss, (4 - 2 * torch.cosine_similarity(p1, t2) - 2 * torch.cosine_similarity(p2, t1)).mean()
    )
