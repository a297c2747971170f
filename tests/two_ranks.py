"""Runs under two processes on loopback, for test_distributed.py. Each rank leaves its findings in a file."""

import sys

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_neufair as nf

from projects import QUIET, TEST, VALIDATION, Data, Project, loader
from support import batches, population

ANNEALING = nf.SimulatedAnnealing(steps=300)


class Regularised(Project):
    def __init__(self, best_epoch=1, lr=0.02, extra=None):
        super().__init__(best_epoch, lr, extra)
        self.regularizer = nf.MomentRegularizer(dual_rate=0.01, stiffness=0.1)
        self.gap = nf.FairnessGap(scores="logits")

    def training_step(self, batch, index):
        return super().training_step(batch, index) + self.regularizer(self(batch[0]), batch[1], batch[2])


class Witness(L.Callback):
    def on_train_end(self, trainer, module):
        torch.save(module.regularizer.multipliers, f"multipliers-{trainer.global_rank}.pt")

    def on_fit_end(self, trainer, module):
        for x, y, group in batches(VALIDATION)[trainer.global_rank :: 2]:
            module.gap.update(module(x), y, group)
        torch.save((module.state_dict(), module.gap.compute()), f"rank-{trainer.global_rank}.pt")


def failing_on_one_rank(model, batch):
    if model.global_rank == 1 and model.global_step > 0:
        raise RuntimeError("a bad shard")
    return model(batch[0]), batch[1], batch[2]


def main(strategy, case):
    torch.manual_seed(0)
    options = {
        "sa": {"search": ANNEALING},
        "guided": {
            "search": nf.GuidedAnnealing(steps=60),
            "extra_data": batches(population(25_000, 5, bias=1.6), 5000),
        },
        "failure": {"step": failing_on_one_rank},
    }[case]
    callback, model = nf.NeuFairRepair(**options), Regularised()
    saver = ModelCheckpoint(".", "best", monitor="val_score", mode="max")
    trainer = L.Trainer(**QUIET, max_epochs=3, devices=2, strategy=strategy, callbacks=[saver, callback, Witness()])
    trainer.fit(model, Data())
    trainer.test(model, loader(TEST), verbose=False)
    if trainer.is_global_zero:
        torch.save((model.state_dict(), callback.result.to_record()), "main.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
