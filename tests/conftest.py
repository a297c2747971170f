import os
import sys

import pytest
import torch

# Test workers share the cores, and the networks are tiny.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run a command in this process, and return what it printed."""
    from lightning_neufair.cli import main

    from support import ROOT

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        getattr(main, name)(str(ROOT / "conf"))
        return capsys.readouterr().out

    return run
