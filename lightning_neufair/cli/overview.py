"""How a table was read, for the terminal."""

from collections import defaultdict

import numpy as np
import torch

from lightning_neufair.report.formats import amount
from lightning_neufair.report.text import wrap
from lightning_neufair.report.words import proxy_strength
from lightning_neufair.tabular.config import as_list
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.features.targets import DIRECTIONS
from lightning_neufair.tabular.splitting import SPLIT_NAMES


def overview(dataset: Dataset) -> str:
    schema, used = dataset.schema, dataset.splits >= 0
    sizes = ", ".join(f"{(dataset.splits == split).sum():,} {name}" for split, name in enumerate(SPLIT_NAMES))
    by_reading = defaultdict(list)
    for name, description in dataset.descriptions.items():
        reading, _, detail = description.partition("; ")
        by_reading[reading].append(f"{name} ({detail})" if detail else str(name))
    lines = [
        f"Read {int(used.sum()):,} rows ({sizes}) into {schema.encoding.width:,} inputs.",
        *(f"  {reading}: {', '.join(names)}" for reading, names in by_reading.items()),
        _target(dataset),
        *(_groups(dataset, name) for name in dataset.groups.attributes),
        *(
            []
            if dataset.group_accuracy is None
            else [proxy_strength(dataset.group_accuracy, len(dataset.groups.names[0]))]
        ),
        *dataset.notes,
        *schema.warnings,
    ]
    return "\n".join(map(wrap, lines))


def _target(dataset: Dataset) -> str:
    config, classes = dataset.schema.config, dataset.schema.classes
    targets = dataset.rows.outcomes.targets[torch.from_numpy(dataset.splits >= 0)]
    if config.task == "regression":
        told = f"The target {config.target} has a mean of {amount(float(targets.mean()))}"
    elif config.task == "multiclass":
        shares = zip(classes.names, (targets.bincount() / len(targets)).tolist(), strict=True)
        told = f"The classes of {config.target} are {'; '.join(f'{name} {share:.1%}' for name, share in shares)}"
    else:
        told = f"Label 1 is {config.target} = {classes.names[1]} ({targets.float().mean():.1%} of rows)"
    if classes.favorable is not None:
        return f"{told}. The favourable outcome is {(classes.names or DIRECTIONS)[classes.favorable]}."
    wanted = "name the value that is" if classes.names else "say whether high or low is"
    return f"{told}. To be told who is worse off, {wanted} good for the person with dataset.favorable=."


def _groups(dataset: Dataset, column: str | None) -> str:
    attribute = dataset.groups.attributes[column]
    others, *sizes = np.bincount(attribute.codes[dataset.splits >= 0] + 1, minlength=len(attribute.names) + 1).tolist()
    groups = [f"{name} {size:,}" for name, size in zip(attribute.names, sizes, strict=True)]
    groups += [f"not compared {others:,}"] * bool(others)
    return f"Groups by {column or ' & '.join(map(str, as_list(dataset.schema.config.protected)))}: {'; '.join(groups)}."
