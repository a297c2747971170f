"""What a search is given, for tests of its parts."""

from lightning_neufair.repair import Repair
from lightning_neufair.rows.modes import differentiating, evaluating
from lightning_neufair.settings import Settings
from lightning_neufair.team import Team

from support import batches


def problem_of(model, rows, batch_size=256, **options):
    settings = Settings(**options)
    repair = Repair(settings.scorer(model), batches(rows, batch_size), None, None, settings, Team())
    with evaluating(model), differentiating(model):
        return repair.problem(settings.search, [repair.rows])
