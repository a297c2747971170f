"""What the callback checks, and keeps, while a fit or a validation is running."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from lightning_neufair.callback import loaders
from lightning_neufair.callback.checkpoint_io import Checkpoints
from lightning_neufair.callback.processes import is_a
from lightning_neufair.callback.recording import Recording
from lightning_neufair.callback.validated_weights import ValidatedWeights
from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import check_model
from lightning_neufair.support.errors import InputError

TRIED_BATCHES = 20  # The step may give no rows for the first ones.


class Preflight:
    """Finds what would stop or spoil the repair, before the training is spent."""

    def __init__(self, trainer: Any, loader: loaders.Loader, scorer: Scorer, options: RepairOptions) -> None:
        self.trainer, self.loader, self.scorer, self.options = trainer, loader, scorer, options
        self.is_stream = isinstance(getattr(loader.batches, "dataset", None), IterableDataset)
        self.layers: list[str] = []
        self.weights: ValidatedWeights | None = None
        self.recorded: Batches | None = None  # A stream's longest run of validation.
        self._recording: Recording | None = None
        self._complete = False
        self._first_epoch = trainer.current_epoch

    def check_model(self, batches: Iterable[Any]) -> None:
        if layout := check_model(self.scorer, islice(batches, TRIED_BATCHES), self.options):
            self.layers = list(dict.fromkeys([*(layer.name for layer in layout.masked_layers), layout.output]))
            # Lightning's own averaging callbacks swap weights too, and their copies do get the repair.
            if not any(is_a(each, "WeightAveraging") for each in self.trainer.callbacks):
                self.weights = ValidatedWeights(self.scorer.model, self.layers)

    def check_checkpoints(self) -> None:
        folder = getattr(self.trainer.checkpoint_callback, "dirpath", None)
        if folder is not None and not self.trainer.fast_dev_run:
            files = Checkpoints(self.trainer)
            if self.trainer.is_global_zero:
                files.rehearse(str(folder), self.layers)

    def record(self, batch: Any, position: int) -> None:
        if self.is_stream and not self._complete:
            self._recording = self._recording or Recording(self.loader, self.options.memory)
            self._recording.add(batch, position)

    def end_validation(self) -> None:
        if self._recording and len(self._recording.batches) >= len(self.recorded or ()):
            self.recorded = self._recording.batches
        self._recording, self._complete = None, self._complete or not self.trainer.sanity_checking

    def check_weights(self, at_end: bool = False) -> None:
        """Refuse in the first epoch. Later the training goes on, and is kept."""
        if self.weights:
            self.weights.after_validation()
            if self.weights.problem and (at_end or self.trainer.current_epoch == self._first_epoch):
                raise InputError(self.weights.problem)
