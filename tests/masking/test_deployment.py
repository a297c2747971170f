import copy
import os
import pickle
from pathlib import Path

import onnxruntime
import pytest
import torch

import lightning_neufair as nf

from support import batches, biased_model, oracle, population, same_weights

ROWS = population(2000, seed=1)


@pytest.fixture(params=[nf.GuidedAnnealing, nf.Rescaling])
def repaired(request):
    model = biased_model()
    return model, nf.repair_model(model, batches(ROWS), search=request.param(steps=60))


def test_the_repair_survives_copying_and_export(repaired):
    model, result = repaired
    pickled = pickle.dumps(model)
    assert b"neufair" not in pickled
    torch.onnx.export(model, (ROWS[0],), "model.onnx", input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession("model.onnx")
    for deployed in (
        copy.deepcopy(model),
        pickle.loads(pickled),
        torch.export.export(model, (ROWS[0],)).module(),
        lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]),
    ):
        assert oracle(deployed, ROWS) == pytest.approx((result.after.gap, result.after.f1))


def test_a_saved_mask_applies_once_and_only_to_its_own_weights(repaired):
    model, result = repaired
    result.mask.save("repair.mask")
    assert Path("repair.mask").stat().st_size < 10_000
    mask, fresh = nf.NeuronMask.load("repair.mask"), biased_model()
    for _ in range(2):
        mask.apply(fresh)
        assert same_weights(fresh, model)
    for _ in range(2):
        mask.undo(fresh)
        assert same_weights(fresh, biased_model())
    with torch.no_grad():
        fresh[0].bias[0] += 1e-3
    for use in (mask.apply, mask.undo, lambda other: mask.hooked(other).__enter__()):
        with pytest.raises(ValueError, match="other weights"):
            use(fresh)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_damaged_foreign_and_newer_masks_get_clear_errors(repaired):
    mask = repaired[1].mask
    record = mask.to_record()
    for contents, message in [
        (record | {"version": 99}, "Upgrade"),
        ({"weights": torch.ones(1)}, "does not hold"),
        ([1, 2], "not a checkpoint or a mask"),
        (record | {"layers": {"2": {"scales": 1}}}, "damaged"),
        (record | {"layers": Payload()}, "could run code"),
    ]:
        torch.save(contents, "bad.mask")
        with pytest.raises(ValueError, match=message):
            nf.NeuronMask.load("bad.mask")
    assert not Path("ran").exists()
    mask.save("whole.mask")
    Path("cut.mask").write_bytes(Path("whole.mask").read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        nf.NeuronMask.load("cut.mask")


def test_a_mask_with_altered_values_changes_nothing(repaired):
    model, result = repaired
    before = copy.deepcopy(model)
    next(layer for layer in result.mask.layers.values() if layer.columns.numel()).columns.add_(1)
    with pytest.raises(ValueError, match="damaged"):
        result.mask.undo(model)
    assert same_weights(model, before)


def test_remote_paths(repaired):
    repaired[1].mask.save("memory://bucket/repair.mask")
    assert nf.NeuronMask.load("memory://bucket/repair.mask") == repaired[1].mask
