"""`repair_model`, the repair as one call."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from lightning_neufair.masking.mask import without_repair
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import Data, Repair
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.search.base import Search
from lightning_neufair.support.process_group import ProcessGroup

log = logging.getLogger("lightning_neufair")


def repair_model(
    model: nn.Module,
    data: Data,
    step: Callable[..., Any] | None = None,
    search: Search | None = None,
    *,
    group_column: str | Sequence[str] | None = None,
    weight_column: str | None = None,
    task: str | None = None,
    metric: str | Callable[..., Any] = RepairOptions.metric,
    favorable: int | None = RepairOptions.favorable,
    hold: str | Sequence[str] | None = None,
    target_gap: float | None = None,
    max_gap: float | None = None,
    groups: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    layers: str | Sequence[str] | None = None,
    extra_data: Data | None = None,
    holdout: Data | None = None,
    scores: str | None = None,
    threshold: float = RepairOptions.threshold,
    ignore_index: int | None = RepairOptions.ignore_index,
    memory_gb: float = RepairOptions.memory_gb,
    seed: int = RepairOptions.seed,
) -> RepairResult:
    """Drop hidden units of `model`, in place, so that the gap between groups falls and little else changes.

    Args:
        model: A classifier or a regressor. If the repair fails or is interrupted, its weights are as they were.
        data: Batches to search on, which the model was not trained on.
        step: `(model, batch) -> (scores, labels, groups)`, to which it may add weights. A tuple of group columns
            means their intersections, and a dict of them is judged one column at a time. Without a step, the model's
            `neufair_step(batch)` is used, or else a batch is `(x, y, group)` and the scores are `model(x)`.
        search: The strategy; `GuidedAnnealing()` if None.
        group_column: In place of a step, for batches that are dicts of the model's inputs and "labels": the key of
            the groups, or a list of keys for separate attributes.
        weight_column: The key of the weights in such batches.
        task: "regression"; or "binary", "multiclass" or "multilabel", which the shapes tell if this is None.
        metric: "equalized_odds", "equal_opportunity", "demographic_parity", "predictive_parity",
            "false_positive_rate", or a function of a group's counts (tp, fp, fn, tn).
        favorable: The label that is good for the person. If None, the report says of no group that it is worse off.
        hold: The scores that must hold, from "f1", "accuracy", "balanced_accuracy", "precision", "recall", "auc"
            and "selection_rate". If None, the first three; F1 alone for the paper's searches. A regression
            holds "mse".
        target_gap: Reach this gap on new rows, with the least change. If None, go as low as the floors allow.
        max_gap: `result.passed` says whether the held-out gap is within this. It does not steer the search.
        groups: The group values to compare, or a dict of those by attribute. Other rows count toward `hold` only.
        layers: Names or patterns of the layers whose inputs may be dropped; found by a forward pass if None.
        extra_data: More batches to steady the estimate, usually the training rows.
        holdout: Batches that are reported on and never searched on.
        scores: "logits" or "probabilities". If None they are logits, and refused if they all lie in [0, 1].
        threshold: The probability above which the decision is 1.
        ignore_index: A label that stands for none. Such rows are left out.
        memory_gb: The budget for each of: a loader's batches, cached activations, and a backward pass.
        seed: For the paper's searches. The gradient searches draw no random numbers.
    """
    options = RepairOptions(
        step=step,
        search=search,
        group_column=group_column,
        weight_column=weight_column,
        task=task,
        metric=metric,
        favorable=favorable,
        hold=hold,
        target_gap=target_gap,
        max_gap=max_gap,
        groups=groups,
        layers=layers,
        scores=scores,
        threshold=threshold,
        ignore_index=ignore_index,
        memory_gb=memory_gb,
        seed=seed,
    )
    with without_repair(model, restore=False) as undone:
        result = Repair(options.scorer(model), data, extra_data, holdout, options, ProcessGroup()).run(
            options.chosen_search
        )
    if undone:
        result.notes.append("An earlier repair of this model was undone first. `before` is the original model.")
    if not result.repaired:
        log.warning("The model is not repaired: %s.", result.reason)
    return result
