"""How a table was read, for the terminal."""

from collections import defaultdict

import torch

from lightning_neufair.data.dataset import Dataset
from lightning_neufair.data.recipe import as_list
from lightning_neufair.data.splits import PART_NAMES
from lightning_neufair.report.text import wrap


def overview(dataset: Dataset) -> str:
    task, rows = dataset.task, dataset.rows
    recipe, classes, used = task.recipe, task.classes, torch.from_numpy(task.parts >= 0)
    sizes = ", ".join(f"{(task.parts == part).sum():,} {name}" for part, name in enumerate(PART_NAMES))
    group_sizes = (rows.groups[used] + 1).bincount(minlength=len(rows.group_names) + 1).tolist()
    groups = [f"{name} {size:,}" for name, size in zip(rows.group_names, group_sizes[1:], strict=True)]
    groups += [f"not compared {group_sizes[0]:,}"] * bool(group_sizes[0])
    by_reading = defaultdict(list)
    for name, description in dataset.descriptions.items():
        reading, _, detail = description.partition("; ")
        by_reading[reading].append(f"{name} ({detail})" if detail else str(name))
    lines = [
        f"Read {int(used.sum()):,} rows ({sizes}) into {task.encoding.width:,} inputs.",
        *(f"  {reading}: {', '.join(names)}" for reading, names in by_reading.items()),
        f"Label 1 is {recipe.target} = {classes.names[1]} ({rows.labels[used].float().mean():.1%} of rows). "
        f"The favourable outcome is {classes.names[classes.favorable]}.",
        f"Groups by {' & '.join(map(str, as_list(recipe.protected)))}: {'; '.join(groups)}.",
        *dataset.notes,
        *task.warnings,
    ]
    return "\n".join(map(wrap, lines))
