import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import f1_score

import lightning_neufair as nf
from lightning_neufair.tabular.training.classifier import Classifier

from support import LOANS, ROOT, loans, python, same_weights

QUICK = "search.steps=40"


def report(run):
    return json.loads(Path(run, "report.json").read_text())


def state(run):
    return torch.load(Path(run, "model.ckpt"), weights_only=True)["state_dict"]


@pytest.fixture
def run(command):
    loans(3000).to_csv("loans.csv", index=False)
    command("train", *LOANS, QUICK, "hydra.run.dir=runs/first")
    return "runs/first"


def test_the_scripts_train_and_repair_adult_without_a_download_or_noise(monkeypatch):
    monkeypatch.delenv("NEUFAIR_DATA", raising=False)
    trained = python(ROOT / "train.py", "trainer.max_epochs=2", "search=none")
    repaired = python(ROOT / "repair.py", "search=sa", "search.p=3.0", "search.steps=500")
    first, second = sorted(Path("runs").iterdir())
    assert trained.stderr == repaired.stderr == ""
    assert "Female 10,771" in trained.stdout
    assert all(text in repaired.stdout for text in (str(first), "test (held out)", str(second / "report.html")))
    assert report(first)["test"]["after"] == report(first)["test"]["before"] == report(second)["test"]["before"]
    assert (report(first)["repaired"], report(second)["repaired"]) == (False, True)
    assert report(second)["provenance"]["search"]["max_dropped"] == 50
    model = Classifier.load_from_checkpoint(second / "model.ckpt", weights_only=True)
    nf.load_result(second / "model.ckpt").mask.undo(model)
    assert same_weights(model, state(first))


def test_a_gap_that_pulls_the_search_past_its_floor_is_still_repaired(command):
    command("train", "dataset=adult", "metric=demographic_parity", "hold=accuracy", "seed=4", "hydra.run.dir=out")
    before, after = (report("out")["test"][when] for when in ("before", "after"))
    assert after["gap"] < 0.75 * before["gap"]
    assert after["accuracy"] > 0.97 * before["accuracy"]


def test_help_imports_no_torch():
    for script in ("train.py", "repair.py"):
        done = python("-X", "importtime", ROOT / script, "--help")
        assert "search" in done.stdout
        assert " torch" not in done.stderr


def test_a_fault_of_ours_is_not_presented_as_the_users(command, monkeypatch):
    monkeypatch.setattr("lightning_neufair.cli.runs.latest", lambda folder: int("ours"))
    monkeypatch.setenv("HYDRA_FULL_ERROR", "")
    with pytest.raises(SystemExit) as stop:
        command("repair")
    assert stop.value.code == 1  # With Hydra's traceback, where a user's mistake gives its message.


