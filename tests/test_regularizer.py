import fairlearn.metrics as fairlearn
import lightning as L
import pytest
import torch
from torch import nn

import lightning_neufair as nf

from projects import QUIET, Data
from support import batches, decisions, mlp, population
from two_ranks import Regularised

ORACLES = {
    "equalized_odds": fairlearn.equalized_odds_difference,
    "equal_opportunity": fairlearn.equal_opportunity_difference,
    "demographic_parity": fairlearn.demographic_parity_difference,
}
X, Y, GROUP = population(200, seed=0)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("metric", ["demographic_parity", "equal_opportunity"])
def test_the_posters_gradient_is_proposition_1(order, metric):
    theta, z, weight = torch.randn(X.shape[1], requires_grad=True), 2 * GROUP - 1, -7.0
    regularizer = nf.MomentRegularizer(metric, orders=[order], weights=[weight])
    penalty = regularizer(X @ theta, Y, z)
    sigma = torch.sigmoid(X @ theta).detach()
    signs = z * (Y if metric == "equal_opportunity" else 1)
    expected = weight * order / len(X) * ((sigma ** (order - 1) * signs * sigma * (1 - sigma))[:, None] * X).sum(dim=0)
    assert torch.allclose(torch.autograd.grad(penalty, theta)[0], expected, atol=1e-5)
    assert torch.isclose(penalty, weight * (sigma**order * signs).mean())
    assert torch.isclose(regularizer(X @ theta, Y, GROUP), penalty)


def test_the_default_gradient_is_that_of_the_augmented_lagrangian():
    _, y, group = population(300, seed=0, groups=3)
    logits = (torch.randn(300) + group).requires_grad_()
    regularizer = nf.MomentRegularizer("equalized_odds", 3, decisions=False, tolerance=0, stiffness=5).eval()
    regularizer.multipliers.normal_()
    powers = logits.sigmoid()[:, None] ** torch.tensor([1, 2])
    means = torch.stack([powers[(y == label) & (group == each)].mean(0) for label in (0, 1) for each in range(3)]).view(
        2, 3, 2
    )
    differences = means - means.mean(dim=1, keepdim=True)
    expected = (regularizer.multipliers * differences + 2.5 * differences**2).sum()
    found = regularizer(logits, y, group)
    assert torch.isclose(found, expected, atol=1e-6)
    assert torch.allclose(*(torch.autograd.grad(value, logits)[0] for value in (found, expected)), atol=1e-6)
    assert regularizer.violation(logits, y, group) == pytest.approx(
        float((means.amax(1) - means.amin(1)).max().detach()), abs=1e-6
    )


@pytest.mark.parametrize(
    ("metric", "groups", "size"),
    [
        ("demographic_parity", 2, 128),
        ("equal_opportunity", 2, 128),
        ("equalized_odds", 4, 128),
        ("demographic_parity", 2, 8),
    ],
)
def test_one_line_in_a_plain_loop_closes_most_of_the_gap(metric, groups, size):
    def gap_and_accuracy(regularizer):
        torch.manual_seed(0)
        model, data = mlp(16), batches(population(6000, seed=1, groups=groups, bias=2), size)
        optimizer = torch.optim.Adam(model.parameters(), 0.01 if size > 8 else 0.002)
        for x, y, group in data * (10 if size > 8 else 3):
            logits = model(x).flatten()
            loss = nn.functional.binary_cross_entropy_with_logits(logits, y.float()) + regularizer(logits, y, group)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        x, y, group = population(20_000, seed=2, groups=groups, bias=2)
        decided = decisions(model, x)
        return ORACLES[metric](y.numpy(), decided, sensitive_features=group.numpy()), (decided == y.numpy()).mean()

    gap, accuracy = gap_and_accuracy(lambda *_: 0)
    new_gap, new_accuracy = gap_and_accuracy(nf.MomentRegularizer(metric, groups))
    assert new_gap < gap / 3
    assert new_accuracy > accuracy - 0.08  # Parity alone costs about five points here.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [GROUP == 0, Y == 0, torch.arange(200) < 1, torch.arange(200) < 0])
@pytest.mark.parametrize("metric", ORACLES)
def test_a_batch_that_lacks_a_group_or_a_label_is_harmless(metric, rows, dtype):
    regularizer = nf.MomentRegularizer(metric).to(dtype)
    regularizer(X[:, -1].to(dtype), Y, GROUP)
    logits = (40 * X[rows, 0]).to(dtype).requires_grad_()
    penalty = regularizer(logits, Y[rows], GROUP[rows])
    penalty.backward()
    assert penalty.isfinite()
    assert logits.grad.isfinite().all()
    assert regularizer.multipliers.dtype == torch.float32
    if len(GROUP[rows].unique()) < 2:
        assert penalty == 0
        assert not logits.grad.any()


def test_named_groups_and_the_favourable_label():
    names = [["f", "m", "x"][each] for each in GROUP + (torch.arange(200) < 20) * (2 - GROUP)]
    logits = X[:, -1].clone().requires_grad_()
    nf.MomentRegularizer("equal_opportunity", groups=["f", "m"], favorable=0)(logits, Y, names).backward()
    assert torch.equal(logits.grad != 0, (Y == 0) & (torch.arange(200) >= 20))


def test_unknown_groups_are_not_ignored_in_silence():
    with pytest.raises(ValueError, match="0 to 1"):
        nf.MomentRegularizer()(X[:, 0], Y, 2 * GROUP - 1)


def test_multipliers_stay_still_in_evaluation_and_resume_with_the_checkpoint():
    trainer, model = L.Trainer(**QUIET, max_epochs=1), Regularised()
    trainer.fit(model, Data())
    learnt = model.regularizer.multipliers.clone()
    assert learnt.any()
    model.regularizer.eval()(X[:, -1], Y, GROUP)
    assert torch.equal(model.regularizer.multipliers, learnt)
    L.Trainer(**QUIET, max_epochs=1).fit(
        resumed := Regularised(), Data(), ckpt_path=trainer.checkpoint_callback.best_model_path
    )
    assert torch.equal(resumed.regularizer.multipliers, learnt)


def test_selection_prefers_the_tolerance_then_f1_then_nearness():
    score = nf.MomentRegularizer(tolerance=0.01).selection_score
    assert score(0.6, 0.01) > score(0.5, 0.0) > score(0.1, 0.02) > score(0.9, 0.2)
