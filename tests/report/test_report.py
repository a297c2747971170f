import base64
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import lightning_neufair as nf

from problems import counts_of
from support import batches, biased_model, decisions, oracle, population, same_weights

ROWS, UNSEEN = population(2000, seed=1), population(6000, seed=2)
SEARCH = nf.GuidedAnnealing(steps=60)


def repair(rows=ROWS, holdout=UNSEEN, **options):
    return nf.repair_model(biased_model(), [rows], search=SEARCH, holdout=holdout and [holdout], **options)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_held_out_figures_lead_and_only_they_have_intervals_after_the_repair():
    result = repair(favorable=1)
    assert "larger than chance" in result.to_dict()["verdict"]
    assert str(result).index("held out") < str(result).index("searched")
    assert result.holdout.intervals["gap"].change.high < 0
    assert result.searched.intervals["gap"].after is None
    result.save_report("report.html")
    text = Page(Path("report.html").read_text()).text
    assert text.index("6,000 held-out rows") < text.index("2,000 validation rows, which were searched")
    for expected in (f"{100 * result.holdout.after.gap:.1f}", "four-fifths", "AUC", "one threshold", "Seed", "torch"):
        assert expected in text


def test_searched_figures_alone_come_with_a_warning():
    result = repair(holdout=None)
    assert "flatter" in str(result)
    assert "flatter" in result.to_html()
    assert result.to_dict()["test"] is None


def test_a_small_holdout_supports_no_claim():
    text = " ".join(str(repair(holdout=population(80, seed=2))).split())
    assert "larger than chance" not in text
    assert "can show little" in text


@pytest.mark.parametrize("favorable", [0, 1])
def test_worse_off_follows_the_favourable_label(favorable):
    model, (x, y, group) = biased_model(), UNSEEN
    before = decisions(model, x) == favorable
    result = nf.repair_model(model, [ROWS], search=SEARCH, holdout=[UNSEEN], favorable=favorable)
    gained = torch.tensor((decisions(model, x) == favorable) * 1.0 - before)
    losses = [min(gained[group == each].sum(), gained[(group == each) & (y == favorable)].sum()) for each in (0, 1)]
    assert result.holdout.worse_off == [each for each in (0, 1) if losses[each] < 0]
    assert ("worse\xa0off" in Page(result.to_html()).text) == (min(losses) < 0)


def test_group_values_stay_text_and_the_page_is_self_contained():
    names = ["<script>alert(1)</script>", "$\\frac{$ 東京 {{7*7}}\x1b[31m"]
    rows = (*ROWS[:2], [names[group] for group in ROWS[2]])
    result = repair(rows, holdout=None)
    page = Page(result.to_html())
    assert "script" not in page.tags
    assert names[0] in page.text
    assert "{{7*7}}" in page.text
    assert "\x1b" not in str(result)
    assert len(page.sources) == 4
    for source in page.sources:
        drawing = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert not any("script" in element.tag for element in drawing.iter())


def test_undefined_rates_are_shown_as_such():
    x, y, group = UNSEEN
    keep = (group == 0) | (y == 0)
    result = repair(holdout=(x[keep], y[keep], group[keep]))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["test"]["after"]["groups"][1]["tpr"] is None
    assert "undefined" in result.to_html()
    assert not re.search(r"\bnan\b", Page(result.to_html()).text + str(result))


def test_a_holdout_with_one_group_has_no_gap():
    result = repair(holdout=tuple(column[UNSEEN[2] == 0] for column in UNSEEN))
    assert result.to_dict()["test"]["after"]["gap"] is None
    assert "undefined" in Page(result.to_html()).text


def test_a_result_survives_its_record():
    result = repair((*ROWS[:2], (ROWS[2], ["x"] * 2000)), holdout=None)
    torch.save(result.to_record(), "record.pt")
    assert nf.RepairResult.from_record(torch.load("record.pt", weights_only=True), "").to_dict() == result.to_dict()


