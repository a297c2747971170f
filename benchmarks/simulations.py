"""The default search on populations whose true gap is known, and on Adult's small intersections."""

import numpy as np
import torch
from torch import nn

import lightning_neufair as nf
from lightning_neufair.tabular.repairing import prepare_repair

from common import prepare, quiet, train

TRIALS = 100


def population(per_cell, shifts, seed):
    """Each label moves four inputs, and each group moves them by its own shift. Two more inputs hint at the group."""
    generator = torch.Generator().manual_seed(seed)
    groups, labels = torch.cartesian_prod(torch.arange(len(shifts)), torch.arange(2)).repeat(per_cell, 1).T
    inputs = torch.randn(len(labels), 8, generator=generator)
    inputs[:, :4] += (labels - 0.5 + torch.tensor(shifts)[groups])[:, None]
    inputs[:, 4:6] += 3 * torch.stack([groups % 2, groups // 2], dim=1)
    return inputs, labels, groups


def network(seed):
    """Trained where the groups are alike, so that its gap comes from the shifts alone."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    inputs, labels, _ = population(1000, [0.0] * 4, seed)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs).flatten(), labels.float()).backward()
        optimizer.step()
    return model


@torch.no_grad()
def true_gap(model, everyone):
    rates = (model(everyone[0]).flatten() > 0).float().view(-1, int(everyone[2].max()) + 1, 2).mean(dim=0)
    return float((rates.amax(dim=0) - rates.amin(dim=0)).max())


def trials(shifts, count):
    everyone = population(50_000, shifts, 10**6)
    for seed in range(count):
        model = network(seed)
        before = true_gap(model, everyone)
        nf.repair_model(model, [population(1000, shifts, 1000 + seed)])
        yield before, true_gap(model, everyone)


def main():
    quiet()
    changed = 0
    for seed in range(TRIALS):
        inputs, labels, _ = population(1000, [0.0, 0.0], 1000 + seed)
        groups = torch.randint(2, labels.shape, generator=torch.Generator().manual_seed(seed))
        changed += nf.repair_model(network(seed % 5), [(inputs, labels, groups)]).repaired
    print(f"A fair model was changed in {changed} of {TRIALS} trials.", flush=True)

    before, after = np.array(list(trials([-0.105, 0.105], TRIALS))).T
    print(
        f"A true gap of {100 * before.mean():.1f} fell in {(after < before).sum()} of {TRIALS} trials, "
        f"to {100 * after.mean():.1f} on average.",
        flush=True,
    )
    before, after = np.array(list(trials([-0.15, -0.05, 0.05, 0.15], 10))).T
    print(
        f"Over four groups, the true gap went from {100 * before.mean():.1f} to {100 * after.mean():.1f} (10 trials).",
        flush=True,
    )

    figures = []
    for seed in range(5):
        options, dataset = prepare(["dataset=adult", "dataset.protected=[sex,race]"], seed)
        repair = prepare_repair(train(options, dataset), dataset, seed=seed)
        test = repair.run(repair.options.chosen_search).holdout
        figures.append((100 * test.before.gap, 100 * test.after.gap, test.after.f1 / test.before.f1))
    print(
        "Adult, sex by race, five seeds: test gap {:.1f} to {:.1f}, keeping {:.3f} of F1.".format(
            *np.mean(figures, axis=0)
        )
    )


if __name__ == "__main__":
    main()
