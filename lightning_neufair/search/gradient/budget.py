"""How many steps a search takes, and on how many rows. It goes by counted work, so no mask depends on the clock."""

from typing import NamedTuple

from lightning_neufair.forward.chunks import Replay
from lightning_neufair.forward.evaluator import Evaluator

STEPS, FEWEST_STEPS = 160, 40
STEPS_FOR_SEVERAL = 2  # A task that is not binary has more rates to match, and needs finer steps.
# The sample holds about this many multiply-adds, within these numbers of rows. A dear model gets fewer still.
SAMPLE_WORK = 2e8
SAMPLE_ROWS, SMALLEST_SAMPLE = (4_000, 10_000), 1_000
# A search may take this many plain passes over its rows, beside the three that score, cache and verify them; or else
# this many multiply-adds, about two seconds' worth.
PASSES, LEAST_WORK = 1.2, 1.6e11
PASSES_A_STEP, FULL_PASSES_A_STEP = 2.5, 1 / 8  # Over the sample, and over all rows.
OUTPUT_WORK = 400  # The objective's cost for each further score of a row.
CALL_WORK = 1e6  # Python's cost for one torch call.


class Budget(NamedTuple):
    steps: int
    sample_rows: float


def fineness(evaluator: Evaluator) -> int:
    """How many times more steps a task gets, each as many times shorter."""
    return 1 if evaluator.task.name == "binary" else STEPS_FOR_SEVERAL


def budget_for(evaluator: Evaluator, steps: int | None) -> Budget:
    """A number of steps that was asked for is kept."""
    layout, ranks = evaluator.layout, evaluator.ranks
    work = sum(
        chunk.rows * layout.cost.work + CALL_WORK * len(chunk.calls) * (not chunk.separable)
        if isinstance(chunk, Replay)
        else chunk.rows * layout.whole_cost.work
        for chunk in evaluator.chunks
    )
    rows, work = map(sum, zip(*ranks.gather((evaluator.rows, work)), strict=True))
    scoring = OUTPUT_WORK * (evaluator.task.width - 1)
    allowed = max(PASSES * rows * layout.whole_cost.work, LEAST_WORK) / (work / rows + scoring)  # In rows.
    sample = min(max(SAMPLE_WORK / (layout.cost.multiply_adds + scoring), SAMPLE_ROWS[0]), SAMPLE_ROWS[1], rows)
    wanted = steps or STEPS * fineness(evaluator)
    # A shortfall is shared between the steps and the rows.
    share = min(1, allowed / (wanted * (PASSES_A_STEP * sample + FULL_PASSES_A_STEP * rows)))
    sample = max(sample * share**0.5, min(sample, SMALLEST_SAMPLE))
    affordable = int(allowed / (PASSES_A_STEP * sample + FULL_PASSES_A_STEP * rows))
    return Budget(steps or max(min(wanted, affordable), FEWEST_STEPS), sample)