def test_the_frontier_leaves_the_model_alone_and_any_point_can_be_taken():
    model = biased_model()
    frontier = nf.frontier(model, batches(ROWS), t=[0.9, 1.0, 0.98], search=SEARCH)
    assert same_weights(model, biased_model())
    assert [row["t"] for row in frontier.rows()] == [1.0, 0.98, 0.9]
    assert "validation rows" in str(frontier)
    assert len(frontier.plot().axes[0].lines) >= 2
    for t in frontier:
        frontier[t].mask.apply(model)
        gap, f1 = oracle(model, ROWS)
        assert gap == pytest.approx(frontier[t].after.gap)
        assert f1 >= t * frontier[t].before.f1 - 1e-12
        frontier[t].mask.undo(model)
    assert frontier[0.98].mask == nf.repair_model(model, batches(ROWS), search=SEARCH).mask


def test_the_frontier_gives_held_out_figures():
    model = biased_model()
    frontier = nf.frontier(model, batches(ROWS), t=[0.99, 0.9], holdout=[UNSEEN])
    assert str(frontier).index("held-out rows") < str(frontier).index("validation rows")
    frontier[0.9].mask.apply(model)
    assert (frontier.rows()[1]["holdout_gap"], frontier.rows()[1]["holdout_f1"]) == pytest.approx(oracle(model, UNSEEN))


def test_a_score_that_was_not_held_is_pointed_out_when_it_falls():
    result = repair(hold="f1")
    assert "did not hold" not in str(result)
    joint = np.zeros((3, 2, 2, 2), dtype=int)
    joint[:2, 0, 0], joint[:2, 1, :, 1] = [300, 200], [150, 350]
    assert "did not hold accuracy" in str(replace(result, holdout=replace(result.holdout, counts=counts_of(joint))))


def test_spoilt_calibration_is_pointed_out():
    result = repair()
    before = result.holdout.quality[0]
    for loss in (0, 0.2):
        quality = before, replace(before, calibration_error=before.calibration_error + loss)
        assert ("recalibrate" in str(replace(result, holdout=replace(result.holdout, quality=quality)))) == bool(loss)


@pytest.mark.parametrize(("lost", "pointed_out"), [(20, False), (100, True)])
def test_a_held_score_that_misses_its_floor_on_new_rows_is_pointed_out(lost, pointed_out):
    result = repair()
    joint = np.zeros((3, 2, 2, 2), dtype=int)
    joint[:2, 0, 0, 0], joint[:2, 1, 1] = 500, [lost, 500 - lost]
    result = replace(result, holdout=replace(result.holdout, counts=counts_of(joint)))
    kept = f"have {2 * (500 - lost) / (1000 - lost):.1%} of their original F1"
    for text in (" ".join(str(result).split()), result.to_html(), str(result.to_dict()["cautions"])):
        assert (kept in text) == pointed_out


def test_a_group_that_is_worse_off_is_told_by_how_much():
    model, (x, y, group) = biased_model(), UNSEEN
    before = decisions(model, x) == 0
    result = nf.repair_model(model, [ROWS], search=SEARCH, holdout=[UNSEEN], favorable=0)
    after, loser = decisions(model, x) == 0, (group == result.holdout.worse_off[0]).numpy()
    falls = [(before[rows].mean(), after[rows].mean()) for rows in (loser, loser & (y == 0).numpy())]
    old, new = max(falls, key=lambda fall: fall[0] - fall[1])
    assert f"from {old:.1%} to {new:.1%}" in " ".join(result.to_dict()["cautions"])


def test_validation_rows_that_miss_a_pooled_floor_are_explained():
    options = {"search": nf.GuidedAnnealing(steps=60, t=0.99), "extra_data": [UNSEEN], "hold": "f1"}
    explained = set()
    for seed in range(6):
        result = nf.repair_model(biased_model(), [population(150, seed=seed)], **options)
        missed = result.repaired and (
            result.after.f1 < 0.99 * result.before.f1 or result.after.gap >= result.before.gap
        )
        assert ("6,150 rows together" in " ".join(result.to_dict()["cautions"])) == missed
        explained.add(missed)
    assert explained == {False, True}
    assert "8,000 rows together" in str(nf.frontier(biased_model(), [ROWS], [0.98], **options))


def test_a_report_named_json_is_json():
    result = repair()
    result.save_report("report.json")
    assert json.loads(Path("report.json").read_text())["test"]["after"]["gap"] == result.holdout.after.gap
