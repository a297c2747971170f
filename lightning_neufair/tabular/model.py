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
from lightning_neufair.repair.comparing import with_holdout
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.result import RepairResult, result_in
from lightning_neufair.report.cautions import harms
from lightning_neufair.results.checkpoint import KEY, read_checkpoint
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.files import PathLike, load_tensors, save_tensors
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.tabular.config import FileFormat, as_list
from lightning_neufair.tabular.features.encoding import Inputs
from lightning_neufair.tabular.features.text import name_key
from lightning_neufair.tabular.io.non_records import describe, find_non_records
from lightning_neufair.tabular.io.table import Table
from lightning_neufair.tabular.repairing import named
from lightning_neufair.tabular.rows import BATCH_ROWS, Outcomes, Rows, step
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
        return self.result.setup.task.threshold

    @property
    def warnings(self) -> list[str]:
        """What whoever scores with this model is told each time."""
        found = " ".join(harms(self.result))
        return [f"This run's repair did harm on its test rows. {found} Repair it again, or use search=none."] * bool(
            found
        )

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
        """Return the table, in its order, with the scores and the predicted value added."""
        read, inputs = self._encode(table, FileFormat(decimal=decimal, day_first=day_first))
        scored = self.with_predictions(read, inputs).frame.set_axis(table.index)
        # Classes such as 0 and 1, or true and false, come back in their own type.
        typed = [
            {"true": True, "false": False}.get(name.lower(), int(name) if name.lstrip("-").isdigit() else None)
            for name in self.schema.classes.names
        ]
        if typed and None not in typed:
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
        for note in (
            [f"No decision for {describe(non_records, 'position')}."] * bool(non_records) + notes + self.warnings
        ):
            log.warning("%s", note)
        return table, inputs

    @torch.no_grad()
    def with_predictions(self, table: Table, inputs: Inputs) -> Table:
        """`inputs` are those of the table's records. Its other rows get no score and no prediction."""
        outputs = torch.cat([self.model(inputs[rows]) for rows in torch.arange(len(inputs)).split(BATCH_ROWS)])
        records = table.frame.index[table.is_record]
        added = {name: pd.Series(values, records) for name, values in self._columns(outputs).items()}
        if taken := [name for name in added if name in table.frame.columns]:
            raise InputError(f"The table already has a column {taken[0]!r}. Rename or remove it first.")
        return replace(table, frame=table.frame.assign(**added), header=[*table.header, *added])

    def _columns(self, outputs: torch.Tensor) -> dict[str, Any]:
        task, names = self.result.setup.task, self.schema.classes.names
        if task.name == "regression":
            return {PREDICTION: outputs.double().numpy()}
        predicted = pd.array(np.array(names)[task.decisions(task.margins(outputs))[:, 0].long().numpy()], "str")
        if task.name == "binary":
            return {SCORE: outputs.double().sigmoid().numpy(), PREDICTION: predicted}
        chances = outputs.double().softmax(dim=1).numpy()
        return {f"{SCORE}_{name}": column for name, column in zip(names, chances.T, strict=True)} | {
            PREDICTION: predicted
        }

    def audit_encoded(self, table: pd.DataFrame, inputs: Inputs, form: FileFormat) -> RepairResult:
        present, config = set(map(name_key, table.columns)), self.schema.config
        if lacking := [name for name in [config.target, *as_list(config.protected)] if name_key(name) not in present]:
            raise InputError(f"A report needs the target and the protected columns. Add {listing(lacking)}.")
        unweighted = config.weight is not None and name_key(config.weight) not in present
        notes = [f"These rows have no {config.weight!r}, so their figures are not weighted."] * unweighted
        config = replace(config, decimal=form.decimal or config.decimal, weight=None if unweighted else config.weight)
        outcomes = Outcomes.read(table, self.schema.classes, config, all_present=False)
        unseen, seen_notes = self._unseen_rows(inputs, outcomes)
        chosen = unseen & (outcomes.labels >= 0)
        if not outcomes.groups.can_compare(chosen):
            raise InputError("A report needs new rows, with a target, from two groups or more. Add such rows.")
        options = RepairOptions(step=step)
        batches = Batches.collect(Rows(inputs, outcomes).batches(chosen), options.memory, "The table")
        result = with_holdout(self.result, options.scorer(self.model), batches, outcomes.groups.numbers, ProcessGroup())
        assert result.holdout is not None
        holdout = named(result.holdout, self.schema, outcomes.groups)
        return replace(result, holdout=holdout, notes=[*result.notes, *notes, *seen_notes, *outcomes.notes])

    def _unseen_rows(self, inputs: Inputs, outcomes: Outcomes) -> tuple[np.ndarray, list[str]]:
        labels = outcomes.labels
        if self.training is None:
            note = (
                f"Without its run's {TRAINING_ROWS_FILE}, the model cannot recognise training rows. All count as new."
            )
            return np.ones(len(labels), dtype=bool), [note]
        return self.training.unseen(inputs.hashes(), self._is_split_alike(self.training.splits, outcomes))

    def _is_split_alike(self, splits: np.ndarray, outcomes: Outcomes) -> bool:
        """Whether the run's split, laid over these rows, gives its validation rows' sizes by group and label."""
        if len(outcomes.labels) != len(splits):
            return False
        task, rows = self.result.setup.task, (splits == VALIDATION) & (outcomes.labels >= 0)
        codes = np.stack([each.codes[rows] for each in outcomes.groups.attributes.values()], axis=1)
        labels = task.labels(task.targets(outcomes.targets[rows], len(codes))).numpy()
        sizes = Targets.of(codes, labels, max(map(len, outcomes.groups.names)), task.classes).count(labels).rows
        return np.array_equal(sizes.sum(axis=-1), self.result.searched.counts[0].rows.sum(axis=-1))
