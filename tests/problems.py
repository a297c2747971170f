"""What a search is given, for tests of its parts."""

from lightning_neufair.inference.modes import differentiating, evaluating
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import Repair
from lightning_neufair.support.process_group import ProcessGroup

from support import batches


def problem_of(model, rows, batch_size=256, **options):
    options = RepairOptions(**options)
    repair = Repair(options.scorer(model), batches(rows, batch_size), None, None, options, ProcessGroup())
    with evaluating(model), differentiating(model):
        return repair.problem(options.chosen_search, [repair.rows])
