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
from lightning_neufair.callback.preflight import Preflight
from lightning_neufair.callback.recording import Recording
from lightning_neufair.callback.weights import Inherited
from lightning_neufair.inference.modes import evaluating
from lightning_neufair.inference.sampling import each_row_once
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.mask import fingerprint, last_applied
from lightning_neufair.repair.comparing import with_holdout
from lightning_neufair.repair.options import RepairOptions, check_keywords
from lightning_neufair.repair.repair import Repair
from lightning_neufair.repair.result import RepairResult, load_result, result_in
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
        self._preflight: Preflight | None = None
        self._test: tuple[loaders.Loader, Recording | None] | None = None
        self._inherited: Inherited | None = None
        self._resumed_files: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_preflight": None, "_test": None}  # These hold the Trainer, and open files.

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
        states = [state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict)]
        self._resumed_files = [state.get("best_model_path") for state in states]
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
        # A ModelCheckpoint may come from another fit, as with folds, and a resumed one from another folder.
        resumes = trainer.ckpt_path and Inherited.of(trainer.checkpoint_callback).path in self._resumed_files
        goes_on = self.result and fingerprint(pl_module) in (self.result.mask.original, self.result.mask.repaired)
        self._inherited, self._preflight = weights.inherited_best(trainer, bool(resumes or goes_on)), None
        # Training would regrow the zeroed weights, so it resumes from the original ones.
        self._undo_earlier_repair(trainer, pl_module)
        self._store.put(None, trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Try one batch and one checkpoint now, so that a mistake does not wait until the end of training."""
        if self.stage == "fit":
            with self._as_in_validation(trainer, pl_module):
                preflight = self._watching(trainer, pl_module)
                if not (preflight.is_stream or preflight.layers):  # Reading a stream could take its rows away.
                    preflight.check_model(loaders.transferred(trainer, preflight.loader))
                preflight.check_checkpoints()
                self._extra_loader(trainer)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._preflight and self._preflight.weights:
            self._preflight.weights.after_training_step()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._preflight:
            self._preflight.check_weights()

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn != self.stage:
            return
        preflight = self._watching(trainer, pl_module)
        preflight.record(batch, dataloader_idx)
        if dataloader_idx == preflight.loader.position and batch_idx == 0:
            if not preflight.layers:
                with evaluating(pl_module):
                    preflight.check_model([batch])
            if preflight.weights and not trainer.sanity_checking:
                preflight.weights.before_first_batch()

    @override
    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._preflight and self._preflight.weights:
            self._preflight.weights.after_first_batch()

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
        if self._preflight:
            self._preflight.end_validation()
        if trainer.state.fn == self.stage == "validate":
            self._repair(trainer, pl_module)
            self._publish(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_validation_batch_end(trainer, pl_module)  # Takes its hooks off.
        self._preflight = None
        if trainer.state.fn == self.stage and self.result is None and trainer.is_global_zero:
            log.warning("The model is not repaired: the run stopped before NeuFairRepair had finished.")

    @override
    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0:  # By now, any callback that swaps weights has done so.
            self._holds_repair(trainer, pl_module)

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0:
            self._start_test(trainer, pl_module)
        if self._test and self._test[1]:
            self._test[1].add(batch, dataloader_idx)

    def _start_test(self, trainer: Trainer, module: LightningModule) -> None:
        self._test = None
        if self._holds_repair(trainer, module):
            loader = loaders.choose(trainer.test_dataloaders, self.test_dataloader, "test_dataloader")
            loader = loader._replace(limit=trainer.num_test_batches[loader.position])
            with evaluating(module):
                distinct = each_row_once(
                    loader.batches, processes.process_group_of(trainer), loaders.batch_limit(loader)
                )
            # A loader that repeats rows is read again afterwards, without the repeats.
            self._test = loader, Recording(loader, self.options.memory) if distinct is loader.batches else None

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._test and self.result):
            return
        (loader, recording), ranks, self._test = self._test, processes.process_group_of(trainer), None
        try:
            with ranks.failing_together(), evaluating(pl_module):
                batches = recording.batches if recording else loaders.collect(trainer, loader, self.options)
                scorer, metric = self._scorer(trainer, pl_module), self.options.criteria.metric
                result = with_holdout(self.result, scorer, batches, self.result.setup.groups, ranks, metric)
        except Exception as error:
            warnings.warn(f"NeuFairRepair has no held-out figures, as the test rows gave {error!r}", stacklevel=1)
            return
        self._store.put(result, trainer)
        held_out = {name: value for name, value in logged_metrics(result).items() if "holdout" in name}
        pl_module.log_dict(held_out, reduce_fx="max", sync_dist=True)  # Every rank has the same values.
        self._show(trainer, result)

    def _watching(self, trainer: Trainer, module: LightningModule) -> Preflight:
        if self._preflight is None:
            loader = loaders.validation_loader(trainer, self.val_dataloader)
            self._preflight = Preflight(trainer, loader, self._scorer(trainer, module), self.options)
        return self._preflight

    def _holds_repair(self, trainer: Trainer, module: LightningModule) -> bool:
        """Whether the module has the weights that a repair left. If not, warn."""
        digest = fingerprint(module)
        if not (self.result and self.result.mask.repaired == digest) and trainer.ckpt_path:
            with suppress(InputError, OSError):  # Lightning shows a weights-only checkpoint to no callback.
                self._store.put(load_result(trainer.ckpt_path), trainer)
        if self.result and self.result.mask.repaired == digest:
            return True
        warnings.warn(
            "NeuFairRepair has no record of repairing the weights in use. Use the module that `fit` left, or pass "
            "the repaired checkpoint as ckpt_path.",
            stacklevel=1,
        )
        return False

    def _repair(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            print("\nNeuFairRepair is searching for a repair.", flush=True)
        with self._as_in_validation(trainer, module) as ranks, weights.restored_on_failure(module):
            preflight, self._preflight = self._preflight, None
            if preflight:
                preflight.check_weights(at_end=True)
            self._undo_earlier_repair(trainer, module)
            source = weights.Source(trainer, self.weights == "best", ranks, self._inherited)
            source.load()
            collect = partial(loaders.collect, trainer, options=self.options)
            data = (preflight and preflight.recorded) or collect(
                loaders.validation_loader(trainer, self.val_dataloader)
            )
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
            links = "".join(f" So does {link}, a link to that file." for link in weights.links_to(trainer, path or ""))
            where += f" the repaired weights.{links} The remaining checkpoints are unrepaired."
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
