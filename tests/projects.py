"""A user's Lightning project. It lives in a module of its own so that spawned processes can import it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from support import mlp, population

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
VALIDATION = population(1501, seed=2, bias=1.6)
TEST = population(1201, seed=3, bias=1.6)


class Steps:
    """`val_score` peaks at `best_epoch`, so that the best checkpoint is not the last."""

    def __init__(self, best_epoch=1, lr=0.02, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = mlp(24, 16)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        logits = self.net(batch[0]).flatten()
        return nn.functional.binary_cross_entropy_with_logits(logits, batch[1].to(logits))

    def validation_step(self, batch, index, dataloader_idx=0):
        score = -abs(self.current_epoch - self.hparams.best_epoch)
        if dataloader_idx == 0:
            self.log("val_score", float(score), add_dataloader_idx=False, batch_size=1, sync_dist=True)

    def test_step(self, batch, index, dataloader_idx=0):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Project(Steps, L.LightningModule):
    def __init__(self, best_epoch: int = 1, lr: float = 0.02, extra: object = None):
        super().__init__(best_epoch, lr, extra)


def loader(rows, size=250, **options):
    return DataLoader(TensorDataset(*rows), batch_size=size, **options)


def training_loader():
    return loader(population(2000, seed=100, bias=1.6), 100, shuffle=True)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return training_loader()

    def val_dataloader(self):
        return loader(VALIDATION)

    def test_dataloader(self):
        return loader(TEST)
