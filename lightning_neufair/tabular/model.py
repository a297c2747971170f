"""A classifier that was trained on a table, with what it needs to score other tables."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.tasks import BinaryTask
from lightning_neufair.metrics.counts import Targets
from lightning_neufair.metrics.scores import sigmoid
from lightning_neufair.repair.comparing import with_holdout
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.result import RepairResult, result_in
from lightning_neufair.results.checkpoint import KEY, read_checkpoint
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.files import PathLike, load_tensors, save_tensors
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.tabular.config import FileFormat, as_list
from lightning_neufair.tabular.features.encoding import Inputs
from lightning_neufair.tabular.features.targets import Groups
from lightning_neufair.tabular.features.text import name_key
from lightning_neufair.tabular.io.non_records import describe, find_non_records
from lightning_neufair.tabular.io.table import Table
from lightning_neufair.tabular.rows import BATCH_ROWS, Rows, incomplete_rows
from lightning_neufair.tabular.schema import TableSchema
from lightning_neufair.tabular.splitting import VALIDATION
from lightning_neufair.tabular.training.perceptron import Perceptron, restore
from lightning_neufair.tabular.training_rows import TrainingRows

log = logging.getLogger("lightning_neufair")

SCHEMA_KEY = "neufair_table"
MODEL_FILE, TRAINING_ROWS_FILE = "model.ckpt", "training-rows.pt"
SCORE, PREDICTION = "neufair_score", "neufair_prediction"
# Lightning's other entries serve only to resume training, and ModelCheckpoint's name this machine's folders.
SHIPPED = ("epoch", "global_step", "pytorch-lightning_version", "hparams_name", "hyper_parameters")


@dataclass(frozen=True)
class TableModel:
    """A finished run's model. `TableModel.load(run).predict(frame)` scores a DataFrame."""

    model: Perceptron
    schema: TableSchema
    training: TrainingRows | None  # None where the model is away from its run's folder.
    result: RepairResult
    checkpoint: dict[str, Any]

    @property
    def threshold(self) -> float:
        """The score above which the prediction is the positive value."""
        return self.result.setup.threshold

    @classmethod
    def load(cls, run: PathLike) -> "TableModel":
        """Load a run's folder, or its model.ckpt."""
        path = Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)
        if not path.is_file():
            raise FileNotFoundError(f"There is no {path}. Name the folder of a finished run, which holds {MODEL_FILE}.")
        checkpoint = read_checkpoint(path)
        if SCHEMA_KEY not in checkpoint or (result := result_in(checkpoint, path)) is None:
            raise InputError(
                f"{path} has no record of a table and its repair. Use the {MODEL_FILE} that training wrote."
            )
        model = restore(checkpoint)
        if not result.mask.is_applied(model):
            raise InputError(f"The weights in {path} are not the repaired ones that it records. Repair the run again.")
        schema, training = TableSchema.from_record(checkpoint[SCHEMA_KEY], path), None
        if checkpoint[SCHEMA_KEY]["version"] == 1:
            training = TrainingRows.from_table_version_1(checkpoint[SCHEMA_KEY], path)
            criteria = replace(result.searched.criteria, favorable=schema.classes.favorable)
            holdout = result.holdout and replace(result.holdout, criteria=criteria)
            result = replace(result, searched=replace(result.searched, criteria=criteria), holdout=holdout)
        elif (beside := path.with_name(TRAINING_ROWS_FILE)).is_file():
            stored = load_tensors(beside)
            if stored.get("model") == result.mask.original:  # Not another run's, in the same folder.
                training = TrainingRows.from_record(stored, beside)
        return cls(model, schema, training, result, checkpoint)

    def save(self, path: Path) -> None:
        """Write the model, and beside it what stays in the run's folder."""
        if self.training is not None:
            save_tensors(
                self.training.to_record() | {"model": self.result.mask.original}, path.with_name(TRAINING_ROWS_FILE)
            )
        records = {KEY: self.result.to_record(), SCHEMA_KEY: self.schema.to_record()}
        kept = {key: self.checkpoint[key] for key in SHIPPED if key in self.checkpoint}
        save_tensors(kept | {"state_dict": self.model.state_dict()} | records, path)

    def predict(
        self, table: pd.DataFrame, *, decimal: str | None = None, day_first: bool | None = None
    ) -> pd.DataFrame:
        """Return the table, in its order, with the probability of the positive value and the predicted value added."""
        read, inputs = self._encode(table, FileFormat(decimal=decimal, day_first=day_first))
        scored = self.with_predictions(read, inputs).frame.set_axis(table.index)
        # Classes such as 0 and 1, or true and false, come back in their own type.
        typed = [
            {"true": True, "false": False}.get(name.lower(), int(name) if name.lstrip("-").isdigit() else None)
            for name in self.schema.classes.names
        ]
        if None not in typed:
            scored[PREDICTION] = scored[PREDICTION].map(dict(zip(self.schema.classes.names, typed, strict=True)))
        return scored

    def audit(self, table: pd.DataFrame, *, decimal: str | None = None, day_first: bool | None = None) -> RepairResult:
        """Measure the repair on new rows that have the target and the protected columns. Nothing is searched."""
        form = FileFormat(decimal=decimal, day_first=day_first)
        read, inputs = self._encode(table, form)
        return self.audit_encoded(read.records, inputs, form)

    def _encode(self, frame: pd.DataFrame, form: FileFormat) -> tuple[Table, Inputs]:
        if not isinstance(frame, pd.DataFrame):
            raise InputTypeError(f"Pass a pandas DataFrame, not a {type(frame).__name__}.")
        non_records = find_non_records(frame) if len(frame) else {}
        table = Table(frame.reset_index(drop=True), list(map(str, frame.columns)), non_records)
        inputs, notes = self.schema.encoding.encode(table.records, form)
        for note in [f"No decision for {describe(non_records, 'position')}."] * bool(non_records) + notes:
            log.warning("%s", note)
        return table, inputs

    @torch.no_grad()
    def with_predictions(self, table: Table, inputs: Inputs) -> Table:
        """`inputs` are those of the table's records. Its other rows get no score and no prediction."""
        if taken := [name for name in (SCORE, PREDICTION) if name in table.frame.columns]:
            raise InputError(f"The table already has a column {taken[0]!r}. Rename or remove it first.")
        logits = torch.cat([self.model(inputs[rows]) for rows in torch.arange(len(inputs)).split(BATCH_ROWS)])
        task, records = BinaryTask(threshold=self.threshold), table.frame.index[table.is_record]
        predictions = np.array(self.schema.classes.names)[task.decisions(task.margins(logits)).long().numpy()]
        added = {SCORE: pd.Series(sigmoid(logits.numpy()), records), PREDICTION: pd.Series(predictions, records, "str")}
        return replace(table, frame=table.frame.assign(**added), header=[*table.header, *added])

    def audit_encoded(self, table: pd.DataFrame, inputs: Inputs, form: FileFormat) -> RepairResult:
        present = set(map(name_key, table.columns))
        needed = [self.schema.config.target, *as_list(self.schema.config.protected)]
        if lacking := [name for name in needed if name_key(name) not in present]:
            raise InputError(f"A report needs the target and the protected columns. Add {listing(lacking)}.")
        config = replace(self.schema.config, decimal=form.decimal or self.schema.config.decimal)
        labels, groups = self.schema.classes.labels(table, config), Groups.read(table, config, all_present=False)
        unseen, notes = self._unseen_rows(inputs, labels, groups)
        chosen = unseen & (labels >= 0)
        if len(set(groups.codes[chosen].tolist()) - {-1}) < 2:
            raise InputError("A report needs new rows, with a target, from two groups or more. Add such rows.")
        rows = Rows(inputs, torch.from_numpy(labels), torch.from_numpy(groups.codes), groups.names)
        options = RepairOptions(groups=range(len(groups.names)))
        batches = Batches.collect(rows.batches(chosen), options.memory, "The table")
        result = with_holdout(self.result, options.scorer(self.model), batches, options.groups, ProcessGroup())
        assert result.holdout is not None
        holdout = replace(result.holdout, groups=[*groups.names])
        return replace(result, holdout=holdout, notes=[*result.notes, *notes, *incomplete_rows(labels, groups)])

    def _unseen_rows(self, inputs: Inputs, labels: np.ndarray, groups: Groups) -> tuple[np.ndarray, list[str]]:
        if self.training is None:
            note = (
                f"Without its run's {TRAINING_ROWS_FILE}, the model cannot recognise training rows. All count as new."
            )
            return np.ones(len(labels), dtype=bool), [note]
        # Whether the run's split, laid over these rows, gives its validation rows' sizes by group and label.
        split_alike = len(labels) == len(self.training.splits) and np.array_equal(
            Targets.of(groups.codes, labels, len(groups.names))[
                (self.training.splits == VALIDATION) & (labels >= 0)
            ].count(),
            self.result.searched.joint.sum(axis=(2, 3)),
        )
        return self.training.unseen(inputs.hashes(), split_alike)
