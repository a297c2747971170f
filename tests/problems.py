"""What a search is given, for tests of its parts."""

from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.repair import Repair
from lightning_neufair.rows.modes import evaluating
from lightning_neufair.search.base import Problem
from lightning_neufair.settings import Settings
from lightning_neufair.team import Team

from support import batches


def problem_of(model, rows, batch_size=256, **options):
    settings = Settings(**options)
    repair = Repair(settings.scorer(model), batches(rows, batch_size), None, None, settings, Team())
    with evaluating(model):
        evaluator = Evaluator.build(repair.scorer, repair.layout, [repair.rows], settings.memory)
    return Problem(evaluator, settings.criteria, repair.counts, 0.98, 0)
