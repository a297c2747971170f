"""The repair as a Lightning callback."""

import logging
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import fsspec
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_neufair.callback import loaders, processes, weights
from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.modes import evaluating
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.mask import fingerprint, last_applied
from lightning_neufair.repair.comparing import with_holdout
from lightning_neufair.repair.options import RepairOptions, check_keywords
from lightning_neufair.repair.repair import Repair, check_batch
from lightning_neufair.repair.result import RepairResult, result_in
from lightning_neufair.report.data import logged_metrics
from lightning_neufair.report.text import summary
from lightning_neufair.results.checkpoint import KEY, UNAVERAGED, UNAVERAGED_ORIGINAL
from lightning_neufair.support.checks import check_choice
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import OtherRankFailed, ProcessGroup

log = logging.getLogger("lightning_neufair")


class NeuFairRepair(Callback):
    """After `fit`, repair the best weights on the validation rows; the module and the checkpoint both get them.

    `result` then holds the outcome, and `trainer.test` adds the held-out figures to it.

    Args:
        extra_data: "train" to search on the training loader's rows too, or an iterable of batches.
        holdout: Batches that are reported on and never searched on.
        weights: "best" for the first ModelCheckpoint's best file where it monitors a metric, or "current".
        stage: "fit", or "validate" to repair a trained model after `trainer.validate`.
        val_dataloader: The position or name of the validation loader, where there are several.
        test_dataloader: The same for `trainer.test`.
        mixed_precision: Search in the Trainer's precision. Pass False if you deploy without autocast.
        report: Where to write the HTML report.
        options: The other keywords of `repair_model`.
    """

    def __init__(
        self,
        *,
        extra_data: Any = None,
        holdout: Any = None,
        weights: str = "best",
        stage: str = "fit",
        val_dataloader: int | str | None = None,
        test_dataloader: int | str | None = None,
        mixed_precision: bool = True,
        report: str | None = None,
        **options: Any,
    ) -> None:
        check_choice("weights", weights, ("best", "current"))
        check_choice("stage", stage, ("fit", "validate"))
        if isinstance(extra_data, str):
            check_choice("extra_data", extra_data, ("train",))
        check_keywords(options)
        self.options = RepairOptions(**options)
        self.extra_data, self.holdout, self.weights, self.stage = extra_data, holdout, weights, stage
        self.val_dataloader, self.test_dataloader = val_dataloader, test_dataloader
        self.mixed_precision, self.report = mixed_precision, report
        self._store = processes.ResultStore()
        self._test: tuple[int, Batches] | None = None

    @property
    def result(self) -> RepairResult | None:
        """The latest repair, or None before one has finished."""
        return self._store.get()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == self.stage:
            processes.check_strategy(trainer)
        if self.report and trainer.is_global_zero:
            system, path = fsspec.url_to_fs(str(self.report))
            system.makedirs(posixpath.dirname(path), exist_ok=True)
        if stage == self.stage == "validate" and processes.is_spawned(trainer):
            raise InputError("Spawned workers return no weights from `validate`. Use strategy='ddp' or one device.")

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        loaded = result_in(checkpoint, trainer.ckpt_path)
        if loaded and not (self.result and self.result.mask == loaded.mask):
            self._store.put(loaded, trainer)
        if trainer.state.fn == "fit" and UNAVERAGED_ORIGINAL in checkpoint and loaders.averaged_copies(trainer):
            # WeightAveraging may read the checkpoint before this hook or after it.
            checkpoint[UNAVERAGED] = checkpoint[UNAVERAGED_ORIGINAL]
            pl_module.load_state_dict(checkpoint[UNAVERAGED])

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        result = self.result
        if result and result.repaired and fingerprint(checkpoint["state_dict"]) == result.mask.repaired:
            checkpoint[KEY] = result.to_record()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Training would regrow the zeroed weights, so it resumes from the original ones.
        self._undo_earlier_repair(trainer, pl_module)
        self._store.put(None, trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Try one batch now, so that a mistake does not wait until the end of training."""
        if self.stage == "fit":
            with self._as_in_validation(trainer, pl_module):
                weights.check_loadable(trainer)
                data = loaders.validation_loader(trainer, self.val_dataloader)
                first = Batches.collect(
                    loaders.collect(trainer, data._replace(limit=1), self.options.memory), 0, "data"
                )
                check_batch(self._scorer(trainer, pl_module), first[0], self.options)
                self._extra_loader(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging and checkpoint writes may still be under way in on_train_end.
        if self.stage != "fit":
            return
        try:
            self._repair(trainer, pl_module)
        except Exception as error:
            if trainer.fast_dev_run and isinstance(error, ValueError | OtherRankFailed):  # type: ignore[attr-defined]
                log.warning("The model is not repaired, since fast_dev_run gives too little to work with: %s", error)
                return
            error.add_note(f"NeuFairRepair did not repair the model. {weights.rescue(trainer)}")
            raise
        self._publish(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == self.stage == "validate":
            self._repair(trainer, pl_module)
            self._publish(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == self.stage and self.result is None and trainer.is_global_zero:
            log.warning("The model is not repaired: the run stopped before NeuFairRepair had finished.")

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._holds_repair(trainer, pl_module)

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._test = None
        if not self._holds_repair(trainer, pl_module):
            return
        loader = loaders.choose(trainer.test_dataloaders, self.test_dataloader, "test_dataloader")
        self._test = loader.position, Batches(self.options.memory)
        self._test[1].padding = loaders.padding_of(loader.batches)

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._test and self._test[0] == dataloader_idx:
            self._test[1].append(batch)

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._test and self.result):
            return
        batches, ranks, self._test = self._test[1], processes.process_group_of(trainer), None
        try:
            with ranks.failing_together():
                scorer, groups = self._scorer(trainer, pl_module), self.result.setup.groups
                result = with_holdout(self.result, scorer, batches, groups, ranks)
        except Exception as error:
            warnings.warn(f"NeuFairRepair has no held-out figures, as the test rows gave {error!r}", stacklevel=1)
            return
        self._store.put(result, trainer)
        held_out = {name: value for name, value in logged_metrics(result).items() if "holdout" in name}
        pl_module.log_dict(held_out, reduce_fx="max", sync_dist=True)  # Every rank has the same values.
        self._show(trainer, result)

    def _holds_repair(self, trainer: Trainer, module: LightningModule) -> bool:
        """Whether the module has the weights that a repair left. If not, warn."""
        digest = fingerprint(module)
        if not (self.result and self.result.mask.repaired == digest) and trainer.ckpt_path:
            with suppress(ValueError, OSError):
                self._store.put(weights.result_of(trainer) or self.result, trainer)
        if self.result and self.result.mask.repaired == digest:
            return True
        warnings.warn(
            "NeuFairRepair has no record of repairing the weights in use. Use the module that `fit` left, or pass "
            "the repaired checkpoint as ckpt_path.",
            stacklevel=1,
        )
        return False

    def _repair(self, trainer: Trainer, module: LightningModule) -> None:
        with self._as_in_validation(trainer, module) as ranks, weights.restored_on_failure(module):
            self._undo_earlier_repair(trainer, module)
            source = weights.Source(trainer, self.weights == "best", ranks)
            source.load()
            collect = partial(loaders.collect, trainer, budget=self.options.memory)
            data = collect(loaders.validation_loader(trainer, self.val_dataloader))
            extra_data = collect(extra) if (extra := self._extra_loader(trainer)) else None
            holdout = None if self.holdout is None else collect(loaders.Loader(self.holdout))
            repair = Repair(self._scorer(trainer, module), data, extra_data, holdout, self.options, ranks)
            result = repair.run(self.options.chosen_search)
            result = result.with_setup(weights=source.description)
            path = source.store(result)
        self._store.put(result.with_setup(checkpoint=path), trainer)

    def _publish(self, trainer: Trainer) -> None:
        result = self.result
        assert result is not None
        # `self.log` is not allowed this late.
        metrics = logged_metrics(result)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        where = f"NeuFairRepair started from {result.setup.weights}."
        if result.repaired:
            path = result.setup.checkpoint
            where += f" The module and {path} hold" if path else " Only the module in memory holds"
            where += " the repaired weights; any other checkpoint is unrepaired."
        self._show(trainer, result, where)

    def _show(self, trainer: Trainer, result: RepairResult, heading: str = "") -> None:
        if trainer.is_global_zero:
            print(f"\n{heading}\n{summary(result)}")
            if self.report:
                result.save_report(self.report)

    def _undo_earlier_repair(self, trainer: Trainer, module: LightningModule) -> None:
        for mask in filter(None, [self.result.mask if self.result else None, last_applied(module)]):
            for holder in (module, *loaders.averaged_copies(trainer)):
                mask.undo_if_applied(holder)

    def _extra_loader(self, trainer: Trainer) -> loaders.Loader | None:
        if isinstance(self.extra_data, str):
            return loaders.training_loader(trainer)
        return None if self.extra_data is None else loaders.Loader(self.extra_data)

    def _scorer(self, trainer: Trainer, module: LightningModule) -> Scorer:
        return self.options.scorer(
            module, trainer.precision_plugin.forward_context if self.mixed_precision else nullcontext
        )

    @contextmanager
    def _as_in_validation(self, trainer: Trainer, module: LightningModule) -> Iterator[ProcessGroup]:
        """By the end of a run the module is back on the CPU and in train mode. Change both for a while."""
        ranks, device = processes.process_group_of(trainer), module.device
        try:
            with ranks.failing_together(), evaluating(module), loaders.validating(trainer):
                module.to(trainer.strategy.root_device)
                yield ranks
        finally:
            module.to(device)
