"""From a user's file to scored rows: what is claimed, what is stored, and what is written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

import lightning_neufair as nf
from lightning_neufair.cli import runs
from lightning_neufair.cli.arguments import as_typed

from support import LOANS, loans

QUICK = [*LOANS, "search.steps=40", "hydra.run.dir=run"]


def test_scores_are_probabilities_and_the_threshold_is_stated(command):
    def rare(rows, seed):
        table = loans(rows, seed)
        return table.assign(approved=table["approved"].where(np.random.default_rng(seed + 9).random(rows) < 0.25, "no"))

    rare(6000, 0).to_csv("loans.csv", index=False)
    printed = " ".join(command("train", *QUICK).split())
    model = nf.TableModel.load("run")
    scored = model.predict(new := rare(20_000, 1))
    assert f"approved = yes where the score is above {model.threshold:g}" in printed
    assert model.threshold < 0.4
    assert scored["neufair_score"].mean() == pytest.approx((new["approved"] == "yes").mean(), abs=0.02)
    assert ((scored["neufair_score"] > model.threshold) == (scored["neufair_prediction"] == "yes")).all()
    command("repair", "search=none", "run=run", "hydra.run.dir=again")
    assert nf.TableModel.load("again").result.holdout.before == model.result.holdout.before


@pytest.mark.parametrize("favorable", [None, "no"])
def test_no_group_is_called_worse_off_unless_an_outcome_is_named(command, favorable):
    loans(3000).to_csv("loans.csv", index=False)
    printed = command("train", *QUICK, *[f"dataset.favorable={favorable}"] * bool(favorable))
    page, data = Path("run/report.html").read_text(), json.loads(Path("run/report.json").read_text())
    assert ("Worse off, with" in printed) == ("four-fifths" in page) == bool(favorable)
    assert (data["test"]["worse_off"] is None) == ("Share predicted approved = yes" in printed) == (not favorable)
    assert "tells the group from the inputs" in page


def test_the_shipped_model_singles_out_no_one_and_scores_alone(command):
    table, rng = loans(3000), np.random.default_rng(0)
    born = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(18_000, size=3000), "D")
    extra = {"email": [f"a{row % 600}@example.invalid" for row in range(3000)], "born": born.astype(str)}
    table.assign(**extra, region=table["region"].mask(table.index == 5, "Pitcairn")).to_csv("loans.csv", index=False)
    command("train", *QUICK)
    shipped = Path(shutil.copy("run/model.ckpt", "."))
    contents = repr(torch.load(shipped, weights_only=True)).lower()
    assert not any(each in contents for each in ("example.invalid", "pitcairn", str(Path.cwd()).lower(), "'seen'"))
    bounds = {each.name: (each.low, each.high) for each in nf.TableModel.load(shipped).schema.encoding.numeric_columns}
    assert [each % 100 for each in (*bounds["born"], *bounds["annual_income"])] == [0] * 4
    assert "only its run's folder" in " ".join(
        command("predict", "run=model.ckpt", "input=loans.csv", "output=out.csv").split()
    )
    with pytest.raises(SystemExit, match="without its training-rows.pt"):
        command("repair", "run=model.ckpt")


def test_damage_to_the_stored_encoding_is_noticed(command):
    loans().to_csv("loans.csv", index=False)
    command("train", *QUICK)
    data, checkpoint = bytearray(Path("run/model.ckpt").read_bytes()), torch.load("run/model.ckpt", weights_only=True)
    data[data.index(b"north")] ^= 1
    Path("flipped.ckpt").write_bytes(data)
    checkpoint["neufair_table"]["encoding"]["quantities"][0]["mean"] += 1
    torch.save(checkpoint, "edited.ckpt")
    for path in ("flipped.ckpt", "edited.ckpt"):
        with pytest.raises(ValueError, match="damaged"):
            nf.TableModel.load(path)


def test_two_runs_cannot_share_a_folder(command):
    loans().to_csv("loans.csv", index=False)
    Path("run").mkdir()
    with runs.claimed(Path("run")), pytest.raises(SystemExit, match="Another run is using"):
        command("train", *QUICK)
    assert not list(Path("run").iterdir())


def test_scoring_keeps_the_files_form_and_decides_only_on_records(command):
    loans().to_csv("loans.csv", index=False)
    command("train", *QUICK)
    lines = loans(30, 1).drop(columns="approved").to_csv(index=False, sep=";", decimal=",").splitlines()
    Path("new.csv").write_text("\n".join([*lines, "Total;;;1,5;2;;;"]))
    assert "line 32 (a total)" in command("predict", "run=run", "input=new.csv", "output=out.csv")
    assert [line.rsplit(";", 2)[0] for line in Path("out.csv").read_text().splitlines()[:-1]] == lines
    scored = pd.read_csv("out.csv", sep=";", decimal=",")
    assert scored["neufair_score"].between(0, 1).tolist() == [True] * 30 + [False]
    frame = nf.TableModel.load("run").predict(pd.read_csv("new.csv", sep=";", decimal=","))
    pd.testing.assert_series_equal(frame["neufair_prediction"], scored["neufair_prediction"])


def test_names_arrive_as_typed(command):
    names = {"approved": "2024_01", "sex": "état, (civil)", "age": "âge [ans]", "region": "1.10", "hours": "${h}"}
    with pd.ExcelWriter("loans.xlsx", engine="xlsxwriter") as writer:
        for sheet, rows in (("1.1", 200), ("1.10", 600)):
            loans(rows).rename(columns=names).to_excel(writer, sheet_name=sheet, index=False)
    options = [
        "dataset.path=loans.xlsx",
        "dataset.sheet=1.10",
        "dataset.target=2024_01",
        "dataset.protected=état, (civil)",
    ]
    printed = command("train", *QUICK, *options, "dataset.exclude=[1.10,${h}]", "dataset.categorical=âge [ans]")
    assert "Read 600 rows" in printed
    assert "left out as asked: ${h}, 1.10" in printed
    with pytest.raises(SystemExit, match="double quotes"):
        command("train", "dataset.exclude=[a,b [c]]")


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("dataset.groups=[[Zoë,01], [M,1.10]]", [["Zoë", "01"], ["M", "1.10"]]),
        ("dataset.exclude=[owner's age,'a, b']", ["owner's age", "a, b"]),
        ("dataset.merge={r:{a:[1.10,2024_01],b:'*'}}", {"r": {"a": ["1.10", "2024_01"], "b": "*"}}),
        ("dataset.positive=>50K", ">50K"),
    ],
)
def test_names_in_lists_arrive_as_typed(argument, value):
    assert OverridesParser.create().parse_override(*as_typed([argument])).value() == value
