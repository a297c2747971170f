"""Recognising rows that are in two sets of batches, by their contents."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.inference.batches import columns_of
from lightning_neufair.support.process_group import ProcessGroup

HASHED_VALUES = 256  # Of a row in one array, such as an image.
FACTORS = torch.randint(2**62, (HASHED_VALUES,), generator=torch.Generator().manual_seed(0), device="cpu") * 2 + 1
# Beyond the rows that are alike by chance, overlap must reach this share and this many standard errors.
NOTABLE_SHARE, NOTABLE_ERRORS = 0.01, 4


def row_hashes(batches: Iterable[Any], ranks: ProcessGroup) -> np.ndarray:
    """A number for each row of every rank, which does not depend on the row's batch."""
    found = [np.empty(0, dtype=np.int64)]
    for batch in batches:
        columns = list(columns_of(batch))
        hashes = torch.zeros(len(columns[0]) if columns else 0, dtype=torch.long)
        for column in columns:
            if len(column) == len(hashes) > 0:
                values = _as_integers(column)
                hashes = hashes * 1_000_003 + (values * FACTORS[: values.shape[1]]).sum(dim=1)
        found.append(hashes.numpy())
    return np.concatenate(ranks.gather(np.concatenate(found)))


def _as_integers(column: Any) -> Tensor:
    if not isinstance(column, Tensor):
        column = np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)
        if column.dtype.kind not in "biuf":
            return torch.tensor([[zlib.crc32(ascii(row).encode())] for row in column.tolist()])
        column = torch.from_numpy(column.astype(np.float64))
    values = column.detach().to_dense().reshape(len(column), -1)
    values = values[:, :: max(1, -(-values.shape[1] // HASHED_VALUES))].cpu()
    return values.real.float().contiguous().view(torch.int32)


def overlaps(rows: np.ndarray, earlier: np.ndarray) -> bool:
    """Whether more of `rows` are among `earlier` than new rows would be, where different people can look alike."""
    if not (len(rows) and len(earlier)):
        return False
    distinct, sizes = np.unique(earlier, return_counts=True)
    chance = sizes[sizes > 1].sum() / len(earlier)  # How often an earlier row is among the other earlier rows.
    error = np.sqrt(chance * (1 - chance) * (1 / len(rows) + 2 / len(earlier)))
    return bool(np.isin(rows, distinct).mean() > chance + NOTABLE_SHARE + NOTABLE_ERRORS * error)
