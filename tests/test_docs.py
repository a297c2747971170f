"""The manual's Python blocks run, and its links lead somewhere."""

import re

import pytest

from projects import TEST, VALIDATION, Project, loader, training_loader
from support import LOANS, ROOT, loans

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


class WithLoss(Project):
    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, command):
    given = {"__name__": "manual"}
    if page.name == "README.md":
        given |= {
            "model": WithLoss(),
            "train": training_loader(),
            "validation": loader(VALIDATION),
            "test": loader(TEST),
        }
    if page.name == "your-own-table.md":
        loans().to_csv("loans.csv", index=False)
        loans(seed=1).to_csv("new.csv", index=False)
        command("train", *LOANS, "search.steps=40", "hydra.run.dir=runs/NAME")
    exec("\n".join(BLOCK.findall(page.read_text())), given)
    assert "nf" in given


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
