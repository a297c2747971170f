"""The benchmark commands run in several processes."""

import os
from pathlib import Path

import pytest

from support import ROOT, python


def test_the_study_resumes_with_the_same_figures():
    study = [ROOT / "benchmarks/study.py", "--quick", "--only", "adult_race", "--steps", 200, "--jobs", 2]
    folder = Path("runs/study/200-steps")

    def gaps():
        return (folder / "tables.md").read_text().partition("### Test gap")[2]

    python(*study)
    first = gaps()
    (folder / "adult_race-1.json").unlink()
    resumed = python(*study).stdout
    assert [line for line in resumed.splitlines() if line.startswith("finished")] == ["finished adult_race-1"]
    assert "OxonFair" in first and gaps() == first
    assert (folder / "progress-sa.png").exists()


@pytest.mark.skipif("NEUFAIR_DATA" not in os.environ, reason="needs the benchmark files")
def test_the_regularisers_comparison_runs():
    printed = python(ROOT / "benchmarks/regularizer.py", "--seeds", 1, "--jobs", 1, "--only", "wine").stdout
    gaps = {cells[1].strip(): cells[2] for line in printed.splitlines() if len(cells := line.split("|")) > 2}
    assert float(gaps["second order"]) < float(gaps["unmodified"]) / 2
