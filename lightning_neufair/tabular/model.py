"""A classifier that was trained on a table, with what it needs to score other tables."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_neufair.inference.batches import Batches
from lightning_neufair.metrics.counts import Targets
from lightning_neufair.metrics.scores import sigmoid
from lightning_neufair.repair.comparing import with_holdout
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.result import RepairResult, result_in
from lightning_neufair.results.checkpoint import KEY, read_checkpoint
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.files import PathLike, save_tensors
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.tabular.config import FileFormat, as_list
from lightning_neufair.tabular.features.encoding import Inputs
from lightning_neufair.tabular.features.targets import Groups
from lightning_neufair.tabular.features.text import name_key
from lightning_neufair.tabular.rows import BATCH_ROWS, Rows, incomplete_rows
from lightning_neufair.tabular.schema import TableSchema
from lightning_neufair.tabular.splitting import VALIDATION
from lightning_neufair.tabular.training.perceptron import Perceptron, restore

log = logging.getLogger("lightning_neufair")

SCHEMA_KEY = "neufair_table"
MODEL_FILE = "model.ckpt"
SCORE, PREDICTION = "neufair_score", "neufair_prediction"


@dataclass(frozen=True)
class TableModel:
    """A finished run's model. `TableModel.load(run).predict(frame)` scores a DataFrame."""

    model: Perceptron
    schema: TableSchema
    result: RepairResult
    checkpoint: dict[str, Any]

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
        return cls(model, TableSchema.from_record(checkpoint[SCHEMA_KEY], path), result, checkpoint)

    def save(self, path: PathLike) -> None:
        records = {KEY: self.result.to_record(), SCHEMA_KEY: self.schema.to_record()}
        # ModelCheckpoint's state points at another file.
        kept = {key: value for key, value in self.checkpoint.items() if key != "callbacks"}
        save_tensors(kept | {"state_dict": self.model.state_dict()} | records, path)

    def predict(
        self, table: pd.DataFrame, *, decimal: str | None = None, day_first: bool | None = None
    ) -> pd.DataFrame:
        """Return the table, in its order, with the score of the positive value and the predicted value added."""
        scored = self.with_predictions(table, self._encode(table, FileFormat(decimal=decimal, day_first=day_first)))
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
        return self.audit_encoded(table, self._encode(table, form), form)

    def _encode(self, table: pd.DataFrame, form: FileFormat) -> Inputs:
        if not isinstance(table, pd.DataFrame):
            raise InputTypeError(f"Pass a pandas DataFrame, not a {type(table).__name__}.")
        inputs, notes = self.schema.encoding.encode(table.reset_index(drop=True), form)
        for note in notes:
            log.warning("%s", note)
        return inputs

    @torch.no_grad()
    def with_predictions(self, table: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
        if taken := [name for name in (SCORE, PREDICTION) if name in table.columns]:
            raise InputError(f"The table already has a column {taken[0]!r}. Rename or remove it first.")
        logits = torch.cat([self.model(inputs[rows]) for rows in torch.arange(len(inputs)).split(BATCH_ROWS)]).numpy()
        predictions = np.array(self.schema.classes.names)[(logits > 0).astype(int)]
        return table.assign(**{SCORE: sigmoid(logits), PREDICTION: predictions})

    def audit_encoded(self, table: pd.DataFrame, inputs: Inputs, form: FileFormat) -> RepairResult:
        present = set(map(name_key, table.columns))
        needed = [self.schema.config.target, *as_list(self.schema.config.protected)]
        if lacking := [name for name in needed if name_key(name) not in present]:
            raise InputError(f"A report needs the target and the protected columns. Add {listing(lacking)}.")
        config = replace(self.schema.config, decimal=form.decimal or self.schema.config.decimal)
        labels, groups = self.schema.classes.labels(table, config), Groups.read(table, config, all_present=False)
        unseen, notes = self.schema.unseen_rows(inputs.hashes(), self._is_split_alike(labels, groups))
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

    def _is_split_alike(self, labels: np.ndarray, groups: Groups) -> bool:
        """Whether the run's split, laid over these rows, gives its validation rows' sizes by group and label."""
        if len(labels) != len(self.schema.splits):
            return False
        rows, compared = (self.schema.splits == VALIDATION) & (labels >= 0), len(groups.names)
        targets = Targets.of(groups.codes, labels, compared)[rows]
        return np.array_equal(targets.count(), self.result.searched.joint.sum(axis=(2, 3)))
