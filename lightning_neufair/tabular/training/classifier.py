"""The perceptron as a LightningModule."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric, R2Score
from torchmetrics.classification import BinaryF1Score, MulticlassF1Score
from typing_extensions import override

from lightning_neufair.regularizer import MomentRegularizer
from lightning_neufair.tabular.rows import Batch
from lightning_neufair.tabular.training.perceptron import Perceptron


class Classifier(Perceptron, LightningModule):
    """Logs `val_f1`, or a regression's `val_r2`, and `val_selection` for checkpoints to maximise.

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
        outputs: int = 1,
        target_scale: Sequence[float] | None = None,
    ) -> None:
        """`target_scale` has a regression target's mean and standard deviation. Training predicts it standardised."""
        super().__init__(inputs, hidden, dropout, regularizer, outputs)
        self.save_hyperparameters(logger=False)
        self.score_name = "val_r2" if target_scale else "val_f1"
        self.val_score: Metric = R2Score() if target_scale else BinaryF1Score(validate_args=False)
        if outputs > 1:
            self.val_score = MulticlassF1Score(outputs, validate_args=False)

    @override
    def training_step(self, batch: Batch) -> Tensor:
        outputs, targets = self(batch[0]), self._targets(batch)
        if self.hparams["target_scale"]:
            losses = (outputs - targets).square()
        elif outputs.ndim == 2:
            losses = nn.functional.cross_entropy(outputs, targets, reduction="none")
        else:
            weight = outputs.new_tensor(self.hparams["positive_weight"])
            losses = binary_cross_entropy_with_logits(outputs, targets.to(outputs), pos_weight=weight, reduction="none")
        loss = (losses * (batch[3] / batch[3].mean()).to(losses)).mean() if len(batch) > 3 else losses.mean()
        return loss if self.regularizer is None else loss + self.regularizer(outputs, targets, batch[2])

    @override
    def validation_step(self, batch: Batch) -> None:
        outputs = self(batch[0])
        is_binary = isinstance(self.val_score, BinaryF1Score)
        self.val_score.update(outputs > 0 if is_binary else outputs.float(), self._targets(batch))

    @override
    def on_validation_epoch_end(self) -> None:
        score = max(float(self.val_score.compute()), 0)
        self.val_score.reset()
        logged = {self.score_name: score, "val_selection": score}
        if self.regularizer is not None and self.regularizer.weights is None:
            violation = self._training_violation(self.regularizer)
            logged |= {
                "train_violation": violation,
                "val_selection": self.regularizer.selection_score(score, violation),
            }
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

    def _targets(self, batch: Batch) -> Tensor:
        scale = self.hparams["target_scale"]
        return ((batch[1] - scale[0]) / scale[1]).float() if scale else batch[1]

    def _training_violation(self, regularizer: MomentRegularizer) -> float:
        """Measured without dropout on the training rows, since the validation gap is too noisy to choose by."""
        batches = self.trainer.datamodule.training_batches()  # type: ignore[attr-defined]
        scored = [(self(batch[0].to(self.device, self.dtype)), self._targets(batch), batch[2]) for batch in batches]
        return regularizer.violation(*map(torch.cat, zip(*scored, strict=True)))
