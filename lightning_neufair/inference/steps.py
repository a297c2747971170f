"""The steps for the usual kinds of batch. A step gives (scores, labels, groups), and may add weights."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError, InputTypeError

Step = Callable[[Any, Any], tuple[Any, ...]]
LABEL_KEYS = ("labels", "label")
WRITE_A_STEP = (
    "Give the module a method `neufair_step(self, batch)`, or pass step=, a function (model, batch); "
    "either returns (scores, labels, groups), and may add weights."
)


def default_step(model: Any, batch: Any) -> tuple[Any, ...]:
    if hasattr(model, "neufair_step"):
        return model.neufair_step(batch)
    if isinstance(batch, Mapping) and batch.keys() & set(LABEL_KEYS):
        raise InputTypeError(
            f"A batch is a dict of {listing(batch)}. Name the key that holds the groups with group_column=. "
            f"Or else: {WRITE_A_STEP}"
        )
    # A fourth item could as well be an index, so weights need a step.
    if not isinstance(batch, tuple | list) or len(batch) != 3:
        size = f" of {len(batch)} items" if isinstance(batch, tuple | list | dict) else ""
        raise InputTypeError(
            f"A batch is a {type(batch).__name__}{size}, where (x, y, group) was expected. {WRITE_A_STEP}"
        )
    inputs, labels, groups = batch
    if isinstance(labels, int | float) or getattr(labels, "ndim", None) == 0:
        raise InputTypeError(
            "A batch holds one bare label, so it is a row and not a batch. Wrap a Dataset in a DataLoader."
        )
    try:
        return model(inputs), labels, groups
    except (NotImplementedError, TypeError) as error:
        raise InputTypeError(f"Calling model(x) on a batch (x, y, group) failed: {error}. {WRITE_A_STEP}") from error


@dataclass(frozen=True)
class DictStep:
    """For Hugging Face's batches: the tensors of a dict are the model's keywords, beside its labels and groups."""

    groups: str | Sequence[str]  # Several columns are separate attributes.
    weights: str | None

    def __call__(self, model: Any, batch: Any) -> tuple[Any, ...]:
        if not isinstance(batch, Mapping):
            raise InputTypeError(f"group_column is for batches that are dicts, and one is a {type(batch).__name__}.")
        names = [self.groups] if isinstance(self.groups, str) else list(self.groups)
        label = next((key for key in LABEL_KEYS if key in batch), LABEL_KEYS[0])
        others = [label, *names, *filter(None, [self.weights])]
        for name in others:
            if name not in batch:
                raise InputError(
                    f"A batch has no {name!r}. {suggest(name, list(batch))} A collator may have dropped it."
                )
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        inputs = {
            key: value
            for key, value in batch.items()
            if key != label and (key in parameters or (takes_any and key not in others and isinstance(value, Tensor)))
        }
        try:
            scores = model(**inputs)
        except (NotImplementedError, TypeError) as error:
            raise InputTypeError(f"Calling the model with {listing(inputs)} failed: {error}. {WRITE_A_STEP}") from error
        groups = batch[self.groups] if isinstance(self.groups, str) else {name: batch[name] for name in names}
        return scores, batch[label], groups, batch[self.weights] if self.weights else None
