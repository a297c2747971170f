"""What a search is given, and plain oracles, for tests of its parts."""

import numpy as np
import torch

from lightning_neufair.inference.modes import differentiating, evaluating
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import Repair
from lightning_neufair.support.process_group import ProcessGroup

from support import batches, logits_of


def problem_of(model, rows, batch_size=256, **options):
    options = RepairOptions(**options)
    repair = Repair(options.scorer(model), batches(rows, batch_size), None, None, options, ProcessGroup())
    with evaluating(model), differentiating(model):
        return repair.problem(options.chosen_search, [repair.rows])


@torch.no_grad()
def hooked_logits(model, masked_layers, dropped, x):
    """The oracle: plain hooks that zero the consumers' inputs."""
    keep = torch.ones(sum(masked_layer.units for masked_layer in masked_layers)).index_fill(
        0, torch.tensor(list(dropped), dtype=int), 0
    )
    parts = zip(masked_layers, keep.split([masked_layer.units for masked_layer in masked_layers]), strict=True)
    hooks = [
        model.get_submodule(masked_layer.name).register_forward_pre_hook(lambda _, args, part=part: args[0] * part)
        for masked_layer, part in parts
    ]
    logits = logits_of(model, x)
    for hook in hooks:
        hook.remove()
    return logits


def count(logits, rows):
    counts = np.zeros((int(rows[2].max()) + 2, 2, 2), dtype=int)
    np.add.at(counts, (rows[2].numpy(), rows[1].numpy(), (logits > 0).long().numpy()), 1)
    return counts[None, None, None]


def counts_of(joint):
    """The tables before, after and unchanged, from [group, label, decision before, decision after]."""
    tables = joint.sum(axis=3), joint.sum(axis=2), joint.diagonal(0, 2, 3)
    return tuple(Counts(table[None, None, None]) for table in tables)
