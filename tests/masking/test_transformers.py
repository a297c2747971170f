"""Tiny models of Hugging Face's real classes, built from configs, and torch's own attention."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import lightning_neufair as nf

from problems import problem_of
from support import python

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
TEXT = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
TEXT_MODEL, IMAGE_MODEL = "AutoModelForSequenceClassification", "AutoModelForImageClassification"
# Each architecture's config, and a pattern for its heads.
MODELS = {
    "bert": (hf.BertConfig(**SIZES, **TEXT), "*.attention.output.dense"),
    "roberta": (hf.RobertaConfig(**SIZES, **TEXT), "*.attention.output.dense"),
    "gpt2": (hf.GPT2Config(n_embd=16, n_layer=2, n_head=4, n_inner=24, **TEXT), "*.attn.c_proj"),
    "llama": (hf.LlamaConfig(**SIZES, **TEXT, num_key_value_heads=2), "*.o_proj"),
    "vit": (hf.ViTConfig(**SIZES, image_size=4, patch_size=2, num_channels=1), "*.o_proj"),
}
SEARCH = {"steps": 48, "t": 0.9}
RELOAD = """
import json, sys, torch, transformers
found = {}
for folder, (kind, base) in json.loads(sys.argv[1]).items():
    model = getattr(transformers, kind).from_pretrained(base or folder)
    if base:
        import peft
        model = peft.PeftModel.from_pretrained(model, folder)
    found[folder] = model.eval()(**torch.load(f"{folder}/inputs.pt")).logits.detach()
assert not any(name.startswith("lightning_neufair") for name in sys.modules)
torch.save(found, "logits.pt")
"""


def examples(name, rows, seed, skew):
    """Four tokens tell of the label, one tells the group, and the last is sometimes padding."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (rows,), generator=generator)
    sex = (torch.rand(rows, generator=generator) < 0.5 + skew * (labels - 0.5)).long()
    hints = (torch.rand(rows, 5, generator=generator) < 0.3 + 0.4 * labels[:, None]).long()
    if name == "vit":
        pixels = torch.cat([hints, sex[:, None].expand(-1, 11)], 1) + 0.3 * torch.randn(rows, 16, generator=generator)
        return {"pixel_values": pixels.view(rows, 1, 4, 4), "labels": labels, "sex": sex}
    tokens = torch.cat([2 + sex[:, None], 4 + hints + 2 * torch.randint(4, hints.shape, generator=generator)], 1)
    tokens[::2, -1] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels, "sex": sex}


def inputs(batch):
    return {key: value for key, value in batch.items() if key not in ("labels", "sex")}


def trained(name, model):
    optimizer = torch.optim.Adam([each for each in model.eval().parameters() if each.requires_grad], 0.01)
    for step in range(50):
        batch = examples(name, 128, 100 + step, 0.5)
        optimizer.zero_grad()
        model(**inputs(batch), labels=batch["labels"]).loss.backward()
        optimizer.step()
    return model


def built(name, **options):
    return getattr(hf, IMAGE_MODEL if name == "vit" else TEXT_MODEL).from_config(
        copy.deepcopy(MODELS[name][0]), **options
    )


def repaired(name, model, kind=nf.GuidedAnnealing, **options):
    data, holdout = [examples(name, 400, seed, 0) for seed in (0, 1)], [examples(name, 1000, 2, 0)]
    result = nf.repair_model(model, data, search=kind(**SEARCH), group_column="sex", holdout=holdout, **options)
    assert result.repaired and result.holdout.after.gap < result.holdout.before.gap, (name, result.reason)
    return result


