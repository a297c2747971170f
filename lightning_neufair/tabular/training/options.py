"""The choices that a training run is made of, as plain values."""

from dataclasses import dataclass

from lightning_neufair.support.checks import check_choice, check_number


@dataclass
class Architecture:
    hidden: list[int]
    dropout: float

    def __post_init__(self) -> None:
        check_number("The number of layers in model.hidden", len(self.hidden), 1)
        for width in self.hidden:
            check_number("Each of model.hidden", width, 1, 100_000, whole=True)
        check_number("model.dropout", self.dropout, 0, 0.95)


@dataclass
class Optimization:
    name: str
    lr: float
    epochs: int | None  # None: enough for about `STEPS` steps.
    batch_size: int | None  # None: by the number of rows. 0: all of them.
    weight_decay: float = 0.0
    decay: bool = False  # Whether the rate falls linearly to zero.
    balance: float = 0.0  # Label 1's weight in the loss is (negatives / positives) ** balance.
    even_sampling: bool = False  # Whether each batch draws both labels equally often.

    def __post_init__(self) -> None:
        check_choice("optimizer.name", self.name, ("adamw", "sgd"))
        check_number("optimizer.lr", self.lr, 1e-12)
        check_number("optimizer.weight_decay", self.weight_decay, 0)
        check_number("optimizer.balance", self.balance, 0, 1)
        check_number("optimizer.epochs", 1 if self.epochs is None else self.epochs, 1, whole=True)
        check_number("optimizer.batch_size", self.batch_size or 0, 0, whole=True)

    def batch_rows(self, rows: int) -> int:
        if self.batch_size is None:
            return min(max(rows // BATCHES_AN_EPOCH, 32), 2048)
        return self.batch_size or rows

    def num_epochs(self, rows: int) -> int:
        return self.epochs or min(max(STEPS * self.batch_rows(rows) // rows, 10), 60)


BATCHES_AN_EPOCH = 40
STEPS = 1200
