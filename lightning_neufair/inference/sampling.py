"""Making a DataLoader give each row once and in a fixed order, whatever its sampler does."""

import copy
import operator
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from lightning_neufair.support.process_group import ProcessGroup


def is_indexed(loader: Any) -> bool:
    """Whether a loader picks its rows by index, and so can be read again."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def each_row_once(loader: Any, ranks: ProcessGroup, limit: int | None = None) -> Any:
    """A copy of the loader's first `limit` batches without shuffling and repeats, or the loader if it has neither.

    Repeats come from sampling with replacement, and from a distributed sampler's padding. They would count as
    independent people, and an order that changes would change the mask.
    """
    if not is_indexed(loader):
        return loader
    batcher = loader.batch_sampler
    source = loader.sampler if batcher is None else batcher
    sampler = getattr(batcher, "sampler", source)
    if isinstance(sampler, Iterator) or not (limit or isinstance(sampler, Sized) or isinstance(source, Sized)):
        return loader  # Drawing from it would use it up, or never end.
    drawn = [[each] if batcher is None else list(each) for each in islice(source, limit)]
    try:
        drawn = [list(map(operator.index, batch)) for batch in drawn]  # A sampler over a tensor gives tensors.
    except TypeError:
        return loader  # Its keys are not row numbers.
    sharded = isinstance(sampler, DistributedSampler)
    shards = ranks.gather(drawn) if sharded else [drawn]
    rows = [[index for batch in shard for index in batch] for shard in shards]
    distinct = set().union(*rows)
    if len(distinct) == sum(map(len, rows)) and all(each == sorted(each) for each in rows):
        return loader

    share = slice(ranks.rank, None, ranks.size) if sharded else slice(None)
    if batcher is None or type(batcher) is BatchSampler:
        if isinstance(sampler, WeightedRandomSampler) and len(drawn) == len(source):
            distinct = set(sampler.weights.nonzero().flatten().tolist())  # Its draws favour some rows.
        elif isinstance(sampler, RandomSampler) and len(drawn) == len(source) and len(sampler) >= len(loader.dataset):
            distinct = set(range(len(loader.dataset)))  # Also those that drop_last would leave out by chance.
        ordered: list[Any] = sorted(distinct)[share]
        ordered = ordered if batcher is None else list(BatchSampler(ordered, batcher.batch_size, drop_last=False))
    else:
        ordered = _without_repeats([batch for shard in shards for batch in shard])[share]
    fixed = copy.copy(loader)  # A subclass keeps its behaviour.
    vars(fixed).update({"sampler" if batcher is None else "batch_sampler": ordered, "_iterator": None})
    return fixed


def _without_repeats(batches: list[list[int]]) -> list[list[int]]:
    """A custom batch sampler may have a reason for its batches, so they stay."""
    seen: set[int] = set()
    kept = []
    for batch in sorted(batches):
        kept.append([index for index in dict.fromkeys(batch) if index not in seen])
        seen.update(batch)
    return [batch for batch in kept if batch]
