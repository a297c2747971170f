"""Which units are found in which models, and that folding them gives what the hooks gave."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import lightning_neufair as nf

from problems import problem_of
from support import INPUTS, batches, biased_model, has_hooks, mlp, oracle, population, train

ROWS = population(1500, seed=1, bias=1.5)


class Custom(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def three(run, **more):
    return Custom(run, **{"a": nn.Linear(INPUTS, 16), "b": nn.Linear(16, 16), "out": nn.Linear(16, 1)} | more)


def as_image(x):
    return x[:, :, None, None].expand(-1, -1, 4, 4)


def convolutional(ending, width):
    body = [
        nn.Conv2d(INPUTS, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 10, 1),
        nn.ReLU(),
    ]
    return Custom(lambda m, x: m.out(ending(m.body(as_image(x)))), body=nn.Sequential(*body), out=nn.Linear(width, 1))


def residual_in_place(m, x):
    stream = m.a(x)
    update = m.c(F.relu(m.b(stream)))
    update += stream
    return m.out(F.relu(update, inplace=True))


def residual_stream(m, x):
    stream = m.a(x)
    stream = stream + m.c(F.gelu(m.b(m.norm(stream))))
    return m.out(stream)


def transformer(batch_first):
    def run(m, x):
        tokens = m.embed(x)[:, None] + m.position.weight
        padding = torch.arange(3) > (x[:, :1] > 0) + 1
        if batch_first:
            return m.out(m.encoder(tokens, src_key_padding_mask=padding)[:, 0])
        return m.out(m.encoder(tokens.transpose(0, 1), src_key_padding_mask=padding)[0])

    layer = nn.TransformerEncoderLayer(8, 2, 24, dropout=0, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
    return Custom(run, embed=nn.Linear(INPUTS, 8), position=nn.Embedding(3, 8), encoder=encoder, out=nn.Linear(8, 1))


def branching(m, x):
    hidden = F.relu(m.b(F.relu(m.a(x))))
    return m.out(hidden if hidden.sum() >= 0 else -hidden)


def embedded(m, x):
    return m.out(F.relu(m.b(F.relu(m.a(torch.cat([x[:, :3], m.table((x[:, -1] > 0).long())], dim=1))))))


def swish(x):
    return x * torch.sigmoid(x)


LAST_BLOCK = {"encoder.layers.1.self_attn.out_proj": 2, "encoder.layers.1.linear2": 24, "out": 8}
BOTH = {"b": 16, "out": 16}
MODELS = {
    "sigmoid": (lambda: mlp(16, 12, activation=nn.Sigmoid), {"2": 16, "4": 12}),
    "two_logits": (lambda: mlp(16, 12, activation=nn.Softplus, outputs=2), {"2": 16, "4": 12}),
    "shared": (lambda: three(lambda m, x: m.out(m.act(m.b(m.act(m.a(x))))), act=nn.ReLU()), BOTH),
    "functional": (lambda: three(lambda m, x: m.out(input=swish(m.b(m.a(x).tanh()))).view(len(x))), BOTH),
    "norms": (
        lambda: three(
            lambda m, x: m.out(m.ln(F.relu(m.b(m.drop(m.bn(F.relu(m.a(m.raw(x))))))))),
            raw=nn.BatchNorm1d(INPUTS), bn=nn.BatchNorm1d(16), ln=nn.LayerNorm(16), drop=nn.Dropout(0.1),
        ),
        BOTH,
    ),
    "embedding": (lambda: three(embedded, table=nn.Embedding(2, 3)), BOTH),
    "branching": (lambda: three(branching), BOTH),
    "towers": (
        lambda: three(
            lambda m, x: m.out(F.dropout(torch.cat([m.a(x).relu(), m.b(x).relu()], 1), 0.1, m.training)),
            b=nn.Linear(INPUTS, 16), out=nn.Linear(32, 1),
        ),
        {"out": 32},
    ),
    "residual_in_place": (lambda: three(residual_in_place, c=nn.Linear(16, 16)), {"c": 16, "out": 16}),
    "residual_stream": (lambda: three(residual_stream, c=nn.Linear(16, 16), norm=nn.LayerNorm(16)), {"c": 16}),
    "cnn_flattened": (lambda: convolutional(lambda h: h.view(h.size(0), -1), 40), {"body.4": 8, "out": 10}),
    "cnn_pooled": (lambda: convolutional(lambda h: h.mean(dim=(2, 3)), 10), {"body.4": 8, "out": 10}),
    "transformer": (lambda: transformer(True), LAST_BLOCK),
    "transformer_sequence_first": (lambda: transformer(False), LAST_BLOCK),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_hidden_units_are_found_and_dropped(name):
    build, units = MODELS[name]
    model = train(build(), population(800, seed=100, bias=1.5), steps=50)
    original = copy.deepcopy(model)
    result = nf.repair_model(model, batches(ROWS, 400), search=nf.GuidedAnnealing(steps=60, t=0.95))
    assert result.repaired, result.reason
    assert {layer: len(scales) for layer, scales in result.mask.scales.items()} == units
    assert result.after.gap < 0.8 * result.before.gap
    assert (result.after.gap, result.after.f1) == pytest.approx(oracle(model, ROWS))
    with torch.no_grad(), result.mask.hooked(original):
        through_hooks = original(ROWS[0])
    with torch.no_grad():
        assert torch.allclose(through_hooks, model(ROWS[0]), atol=1e-3)
    assert not has_hooks(model)
    assert torch.backends.mha.get_fastpath_enabled()


def test_what_lies_before_the_searched_layers_runs_a_few_times_only():
    model = biased_model()
    rows_seen = []
    model[0].register_forward_hook(lambda _, inputs, __: rows_seen.append(len(inputs[0])))
    assert nf.repair_model(model, batches(ROWS, 50)).repaired
    assert sum(rows_seen) <= 3.2 * 1500


def test_a_wide_model_is_searched_near_its_output():
    model = train(mlp(800, 800, 32), population(400, seed=100), steps=5, lr=0.002)
    result = nf.repair_model(model, batches(ROWS), search=nf.GuidedAnnealing(steps=20, guard=False, t=0.9))
    assert list(result.mask.scales) == ["4", "6"]


def test_rows_that_depend_on_their_batch_are_not_regrouped():
    model = train(three(lambda m, x: m.out((hidden := m.b(m.a(x).relu()).relu()) - hidden.mean(dim=0))))
    data = batches(ROWS, 100)
    result = nf.repair_model(model, data, search=nf.SingleNeuron(), layers="b")
    assert result.history[-1].gap == pytest.approx(result.after.gap)


@pytest.mark.parametrize(
    ("layers", "expected"), [("4", ["4"]), (["4", "2"], ["2", "4"]), ("*", ["2", "4"]), ("0", ["0"])]
)
def test_layers_takes_names_and_patterns(layers, expected):
    result = nf.repair_model(biased_model(), batches(ROWS), layers=layers, search=nf.SingleNeuron(t=0.5))
    assert list(result.mask.scales) == expected


def chain(m, x):
    return m.out(m.b(m.a(x).relu()).relu())


def tied():
    model = three(lambda m, x: m.out(m.c(m.b(m.a(x).relu()).relu()).relu()), c=nn.Linear(16, 16))
    model.c.weight = model.b.weight
    return model


def pruned():
    return three(chain, b=prune.random_unstructured(nn.Linear(16, 16), "weight", 0.2))


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda: three(chain, b=parametrizations.weight_norm(nn.Linear(16, 16))), "recomputes its weight"),
        (lambda: three(chain, b=nn.utils.spectral_norm(nn.Linear(16, 16))), "recomputes its weight"),
        (pruned, "recomputes its weight"),
        (tied, "shares its weight"),
        (lambda: three(lambda m, x: m.out(m.b(m.b(m.a(x).relu()).relu()).relu())), "called 2 times"),
        (lambda: three(lambda m, x: m.out(m.a(x).relu())), "never called"),
        (lambda: three(lambda m, x: (m.b(x.new_ones(1, 16)), m.out(m.a(x).relu()))[1]), "no effect"),
        (lambda: three(lambda m, x: m.out((m.b(m.a(x).relu()) @ m.b.weight).relu())), "also used outside"),
    ],
)
def test_layers_that_cannot_be_folded_are_left_out_and_refused_by_name(build, why):
    model = train(build(), steps=30)
    with pytest.raises(ValueError, match=f"'b' .*{why}"):
        nf.repair_model(model, batches(ROWS), layers=["b"], scores="logits")
    if why != "also used outside":
        assert list(nf.repair_model(model, batches(ROWS), search=nf.SingleNeuron(t=0.5)).mask.scales) == ["out"]


def test_a_model_without_hidden_units_is_refused():
    with pytest.raises(ValueError, match="no hidden units"):
        nf.repair_model(nn.Sequential(nn.BatchNorm1d(INPUTS), nn.Linear(INPUTS, 1)), batches(ROWS))


def test_compiled_models_are_repaired_under_their_plain_names():
    expected = nf.repair_model(biased_model(), batches(ROWS), search=nf.SingleNeuron()).mask
    for model in (torch.compile(biased_model(), backend="eager"), biased_model()):
        if isinstance(model, nn.Sequential):
            model[2] = torch.compile(model[2], backend="eager")
        model(ROWS[0])
        result = nf.repair_model(model, batches(ROWS), search=nf.SingleNeuron())
        assert result.mask == expected
        assert oracle(model, ROWS)[0] == pytest.approx(result.after.gap)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", [nf.GuidedAnnealing, nf.Rescaling, nf.SimulatedAnnealing])
def test_other_precisions(dtype, kind):
    model, rows = biased_model().to(dtype), (ROWS[0].to(dtype), *ROWS[1:])
    result = nf.repair_model(model, [rows], search=kind(steps=100))
    assert result.repaired
    assert oracle(model, rows)[0] == pytest.approx(result.after.gap)


def test_a_second_head_keeps_its_outputs():
    def run(m, x):
        trunk = m.b(m.a(x).relu()).relu()
        m.amounts = m.other(trunk)
        return m.out(trunk)

    model = train(three(run, other=nn.Linear(16, 1)))
    model(ROWS[0])
    amounts = model.amounts
    assert list(nf.repair_model(model, batches(ROWS), search=nf.SingleNeuron(t=0.5)).mask.scales) == ["out"]
    model(ROWS[0])
    assert torch.equal(model.amounts, amounts)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_tiny_batches_are_joined_only_where_rows_do_not_depend_on_their_batch(batch_size):
    def chunks(run):
        return len(problem_of(three(run), [column[: 100 * batch_size] for column in ROWS], batch_size).evaluator.chunks)

    def plain(m, x):
        return m.out(m.b(m.a(x).relu()).relu())

    assert chunks(plain) == 1
    assert chunks(lambda m, x: (scores := plain(m, x)) - 0.5 * scores.mean(dim=0)) == 100
