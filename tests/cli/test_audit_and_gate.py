import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn

import lightning_neufair as nf

from support import LOANS, ROOT, loans

CENSUS = pd.read_parquet(ROOT / "lightning_neufair/tabular/io/embedded/acs_income.parquet").head(20_000)
AUDIT = ["audit", "input=scored.csv", "target=PINCP", "positive=1", "protected=SEX", "output=audit.html"]


def report(path="audit.json"):
    return json.loads(Path(path).read_text())


@pytest.fixture
def scored():
    """Real rows, under a scorecard of schooling and hours."""
    points = 20 * CENSUS.SCHL.astype(float) + 5 * CENSUS.WKHP.astype(float)
    table = CENSUS.assign(points=points, pd=points.rank(pct=True), given=np.where(points > 620, "Approve", "Deny"))
    table.to_csv("scored.csv", index=False, sep=";", decimal=",")
    return table


@pytest.mark.parametrize(
    "column", [["score=points", "threshold=620"], ["decision=given", "selected=approve"], ["score=pd"]]
)
def test_the_audit_agrees_with_fairlearn(command, scored, column):
    printed = command(*AUDIT, *column, "favorable=1", "weight=AGEP")
    decided = scored.pd > 0.5 if column == ["score=pd"] else scored.points > 620
    given = {"sensitive_features": scored.SEX, "sample_weight": scored.AGEP.astype(float)}
    expected = fairlearn.equalized_odds_difference(scored.PINCP.astype(int), decided, **given)
    assert report()["gap"] == pytest.approx(expected) and f"{100 * expected:.1f} points" in printed
    assert report()["impact_ratio"] == pytest.approx(fairlearn.demographic_parity_ratio(scored.PINCP, decided, **given))
    assert (report()["calibration_error"] is None) == (column != ["score=pd"])
    assert "Fairness audit" in Path("audit.html").read_text()


def test_without_outcomes_it_gives_selection_rates_and_their_ratio(command, scored):
    command("audit", "input=scored.csv", "decision=given", "selected=Approve", "protected=SEX", "output=audit.json")
    rates = (scored.points > 620).groupby(scored.SEX).mean()
    assert [group["selection_rate"] for group in report()["groups"]] == pytest.approx(rates.tolist())
    assert report()["selection_ratio"] == pytest.approx(rates.min() / rates.max())
    assert (report()["accuracy"], report()["groups"][0]["tpr"]) == (None, None)
    assert nf.audit(scored.points > 620, None, scored.SEX).ratio == report()["selection_ratio"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "score= or decision="),
        (["score=points"], "threshold="),
        (["decision=given"], "selected="),
        (["score=given"], "needs numbers"),
    ],
)
def test_mistakes_name_their_remedy(command, scored, options, message):
    with pytest.raises(SystemExit, match=message):
        command(*AUDIT, *options)


def test_the_audits_gate(command, scored):
    assert "Passed" in command(*AUDIT, "score=pd", "max_gap=0.5")
    for options in (["max_gap=0.001"], ["max_gap=0.5", "threshold=0.00000001"]):  # The second approves everyone.
        with pytest.raises(SystemExit) as stop:
            command(*AUDIT, "score=pd", *options)
        assert (stop.value.code, report()["passed"]) == (3, False)


def test_one_person_neither_decides_the_headline_nor_is_told_of(scored):
    decided, labels, groups = (scored.points > 620).to_numpy(), scored.PINCP.to_numpy(int), scored.SEX.astype(str)
    groups, pages = np.array(["other", *groups[1:]]), set()
    for label, decision in np.ndindex(2, 2):
        found = nf.audit([decision, *decided[1:]], [label, *labels[1:]], groups, favorable=1)
        assert found.gap == nf.audit(decided[1:], labels[1:], groups[1:]).gap
        assert (
            "'other' (1 row), every compared rate" in " ".join(str(found).split()) and "too few rows" in found.to_html()
        )
        pages.add(json.dumps([found.to_dict()["groups"], found.cautions, str(found).splitlines()[-3]]))
    assert len(pages) == 1


