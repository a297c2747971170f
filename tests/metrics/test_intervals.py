import numpy as np
import pytest

from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.intervals import gap_interval
from lightning_neufair.metrics.scores import ScoreQuality

from problems import counts_of


def interval_of(counts):
    return gap_interval(Criteria().rates(Counts(counts[None, None, None])))


def compared(joint):
    axes = Axes([list(range(len(joint) - 1))])
    return Comparison(counts_of(joint), axes, Criteria(), (ScoreQuality(),) * 2, held_out=True, repaired=True)


def cell_sizes(smallest, groups):
    sizes = np.full((groups + 1, 2), 3 * smallest)
    sizes[0, 1], sizes[-1] = smallest, 0
    return sizes


def rates_with(gap, groups):
    rates = np.tile([0.15, 0.7], (groups + 1, 1))
    rates[0, 1] += gap
    return rates


def joint_chances(before, after, noise):
    """Decisions that agree as far as the two rates allow, but for a share that changes at random."""
    both = np.minimum(before, after) - noise
    return np.stack([1 - before - after + both, after - both, before - both, both], axis=-1)


@pytest.mark.parametrize("groups", [2, 6])
@pytest.mark.parametrize("smallest", [30, 100, 1000])
@pytest.mark.parametrize("gap", [0, 0.03, 0.1])
def test_the_gaps_interval_covers_the_truth(gap, smallest, groups):
    rng, sizes, covered = np.random.default_rng(0), cell_sizes(smallest, groups), []
    for _ in range(500):
        selected = rng.binomial(sizes, rates_with(gap, groups))
        low, high = interval_of(np.stack([sizes - selected, selected], axis=2))
        covered.append(low <= gap <= high)
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("smallest", [30, 1000])
@pytest.mark.parametrize(("before", "after", "groups"), [(0, 0, 2), (0.1, 0, 2), (0.1, 0.03, 2), (0.1, 0, 5)])
def test_the_intervals_of_changes_and_of_f1_cover_the_truth(before, after, groups, smallest):
    rng, sizes = np.random.default_rng(0), cell_sizes(smallest, groups)
    chances = joint_chances(rates_with(before, groups), rates_with(after, groups), 0.02)
    expected = (sizes[..., None] * chances).reshape(-1, 2, 2, 2)
    f1_before, f1_after = compared(expected).before.f1, compared(expected).after.f1
    covered = []
    for _ in range(150):
        joint = rng.multinomial(sizes, chances).reshape(-1, 2, 2, 2)
        gap, f1 = map(compared(joint).intervals.get, ("gap", "f1"))
        truths = [(gap.change, after - before), (f1.after, f1_after), (f1.change, f1_after - f1_before)]
        covered.append([low <= truth <= high for (low, high), truth in truths])
    assert (np.mean(covered, axis=0) >= 0.9).all()


def test_pairing_narrows_the_interval_of_a_change():
    chances = joint_chances(rates_with(0.2, 2), rates_with(0.18, 2), 0.0)
    joint = np.random.default_rng(0).multinomial(cell_sizes(2000, 2), chances.clip(0)).reshape(-1, 2, 2, 2)
    found = compared(joint).intervals["gap"]
    assert found.change.high < 0
    assert np.ptp(found.change) < np.ptp(found.after) / 2


def test_a_tiny_cell_without_errors_does_not_give_a_point_interval():
    counts = np.array([[[5, 0], [0, 5]], [[3, 0], [0, 2]], [[0, 0], [0, 0]]])
    low, high = interval_of(counts)
    assert low == 0
    assert high > 0.5