def test_each_architecture_and_lora_give_the_reported_figures_after_a_reload():
    saved, results = {}, {}

    def save(folder, name, model, result, base=None):
        model.save_pretrained(folder)
        torch.save(inputs(examples(name, 1000, 2, 0)), Path(folder, "inputs.pt"))
        saved[folder], results[folder] = (IMAGE_MODEL if name == "vit" else TEXT_MODEL, base), (name, result)

    for name, (_, heads) in MODELS.items():
        model = trained(name, built(name))
        save(name, name, model, repaired(name, model))
        result = repaired(name, model, nf.Rescaling, layers=heads)
        assert [len(scales) for scales in result.mask.scales.values()] == [4, 4]
        save(f"{name}-heads", name, model, result)
    for name, head in (("vit", ["classifier"]), ("vit", None), ("bert", ["classifier"])):
        folder, base = f"{name}-lora-{bool(head)}", trained(name, built(name))
        base.save_pretrained(f"{folder}-base")
        config = peft.LoraConfig(r=4, target_modules="all-linear", exclude_modules=["classifier"], modules_to_save=head)
        model = trained(name, peft.get_peft_model(base, config))
        result = repaired(name, model) if head else repaired(name, model, nf.WeightTuning, layers="*")
        assert all("lora_" in layer or "modules_to_save" in layer for layer in result.mask.changed_layers)
        save(folder, name, model, result, f"{folder}-base")
    with pytest.raises(ValueError, match="save_pretrained does not write.*merge_and_unload"):
        repaired(name, model, layers="*.pooler.dense.base_layer")

    python("-c", RELOAD, json.dumps(saved))
    for folder, logits in torch.load("logits.pt").items():
        name, result = results[folder]
        batch = examples(name, 1000, 2, 0)
        assert nf.audit(logits, batch["labels"], batch["sex"], scores="logits").metrics == result.holdout.after, folder


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gpt2_drops_whole_heads(attention):
    model = trained("gpt2", built("gpt2", attn_implementation=attention))
    data = [examples("gpt2", 600, 0, 0)]
    result = nf.repair_model(model, data, search=nf.SingleNeuron(t=0.5), group_column="sex", layers="*.attn.c_proj")
    ((name, (head,)),) = result.mask.dropped.items()
    assert (~model.get_submodule(name).weight.any(dim=1)).nonzero().flatten().tolist() == list(
        range(4 * head, 4 * head + 4)
    )


def test_a_dict_batch_needs_its_group_column_named():
    model, data = built("bert"), [examples("bert", 50, 0, 0)]
    with pytest.raises(TypeError, match="group_column="):
        nf.repair_model(model, data)
    with pytest.raises(ValueError, match="Did you mean 'sex'"):
        nf.repair_model(model, data, group_column="Sex")


class Pooling(nn.Module):
    """It averages over the padding too, which torch's fast path fills with zeros."""

    def __init__(self, norm):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, batch_first=True)
        self.embed, self.encoder = (
            nn.Embedding(12, 16),
            nn.TransformerEncoder(layer, 2, nn.LayerNorm(16) if norm else None),
        )
        self.out = nn.Linear(16, 2)

    def forward(self, input_ids, labels=None, attention_mask=None):
        tokens = nn.functional.pad(input_ids, (0, 6))
        logits = self.out(self.encoder(self.embed(tokens), src_key_padding_mask=tokens == 0).mean(dim=1))
        return hf.modeling_outputs.SequenceClassifierOutput(
            None if labels is None else nn.functional.cross_entropy(logits, labels), logits
        )


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("norm", "options"), [(False, {}), (True, {"memory_gb": 0}), (False, {"layers": "*.out_proj"})]
)
def test_torchs_encoder_is_searched_as_it_is_deployed(norm, options):
    model, batch = trained("text", Pooling(norm)), examples("text", 1000, 2, 0)
    result = repaired("text", model, nf.Rescaling, **options)
    assert result.history[-1].gap == pytest.approx(result.after.gap, abs=0.006)
    assert [len(scales) for name, scales in result.mask.scales.items() if "out_proj" in name][-1] == 4
    expected = model(**inputs(batch)).logits
    result.mask.undo(model)
    with result.mask.hooked(model):
        assert torch.allclose(model(**inputs(batch)).logits, expected, atol=1e-5)


def test_only_the_token_that_the_head_reads_is_cached():
    class FirstToken(Pooling):
        def forward(self, x):
            return self.out(self.encoder(self.embed(x))[:, 0])

    batch = examples("text", 400, 0, 0)
    evaluator = problem_of(
        FirstToken(False), (batch["input_ids"], batch["labels"], batch["sex"]), 100, scores="logits"
    ).evaluator
    (chunk,) = evaluator.chunks
    assert len(evaluator.layout.masked_layers) == 3
    assert chunk.separable and {tensor.shape for tensor in chunk.by_row.values()} == {(400, 1, 16)}
