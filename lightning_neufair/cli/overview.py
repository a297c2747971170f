"""How a table was read, for the terminal."""

from collections import defaultdict

import torch

from lightning_neufair.report.text import wrap
from lightning_neufair.report.words import proxy_strength
from lightning_neufair.tabular.config import as_list
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.splitting import SPLIT_NAMES


def overview(dataset: Dataset) -> str:
    schema, rows = dataset.schema, dataset.rows
    config, classes, used = schema.config, schema.classes, torch.from_numpy(dataset.splits >= 0)
    sizes = ", ".join(f"{(dataset.splits == split).sum():,} {name}" for split, name in enumerate(SPLIT_NAMES))
    group_sizes = (rows.groups[used] + 1).bincount(minlength=len(rows.group_names) + 1).tolist()
    groups = [f"{name} {size:,}" for name, size in zip(rows.group_names, group_sizes[1:], strict=True)]
    groups += [f"not compared {group_sizes[0]:,}"] * bool(group_sizes[0])
    by_reading = defaultdict(list)
    for name, description in dataset.descriptions.items():
        reading, _, detail = description.partition("; ")
        by_reading[reading].append(f"{name} ({detail})" if detail else str(name))
    favourable = "To be told who is worse off, name the value that is good for the person with dataset.favorable=."
    if classes.favorable is not None:
        favourable = f"The favourable outcome is {classes.names[classes.favorable]}."
    lines = [
        f"Read {int(used.sum()):,} rows ({sizes}) into {schema.encoding.width:,} inputs.",
        *(f"  {reading}: {', '.join(names)}" for reading, names in by_reading.items()),
        f"Label 1 is {config.target} = {classes.names[1]} ({rows.labels[used].float().mean():.1%} of rows). "
        + favourable,
        f"Groups by {' & '.join(map(str, as_list(config.protected)))}: {'; '.join(groups)}.",
        *([] if dataset.group_accuracy is None else [proxy_strength(dataset.group_accuracy, len(rows.group_names))]),
        *dataset.notes,
        *schema.warnings,
    ]
    return "\n".join(map(wrap, lines))
