"""Files that a released version wrote must open whole. Add a folder for each new format version, and edit none."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import lightning_neufair as nf
from lightning_neufair.tabular.training.classifier import Classifier

from support import same_weights

VERSION_1 = Path(__file__).parent / "stored" / "version-1"
VERSION_2 = VERSION_1.with_name("version-2")


def test_a_run_scores_and_reports_as_it_did():
    run, expected = nf.TableModel.load(VERSION_1), pd.read_csv(VERSION_1 / "scored.csv")
    scored = run.predict(expected.drop(columns=["neufair_score", "neufair_prediction"]))
    pd.testing.assert_frame_equal(scored, expected, atol=1e-6)
    assert (run.result.holdout.before.gap, run.result.holdout.after.gap) == pytest.approx(
        (0.175926, 0.076720), abs=1e-6
    )
    assert "from 17.6 to 7.7 points" in run.result.to_html()


def test_a_mask_undoes_and_redoes_its_checkpoints_repair():
    model, repaired = (Classifier.load_from_checkpoint(VERSION_1 / "model.ckpt", map_location="cpu") for _ in range(2))
    mask = nf.NeuronMask.load(VERSION_1 / "repair.mask")
    assert mask == nf.load_result(VERSION_1 / "model.ckpt").mask
    mask.undo(model)
    assert not same_weights(model, repaired)
    mask.apply(model)
    assert same_weights(model, repaired)


def test_a_version_1_run_is_repaired_again_with_todays_default_floors():
    assert nf.load_result(VERSION_1 / "model.ckpt").provenance["hold"] is None


def test_a_version_2_mask_tunes_and_undoes_its_model():
    saved, mask = torch.load(VERSION_2 / "weights.pt", weights_only=True), nf.NeuronMask.load(VERSION_2 / "tuned.mask")
    state = {name: value.clone() for name, value in saved["original"].items()}
    mask.apply(state)
    assert same_weights(state, saved["repaired"])
    mask.undo(state)
    assert same_weights(state, saved["original"])


def test_a_version_1_run_is_saved_again_without_its_rows_and_path(tmp_path):
    run, table = nf.TableModel.load(VERSION_1), pd.read_csv(VERSION_1 / "scored.csv").iloc[:, :-2]
    run.save(tmp_path / "model.ckpt")
    again = nf.TableModel.load(tmp_path)
    pd.testing.assert_frame_equal(again.predict(table), run.predict(table))
    assert (again.training.path, again.training.splits.tolist()) == (run.training.path, run.training.splits.tolist())
    assert "'path'" not in repr(torch.load(tmp_path / "model.ckpt", weights_only=True))


def test_a_version_2_record_gives_the_figures_that_it_did():
    rows = nf.load_result(VERSION_2 / "record.ckpt").holdout
    found = rows.before.gap, rows.after.gap, rows.after.f1, rows.changed, rows.threshold_only.gap
    assert found == pytest.approx((0.100236, 0.019112, 0.807076, 194, 0.117696), abs=1e-6)
    assert rows.intervals["gap"].change == pytest.approx((-0.144716, -0.008143), abs=1e-4)
