from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import lightning_neufair as nf
from lightning_neufair.inference.sampling import each_row_once

from projects import TEST, VALIDATION, loader
from support import ROOT, oracle, python, same_weights
from two_ranks import ANNEALING, Regularised

SCRIPT = ROOT / "tests" / "two_ranks.py"


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.delenv("MASTER_PORT", raising=False)


@pytest.mark.parametrize(("strategy", "case"), [("ddp", "sa"), ("ddp_spawn", "guided")])
def test_two_ranks_count_each_row_once_and_end_alike(strategy, case):
    python(SCRIPT, strategy, case)
    state, record = torch.load("main.pt")
    result, model = nf.RepairResult.from_record(record, "main.pt"), Regularised()
    model.load_state_dict(state)
    assert result.repaired
    assert (result.searched.rows, result.holdout.rows) == (1501, 1201)
    assert result.provenance["searched_rows"] == (1501 if case == "sa" else 26_501)
    assert oracle(model, VALIDATION) == pytest.approx((result.after.gap, result.after.f1))
    assert oracle(model, TEST)[0] == pytest.approx(result.holdout.after.gap)
    assert same_weights(torch.load("best.ckpt")["state_dict"], state)
    for rank in (0, 1):
        rank_state, gap = torch.load(f"rank-{rank}.pt")
        assert same_weights(rank_state, state)
        assert float(gap) == pytest.approx(result.after.gap)
    multipliers = torch.load("multipliers-0.pt")
    assert multipliers.any()
    assert torch.equal(multipliers, torch.load("multipliers-1.pt"))
    if case == "sa":
        result.mask.undo(model)
        assert nf.repair_model(model, loader(VALIDATION), search=ANNEALING).mask == result.mask


def test_an_error_on_one_rank_does_not_hang_the_other():
    done = python(SCRIPT, "ddp", "failure", check=False, timeout=150)
    assert done.returncode != 0
    assert "a bad shard" in done.stderr
    assert "neufair" not in torch.load("best.ckpt")


@pytest.mark.parametrize(("items", "batch_size", "shuffle"), [(33, 4, False), (32, 4, False), (7, None, True)])
@pytest.mark.parametrize("size", [2, 3])
def test_a_distributed_samplers_rows_are_each_read_once(items, batch_size, shuffle, size):
    shards = [
        DataLoader(range(items), batch_size, sampler=DistributedSampler(range(items), size, rank, shuffle))
        for rank in range(size)
    ]
    read = []
    for rank, shard in enumerate(shards):
        drawn = [[torch.as_tensor(batch).flatten().tolist() for batch in each] for each in shards]
        ranks = SimpleNamespace(rank=rank, size=size, gather=lambda _, drawn=drawn: drawn)
        read += [index for batch in each_row_once(shard, ranks) for index in torch.as_tensor(batch).flatten().tolist()]
    assert sorted(read) == list(range(items))
