"""A classifier that was trained on a table, with what it needs to score other tables."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_neufair.audit import with_holdout
from lightning_neufair.checkpoint import KEY, read_checkpoint, result_in
from lightning_neufair.checks import listing
from lightning_neufair.data.encoding import Inputs
from lightning_neufair.data.outcomes import Groups
from lightning_neufair.data.recipe import FileFormat, as_list
from lightning_neufair.data.rows import BATCH_ROWS, Rows, incomplete_rows
from lightning_neufair.data.splits import VALIDATION
from lightning_neufair.data.task import Task
from lightning_neufair.data.text import name_key
from lightning_neufair.files import PathLike, save_tensors
from lightning_neufair.metrics.counts import cell_of, tabulate
from lightning_neufair.metrics.scores import sigmoid
from lightning_neufair.result import RepairResult
from lightning_neufair.rows.batches import Batches
from lightning_neufair.settings import Settings
from lightning_neufair.team import Team
from lightning_neufair.training.perceptron import Perceptron, restore

log = logging.getLogger("lightning_neufair")

TASK_KEY = "neufair_table"
MODEL_FILE = "model.ckpt"
SCORE, PREDICTION = "neufair_score", "neufair_prediction"


@dataclass(frozen=True)
class TableModel:
    """A finished run's model. `TableModel.load(run).predict(frame)` scores a DataFrame."""

    model: Perceptron
    task: Task
    result: RepairResult
    checkpoint: dict[str, Any]

    @classmethod
    def load(cls, run: PathLike) -> "TableModel":
        """Load a run's folder, or its model.ckpt."""
        path = Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)
        if not path.is_file():
            raise FileNotFoundError(f"There is no {path}. Name the folder of a finished run, which holds {MODEL_FILE}.")
        checkpoint = read_checkpoint(path)
        if TASK_KEY not in checkpoint or (result := result_in(checkpoint, path)) is None:
            raise ValueError(
                f"{path} has no record of a table and its repair. Use the {MODEL_FILE} that training wrote."
            )
        model = restore(checkpoint)
        if not result.mask.is_applied(model):
            raise ValueError(f"The weights in {path} are not the repaired ones that it records. Repair the run again.")
        return cls(model, Task.from_record(checkpoint[TASK_KEY], path), result, checkpoint)

    def save(self, path: PathLike) -> None:
        records = {KEY: self.result.to_record(), TASK_KEY: self.task.to_record()}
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
            for name in self.task.classes.names
        ]
        if None not in typed:
            scored[PREDICTION] = scored[PREDICTION].map(dict(zip(self.task.classes.names, typed, strict=True)))
        return scored

    def audit(self, table: pd.DataFrame, *, decimal: str | None = None, day_first: bool | None = None) -> RepairResult:
        """Measure the repair on new rows that have the target and the protected columns. Nothing is searched."""
        form = FileFormat(decimal=decimal, day_first=day_first)
        return self.audit_encoded(table, self._encode(table, form), form)

    def _encode(self, table: pd.DataFrame, form: FileFormat) -> Inputs:
        if not isinstance(table, pd.DataFrame):
            raise TypeError(f"Pass a pandas DataFrame, not a {type(table).__name__}.")
        inputs, notes = self.task.encoding.encode(table.reset_index(drop=True), form)
        for note in notes:
            log.warning("%s", note)
        return inputs

    @torch.no_grad()
    def with_predictions(self, table: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
        if taken := [name for name in (SCORE, PREDICTION) if name in table.columns]:
            raise ValueError(f"The table already has a column {taken[0]!r}. Rename or remove it first.")
        logits = torch.cat([self.model(inputs[rows]) for rows in torch.arange(len(inputs)).split(BATCH_ROWS)]).numpy()
        predictions = np.array(self.task.classes.names)[(logits > 0).astype(int)]
        return table.assign(**{SCORE: sigmoid(logits), PREDICTION: predictions})

    def audit_encoded(self, table: pd.DataFrame, inputs: Inputs, form: FileFormat) -> RepairResult:
        present = set(map(name_key, table.columns))
        needed = [self.task.recipe.target, *as_list(self.task.recipe.protected)]
        if lacking := [name for name in needed if name_key(name) not in present]:
            raise ValueError(f"A report needs the target and the protected columns. Add {listing(lacking)}.")
        recipe = replace(self.task.recipe, decimal=form.decimal or self.task.recipe.decimal)
        labels, groups = self.task.classes.labels(table, recipe), Groups.read(table, recipe, all_present=False)
        unseen, notes = self.task.unseen_rows(inputs.hashes(), self._is_split_alike(labels, groups))
        chosen = unseen & (labels >= 0)
        if len(set(groups.codes[chosen].tolist()) - {-1}) < 2:
            raise ValueError("A report needs new rows, with a target, from two groups or more. Add such rows.")
        rows = Rows(inputs, torch.from_numpy(labels), torch.from_numpy(groups.codes), groups.names)
        settings = Settings(groups=range(len(groups.names)))
        batches = Batches.collect(rows.batches(chosen), settings.memory, "The table")
        result = with_holdout(self.result, settings.scorer(self.model), batches, settings.groups, Team())
        assert result.holdout is not None
        holdout = replace(result.holdout, groups=[*groups.names])
        return replace(result, holdout=holdout, notes=[*result.notes, *notes, *incomplete_rows(labels, groups)])

    def _is_split_alike(self, labels: np.ndarray, groups: Groups) -> bool:
        """Whether the run's split, laid over these rows, gives its validation rows' sizes by group and label."""
        if len(labels) != len(self.task.parts):
            return False
        rows, compared = (self.task.parts == VALIDATION) & (labels >= 0), len(groups.names)
        cells = cell_of(np.where(groups.codes < 0, compared, groups.codes), labels)[rows]
        return np.array_equal(tabulate(cells, compared), self.result.searched.joint.sum(axis=(2, 3)))