def test_a_run_is_gated_and_its_harm_is_told_at_each_scoring(command, monkeypatch):
    loans(4000).to_csv("loans.csv", index=False)
    loans(seed=1).to_csv("new.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        command("train", *LOANS, "search.steps=48", "max_gap=0", "hydra.run.dir=run")
    data, run = report("run/report.json"), nf.TableModel.load("run")
    assert (stop.value.code, data["passed"], run.result.passed, run.result.passes(0.9)) == (3, False, False, True)
    assert data["gap_fell_beyond_chance"] == (data["test"]["intervals"]["gap"]["change"][1] < 0)
    before, after = data["test"]["before"], data["test"]["after"]
    assert data["floors_held"] == {name: after[name] >= 0.98 * before[name] for name in data["hold"]}
    assert "annual_income, applied" in Path("run/report.html").read_text() and not Path("run/unrepaired.ckpt").exists()
    assert "Passed" in command("repair", "run=run", "search=single", "max_gap=0.9")
    assert "Passed" in command("predict", "run=run", "input=new.csv", "output=out.csv", "max_gap=0.9")

    old, new, unchanged = run.result.holdout.counts
    replace(run, result=replace(run.result, holdout=replace(run.result.holdout, counts=(new, old, unchanged)))).save(
        Path("run/model.ckpt")
    )
    loans(seed=1).drop(columns="approved").to_csv("new.csv", index=False)
    assert "did harm" in command("predict", "run=run", "input=new.csv", "output=out.csv")
    told = []
    monkeypatch.setattr("lightning_neufair.tabular.model.log.warning", lambda _, note: told.append(note))
    nf.TableModel.load("run").predict(loans(seed=1))
    assert "did harm" in told[-1]
    with pytest.raises(SystemExit) as stop:
        command("predict", "run=run", "input=new.csv", "output=out.csv", "max_gap=0.9")
    assert stop.value.code == 3


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_other_tasks_with_weights_and_separate_attributes(command, task):
    def table(rows, seed):
        frame = loans(rows, seed).drop(columns="approved")
        limit = frame.annual_income / 5 + 150 * frame.hours + np.random.default_rng(seed).normal(0, 2000, rows)
        limit = (
            limit.round()
            if task == "regression"
            else pd.cut(limit, [-1e9, 8500, 11_500, 1e9], labels=["low", "mid", "top"])
        )
        return frame.assign(limit=limit, w=1 + frame.age % 3)

    table(4000, 0).to_csv("loans.csv", index=False)
    (new := table(2000, 1)).to_csv("new.csv", index=False)
    dataset = {"path": "loans.csv", "target": "limit", "task": task, "weight": "w", "protected": "[sex,region]"}
    options = ["dataset=table", *(f"dataset.{key}={value}" for key, value in dataset.items()), "trainer.max_epochs=4"]
    command(
        "train", *options, "dataset.crossed=false", "search.steps=40", "metric=demographic_parity", "hydra.run.dir=run"
    )
    command("repair", "run=run", "search=tune", "search.steps=48", "search.t=0.9", "hydra.run.dir=tuned")
    command("predict", "run=tuned", "input=new.csv", "output=out.csv")
    found, scored = report("out.report.json")["test"], pd.read_csv("out.csv")
    assert found["weighted"] and found["after"]["gap"] < found["before"]["gap"]
    assert "w" not in report("run/report.json")["provenance"]["inputs"]
    if task == "regression":
        assert found["after"]["mse"] == pytest.approx(
            np.average((scored.neufair_prediction - new.limit) ** 2, weights=new.w), 1e-4
        )
        assert found["after"]["mse"] < 0.7 * new.limit.var()
    else:
        assert found["after"]["accuracy"] == pytest.approx(
            np.average(scored.neufair_prediction == scored.limit, weights=new.w)
        )
        assert (
            scored.filter(like="neufair_score_").idxmax(axis=1) == "neufair_score_" + scored.neufair_prediction
        ).all()
    column = f"{'score' if task == 'regression' else 'decision'}=neufair_prediction"
    command(
        "audit",
        "input=out.csv",
        column,
        "target=limit",
        f"task={task}",
        "protected=[sex,region]",
        "crossed=false",
        "weight=w",
        "metric=demographic_parity",
        "output=audit.html",
    )
    assert report()["gap"] == pytest.approx(found["after"]["gap"], abs=0.03 * (task == "regression") + 1e-9)
    assert "test rows alone" in " ".join(command("predict", "run=run", "input=loans.csv", "output=out.csv").split())
    command("train", *options, "dataset.protected=sex", "regularizer=moments", "search=none")


def test_misreadings_are_pointed_out_or_fail_the_gate(command, scored):
    assert "run against the outcomes" in command(*AUDIT, "decision=given", "selected=Deny")
    with pytest.raises(SystemExit):  # Points, with a threshold that nearly all are over.
        command(*AUDIT, "score=points", f"threshold={scored.points.quantile(0.002)}", "max_gap=0.5")
    assert report()["passed"] is False and "points and not probabilities" in str(report()["cautions"])
    given = scored.given.where(scored.AGEP > 25, "Refer").where((scored.SEX == 1) | (scored.AGEP < 50))
    scored.assign(given=given).to_csv("scored.csv", index=False)
    command(
        "audit",
        "input=scored.csv",
        "decision=given",
        "selected=approve",
        "favorable=approve",
        "protected=SEX",
        "output=audit.json",
    )
    rates = (given.dropna() == "Approve").groupby(scored.SEX).mean()
    assert report()["impact_ratio"] == pytest.approx(rates.min() / rates.max())
    assert "of 2 and 0% of 1" in str(report()["cautions"])