@pytest.mark.skipif("NEUFAIR_DATA" not in os.environ, reason="needs the benchmark files")
@pytest.mark.parametrize(
    ("arguments", "rows", "favorable"),
    [
        (["dataset=adult", "dataset.protected=[sex,race]"], 32_561, 1),
        (["dataset=bank"], 45_211, 1),
        (["dataset=compas", "dataset.protected=race"], 7214, 0),
        (["dataset=compas_paper", "optimizer=paper"], 7214, 0),
        (["dataset=default"], 30_000, 0),
        (["dataset=meps", "optimizer=paper"], 15_675, 1),
        (["dataset=wine", "model=poster_one"], 6497, 1),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_every_dataset_trains_and_is_repaired(command, arguments, rows, favorable):
    printed = command("train", *arguments, "trainer.max_epochs=2", QUICK, "search.guard=false", "hydra.run.dir=out")
    assert f"Read {rows:,} rows" in printed
    assert ("'is_recid' alone predicts" in printed) == ("dataset=compas_paper" in arguments)
    assert report("out")["favorable"] == favorable
    assert report("out")["test"]["before"]["auc"] > 0.65


def test_repairing_again_starts_from_the_unrepaired_weights_of_the_latest_finished_run(command, run):
    Path("runs/half").mkdir()
    shutil.copy(Path(run, "model.ckpt"), "runs/half")
    assert run in command("repair", QUICK, "hydra.run.dir=again")
    assert report(run)["repaired"]
    assert same_weights(state("again"), state(run))
    for search in ("rescale", "tune", "sa", "rw", "single", "exhaustive"):
        budget = "search.max_dropped=2" if search == "exhaustive" else QUICK
        command("repair", "run=again", f"search={search}", budget, "search.p=3.0", f"hydra.run.dir={search}")
        assert report(search)["test"]["before"] == report(run)["test"]["before"]


def test_a_repair_keeps_the_runs_own_goals_unless_they_are_given(command, run):
    command("repair", "search=sa", QUICK, "hydra.run.dir=paper")
    assert (report(run)["hold"], report("paper")["hold"]) == (["f1", "accuracy", "balanced_accuracy"], ["f1"])
    command("repair", "search=tune", "target_gap=0.05", "hold=[recall,auc]", QUICK, "hydra.run.dir=goals")
    command("repair", "run=goals", QUICK, "hydra.run.dir=again")
    assert (report("again")["hold"], report("again")["target_gap"]) == (["recall", "auc"], 0.05)


def test_the_census_table_needs_no_download(command, monkeypatch):
    monkeypatch.delenv("NEUFAIR_DATA", raising=False)
    assert "Read 300,000 rows" in command("train", "dataset=acs_income", "trainer.max_epochs=1", "hydra.run.dir=out")
    assert "larger than chance" in report("out")["verdict"]


def test_one_seed_gives_one_run(command, run):
    command("train", *LOANS, QUICK, "hydra.run.dir=same")
    command("train", *LOANS, QUICK, "seed=1", "hydra.run.dir=other")
    assert same_weights(state("same"), state(run))
    assert Path("other/split.csv").read_text() != Path(run, "split.csv").read_text()


def test_a_changed_data_file_is_noticed_and_a_moved_one_can_be_named(command, run):
    Path("loans.csv").rename("moved.csv")
    loans(3000).sample(frac=1, random_state=0).to_csv("loans.csv", index=False)
    with pytest.raises(SystemExit, match="has changed"):
        command("repair")
    command("repair", "data=moved.csv", "search=none", "hydra.run.dir=again")
    assert report("again")["test"]["before"] == report(run)["test"]["before"]


def test_the_frontier(command, run):
    assert "validation rows" in command("repair", QUICK, "frontier=[0.98,0.9]", "hydra.run.dir=out")
    assert pd.read_csv("out/frontier.csv")["t"].tolist() == [0.98, 0.9]
    assert Path("out/frontier.png").stat().st_size
    assert nf.NeuronMask.load("out/frontier-t0.98.mask") == nf.load_result(Path(run, "model.ckpt")).mask


def test_a_failed_search_keeps_the_training(command):
    loans().to_csv("loans.csv", index=False)
    with pytest.raises(SystemExit, match="cannot finish.*run=out/unrepaired.ckpt"):
        command("train", *LOANS, "search=exhaustive", "hydra.run.dir=out")
    command("repair", "run=out/unrepaired.ckpt", QUICK, "hydra.run.dir=again")
    assert report("again")["repaired"]


def test_a_regulariser_lowers_the_gap_and_says_which_epoch_was_kept(command):
    loans(4000).to_csv("loans.csv", index=False)
    options = [*LOANS, "metric=demographic_parity", "search=none", "trainer.max_epochs=12"]
    command("train", *options, "hydra.run.dir=plain")
    assert "tolerance" in command("train", *options, "regularizer=moments", "hydra.run.dir=fair")
    assert report("fair")["test"]["after"]["gap"] < report("plain")["test"]["after"]["gap"] / 2
    assert state("fair")["regularizer.multipliers"].any()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("train", ["search.p=abc"], "search.p.*abc"),
        ("train", ["+search.stepz=3"], "Did you mean 'steps'"),
        ("train", ["search.t=2"], "t .* from"),
        ("train", ["metric=odds"], "equalized_odds"),
        ("train", ["layers=network.99"], "candidates"),
        ("train", ["model.dropout=2"], "model.dropout"),
        ("train", ["+trainer.max_epoch=2"], "Did you mean 'max_epochs'"),
        ("train", ["trainer.accelerator=abacus"], "abacus"),
        ("train", ["regularizer=moments", "regularizer.orders=[0]"], "orders"),
        ("train", ["dataset=table"], "dataset.path="),
        ("train", ["dataset.path=loans.csv", "dataset.target=approved"], "Add dataset=table"),
        ("train", ["-m", "trainer.devices=2", "seed=0,1"], "trainer.devices=1"),
        ("repair", [], "no finished run"),
        ("repair", ["run=nowhere"], "finished run"),
        ("predict", ["run=x", "input=y.csv"], "output is required"),
    ],
)
def test_a_mistake_gets_one_message_before_any_training(command, name, arguments, message):
    with pytest.raises(SystemExit, match=f"Error: .*{message}"):
        command(name, *arguments)
    assert not list(Path().rglob("*.ckpt"))


def test_a_run_is_never_overwritten(command, run):
    with pytest.raises(SystemExit, match="already holds a run"):
        command("repair", f"hydra.run.dir={run}")


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_sweeps_on_hydras_launchers(launcher):
    loans().to_csv("loans.csv", index=False)
    python(ROOT / "train.py", "-m", *LOANS, QUICK, "search=sa,rw", *launcher)
    assert sorted(report(path.parent)["provenance"]["search"]["name"] for path in Path().rglob("report.json")) == [
        "rw",
        "sa",
    ]


