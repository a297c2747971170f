"""A Trainer's batches, as its validation would see them. Lightning's private interfaces are used here alone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from lightning_neufair.callback.processes import process_group_of
from lightning_neufair.inference.batches import Batches, has_length
from lightning_neufair.inference.modes import seed_generators
from lightning_neufair.inference.sampling import each_row_once
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError

Choice = int | str | None


class Loader(NamedTuple):
    batches: Iterable[Any]
    position: int = 0  # Lightning's dataloader_idx.
    limit: float = float("inf")


@contextmanager
def validating(trainer: Any) -> Iterator[None]:
    """Make hooks that ask `trainer.training`, such as augmentation, behave as in validation."""
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


def _by_name(loaders: Any) -> dict[Any, Any]:
    loaders = getattr(loaders, "iterables", loaders)  # A CombinedLoader.
    if isinstance(loaders, Mapping):
        return dict(loaders)
    return dict(enumerate(loaders)) if isinstance(loaders, list | tuple) else {0: loaders}


def choose(loaders: Any, choice: Choice, keyword: str) -> Loader:
    named = _by_name(loaders)
    names = list(named)
    if choice is None and len(names) == 1:
        choice = 0
    if choice in named:
        choice = names.index(choice)
    if not isinstance(choice, int) or not 0 <= choice < len(names):
        raise InputError(
            f"The loaders are {listing(names)}, and {keyword}={choice!r} does not pick one. "
            f"Say which with NeuFairRepair({keyword}=...)."
        )
    return Loader(named[names[choice]], choice)


def validation_loader(trainer: Any, choice: Choice) -> Loader:
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    if trainer.limit_val_batches == 0 or not loop._data_source.is_defined():
        raise InputError(
            "NeuFairRepair searches on the validation rows, and there are none. Give the Trainer a validation "
            "dataloader, and do not set limit_val_batches=0."
        )
    if loop._combined_loader is None:
        loop.setup_data()
    if loop._combined_loader is None:  # Lightning skips the loader of a module without a validation_step.
        loader = choose(loop._data_source.dataloader(), choice, "val_dataloader")
    else:
        loader = choose(loop._combined_loader, choice, "val_dataloader")
        loader = loader._replace(limit=loop._max_batches[loader.position])
    if isinstance(loader.batches, Iterator) and (has_length(loader.batches) or loader.limit == float("inf")):
        raise InputError(
            "The validation data is an iterator, which validation uses up before the repair can read it. "
            "Pass a DataLoader, or for an endless stream set limit_val_batches."
        )
    return loader


def training_loader(trainer: Any) -> Loader:
    source = trainer.fit_loop._data_source
    loaders = trainer.train_dataloader
    if loaders is None:
        loaders = source.dataloader() if source.is_defined() else ()
    if len(_by_name(loaders)) != 1:
        raise InputError("extra_data='train' needs exactly one training loader. Pass the loader itself as extra_data.")
    return choose(loaders, None, "extra_data")


def batch_limit(loader: Loader) -> int | None:
    return None if loader.limit == float("inf") else int(loader.limit)


def transferred(trainer: Any, loader: Loader) -> Iterator[Any]:
    """The loader's batches, through the precision plugin and the batch-transfer hooks."""
    for batch in islice(loader.batches, batch_limit(loader)):
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader.position)
        yield trainer.strategy.batch_to_device(batch, dataloader_idx=loader.position)


def collect(trainer: Any, loader: Loader, options: RepairOptions) -> Batches:
    """Read each of a loader's rows once. Call it inside `evaluating`, since it seeds the random generators."""
    ranks, limit, batches = process_group_of(trainer), batch_limit(loader), Batches(options.memory)
    seed_generators(options.seed + ranks.rank)
    if (distinct := each_row_once(loader.batches, ranks, limit)) is not loader.batches:
        loader = Loader(distinct, loader.position)
    batches.extend(transferred(trainer, loader), endless=not (limit or has_length(loader.batches)))
    return batches


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """What a checkpoint would hold now."""
    weights_only = getattr(trainer.checkpoint_callback, "save_weights_only", False) or trainer.state.fn != "fit"
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def averaged_copies(trainer: Any) -> list[Any]:
    """The copies of the module that weight-averaging callbacks would swap back in."""
    averages = (getattr(callback, "_average_model", None) for callback in trainer.callbacks)
    return [getattr(average, "module", average) for average in averages if average is not None]
