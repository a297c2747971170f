"""The commands' options, with their types. A mistyped key or value is an error before any work starts."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from lightning_neufair.support.checks import check_number, suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import DatasetConfig, FileFormat
from lightning_neufair.tabular.training.options import Architecture, Optimization

T = TypeVar("T")


@dataclass
class SearchConfig:
    """The settings of all searches. None leaves a search its own default."""

    name: str
    p: float | None = None
    t: float | None = None
    min_dropped: int | None = None
    max_dropped: int | None = None
    steps: int | None = None
    time_limit: float | None = None
    guard: bool | None = None
    acceptance: float | None = None


@dataclass
class RegularizerConfig:
    enabled: bool
    orders: list[int] | None = None
    decisions: bool | None = None
    tolerance: float | None = None
    stiffness: float | None = None
    dual_rate: float | None = None
    weights: list[float] | None = None


@dataclass
class TrainConfig:
    dataset: DatasetConfig
    model: Architecture
    optimizer: Optimization
    regularizer: RegularizerConfig
    search: SearchConfig
    trainer: dict[str, Any]
    metric: str | None
    hold: Any
    target_gap: float | None
    max_gap: float | None
    layers: Any
    frontier: list[float] | None
    seed: int
    presets: dict[str, Any] = field(default_factory=dict)  # Values that `optimizer` refers to.

    def regularizer_keywords(self) -> dict[str, Any] | None:
        """Those of the classifier's `MomentRegularizer`, if it has one."""
        given = {name: value for name, value in asdict(self.regularizer).items() if value is not None}
        if given.pop("enabled"):
            return given | ({"metric": self.metric} if self.metric else {})
        if given:
            raise InputError(f"regularizer.{next(iter(given))} needs regularizer=moments. Add that to the command.")
        return None

    def check(self, is_sweep: bool) -> None:
        check_number("seed", self.seed, 0, 2**32 - 1, whole=True)
        wanted = {"path": "the file", "target": "the column to predict", "protected": "the column with the groups"}
        for key, meaning in wanted.items():
            if getattr(self.dataset, key) in (None, []) and (key != "path" or not self.dataset.sources):
                raise InputError(f"Name {meaning} with dataset.{key}=.")
        if self.dataset.path is not None:
            if self.dataset.sources:
                raise InputError(
                    f"dataset.path is for your own table, and the dataset is {self.dataset.name}. Add dataset=table. "
                    "For a copy of a benchmark's file, put it in the folder that NEUFAIR_DATA names."
                )
            self.dataset.path = str(Path(self.dataset.path).expanduser().absolute())
        if self.trainer.get("max_epochs") is not None:
            check_number("trainer.max_epochs", self.trainer["max_epochs"], 1, whole=True)
        if is_sweep and self.trainer.get("devices") != 1:
            raise InputError(
                "Each process of a multi-device run would start the whole sweep again. Use trainer.devices=1 with -m."
            )


@dataclass
class RepairConfig:
    run: str | None
    runs: str
    data: str | None
    search: SearchConfig
    metric: str | None
    hold: Any
    target_gap: float | None
    max_gap: float | None
    layers: Any
    frontier: list[float] | None
    seed: int | None


@dataclass
class PredictConfig(FileFormat):
    run: str = "???"
    input: str = "???"
    output: str = "???"
    max_gap: float | None = None


@dataclass
class AuditConfig(FileFormat):
    input: str = "???"
    output: str | None = None
    score: str | None = None
    threshold: float | None = None
    decision: str | None = None
    selected: str | None = None
    task: str = "binary"
    target: Any = None
    positive: Any = None
    favorable: Any = None
    protected: Any = "???"
    crossed: bool = True
    cuts: Any = None
    merge: Any = None
    groups: Any = None
    weight: Any = None
    metric: str | None = None
    max_gap: float | None = None


def checked(schema: type[T], composed: DictConfig) -> T:
    try:
        typed = OmegaConf.merge(OmegaConf.structured(schema), composed)
        return OmegaConf.to_object(typed)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} is required. Add {error.full_key}=... to the command.") from error
    except ConfigKeyError as error:
        known = list(getattr(error.object_type, "__dataclass_fields__", ()))
        raise InputError(f"There is no option {error.full_key}. {suggest(error.key, known)}") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}.") from error