def test_scoring_the_test_rows_reproduces_the_report(command, run):
    table = loans(3000)[pd.read_csv(Path(run, "split.csv"))["split"] == "test"]
    table.iloc[:, ::-1].assign(note="=1+1").to_csv("new.csv", index=False)
    command("predict", f"run={run}", "input=new.csv", "output=scored.csv")
    scored, expected = pd.read_csv("scored.csv"), report(run)["test"]
    assert scored["customer_id"].tolist() == table["customer_id"].tolist()
    assert set(scored["note"]) == {"'=1+1"}
    labels, decided = scored["approved"] == "yes", scored["neufair_prediction"] == "yes"
    assert equalized_odds_difference(labels, decided, sensitive_features=scored["sex"]) == pytest.approx(
        expected["after"]["gap"]
    )
    assert f1_score(labels, decided) == pytest.approx(expected["after"]["f1"])
    assert json.loads(Path("scored.report.json").read_text())["test"] == expected

    model = nf.TableModel.load(run)
    frame = model.predict(table.assign(applied=pd.to_datetime(table["applied"])))
    assert frame.index.equals(table.index)
    assert np.allclose(frame["neufair_score"], scored["neufair_score"])
    assert model.audit(table).holdout.after.gap == expected["after"]["gap"]


def test_scoring_the_training_file_reports_on_its_test_rows_alone(command, run):
    command("predict", f"run={run}", "input=loans.csv", "output=scored.parquet")
    assert len(pd.read_parquet("scored.parquet")) == 3000
    assert json.loads(Path("scored.report.json").read_text())["test"]["rows"] == 600


def test_scoring_rows_without_outcomes(command, run):
    table = loans(5, seed=1).drop(columns=["approved", "sex", "customer_id"]).assign(region="Mars", age=None)
    table.to_csv("new.csv", index=False)
    printed = " ".join(command("predict", f"run={run}", "input=new.csv", "output=scored.xlsx").split())
    assert "no fairness report" in printed
    assert pd.read_excel("scored.xlsx", engine="calamine")["neufair_score"].between(0, 1).all()
    assert "5 rows with a value that training did not see ('Mars')" in printed
    assert "age: 5 missing" in printed
    with pytest.raises(ValueError, match="Add 'approved', 'sex'"):
        nf.TableModel.load(run).audit(table)


def test_a_value_that_the_locale_cannot_spell_does_not_stop_scoring(run, monkeypatch):
    loans(5, seed=1).assign(region="Île-de-France").to_csv("new.csv", index=False)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    script = f"from lightning_neufair.cli import main; main.predict({str(ROOT / 'conf')!r})"
    Path("predict.py").write_text(script)
    assert "le-de-France" in python("predict.py", f"run={run}", "input=new.csv", "output=scored.csv").stdout


def test_scoring_fails_without_touching_any_file(command, run):
    loans(50).drop(columns="hours").to_csv("short.csv", index=False)
    loans(50).assign(balance="high").to_csv("words.csv", index=False)
    Path("link.csv").symlink_to("short.csv")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    for source, output, message in [
        ("short.csv", "link.csv", "overwrite"),
        ("short.csv", "loans.csv", "overwrite"),
        ("short.csv", "out.csv", "'hours' is not a column"),
        ("words.csv", "out.csv", "'balance' held numbers"),
        ("loans.csv", "out.doc", ".parquet"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command("predict", f"run={run}", f"input={source}", f"output={output}")
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_dataframe_scores_as_its_file_and_training_rows_are_not_held_out(command):
    table = loans(3000)
    table = table.assign(cover=np.where(table["hours"] > 36, "None", "Full"), approved=(table["approved"] == "yes") * 1)
    table.to_csv("loans (1).csv", index=False)
    command("train", *LOANS, "dataset.path=loans (1).csv", "dataset.positive=1", QUICK, "hydra.run.dir=run")
    model, frame = nf.TableModel.load("run"), pd.read_csv("loans (1).csv")
    assert model.predict(frame)["neufair_prediction"].equals(model.predict(table)["neufair_prediction"])
    assert (model.predict(frame)["neufair_prediction"] == frame["approved"]).mean() > 0.7
    assert model.audit(frame).to_dict()["test"] == report("run")["test"]


def test_repairing_and_scoring_do_not_wait_for_lightning():
    modules = "lightning_neufair.cli.repairing, lightning_neufair.cli.scoring"
    assert python("-c", f"import sys, {modules}; print('lightning' in sys.modules)").stdout.strip() == "False"


def test_the_training_table_is_recognised_even_where_its_rows_repeat(command):
    def coarse(seed):
        table = loans(seed=seed)
        return table[["sex", "region", "approved"]].assign(rich=table["annual_income"] > 22_000)

    coarse(0).to_csv("loans.csv", index=False)
    command("train", *LOANS, "search=none", "hydra.run.dir=run")
    model = nf.TableModel.load("run")
    assert model.audit(coarse(0)).holdout.after == model.result.holdout.after
    assert (other := model.audit(coarse(1))).holdout.rows == 1500
    assert "cannot be recognised" in other.notes[-1]


def test_an_interrupted_training_leaves_nothing_that_passes_for_a_run(command, monkeypatch):
    def interrupt(self):
        if self.current_epoch:
            raise KeyboardInterrupt

    monkeypatch.setattr(Classifier, "on_train_epoch_start", interrupt)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave Ctrl-C ignored.
    loans().to_csv("loans.csv", index=False)
    with pytest.raises(SystemExit, match="not finished"):
        command("train", *LOANS, "hydra.run.dir=run")
    assert [path.name for path in Path("run").iterdir()] == ["best-epoch.ckpt"]
