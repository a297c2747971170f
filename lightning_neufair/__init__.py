"""Make a trained PyTorch model fairer in seconds, without retraining."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_neufair.callback.callback import NeuFairRepair as NeuFairRepair
    from lightning_neufair.masking.mask import NeuronMask as NeuronMask
    from lightning_neufair.metrics.fairness_gap import FairnessGap as FairnessGap
    from lightning_neufair.regularizer import MomentRegularizer as MomentRegularizer
    from lightning_neufair.repair.audit import audit as audit
    from lightning_neufair.repair.frontier import Frontier as Frontier
    from lightning_neufair.repair.frontier import frontier as frontier
    from lightning_neufair.repair.function import repair_model as repair_model
    from lightning_neufair.repair.result import RepairResult as RepairResult
    from lightning_neufair.repair.result import load_result as load_result
    from lightning_neufair.report.audit import AuditResult as AuditResult
    from lightning_neufair.search.gradient.dropping import GuidedAnnealing as GuidedAnnealing
    from lightning_neufair.search.gradient.rescaling import Rescaling as Rescaling
    from lightning_neufair.search.gradient.tuning import WeightTuning as WeightTuning
    from lightning_neufair.search.paper.annealing import RandomWalk as RandomWalk
    from lightning_neufair.search.paper.annealing import SimulatedAnnealing as SimulatedAnnealing
    from lightning_neufair.search.paper.exhaustive import Exhaustive as Exhaustive
    from lightning_neufair.search.paper.exhaustive import SingleNeuron as SingleNeuron
    from lightning_neufair.tabular.model import TableModel as TableModel

__version__ = "0.2.0"

# Names load on first use, so that `--help` imports no torch, and `repair_model` no Lightning.
_HOMES = {
    "AuditResult": "report.audit",
    "Exhaustive": "search.paper.exhaustive",
    "FairnessGap": "metrics.fairness_gap",
    "Frontier": "repair.frontier",
    "GuidedAnnealing": "search.gradient.dropping",
    "MomentRegularizer": "regularizer",
    "NeuFairRepair": "callback.callback",
    "NeuronMask": "masking.mask",
    "RandomWalk": "search.paper.annealing",
    "RepairResult": "repair.result",
    "Rescaling": "search.gradient.rescaling",
    "SimulatedAnnealing": "search.paper.annealing",
    "SingleNeuron": "search.paper.exhaustive",
    "TableModel": "tabular.model",
    "WeightTuning": "search.gradient.tuning",
    "audit": "repair.audit",
    "frontier": "repair.frontier",
    "load_result": "repair.result",
    "repair_model": "repair.function",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
