"""The perceptron as a LightningModule."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics.classification import BinaryF1Score
from typing_extensions import override

from lightning_neufair.regularizer import MomentRegularizer
from lightning_neufair.tabular.rows import Batch
from lightning_neufair.tabular.training.perceptron import Perceptron


class Classifier(Perceptron, LightningModule):
    """Logs `val_f1`, and `val_selection` for checkpoints to maximise.

    The two are equal without a regulariser. With one, an epoch whose training moments miss the tolerance ranks
    below every epoch that meets it.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        dropout: float = 0.0,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        decay: bool = False,
        positive_weight: float = 1.0,
        regularizer: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(inputs, hidden, dropout, regularizer)
        self.save_hyperparameters(logger=False)
        self.val_f1 = BinaryF1Score(validate_args=False)

    @override
    def training_step(self, batch: Batch) -> Tensor:
        inputs, labels, groups = batch
        logits = self(inputs)
        weight = logits.new_tensor(self.hparams["positive_weight"])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits), pos_weight=weight)
        return loss if self.regularizer is None else loss + self.regularizer(logits, labels, groups)

    @override
    def validation_step(self, batch: Batch) -> None:
        self.val_f1.update(self(batch[0]) > 0, batch[1])

    @override
    def on_validation_epoch_end(self) -> None:
        f1 = float(self.val_f1.compute())
        self.val_f1.reset()
        logged = {"val_f1": f1, "val_selection": f1}
        if self.regularizer is not None and self.regularizer.weights is None:
            violation = self._training_violation(self.regularizer)
            logged |= {"train_violation": violation, "val_selection": self.regularizer.selection_score(f1, violation)}
        self.log_dict(logged, sync_dist=True)

    @override
    def configure_optimizers(self) -> Any:
        kind = torch.optim.SGD if self.hparams["optimizer"] == "sgd" else torch.optim.AdamW
        optimizer = kind(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"], fused=True)
        if not self.hparams["decay"]:
            return optimizer
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _training_violation(self, regularizer: MomentRegularizer) -> float:
        """Measured without dropout on the training rows, since the validation gap is too noisy to choose by."""
        batches = self.trainer.datamodule.training_batches()  # type: ignore[attr-defined]
        scored = [(self(inputs.to(self.device, self.dtype)), labels, groups) for inputs, labels, groups in batches]
        return regularizer.violation(*map(torch.cat, zip(*scored, strict=True)))
