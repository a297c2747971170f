"""The searches by name. A new search is listed here, and gets a file in conf/search/."""

from typing import Any

from lightning_neufair.search.gradient.dropping import GuidedAnnealing
from lightning_neufair.search.gradient.rescaling import Rescaling
from lightning_neufair.search.gradient.tuning import WeightTuning
from lightning_neufair.search.paper.annealing import RandomWalk, SimulatedAnnealing
from lightning_neufair.search.paper.exhaustive import Exhaustive, SingleNeuron

SEARCHES: dict[str, Any] = {
    kind.name: kind
    for kind in (GuidedAnnealing, SimulatedAnnealing, RandomWalk, SingleNeuron, Exhaustive, Rescaling, WeightTuning)
}
